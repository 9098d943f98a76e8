"""A YAML loader that refuses duplicate keys and reads no integer in base 8 or 60."""

import re
from pathlib import Path
from typing import Any

import yaml

from robustcore.errors import UserError


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Raise an error for a duplicate key, where PyYAML keeps the last value."""
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _construct_integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 would read the time 12:00:00 as a number in base 60, and the account 0123 in base 8."""
    return node.value if re.match(r"0\d|.*:", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def read_value(text: str) -> Any:
    """Parse a value from the command line. Invalid YAML is returned as a string."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text
