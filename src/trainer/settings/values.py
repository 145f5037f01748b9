"""Parsers from the text of a flag, variable or YAML value to a typed setting.

Every layer hands over text, so `1e-4` or `no` means the same wherever it is written.
A parser raises ValueError with the rest of the sentence "... must be".
"""

import codecs
import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import cast

import yaml

from trainer.settings.urls import has_scheme, split_url

_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_LARGEST_INTEGER = 2**63 - 1
_TRACKERS = ("tensorboard", "wandb", "mlflow")
ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Parser:
    """How a setting's text is parsed, and what stands for its value in --help."""

    placeholder: str
    parse: Callable[[str], object]
    # What else a file may give it: a "list", with commas; a "map", as YAML; or a "tree", which is
    # either, as YAML on one line; or "texts", a list of any texts, as `split_texts` reads it. The
    # flags of the last two repeat.
    nests: str = ""
    takes_auto: bool = False
    bare: str | None = None  # what its flag means with no value, if that is allowed
    options: tuple[str, ...] = ()  # to complete, if they are too many for the placeholder


def integer(low: int = 1, high: int = _LARGEST_INTEGER) -> Parser:
    def parse(text: str) -> int:
        try:
            value = Decimal(text)
            if low <= value <= high and value == value.to_integral_value():
                return int(value)
        except InvalidOperation:
            pass
        bounds = f", {low} or more" if high == _LARGEST_INTEGER else f" from {low} to {high:,}"
        raise ValueError(f"a whole number{bounds}")

    return Parser("N", parse)


def number(*, zero: bool = True, below: float = math.inf) -> Parser:
    """A finite number that is not negative."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if 0 <= value < below and (zero or value > 0):
            return value
        upper = "" if below == math.inf else f", and below {below:g}"
        raise ValueError(f"a number{', 0 or more' if zero else ' above 0'}{upper}")

    return Parser("X", parse)


def choice(*options: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return text.lower()

    return Parser("|".join(options), parse)


def or_auto(parser: Parser) -> Parser:
    """A parser that also takes `auto`, which becomes None: the program chooses."""
    return Parser(
        parser.placeholder,
        lambda text: None if text == "auto" else parser.parse(text),
        takes_auto=True,
        options=parser.options,
    )


def text(placeholder: str) -> Parser:
    def parse(text: str) -> str:
        try:
            return text.encode().decode()
        except UnicodeError:
            raise ValueError("UTF-8 text") from None

    return Parser(placeholder, parse)


def _sha256(text: str) -> str:
    # A run's summary shows the first 12.
    if not (match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{12,64})", text.strip().lower())):
        raise ValueError("a SHA-256 in hexadecimal, or its first 12 digits or more")
    return match[1]


SHA256 = Parser("HASH", _sha256)


def split_texts(text: str) -> list[str]:
    """The items of a JSON or YAML list, just as they are, or else those between commas.

    `[A]` and `[A],[B]` are not lists: their brackets are part of the items.
    """
    if re.fullmatch(r"""\[(.*[,"'].*)?\]""", text.strip(), re.DOTALL):
        # YAML is no superset of JSON where escapes spell one character as two.
        for load in (json.loads, lambda text: yaml.load(text, yaml.BaseLoader)):
            with suppress(ValueError, yaml.YAMLError, RecursionError):
                items = load(text)
                if isinstance(items, list) and all(isinstance(item, str) for item in items):
                    return items
    return [item.strip() for item in text.split(",")]


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise ValueError("true or false")
    return _SWITCH_WORDS[text.lower()]


def _path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("a path")
    if has_scheme(text):
        raise ValueError("a path on this machine")
    return os.path.expanduser(text)


def _path_or_url(text: str) -> str:
    return text if has_scheme(text) and split_url(text) else _path(text)


def _switch_or_path(text: str) -> bool | str:
    return _SWITCH_WORDS[text.lower()] if text.lower() in _SWITCH_WORDS else _path_or_url(text)


def _duration(text: str, *, may_be_zero: bool = False) -> float:
    compact = text.lower().replace(" ", "")
    amount = r"\d+(?:\.\d+)?"
    if re.fullmatch(amount, compact):
        compact += "s"
    if re.fullmatch(f"(?:{amount}[dhms])+", compact):
        parts = re.findall(f"({amount})([dhms])", compact)
        seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)
        if (seconds or may_be_zero) and seconds < 1e9:
            return seconds
    raise ValueError(f"a time{'' if may_be_zero else ' above zero'}, such as 90s, 45m or 7h30m")


def _encoding(text: str) -> str:
    try:
        "a".encode(text)  # unlike a lookup, this refuses codecs that are not for text
    except LookupError:
        raise ValueError("a text encoding, such as utf-8, cp1252 or utf-16-le") from None
    return codecs.lookup(text).name


def _tokenizer(text: str) -> str:
    if text == "bpe" or text.startswith("bpe:"):
        size = text.removeprefix("bpe:")
        if not (size.isdecimal() and 257 <= int(size) <= 1_000_000):
            raise ValueError("bpe:N with N from 257 (the bytes and an end token) to 1000000")
    if text.lower() in ("chars", "character", "characters", "byte") and not os.path.exists(text):
        raise ValueError("char, bytes, bpe:N, a name on the hub or a folder")
    return _path_or_url(text)


def _field(text: str) -> str:
    if not text.strip() or (text.isdecimal() and int(text) == 0):
        raise ValueError("a field's name, or a column number counted from 1")
    return text


def _size(text: str) -> int:
    """Parse bytes as Docker and Kubernetes write them: 2g and 2Gi are 2GiB, and 2GB is decimal."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(ib?|b)?|b)?", text.lower().strip())
    if found:
        unit = (1000 if found[3] == "b" else 1024) ** " kmgt".index(found[2] or " ")
        if (size := int(float(found[1]) * unit)) >= 1 << 20:
            return size
    raise ValueError("a size with its unit, such as 2GiB or 1500MiB")


def _whole_if_possible(text: str) -> object:
    """Parse a number, as an int if it is whole: some readers of PEFT's config insist on one."""
    value = cast(float, number(zero=False).parse(text))
    return int(value) if value.is_integer() else value


def _modules(text: str) -> str:
    names = sorted(set(text.replace(",", " ").split()))
    if names in (["all"], ["all_linear"], [ALL_LINEAR]):
        return ALL_LINEAR
    if not names or not all(re.fullmatch(r"[\w.]+", name) for name in names):
        raise ValueError(f"{ALL_LINEAR}, or names such as q_proj,v_proj")
    return ",".join(names)


def _module_names(text: str) -> str:
    names = sorted(set(text.replace(",", " ").split()))
    if not names or not all(re.fullmatch(r"[\w.]+", name) for name in names):
        raise ValueError("names such as embed_tokens,lm_head")
    return ",".join(names)


def _trackers(text: str) -> str:
    names = sorted(set(text.lower().replace(",", " ").split()))
    if names != ["none"] and not set(names) <= set(_TRACKERS):
        raise ValueError(f"{', '.join(_TRACKERS)}, several with commas, or none")
    return ",".join(names) or "none"


def _adapter_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,99}", text):
        raise ValueError("a name of letters, digits, spaces, dots and dashes")
    return text


SIZE = Parser("SIZE", _size)
WHOLE_IF_POSSIBLE = Parser("X", _whole_if_possible)
MODULES = Parser("NAMES", _modules, nests="list")
MODULE_NAMES = Parser("NAMES", _module_names, nests="list")
TRACKERS = Parser("|".join(_TRACKERS), _trackers, nests="list")
ADAPTER_NAME = Parser("NAME", _adapter_name)
FIELD = Parser("FIELD", _field)
SWITCH = Parser("", _switch)
PATH = Parser("PATH", _path)
PATH_OR_URL = Parser("PATH", _path_or_url)
SWITCH_OR_PATH = Parser("[PATH]", _switch_or_path, bare="true")
TOLERANCE = Parser("[X]", number().parse, bare="0.01")
DURATION = Parser("TIME", _duration)
DELAY = Parser("TIME", lambda text: _duration(text, may_be_zero=True))
ENCODING = Parser("NAME", _encoding)
TOKENIZER = Parser("SPEC", _tokenizer)
