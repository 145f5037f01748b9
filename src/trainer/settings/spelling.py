"""Tell a mistyped setting from another one that only looks like it."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from trainer.errors import suggest

_LEAST_LIKENESS = 0.75


def suggest_setting(name: str, known: Iterable[str]) -> str:
    """Suggest a name only if each word is the same or mistyped: eval_steps is not max_steps."""
    return suggest(name, [other for other in known if _is_typo(_words(name), _words(other))])


def _words(name: str) -> list[str]:
    return re.findall(r"[^-_]+", name.lower())


def _is_typo(typed: list[str], meant: list[str]) -> bool:
    if "".join(typed) == "".join(meant):
        return True
    return len(typed) == len(meant) and all(map(_is_alike, typed, meant))


def _is_alike(typed: str, meant: str) -> bool:
    has_same_digits = re.findall(r"\d", typed) == re.findall(r"\d", meant)
    is_near = SequenceMatcher(None, typed, meant).ratio() >= _LEAST_LIKENESS
    return sorted(typed) == sorted(meant) or (has_same_digits and is_near)
