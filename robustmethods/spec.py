"""The description of a row that the registry holds. Imports no torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic.fields import FieldInfo

from robustcore.config import Config, Network
from robustcore.jobs import JobSpec
from robustcore.protocol import BenchmarkProtocol, list_adaptation_splits

# What a row may read besides the unlabelled target images. Each level includes the previous ones.
Access = Literal["source-model", "source-images", "target-labels"]


@dataclass(frozen=True)
class SearchRange:
    """The interval in which a setting is searched: `weight: Annotated[Number, SearchRange(0.1, 10, log=True)] = 1`."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError(f"{self} needs low < high, and with log=True also low > 0.")


@dataclass(frozen=True)
class MethodSpec:
    """A row: its settings, what it may read, and the function that builds its last job under a protocol."""

    id: str
    build: Callable[[BenchmarkProtocol, Any], JobSpec]  # The second argument is an instance of `settings_type`.
    settings_key: str  # The block of params.yaml. Several rows may share one.
    settings_type: type[Config]
    access: Access = "source-model"
    default_protocol: str = "ucat"  # The protocol in `adapt`, where no table names one.
    is_robust_adaptation: bool = True  # False if the row has no adversarial training, or does not adapt.
    photo_deviation: str = ""  # A deviation from the method's publication that applies to photos.
    # Returns settings of its own block that suit the network which was chosen for a user's images.
    propose_settings: Callable[[Any, Network], dict[str, Any]] = lambda settings, network: {}
    display_name: str = ""  # The name that a paper would print, in plain text. The id by default.
    description: str = ""  # One sentence in plain text.
    teacher: "MethodSpec | None" = None  # A row whose last job this row uses. Its settings affect this row too.
    # Ranges by their keys within the block, in addition to those that `settings_type` declares for all its rows.
    row_ranges: Mapping[str, SearchRange] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "display_name", self.display_name or self.id)

    @property
    def is_oracle(self) -> bool:
        return self.access == "target-labels"

    @property
    def settings_keys(self) -> set[str]:
        """The blocks of params.yaml that the row reads, besides the protocol's."""
        return {self.settings_key} | (self.teacher.settings_keys if self.teacher else set())

    @property
    def search_ranges(self) -> dict[str, SearchRange]:
        """The declared ranges, by their dotted keys in params.yaml."""
        fields = iterate_fields(self.settings_type, f"{self.settings_key}.")
        ranges = {key: item for key, info in fields for item in info.metadata if isinstance(item, SearchRange)}
        return ranges | {f"{self.settings_key}.{key}": item for key, item in self.row_ranges.items()}

    def propose_for_network(self, all_settings: Config, network: Network) -> dict[str, Any]:
        """Return the result of `propose_settings` under the full keys of params.yaml."""
        proposals = self.propose_settings(dict(all_settings)[self.settings_key], network)
        return {f"{self.settings_key}.{key}": value for key, value in proposals.items()}

    def build_job(self, protocol: BenchmarkProtocol, settings: Config) -> JobSpec:
        """Return the row's last job, after checking that its jobs read no more than `access` allows."""
        job, trial = self.build(protocol, settings), protocol.trial
        for split in list_adaptation_splits(job):
            is_source = split.domain == trial.source
            if (self.access == "source-model") if is_source else (split.labelled and not self.is_oracle):
                what = "source images" if is_source else "target labels"
                raise ValueError(f"Method '{self.id}' declares access='{self.access}', but its jobs read {what}.")
        return job


def iterate_fields(model: type[Config], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of each setting in `model`, descending into nested blocks."""
    for name, info in model.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, Config):
            yield from iterate_fields(info.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", info
