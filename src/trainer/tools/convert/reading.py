"""Read another trainer's file as plain text, lists and maps."""

from pathlib import Path
from typing import TypeAlias

import yaml

from trainer.errors import InputError
from trainer.settings.files import is_null, read_yaml

Value: TypeAlias = "str | list[Value] | dict[str, Value] | None"

_LAYOUT = "Give the YAML file of an axolotl, LLaMA-Factory or TRL run."
_MOST_VALUES, _MOST_DEPTH = 100_000, 20


def read_tree(path: Path) -> tuple[dict[str, Value], list[str]]:
    """The file's keys, and those that a later line gives again, which wins there too."""
    root = read_yaml(path, _LAYOUT)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} does not hold settings.", _LAYOUT)
    reader = _Reader(path)
    return reader.mapping(root, 0), reader.repeated


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0
        self.repeated: list[str] = []

    def mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                raise InputError(f"{self._path}, line {line}: a key must be a name.", _LAYOUT)
            value = self._value(child, depth + 1)
            bases = value if isinstance(value, list) else [value]
            if key.value == "<<" and all(isinstance(base, dict) for base in bases):
                for base in bases:
                    merged = (base if isinstance(base, dict) else {}) | merged
                continue
            if key.value in own and own[key.value] != value:
                self.repeated.append(key.value)
            own[key.value] = value
        return merged | own

    def _value(self, node: yaml.Node, depth: int) -> Value:
        self._values += 1
        if self._values > _MOST_VALUES or depth > _MOST_DEPTH:
            raise InputError(f"{self._path} is nested too deeply, or repeats itself.", _LAYOUT)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        return None if is_null(node) else str(node.value)
