"""A call's keywords as a command's flags."""

import json
import numbers
import os
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

from trainer.api.functions import function_spec
from trainer.api.tables import is_table, table_path
from trainer.errors import InputError
from trainer.settings.declare import Settings, flag
from trainer.settings.scoring import METRICS
from trainer.settings.sources import SOURCES

# These choose what a command does or prints, which the function that is called has settled.
_NOT_KEYWORDS = (
    *("help", "json", "log_format", "dry_run", "eval_only", "prompt", "chat"),
    *("list", "all", "pagefile_info"),
)


class Arguments:
    """The words of a command. Tables and functions are written to files, which those name."""

    def __init__(self, words: list[str], schema: type[Settings], keywords: Mapping[str, Any]):
        self._parsers = {
            spelling: declared.parser
            for declared in schema.declarations().values()
            for spelling in declared.spellings
        }
        self._written: dict[str, str] = {}  # what the caller knows each file as
        self.has_functions = False
        if refused := [name for name in keywords if name in _NOT_KEYWORDS]:
            raise InputError(f"{refused[0]} is for the command line, and is no keyword here.")
        given = {name: value for name, value in keywords.items() if value is not None}
        flags = [f"{flag(name)}={self._text(name, value)}" for name, value in given.items()]
        self.words = [words[0], *flags, *words[1:]]

    def in_callers_words(self, message: str) -> str:
        for path, name in self._written.items():
            message = message.replace(path, name)
        return message

    def _text(self, name: str, value: Any) -> str:
        parser = self._parsers.get(name)
        is_several = isinstance(value, list | tuple)
        if parser is SOURCES or name in ("train_dataset", "eval_dataset"):
            items = [value] if is_table(value) or not is_several else value
            return json.dumps([self._source(name, item) for item in items])
        if parser is METRICS:
            items = value if is_several else [value]
            return json.dumps([self._scorer(name, own, items) for own in items])
        if isinstance(value, Mapping):
            return json.dumps(value, default=lambda own: _plain(name, own))
        if is_several or isinstance(value, set | frozenset):
            texts = [_plain(name, item) for item in (value if is_several else sorted(value))]
            return json.dumps(texts) if parser and parser.nests == "texts" else ",".join(texts)
        return _plain(name, value)

    def _source(self, name: str, item: Any) -> str | dict[str, str]:
        if is_table(item):
            self._written[path := str(table_path(name, item))] = name
            return path
        if not isinstance(item, Mapping):
            return _plain(name, item)
        return {
            key: str(self._source(name, own)) if key == "path" else _plain(name, own)
            for key, own in item.items()
            if own is not None
        }

    def _scorer(self, name: str, item: Any, among: Collection[Any]) -> str:
        if not callable(item):
            return _plain(name, item)
        self.has_functions = True
        number = [*among].index(item) + 1
        unnamed = name.partition("_")[0] + (f"_{number}" if len(among) > 1 else "")
        return function_spec(item, unnamed)


def _plain(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}"
    if isinstance(value, numbers.Number) or type(value).__name__ == "bool":  # numpy's too
        return str(value)
    raise InputError(
        f"{name} cannot be a {type(value).__name__}.",
        "A setting is a number, a text, a path or a list of those. Give a model by its name or "
        "its folder.",
    )
