"""Flags as the users of TRL write them: `--bf16 True`, `--lora_target_modules q_proj v_proj`."""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

import click

from trainer.settings.declare import flag
from trainer.settings.familiar.accepted import SHARED_SWITCHES
from trainer.settings.familiar.meaning import Rule

_SWITCH_WORDS = ("true", "false", "yes", "no", "1", "0", "auto")


def hidden_option(name: str) -> click.Option:
    return click.Option([flag(name), name], multiple=True, hidden=True)


def with_joined_values(
    args: Sequence[str], rules: Mapping[str, Rule], takes_value: Collection[str]
) -> list[str]:
    """Rewrite each familiar flag as --name=value. `takes_value` are the command's own that do."""
    joined, rest = [], list(args)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name = word[2:].replace("-", "_") if word.startswith("--") else ""
        following = list(takewhile(lambda later: not later.startswith("--"), rest))
        if name in takes_value:
            joined += [word, *rest[:1]]
            del rest[:1]
        elif name in SHARED_SWITCHES and following and following[0].lower() in ("true", "false"):
            joined.append(f"{word}={rest.pop(0)}")
        elif name in rules and (taken := _value_words(rules[name], following)) is not None:
            joined.append(f"{word}={','.join(taken) if taken else 'true'}")
            del rest[: len(taken)]
        elif name.startswith("no_") and name[3:] in rules and name not in rules:
            is_switch = rules[name[3:]].form == "switch" or not rules[name[3:]].sets
            joined.append(f"{flag(name[3:])}=false" if is_switch else word)
        else:
            joined.append(word)
    return joined + rest


def _value_words(rule: Rule, following: list[str]) -> list[str] | None:
    """The words that are a flag's value, or None if it needs one and has none."""
    if rule.form == "switch":
        return [word for word in following[:1] if word.lower() in _SWITCH_WORDS]
    if not rule.sets:
        return following[:1]
    return (following if rule.form == "list" else following[:1]) or None
