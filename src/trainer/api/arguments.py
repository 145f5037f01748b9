"""A call's keywords as a command's flags."""

import json
import linecache
import numbers
import os
import re
from collections.abc import Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainer.api.functions import FILE_NAME, function_spec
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
_TRL_KEYWORDS = {"train_dataset": "data", "eval_dataset": "val_data"}
# Those of TRL's trainers and of transformers' generate that take what no flag can.
_INSTEAD = {
    "args": "Give the config's fields as keywords.",
    "peft_config": 'Train "lora", with keywords such as lora_r and target_modules.',
    "callbacks": "Give on_step.",
    "compute_metrics": "Give metric.",
    "formatting_func": "Give prompt_template and response_template, or rows that are formatted.",
    "processing_class": "The tokenizer is the model's own.",
    "data_collator": "Padding, packing and masks are automatic.",
    "do_sample": "temperature=0 is greedy decoding.",
}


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
        for name in given.keys() & _INSTEAD.keys():
            raise InputError(f"{name} is no keyword here.", _INSTEAD[name])
        for theirs, ours in _TRL_KEYWORDS.items():
            if theirs in given and given.setdefault(ours, own := given.pop(theirs)) is not own:
                raise InputError(f"{theirs} and {ours} are the same setting.", "Keep one of them.")
        flags = [f"{flag(name)}={self._text(name, value)}" for name, value in given.items()]
        self.words = [words[0], *flags, *words[1:]]

    def in_callers_words(self, message: str) -> str:
        """The message with a keyword's or a function's name for each file that stands for it."""
        message = re.sub(r"at (\S+\.py), line (\d+)", self._quoted_line, message)
        for path, name in self._written.items():
            message = message.replace(path, name)
        return message

    def _quoted_line(self, found: re.Match[str]) -> str:
        """A written function's line numbers are not the caller's, but its text is."""
        if not any(spec.startswith(f"{found[1]}:") for spec in self._written):
            return found[0]
        return f"at `{linecache.getline(found[1], int(found[2])).strip()}`"

    def _text(self, name: str, value: Any) -> str:
        parser = self._parsers.get(name)
        is_several = isinstance(value, list | tuple)
        if parser is SOURCES:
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
        if isinstance(item, str) and "\n" in item:
            raise InputError(f"A text in {name} is a path.", 'Give rows such as {"text": ...}.')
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
        spec = function_spec(item, unnamed)
        place, _, own = spec.rpartition(":")
        self._written |= {spec: own} if Path(place).name == FILE_NAME else {}
        return spec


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
