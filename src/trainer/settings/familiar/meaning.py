"""What another trainer's setting means here, and the rules that say so."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from trainer.settings import values as v
from trainer.settings.declare import Declaration


class Fate(Enum):
    MAPPED = "mapped"
    AUTOMATIC = "automatic"
    NO_EQUAL = "no_equal"  # and what is trained stays the same
    DIFFERS = "differs"  # no equal, and something else is trained
    EMPTY = "empty"  # a key with no value


@dataclass(frozen=True)
class Meaning:
    """A fate, and our settings as text. Unless it is mapped, they are only the nearest."""

    fate: Fate
    note: str = ""
    values: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # for what the user does not set


@dataclass(frozen=True)
class Context:
    """What a rule may depend on besides its own value."""

    declared: Mapping[str, Declaration]
    given: Mapping[str, str]  # the text of every other setting, ours or theirs
    processes: int | None = 1  # on all nodes; None if only the launch will tell

    def is_on(self, name: str) -> bool:
        return self.given.get(name, "").lower() in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Rule:
    """How a name is read. `read` raises ValueError, as a parser does, for a value that is bad."""

    read: Callable[[str, Context], Meaning]
    sets: str = ""  # the setting of ours that it is about; with none, the name is only explained
    form: str = ""  # "switch", "list", or "map"

    def meaning(self, text: str, context: Context) -> Meaning:
        """The meaning for a command, which may lack the setting."""
        if self.sets and self.sets not in context.declared:
            if is_off(text) and self.form == "switch":
                return mapped()
            if self.sets in _OF_AN_ADAPTER:
                return no_equal("It is for a LoRA adapter, which `trainer lora` trains.")
            return no_equal("It is for another kind of training than this command's.")
        return self.read(text, context)


_OF_AN_ADAPTER = (
    *("rank", "alpha", "rslora", "dora", "lora_dropout"),
    *("target_modules", "train_modules", "quantize_base"),
)


def mapped(**values: str) -> Meaning:
    return Meaning(Fate.MAPPED, values=values)


def automatic(note: str) -> Meaning:
    return Meaning(Fate.AUTOMATIC, note)


def no_equal(note: str, **nearest: str) -> Meaning:
    return Meaning(Fate.NO_EQUAL, note, nearest)


def differs(note: str, **nearest: str) -> Meaning:
    return Meaning(Fate.DIFFERS, note, nearest)


def is_off(text: str) -> bool:
    return text.lower() in ("", "0", "0.0", "false", "no", "off", "none")


def renamed(name: str, form: str = "") -> Rule:
    """The same meaning as our setting of that name."""
    if form == "list":
        return Rule(lambda text, _: mapped(**{name: ",".join(v.split_texts(text))}), name, form)
    return Rule(lambda text, _: mapped(**{name: text}), name, form)


def switch(name: str, if_on: Meaning, if_off: Meaning | None = None) -> Rule:
    return Rule(
        lambda text, _: if_on if v.SWITCH.parse(text) else if_off or mapped(), name, "switch"
    )


def one_of(name: str, meanings: Mapping[str, Meaning], otherwise: Meaning) -> Rule:
    return Rule(lambda text, _: meanings.get(text.lower(), otherwise), name)


def always(meaning: Meaning) -> Rule:
    return Rule(lambda _text, _context: meaning)


def lacking(meaning: Meaning, *idle: str) -> Rule:
    """A feature that we lack. Turning it off, or giving an `idle` value, asks for nothing."""
    return Rule(lambda text, _: mapped() if is_off(text) or text.lower() in idle else meaning)
