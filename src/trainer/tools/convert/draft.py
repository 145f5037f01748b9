"""A conversion in the making: the keys that are left, our settings, and the account of each key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainer.errors import InputError
from trainer.pipelines.pipeline import Pipeline
from trainer.settings.familiar.meaning import Fate, Meaning, differs
from trainer.settings.urls import without_secrets
from trainer.settings.values import PATH_OR_URL
from trainer.tools.convert.reading import Value

UNKNOWN = differs("Not known here, so it is left out. Check whether it matters to you.")


class Keys:
    """A map of their file. Each key is taken once, with its meaning, into the shared account."""

    def __init__(self, tree: Value, account: dict[str, Meaning], prefix: str = "") -> None:
        if not isinstance(tree, dict):
            raise InputError(f"{prefix.rstrip('.')} must hold keys and their values.")
        self.left, self.prefix, self._account = dict(tree), prefix, account
        for key in [key for key, value in tree.items() if value in (None, "", [], {})]:
            self.take(key, Meaning(Fate.EMPTY))

    def text(self, key: str, default: str = "") -> str:
        if not isinstance(value := self.left.get(key, default), str):
            raise InputError(f"{self.prefix}{key} takes one value.")
        return value

    def word(self, key: str, default: str = "") -> str:
        """A value that is one of a few choices, in any case."""
        return self.text(key, default).lower()

    def take(self, key: str, meaning: Meaning) -> None:
        if key in self.left:
            del self.left[key]
            self._account[self.prefix + key] = meaning

    def take_rest(self, known: Mapping[str, Meaning]) -> None:
        for key in list(self.left):
            self.take(key, known.get(key, UNKNOWN))

    def inside(self, key: str) -> "Keys":
        """The map at a key, whose own keys are then accounted for in its place."""
        return Keys(self.left.pop(key, {}), self._account, f"{self.prefix}{key}.")

    def each(self, key: str) -> list["Keys"]:
        """Likewise for a list of maps."""
        items = self.left.pop(key, [])
        if not isinstance(items, list):
            raise InputError(f"{self.prefix}{key} must be a list.")
        names = (f"{self.prefix}{key}[{index}]." for index in range(len(items)))
        return [Keys(item, self._account, name) for item, name in zip(items, names, strict=True)]


@dataclass
class Draft:
    keys: Keys
    account: dict[str, Meaning]
    pipeline: Pipeline
    method: str
    has_adapter: bool
    defaults: dict[str, str] = field(default_factory=dict)  # theirs, under their names
    our_defaults: dict[str, str] = field(default_factory=dict)  # theirs, under our names
    sources: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # data and val_data
    warnings: list[str] = field(default_factory=list)  # differences that belong to no key
    template: str = ""  # a chat template that the file holds

    def add_source(self, setting: str, source: dict[str, str]) -> None:
        try:
            PATH_OR_URL.parse(source["path"])
        except ValueError as error:
            shown = without_secrets(source["path"])[:80]
            raise InputError(
                f"a data set must be {error}, not {shown!r}.", "Download it, and name the file."
            ) from None
        self.sources.setdefault(setting, []).append(source)


def into(setting: str) -> Meaning:
    """The meaning of a key that becomes a part of a setting."""
    return Meaning(Fate.MAPPED, f"in {setting}")


def noted(meaning: Meaning, note: str) -> Meaning:
    """The same settings, as only the nearest."""
    return replace(meaning, fate=Fate.DIFFERS, note=note)


def as_text(value: Value) -> str:
    """A value as a rule takes it."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)
