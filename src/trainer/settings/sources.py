"""The value of --data and --val-data: one path, or a list of sources with settings of their own."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import yaml

from trainer.errors import InputError, choices
from trainer.settings import values as v
from trainer.settings.declare import Declaration
from trainer.settings.urls import is_url

MAX_SOURCES = 1000
# A path, or a list of paths and of maps from a key to its text. It is stored in run.json as it is.
Sources = str | list[str | dict[str, str]]

_NAMES_OF_NO_FILE = ("hf:", "builtin:")
_ALIASES = {
    "file": "path",
    "data": "path",
    "format": "data_format",
    "chosen_field": "response_field",
}
_OWN_KEYS = {
    "path": v.PATH_OR_URL,
    "name": v.ADAPTER_NAME,
    "weight": v.number(zero=False),
    "split": v.text("NAME"),
    "revision": v.text("REF"),
}
# The command's settings that one source may override.
_READING_KEYS = (
    *("encoding", "data_format", "header", "skip_bad_records", "text_field"),
    *("prompt_field", "response_field", "prompt_template", "response_template", "system"),
    *("train_on", "min_tokens", "max_examples", "rejected_field", "label_field"),
)
SOURCE_KEYS = frozenset([*_OWN_KEYS, *_READING_KEYS, *_ALIASES])
# A source that gives one of a pair does not inherit the other from the command.
_EITHER = (("prompt_field", "prompt_template"), ("response_field", "response_template"))
_MOST_NESTED = 2
_FORM = "a path, or sources such as [a.jsonl, {path: b.csv, encoding: cp1252}]"


@dataclass(frozen=True)
class GivenSource:
    """One source as the user wrote it, with its values parsed."""

    path: str
    name: str | None = None
    weight: Fraction | None = None
    split: str | None = None
    revision: str | None = None
    options: tuple[tuple[str, Any], ...] = ()  # its own values of the command's settings


def given_sources(
    value: Sources, declared: Mapping[str, Declaration], weights: str | None = None
) -> list[GivenSource]:
    """Parse and check each source. `weights` is --data-weights, which overrides their own."""
    items = as_maps(value)
    if weights is not None:
        if len(numbers := weights.split(",")) != len(items):
            raise InputError(
                f"--data-weights {weights} needs one weight for each source, and --data has "
                f"{len(items)}.",
                "Give --data once for each source. A folder is one source.",
            )
        items = [item | {"weight": number} for item, number in zip(items, numbers, strict=True)]
    if any("weight" in item for item in items):
        items = [{"weight": "1"} | item for item in items]
    sources = [_parse_source(item, declared) for item in items]
    names = [source.name for source in sources if source.name]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"Two sources have the name {repeated}.", "Rename one.")
    return sources


def each_of(arguments: Sequence[str]) -> Sources:
    """The sources of a command's arguments, of which a shell's `*` may make any number."""
    try:
        return [item for text in arguments for item in _parse_items(text, 0)]
    except ValueError as error:
        raise InputError(f"An input must be {error}.") from None


def paths_of(value: Sources | None) -> list[str]:
    return [item if isinstance(item, str) else item["path"] for item in _items(value)]


def is_local(path: str) -> bool:
    return not (path.startswith(_NAMES_OF_NO_FILE) or is_url(path))


def with_paths(value: Sources, paths: Sequence[str]) -> Sources:
    """The same sources with the same settings, at other paths."""
    items: list[str | dict[str, str]] = [
        path if isinstance(item, str) else item | {"path": path}
        for item, path in zip(_items(value), paths, strict=True)
    ]
    return paths[0] if isinstance(value, str) else items


def with_settings(
    item: Mapping[str, str], other: Mapping[str, str], but: Collection[str]
) -> dict[str, str]:
    """A source, with another's settings where it has none, except for its weight and `but`."""
    taken = {*item, *but, "weight"}
    taken |= {key for pair in _EITHER if taken.intersection(pair) for key in pair}
    return {key: text for key, text in other.items() if key not in taken} | dict(item)


def as_maps(value: Sources) -> list[dict[str, str]]:
    return [{"path": item} if isinstance(item, str) else item for item in _items(value)]


def as_text(value: Sources, short: Callable[[str], str] = str) -> str:
    """The value as a flag takes it. `short` rewrites each path."""
    value = with_paths(value, [short(path) for path in paths_of(value)])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _items(value: Sources | None) -> list[str | dict[str, str]]:
    return [value] if isinstance(value, str) else value or []


def _parse_source(item: Mapping[str, str], declared: Mapping[str, Declaration]) -> GivenSource:
    parsers = _OWN_KEYS | {key: declared[key].parser for key in _READING_KEYS if key in declared}
    where, parsed = f"The source {item['path']}", dict[str, Any]()
    for key, text in item.items():
        if key not in parsers:
            raise InputError(f"{where} cannot set {key}.", choices(key, parsers))
        try:
            parsed[key] = parsers[key].parse(text)
        except ValueError as error:
            raise InputError(f"{where}: {key} must be {error}, not {text[:80]!r}.") from None
    if "weight" in parsed:
        parsed["weight"] = Fraction(str(parsed["weight"]))  # so that 0.3,0.1 is exactly 3,1
    for pair in _EITHER:
        if parsed.keys() & pair:
            parsed = dict.fromkeys(pair) | parsed
    own = {key: parsed.pop(key) for key in _OWN_KEYS if key in parsed}
    return GivenSource(**own, options=tuple(sorted(parsed.items())))


def _sources(text: str) -> Sources:
    # Of equal sources the last stays, since a run of earlier defaults read only the last of all.
    items = list({str(item): item for item in _parse_items(text, _MOST_NESTED)[::-1]}.values())[
        ::-1
    ]
    if not 0 < len(items) <= MAX_SOURCES:
        raise ValueError(f"from 1 to {MAX_SOURCES:,} sources")
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items


def _parse_items(text: str, depth: int) -> list[str | dict[str, str]]:
    """The sources in one text. A repeated flag is a list of such texts."""
    tree = _tree(text)
    items: list[str | dict[str, str]] = []
    for item in (tree if isinstance(tree, list) else [tree])[: MAX_SOURCES + 1]:
        if isinstance(item, dict):
            items.append(_as_map(item))
        elif not isinstance(item, str):
            raise ValueError(_FORM)
        elif depth and isinstance(tree, list):
            items += _parse_items(item, depth - 1)
        else:
            items.append(str(v.PATH_OR_URL.parse(item)))
    return items


def _tree(text: str) -> object:
    """The list or map that the text is in JSON or YAML, or else the text, which is a path."""
    if not (text.startswith(("[", "{")) and text.rstrip().endswith(("]", "}"))):
        return text
    if os.path.exists(text):
        return text
    try:
        try:
            # YAML is no superset of JSON where escapes spell one character as two.
            return json.loads(text, parse_int=str, parse_float=str)
        except ValueError:
            return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError(_FORM) from None


def _as_map(item: Mapping[str, object]) -> dict[str, str]:
    texts = {}
    for key, value in item.items():
        if isinstance(value, list | dict):
            raise ValueError(f"sources with one value for {key}, in quotes if it has braces")
        name = _ALIASES.get(plain := key.replace("-", "_"), plain)
        if name in texts:
            raise ValueError(f"sources with one {name} each")
        if value is not None:
            texts[name] = value if isinstance(value, str) else json.dumps(value)
    if "path" not in texts:
        raise ValueError("sources that each have a path")
    return texts | {"path": str(v.PATH_OR_URL.parse(texts["path"]))}


def _weights(text: str) -> str:
    numbers = text.replace(",", " ").replace(":", " ").split()
    try:
        if [_OWN_KEYS["weight"].parse(number) for number in numbers]:
            return ",".join(numbers)
    except ValueError:
        pass
    raise ValueError("numbers above 0, such as 3,1")


SOURCES = v.Parser("PATH", _sources, nests="tree")
WEIGHTS = v.Parser("W,W", _weights, nests="list")
