"""The settings of `trainer sweep`, and the runs that they stand for."""

import csv
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings.declare import Declaration, Kind, Settings, flag, setting
from trainer.settings.familiar.meaning import Context
from trainer.settings.familiar.translation import RULES, accepted_by
from trainer.settings.spelling import suggest_setting

MOST_RUNS = 1000
_FORM = "NAME=A,B,C, such as learning_rate=1e-4,3e-4"
_PLAIN_VALUE = re.compile(r"[a-z0-9_.-]{1,32}")
_KEPT_CHARACTERS = 24
_MOST_NAME_BYTES = 200  # with room for the suffix of an export, which is named after its folder


def _variations(text: str) -> list[str]:
    try:
        items = list(map(str, json.loads(text))) if text.startswith("[") else [text]
    except (ValueError, RecursionError):
        raise ValueError(_FORM) from None
    if not all(re.fullmatch(r"[\w-]+=.+", item) for item in items):
        raise ValueError(_FORM)
    return items


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    vary: list[str] | None = setting(
        None,
        v.Parser("NAME=A,B", _variations, nests="tree"),
        Kind.FREE,
        "A setting and its values. It may repeat, and each combination is a run. Put double "
        "quotes around a value that holds a comma.",
    )

    def check(self) -> None:
        if not self.vary:
            raise InputError("A sweep needs --vary.", f"Give it as {_FORM}.")

    def combinations(
        self, schema: type[Settings], flags: Mapping[str, str]
    ) -> dict[str, dict[str, str]]:
        """The varied flags of each run, by the name of its folder. `flags` are those of all."""
        declared = {key: own for own in schema.declarations().values() for key in own.spellings}
        familiar = accepted_by(schema.declarations())
        axes: dict[str, dict[str, str]] = {}
        for item in self.vary or ():
            typed, _, texts = item.partition("=")
            name = typed.lstrip("-").replace("-", "_")
            cells = next(csv.reader([texts], skipinitialspace=True))
            if name not in declared and name not in familiar:
                hint = suggest_setting(name, [*declared, *familiar])
                if name in RULES and not RULES[name].sets:
                    hint = RULES[name].meaning("true", Context(declared, {})).note
                raise InputError(f"--vary: {typed} is not a setting.", hint)
            own = declared[familiar[name].sets if name in familiar else name]
            key, spellings = (name, (name,)) if name in familiar else (own.name, own.spellings)
            if own.name == "out":
                raise InputError("--vary: each run gets a folder of its own under --out.")
            if key in axes or flags.keys() & spellings:
                raise InputError(
                    f"{flag(name)} is varied, and given once more.", "Keep one --vary for it."
                )
            axes[key] = {
                _familiar_label(name, text) if name in familiar else _label(own, text): text
                for text in cells
            }
        if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
            raise InputError(f"--vary makes {count:,} runs, and the limit is {MOST_RUNS:,}.")
        return {
            _folder([label for label, _ in chosen]): dict(
                zip(axes, (text for _, text in chosen), strict=True)
            )
            for chosen in itertools.product(*(axis.items() for axis in axes.values()))
        }


def _label(declared: Declaration, text: str) -> str:
    """NAME=VALUE as part of a folder's name, which is the same however the value is spelt."""
    try:
        value = declared.parser.parse(text)
    except ValueError as error:
        raise InputError(f"--vary {declared.shown_name} must be {error}, not {text!r}.") from None
    plain = value if isinstance(value, str) else "auto" if value is None else json.dumps(value)
    return f"{declared.name}={plain if _PLAIN_VALUE.fullmatch(plain) else _shortened(plain)}"


def _familiar_label(name: str, text: str) -> str:
    """The label of a familiar name, whose value is checked with the run's other settings."""
    return f"{name}={text if _PLAIN_VALUE.fullmatch(text) else _shortened(text)}"


def _folder(labels: list[str]) -> str:
    # Not with commas, at which llama.cpp cuts the path of an adapter.
    name = "+".join(sorted(labels))
    return name if len(name) <= _MOST_NAME_BYTES else _shortened(name)


def _shortened(text: str) -> str:
    """The end of the text in characters that are safe in any path, and a hash of all of it."""
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', text)[-_KEPT_CHARACTERS:].strip('-.')}-{digest[:8]}"
