"""Turn the familiar names among flags and in a config into our own settings."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trainer.errors import InputError
from trainer.settings.declare import Declaration, flag
from trainer.settings.familiar.accepted import ACCEPTED, WIDER_THERE
from trainer.settings.familiar.explained import EXPLAINED, ONLY_CONVERTED
from trainer.settings.familiar.meaning import Context, Fate, Meaning, Rule
from trainer.settings.familiar.projects import project_of
from trainer.settings.files import Entry
from trainer.settings.spelling import suggest_setting
from trainer.settings.urls import without_secrets

RULES = EXPLAINED | ACCEPTED
LORA_METHODS = ("lora", "qlora")  # as values of axolotl's `adapter`
_MOST_LISTED = 100
_VERDICTS = {
    Fate.AUTOMATIC: "is not needed",
    Fate.NO_EQUAL: "has no equal here",
    Fate.DIFFERS: "has no equal here",
}


@dataclass
class Translation:
    """One layer's other names as our settings, and what is wrong with those that are none."""

    entries: list[Entry] = field(default_factory=list)
    defaults: list[Entry] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def takes_familiar_names(declared: Mapping[str, Declaration]) -> bool:
    """Whether the settings are a pipeline's."""
    return "grad_accum" in declared


def accepted_by(declared: Mapping[str, Declaration]) -> dict[str, Rule]:
    """The familiar names that set something of a command, and are not its own."""
    own = {name for setting in declared.values() for name in setting.spellings}
    if not takes_familiar_names(declared):
        return {}
    return {
        name: rule for name, rule in ACCEPTED.items() if rule.sets in declared and name not in own
    }


def has_their_value(entry: Entry, declared: Mapping[str, Declaration]) -> bool:
    """Whether a name that we share has a value that only they take, as in max_steps: -1."""
    if entry.name in WIDER_THERE and WIDER_THERE[entry.name].sets in declared:
        if entry.name == "optimizer":
            return entry.text.startswith(("adamw_", "paged_adamw"))
        with suppress(ValueError):
            return entry.text == "-1" if entry.name == "max_steps" else 0 < float(entry.text) < 1
    return False


def translate(entries: Sequence[Entry], context: Context) -> Translation:
    """Translate entries whose names, or values, are not the command's own."""
    result = Translation()
    for entry in entries:
        if entry.name in RULES and not takes_familiar_names(context.declared):
            # A tool takes from its pipeline's config what it has a use for.
            with suppress(InputError):
                meaning = _meaning(entry, context)
                used = {n: text for n, text in meaning.values.items() if n in context.declared}
                result.entries += _entries(used, entry) if meaning.fate is Fate.MAPPED else []
            continue
        try:
            meaning = _meaning(entry, context)
        except InputError as error:
            result.problems.append(str(error))
            continue
        if meaning.fate is Fate.MAPPED:
            result.entries += _entries(meaning.values, entry)
            result.defaults += _entries(meaning.defaults, entry)
        else:
            result.problems.append(_explained(entry, meaning))
    return result


def misread_keys(config: Mapping[str, Entry], context: Context, has_other_names: bool) -> list[str]:
    """The keys of ours that a file seems to use in axolotl's sense."""
    if not takes_familiar_names(context.declared):
        return []
    problems, data = [], context.given.get("data", "")
    is_one_source = os.path.isfile(data) or data.startswith("hf:")
    adapter = config.get("adapter")
    if adapter and adapter.text in LORA_METHODS and (has_other_names or is_one_source):
        problems.append(
            f"{adapter.where} names one of several adapters here, and not a method.\nLeave it out: "
            "`trainer lora` trains LoRA, and with `quantize_base: nf4` QLoRA. For an adapter of "
            "that name, pass --adapter."
        )
    if has_other_names and "base_model" in config and "model" not in {*config, *context.given}:
        where = config["base_model"].where
        problems.append(f"{where} is the base of an adapter in `model` here.\nWrite `model`.")
    return problems


def refusal(problems: Sequence[str], keys: Sequence[str] = ()) -> InputError:
    """One error for all the problems. `keys` are those of the config, if they are about it."""
    lines = list(problems)
    if len(problems) > 1:
        lines = [problem.replace("\n", " ") for problem in problems[:_MOST_LISTED]]
        lines += [f"And {len(problems) - _MOST_LISTED:,} more."] if problems[_MOST_LISTED:] else []
    if project := project_of(keys):
        remedy = f"This looks like a file for {project}. `trainer convert FILE` turns it into ours."
    else:
        remedy = "--help lists the settings."
    return InputError("\n".join(lines), remedy)


def not_a_setting(entry: Entry, declared: Mapping[str, Declaration], *, familiar: bool) -> str:
    """What to say of an unknown name. `familiar` is whether those names are taken there."""
    known = [name for setting in declared.values() for name in setting.spellings]
    accepted = accepted_by(declared)
    if entry.name in accepted:
        hint = f"Here it is called {declared[accepted[entry.name].sets].shown_name}."
    elif entry.nests == "map":
        hint = "Write settings in no groups."
    else:
        hint = suggest_setting(entry.name, [*known, *(accepted if familiar else ())])
    return f"{entry.where} is not a setting.\n{hint}".strip()


def _meaning(entry: Entry, context: Context) -> Meaning:
    if not (rule := RULES.get(entry.name) or WIDER_THERE.get(entry.name)):
        raise InputError(not_a_setting(entry, context.declared, familiar=True))
    if rule.sets and entry.nests not in ("", rule.form):
        raise InputError(f"{entry.where} takes one value, not a {entry.nests}.")
    try:
        return rule.meaning(entry.text if entry.nests in ("", "list") else entry.tree, context)
    except ValueError as error:
        shown = without_secrets(entry.text)[:80]
        raise InputError(f"{entry.where} must be {error}, not {shown!r}.") from None


def _entries(values: Mapping[str, str], origin: Entry) -> list[Entry]:
    return [Entry(name, text, origin.where, written=origin.name) for name, text in values.items()]


def _explained(entry: Entry, meaning: Meaning) -> str:
    form = "{} {}" if (is_flag := entry.where.startswith("--")) else "`{}: {}`"
    nearest = [form.format(flag(n) if is_flag else n, text) for n, text in meaning.values.items()]
    advice = f"The nearest is {' '.join(nearest)}." if nearest else ""
    if meaning.fate is Fate.AUTOMATIC:
        advice = "Leave it out."
    is_converted = entry.name in ONLY_CONVERTED.split()
    verdict = "is not a setting here" if is_converted else _VERDICTS[meaning.fate]
    return f"{entry.where} {verdict}.\n{meaning.note} {advice}".strip()
