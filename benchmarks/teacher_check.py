"""The error rates of the label-free check and of `predict --reference`, on the photo teacher's features.

    python -m benchmarks.teacher_check --data DIR --cache DIR

DIR holds office31, the photo and sketch domains of pacs, and the photos of bsds500.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import permutations
from statistics import fmean

import torch
from torch import Tensor

from benchmarks import teacher_features
from benchmarks.teacher_features import SOURCE_KINDS, UNEVEN_SCENARIOS, FeatureCache, Part, SourceModel
from reproduce.adapt import check
from robustcore.evaluation.diagnosis import describe_predictions
from robustcore.evaluation.novelty import NoveltyDetector
from robustmethods.tuned.config import PrototypeConfig

# The domains of each benchmark, and the sample size of each split.
_SAMPLES: dict[str, tuple[str, dict[str, int | None]]] = {
    "office31": ("ADW", {"train": 800, "test": None}),
    "pacs": ("PS", {"train": 600, "test": 334}),
}
_CLASS_SPLIT_COUNT = 5
_MIN_TARGET_IMAGES = 10


def list_criteria(config: PrototypeConfig, source: SourceModel, directions: Tensor) -> list[check.Criterion]:
    """Return the criteria of `adapt --until teacher`."""
    unadapted, teacher = (
        describe_predictions(directions, directions @ head.T, head, source.clip_dim)
        for head in (source.head, source.adapt_head(config, directions))
    )
    counts = Counter(map(str, teacher["predictions"]))
    return [check.check_collapse("teacher", counts), *check.check_target(unadapted, teacher)]


def iterate_half_sources(kind: str, source: Part, names: Tensor) -> Iterator[tuple[SourceModel, Tensor]]:
    """Yield source models of a random half of the classes, each with the indices of its classes."""
    generator, class_count = torch.Generator().manual_seed(1), names.shape[1]
    for _ in range(_CLASS_SPLIT_COUNT):
        classes = torch.randperm(class_count, generator=generator)[: (class_count + 1) // 2].sort().values
        directions, labels = source.select(torch.isin(source.labels, classes))
        yield SourceModel(kind, Part(directions, torch.searchsorted(classes, labels)), names[:, classes]), classes


def iterate_targets(
    kind: str, source: Part, names: Tensor, target: Part, unrelated: list[tuple[str, Tensor]]
) -> Iterator[tuple[str, SourceModel, Tensor]]:
    """Yield the scenario, the source model and the directions of each target."""
    model = SourceModel(kind, source, names)
    for scenario in ("even", *UNEVEN_SCENARIOS):
        for mask in teacher_features.make_scenario_masks(scenario, target.labels, len(model.head)):
            yield f"true: {scenario}", model, target.directions[mask]
    for name, directions in unrelated:
        yield f"other: {name}", model, directions
    for half_model, classes in iterate_half_sources(kind, source, names):
        other = target.select(~torch.isin(target.labels, classes))
        yield "other: classes that the source lacks", half_model, other.directions
        mask = teacher_features.make_scenario_masks("80% one class", other.labels, len(model.head))[other.labels[0]]
        yield "other: the same, 80% one class", half_model, other.directions[mask]


def iterate_marks(
    config: PrototypeConfig, source: Part, names: Tensor, train: Part, test: Part, unrelated: list[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the marks of each kind of image. The reference is the target's training images of half of the classes."""
    for model, classes in iterate_half_sources(SOURCE_KINDS[0], source, names):
        reference, is_known = train.directions[torch.isin(train.labels, classes)], torch.isin(test.labels, classes)
        detector = NoveltyDetector(reference, (reference @ model.adapt_head(config, reference).T).argmax(dim=1))
        queries = [("known classes", test.directions[is_known]), ("other classes", test.directions[~is_known])]
        yield from ((name, detector.find_unfamiliar(directions)) for name, directions in queries + unrelated)


def print_rejections(key: tuple[str, ...], results: list[list[check.Criterion]]) -> None:
    """Print the number of rejected targets, and each criterion's failures and range of scores."""
    cells = [f"{sum(not all(each.passed for each in criteria) for criteria in results)} of {len(results)}"]
    for column in zip(*results, strict=True):
        scores, failure_count = [each.score["percent"] for each in column], sum(not each.passed for each in column)
        cells.append(f"{column[0].name} {failure_count} ({min(scores):.0f} to {max(scores):.0f}%)")
    print(*key, *cells, sep=" | ")


def main() -> None:
    options = teacher_features.build_parser(__doc__).parse_args()
    features = FeatureCache(options)
    train, scored = (
        {
            benchmark: {domain: features.load_part(benchmark, domain, part, limits[part]) for domain in domains}
            for benchmark, (domains, limits) in _SAMPLES.items()
        }
        for part in ("train", options.part)
    )
    results, marked_fractions = defaultdict(list), defaultdict(list)
    for benchmark, other_benchmark in permutations(_SAMPLES):
        names, sources, targets = features.load_names(benchmark), train[benchmark], scored[benchmark]
        unrelated = [("the other benchmark", part.directions) for part in scored[other_benchmark].values()]
        unrelated.append(("BSDS500", features.load_directory("bsds500")))
        for source in sources:
            for index, target in enumerate(domain for domain in targets if domain != source):
                for kind in SOURCE_KINDS:  # An unrelated target counts once for each source.
                    cases = iterate_targets(kind, sources[source], names, targets[target], [] if index else unrelated)
                    for scenario, model, directions in cases:
                        if len(directions) >= _MIN_TARGET_IMAGES:
                            results[kind, scenario, benchmark].append(list_criteria(features.config, model, directions))
                if options.part == "test":
                    parts = sources[target], targets[target]
                    for name, marks in iterate_marks(features.config, sources[source], names, *parts, unrelated):
                        marked_fractions[name, benchmark].append(float(marks.float().mean()))
    print("Source | Target | Benchmark | Rejected | Failures and scores of each criterion")
    for key in sorted(results):
        print_rejections(key, results[key])
    for labels, fractions in sorted(marked_fractions.items()):
        print("predict --reference", *labels, f"{fmean(fractions):.1%} marked", sep=" | ")


if __name__ == "__main__":
    main()
