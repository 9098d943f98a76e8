"""Resolve the settings of a task from the layers of params.yaml and `--set`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from reproduce.settings.params_file import (
    PROFILES,
    Blocks,
    FlatSettings,
    check_keys,
    flatten,
    flatten_settings,
    parse_assignment,
    read_params_file,
)
from reproduce.settings.schema import Settings, build_schema, format_validation_error, parse_pixel_distance
from reproduce.settings.upgrade import upgrade_blocks
from robustcore.config import Config
from robustcore.data import catalog
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.runtime.terminal import log_message
from robustmethods import registry
from robustmethods.method_file import load_file_spec
from robustmethods.spec import MethodSpec, iterate_fields

SHIPPED = Path(__file__).parents[1] / "params.yaml"
_DEFAULT_STEP_RATIO = 0.25  # Step size over epsilon, if the step size was given for an epsilon of 0.


class Params:
    """The registered methods of one command, and their settings.

    The layers, lowest first: the methods' defaults, the shipped params.yaml, the user's file, the command's
    proposals, `--set`, and the values that define a row. Each file in `methods` is registered; row ids are ignored.
    """

    def __init__(
        self, path: Path | None = None, assignments: list[str] | None = None, methods: Sequence[str | Path] = ()
    ) -> None:
        self.path = path or (Path("params.yaml") if Path("params.yaml").exists() else SHIPPED)
        blocks, listed_files = read_params_file(self.path)
        self._files: list[Blocks] = [] if self.path.samefile(SHIPPED) else [*_load_shipped_params()._files]
        upgraded = upgrade_blocks(blocks, self._files[0]) if self._files else None
        self._files.append(blocks)
        self._files_for_own_images = [upgraded] if upgraded else self._files
        self.methods: dict[str, MethodSpec] = dict(registry.METHODS)
        self.method_files: dict[str, Path] = {}
        for file in [
            *listed_files,
            *(Path(item) for item in methods if isinstance(item, Path) or item.endswith(".py")),
        ]:
            self._register_file(file)
        types = {spec.settings_key: spec.settings_type for spec in self.methods.values()}
        self.method_blocks = tuple(types)
        self._schema = build_schema(tuple(item for item in types.items() if item[0] not in Settings.model_fields))
        self._defaults = {
            key: block_type().model_dump()
            for key, block_type in types.items()
            if not any(field.is_required() for field in block_type.model_fields.values())
        }
        self.known_keys = list(_iterate_keys(self._schema))
        self.overrides: FlatSettings = {}
        for assignment in assignments or []:
            self.overrides |= parse_assignment(assignment)
        check_keys(self.overrides, self.known_keys, "--set")
        self._proposals: FlatSettings = {}
        self._resolved: dict[str, Settings] = {}
        for (profile, scope), block in blocks.items():
            check_keys(block, self.known_keys, f"{self.path}: profiles.{profile}.{scope}")
        for profile, scope in blocks:
            self.resolve(profile, scope if scope not in ("all", "photos") else "office31", use_overrides=False)

    def find_method(self, name: str) -> MethodSpec:
        """Return the spec for a row id or for the path of a registered file."""
        row_id = Path(name).stem if name.endswith(".py") else name
        if row_id not in self.methods:
            raise make_unknown_name_error("method", name, self.methods)
        return self.methods[row_id]

    def resolve(self, profile: str, task: str, *top_layers: FlatSettings, use_overrides: bool = True) -> Settings:
        """Return the settings for a task such as `digits/M:U`. `top_layers` take precedence over `--set`."""
        scopes = _list_scopes(profile, task)
        layers = [self._proposals, self.overrides if use_overrides else {}, *filter(None, top_layers)]
        is_own = task.partition("/")[0] in (catalog.OWN_SMALL, catalog.OWN_PHOTOS)
        files = self._files_for_own_images if is_own else self._files
        scopes = [scope for scope in scopes if any(scope in blocks for blocks in files)]
        if (cache_key := repr((is_own, scopes, layers))) not in self._resolved:
            file_layers = [blocks[scope] for blocks in files for scope in scopes if scope in blocks]
            layers = [dict(flatten(self._defaults)), *file_layers, *layers]
            self._resolved[cache_key] = self._validate(_merge_layers(layers))
        return self._resolved[cache_key]

    def propose(self, choices: FlatSettings) -> None:
        """Add settings that a command has chosen. `--set` takes precedence over them."""
        self._proposals |= choices

    def compare_with_shipped(self, profile: str, task: str, shipped_profile: str) -> dict[str, tuple[Any, Any]]:
        """Return (our value, the shipped value) for each key in which they differ."""
        return _compare_settings(self.resolve(profile, task), _load_shipped_params().resolve(shipped_profile, task))

    def warn_about_unused_overrides(
        self, profile: str, tasks: Iterable[str], has_effect: Callable[[str, FlatSettings], bool]
    ) -> None:
        """Name each method setting that `--set` changes without effect.

        `has_effect(task, layer)` returns whether the settings in `layer` would change any job of that task.
        """
        is_used: dict[str, bool] = {}
        for task in tasks if self.overrides else ():
            changes = _compare_settings(self.resolve(profile, task), self.resolve(profile, task, use_overrides=False))
            for key, (_, previous) in changes.items():
                if key in self.overrides and key.partition(".")[0] in self.method_blocks and not is_used.get(key):
                    is_used[key] = has_effect(task, {key: previous})
        if unused := [key for key, used in is_used.items() if not used]:
            log_message(f"Warning: --set {', '.join(unused)} has no effect on the selected rows.", "yellow")

    def _register_file(self, file: Path) -> None:
        name = file.stem
        if name in self.method_files and self.method_files[name].resolve() == file.resolve():
            return
        if file.suffix != ".py" or name in (*self.methods, *Settings.model_fields) or "," in name:
            raise UserError(f"--method {file}: expected a .py file whose name has no comma and is no other row's.")
        self.methods[name], self.method_files[name] = load_file_spec(file), file

    def _validate(self, flat: FlatSettings) -> Settings:
        nested: dict[str, Any] = {}
        for key, value in flat.items():
            *block_names, name = key.split(".")
            block = nested
            for block_name in block_names:
                block = block.setdefault(block_name, {})
            block[name] = value
        try:
            settings = self._schema(**nested)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[-1]["loc"]))
            key = next((name for name in flat if f"{key}.".startswith(f"{name}.")), key)
            value = f" = {flat[key]!r}" if key in flat else ""
            message = format_validation_error(error)
            raise UserError(f"Setting {key}{value} (from {self.path} or the command line): {message}") from error
        return settings.copy_with(seeds=tuple(dict.fromkeys(settings.seeds)))


@cache
def _load_shipped_params() -> Params:
    return Params(SHIPPED)


def _iterate_keys(schema: type[Config], prefix: str = "") -> Iterator[str]:
    """Yield every valid key. An optional block has a key of its own, which takes `null`, and one for each field."""
    for key, field in iterate_fields(schema, prefix):
        yield key
        for member in get_args(field.annotation):
            if isinstance(member, type) and issubclass(member, Config):
                yield from _iterate_keys(member, f"{key}.")


def _list_scopes(profile: str, task: str) -> list[tuple[str, str]]:
    """Return the (profile, scope) of each block that applies to `task`, from general to specific."""
    if profile not in PROFILES:
        raise make_unknown_name_error("profile", profile, PROFILES)
    benchmark = task.partition("/")[0]
    groups = {"digits": [], "embedded": [] if profile == "demo" else ["digits"], catalog.OWN_SMALL: ["digits"]}
    scopes = dict.fromkeys(["all", *groups.get(benchmark, ["photos"]), benchmark, task])
    return [(name, scope) for name in dict.fromkeys(("paper", profile)) for scope in scopes]


def _merge_layers(layers: list[FlatSettings]) -> FlatSettings:
    """Apply the layers in order, and scale each `step_size` by the change of its `eps` since it was given.

    A step size is given for the epsilon in effect in its layer, or for an explicit one: `0.07 at 0.3`.
    """
    flat: FlatSettings = {}
    reference_eps: FlatSettings = {}
    for layer in layers:
        # A value for a whole optional block, such as null, and values for its fields replace each other.
        blocks = {key.rpartition(".")[0] for key in layer}
        flat = {key: value for key, value in flat.items() if key not in blocks and key.rpartition(".")[0] not in layer}
        flat |= layer
        for key in layer:
            if key.endswith(".step_size") and (eps_key := f"{key.removesuffix('step_size')}eps") in flat:
                flat[key], _, explicit_eps = str(layer[key]).partition(" at ")
                reference_eps[key] = explicit_eps or flat[eps_key]
    for key, reference in reference_eps.items():
        eps_key, norm_key = (key.removesuffix("step_size") + name for name in ("eps", "norm"))
        norm = str(flat.get(norm_key, "linf"))
        eps, step_size = _parse_distance(str(flat[eps_key]), eps_key, norm), _parse_distance(flat[key], key, norm)
        if (reference := _parse_distance(str(reference), eps_key, norm)) != eps:
            flat[key] = (step_size / reference if reference else _DEFAULT_STEP_RATIO) * eps
    return flat


@cache
def _parse_distance(text: str, key: str, norm: str) -> float:
    return parse_pixel_distance(text, f"Setting {key} =", norm) or 0


def _compare_settings(left: Settings, right: Settings) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key in which they differ. A block that `right` lacks is compared with its defaults."""
    left_values, right_values = flatten_settings(left), flatten_settings(right)
    for key, block in left:
        right_values |= {} if key in type(right).model_fields else flatten_settings(type(block)(), f"{key}.")
    pairs = {key: (value, right_values[key]) for key, value in left_values.items() if key in right_values}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
