"""A conversion as our YAML, with its command and the account of each key in comments."""

import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from trainer.settings.familiar.meaning import Fate, Meaning
from trainer.tools.convert.conversion import Conversion, Setting
from trainer.units import printable

_HEADINGS = {
    Fate.DIFFERS: "No equal here, so this run may train something else",
    Fate.NO_EQUAL: "No equal here, with no effect on the recipe",
    Fate.AUTOMATIC: "Automatic here",
    Fate.MAPPED: "Mapped",
    Fate.EMPTY: "Empty in the file",
}


class _Dumper(yaml.SafeDumper):
    """Quotes only what would be read as no value, since our settings are all read as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }


def as_yaml(conversion: Conversion, command: str) -> str:
    settings = conversion.settings
    given = {name: value for name, value in settings.items() if name not in conversion.defaults}
    defaults = {name: value for name, value in settings.items() if name in conversion.defaults}
    parts = [
        _comments([f"Converted from {conversion.project}. To run it:", f"  {command}"]),
        _dumped(given),
        _comments([f"What {conversion.project} does when its file does not say:"])
        + _dumped(defaults),
        _comments(account_lines(conversion)),
    ]
    return "\n".join(parts).rstrip("\n")


def account_lines(conversion: Conversion) -> list[str]:
    lines = []
    for fate, heading in _HEADINGS.items():
        by_words: dict[str, list[str]] = {}
        for key, meaning in conversion.account.items():
            if meaning.fate is fate:
                by_words.setdefault(_in_words(meaning), []).append(key)
        items = [", ".join(keys) + words for words, keys in by_words.items()]
        lines += _section(heading, items)
        lines += _section("Check too", conversion.warnings) if fate is Fate.DIFFERS else []
    return lines[:-1]


def as_facts(conversion: Conversion) -> dict[str, Any]:
    keys = [
        {"key": key, "fate": own.fate.value, "settings": dict(own.values), "note": own.note}
        for key, own in conversion.account.items()
    ]
    return {
        "project": conversion.project,
        "pipeline": conversion.pipeline,
        "settings": conversion.settings,
        "their_defaults": conversion.defaults,
        "keys": keys,
        "warnings": conversion.warnings,
    }


def _in_words(meaning: Meaning) -> str:
    if meaning.fate is Fate.MAPPED:
        names = ", ".join(meaning.values or meaning.defaults)
        if names:
            return f" -> {names}"
        return f": {meaning.note or 'as the settings here already have it'}"
    nearest = ", ".join(f"{name}: {text}" for name, text in meaning.values.items())
    return (f": {meaning.note}" if meaning.note else "") + (f" ({nearest})" if nearest else "")


def _section(heading: str, items: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(96, "  ", "      ", break_on_hyphens=False)
    lines = [line for item in items for line in wrapper.wrap(printable(item))]
    return [f"{heading}:", *lines, ""] if lines else []


def _dumped(settings: Mapping[str, Setting]) -> str:
    plain = {
        name: [source if len(source) > 1 else source["path"] for source in value]
        if isinstance(value, list)
        else value
        for name, value in settings.items()
    }
    # Escapes keep every character as it is, whatever a terminal or an editor would do to it.
    is_plain = str(plain).isprintable() and "\\" not in str(plain)
    text = yaml.dump(
        plain, None, _Dumper, sort_keys=False, width=sys.maxsize, allow_unicode=is_plain
    )
    return str(text) if plain else ""


def _comments(lines: Iterable[str]) -> str:
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)
