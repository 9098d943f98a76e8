"""The accuracy of the photo teacher, with one feature extraction for each domain.

    python -m benchmarks.teacher office31 --data DIR --cache DIR

The teacher adapts on the training split, or a sample of it, and `--part` is scored. A cell is unadapted / teacher.
"""

from itertools import permutations

import torch
from torch import Tensor

from benchmarks import teacher_features
from benchmarks.teacher_features import SOURCE_KINDS, UNEVEN_SCENARIOS, FeatureCache, Part, SourceModel
from robustcore.data import catalog
from robustmethods.tuned.config import PrototypeConfig

_CORRECTION_COUNT = 10
_CORRECTED = f"even, {_CORRECTION_COUNT} errors given as --labels"


def measure_accuracy(head: Tensor, part: Part) -> float:
    return 100 * float(((part.directions @ head.T).argmax(dim=1) == part.labels).float().mean())


def measure_scenario(config: PrototypeConfig, scenario: str, source: SourceModel, train: Part, scored: Part) -> Tensor:
    """Return the accuracies of the unadapted model and the teacher, as means over the scenario's targets."""
    rows, mask_name = [], "even" if scenario == _CORRECTED else scenario
    masks = (teacher_features.make_scenario_masks(mask_name, each.labels, len(source.head)) for each in (train, scored))
    for train_mask, scored_mask in zip(*masks, strict=True):
        if not (train_mask.any() and scored_mask.any()):
            continue
        head = source.adapt_head(config, train.directions[train_mask])
        is_error = (train.directions @ head.T).argmax(dim=1) != train.labels
        if scenario == _CORRECTED and is_error.any():
            is_known = is_error & (is_error.cumsum(0) <= _CORRECTION_COUNT)
            head = source.adapt_head(config, train.directions[~is_known], train.select(is_known))
        rows.append([measure_accuracy(each, scored.select(scored_mask)) for each in (source.head, head)])
    return torch.tensor(rows).mean(dim=0)


def main() -> None:
    parser = teacher_features.build_parser(__doc__)
    parser.add_argument("benchmark", choices=catalog.PHOTO_DATASETS)
    parser.add_argument("--domains", nargs="+", help="Abbreviations, such as A W. Default: all.")
    parser.add_argument("--train-images", type=int, help="The size of the sample of each training split.")
    parser.add_argument("--test-images", type=int)
    options = parser.parse_args()
    features, limits = FeatureCache(options), {"train": options.train_images, "test": options.test_images}
    names, domains = features.load_names(options.benchmark), options.domains or catalog.get_benchmark(options.benchmark)
    train, scored = (
        {domain: features.load_part(options.benchmark, domain, part, limits[part]) for domain in domains}
        for part in ("train", options.part)
    )
    tasks = list(permutations(domains, 2))
    columns = [f"{source}:{target} ({len(scored[target].labels)})" for source, target in tasks]
    print("Source", "Target", *columns, "Mean", sep=" | ")
    for kind in SOURCE_KINDS:
        models = {domain: SourceModel(kind, train[domain], names) for domain in domains}
        for scenario in ("even", *UNEVEN_SCENARIOS, _CORRECTED):
            cells = [
                measure_scenario(features.config, scenario, models[source], train[target], scored[target])
                for source, target in tasks
            ]
            cells.append(torch.stack(cells).mean(dim=0))
            print(kind, scenario, *("{:.1f} / {:.1f}".format(*cell) for cell in cells), sep=" | ")


if __name__ == "__main__":
    main()
