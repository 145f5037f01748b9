"""A click command made from declared settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import click

from trainer.cli.completion import completer, paths
from trainer.cli.familiar_flags import hidden_option, with_joined_values
from trainer.errors import InputError
from trainer.settings import files, values
from trainer.settings.declare import Declaration, Derived, Settings, flag
from trainer.settings.familiar.meaning import Rule
from trainer.settings.familiar.translation import RULES, accepted_by, takes_familiar_names
from trainer.settings.spelling import suggest_setting

ONE_FLAG_EACH = "For several sources, repeat the flag: --data a --data b. Or give their folder."
FROM_THE_DATA = "chosen from the data"
_REPEATED = "trainer.repeated"
_GROUP_ORDER = (
    "Settings",
    "Run",
    "Where the inputs are now",
    "Model",
    "Preference loss",
    "Rewards and sampling",
    "LoRA adapter",
    "Segments",
    "Length and batches",
    "Generated answers",
    "Reading files",
    "Optimizer",
    "Your own model",
    "Hardware and memory",
    "Distributed training",
    "Checkpoints and logging",
)


def grouped(schema: type[Settings]) -> dict[str, list[Declaration]]:
    """A command's settings by their heading in --help, in the order shown there."""
    declared = schema.declarations().values()
    groups = sorted({setting.group for setting in declared}, key=_GROUP_ORDER.index)
    return {group: [setting for setting in declared if setting.group == group] for group in groups}


def describe_flag(declaration: Declaration) -> str:
    if _is_switch(declaration):
        return f"--[no-]{flag(declaration.shown_name)[2:]}"
    return f"{flag(declaration.shown_name)} {declaration.parser.placeholder}"


def describe_default(declaration: Declaration) -> str:
    default = declaration.default
    if isinstance(default, Derived):
        return default.description
    if default is None or default == "":
        return ""
    if isinstance(default, bool):
        return "on" if default else "off"
    unit = "s" if declaration.parser.placeholder == "TIME" else ""
    return f"{default:g}{unit}" if isinstance(default, float) else str(default)


class SettingsCommand(click.Command):
    """A command whose callback gets each given flag as text: parsing is the settings' job."""

    def __init__(
        self,
        name: str,
        schema: type[Settings],
        callback: Callable[..., None],
        arguments: Sequence[click.Argument] = (),
        most_used: Sequence[str] = (),
        **described: Any,
    ) -> None:
        self.schema = schema
        self._most_used = most_used
        self._declared = schema.declarations()
        self._explained: list[click.Option] = []  # those given, which `resolve` then explains

        def call(**given: Any) -> None:
            positional = [given.pop(str(argument.name)) for argument in arguments]
            callback(*positional, self._texts(given))

        super().__init__(name, callback=call, params=list(arguments), **described)

    @cached_property
    def options(self) -> list[click.Option]:
        """Made when first needed: a launch uses one command, and each has dozens."""
        own = [
            _option(str(self.name), spelling, declaration)
            for declaration in self._declared.values()
            for spelling in declaration.spellings
        ]
        return [*own, *map(hidden_option, accepted_by(self._declared))]

    @cached_property
    def _familiar(self) -> dict[str, Rule]:
        """The names of other trainers that this command takes, or explains."""
        names = RULES.keys() - self.schema.spellings()
        return {name: RULES[name] for name in names if takes_familiar_names(self._declared)}

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*self.options, *self._explained, *super().get_params(ctx)]

    def _texts(self, given: Mapping[str, bool | tuple[str, ...] | None]) -> dict[str, str]:
        """The text of each flag that was given. A repeated --data is a list, in JSON."""
        declared = self._declared.values()
        lists = {key for own in declared if own.parser.nests == "tree" for key in own.spellings}
        joined = {key for own in declared if own.parser.nests == "texts" for key in own.spellings}
        joined |= {key for key, rule in self._familiar.items() if rule.form == "list"}
        texts = {}
        for key, repeats in given.items():
            if isinstance(repeats, bool):
                texts[key] = str(repeats)
            elif repeats and key in joined and len(repeats) > 1:
                texts[key] = json.dumps([t for text in repeats for t in values.split_texts(text)])
            elif repeats and key in lists and len(repeats) > 1:
                texts[key] = json.dumps(repeats, ensure_ascii=False)
            elif repeats:
                texts[key] = repeats[-1]
                if len(set(repeats)) > 1:
                    click.get_current_context().meta.setdefault(_REPEATED, []).append(flag(key))
        return texts

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if self._familiar:
            takes_value = {
                name
                for own in self._declared.values()
                for name in own.spellings
                if not (_is_switch(own) or own.parser.bare)
            }
            args = with_joined_values(args, self._familiar, takes_value)
            typed = {word.partition("=")[0].replace("_", "-") for word in args}
            explained = sorted(self._familiar.keys() - accepted_by(self._declared).keys())
            self._explained = [hidden_option(name) for name in explained if flag(name) in typed]
        try:
            return super().parse_args(ctx, self._with_plain_switches(args))
        except click.NoSuchOption as error:
            known = [
                name for param in self.options for name in (*param.opts, *param.secondary_opts)
            ]
            hint = suggest_setting(error.option_name, known)
            raise InputError(
                f"{error.option_name} is not a flag of `trainer {self.name}`.",
                f"{hint}`trainer {self.name} --help` lists them all.",
            ) from None
        except click.UsageError as error:
            if "extra argument" in error.message and _has_bare_second_source(args):
                raise InputError(f"{error.message}.", ONE_FLAG_EACH) from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {"Most used": [self._declared[name] for name in self._most_used]}
        for group, settings in grouped(self.schema).items():
            groups[group] = [setting for setting in settings if setting.name not in self._most_used]
        preset = self._default_preset()
        for group, settings in groups.items():
            rows = []
            for setting in settings:
                notes = _notes(setting, preset)
                if notes and group == "Most used":  # a line of their own is easier to skim
                    rows += [(describe_flag(setting), setting.help), ("", notes)]
                else:
                    rows.append((describe_flag(setting), f"{setting.help} {notes}".rstrip()))
            if rows:
                with formatter.section(group):
                    formatter.write_dl(rows, col_max=28)

    def _default_preset(self) -> dict[str, str]:
        """The default preset's values, which a user gets in place of the declared defaults."""
        name = self._declared["preset"].default if "preset" in self._declared else None
        entries = files.read_entries(files.presets(str(self.name))[str(name)]) if name else []
        from_data = dict.fromkeys(getattr(self.schema, "CHOSEN_FROM_DATA", ()), FROM_THE_DATA)
        return {entry.name: entry.text for entry in entries} | from_data

    def _with_plain_switches(self, args: list[str]) -> list[str]:
        """Rewrite `--compile=False`, as nanoGPT's scripts have it, to `--no-compile`."""
        declared = filter(_is_switch, self._declared.values())
        switches = {flag(name) for setting in declared for name in setting.spellings}
        plain = []
        for argument in args:
            if argument.replace("_", "-") in ("--no-resume", "--no-extend"):
                argument = f"--{argument[len('--no-') :]}=false"  # noqa: PLW2901
            name, has_value, text = argument.partition("=")
            name = name.replace("_", "-")
            if not (has_value and name in switches):
                plain.append(argument)
                continue
            try:
                plain.append(name if values.SWITCH.parse(text) else f"--no-{name[2:]}")
            except ValueError as error:
                raise InputError(f"{name} must be {error}, not {text!r}.") from None
        return plain


def repeated_flags() -> list[str]:
    """A warning for each flag that takes one value and was given several."""
    return [
        f"{name} is given more than once, and only the last counts."
        for name in click.get_current_context().meta.pop(_REPEATED, [])
    ]


def _has_bare_second_source(args: Sequence[str]) -> bool:
    """Whether the arguments have `--data a b`, as a shell makes of `--data *.txt`."""
    words = [part for word in args for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    return any(
        name.replace("_", "-") in ("--data", "--val-data") and not second.startswith("-")
        for name, second in zip(words, words[2:], strict=False)
    )


def _notes(declaration: Declaration, preset: Mapping[str, str]) -> str:
    """A setting's default and aliases, in brackets."""
    default = preset.get(declaration.name) or describe_default(declaration)
    aliases = ", ".join(map(flag, declaration.spellings[1:]))
    notes = [f"default: {default}"] if default not in ("", "off") else []
    notes += [f"also {aliases}"] if aliases else []
    return f"[{'; '.join(notes)}]" if notes else ""


def _is_switch(declaration: Declaration) -> bool:
    return declaration.parser is values.SWITCH


def _option(command: str, spelling: str, declaration: Declaration) -> click.Option:
    name = flag(spelling)
    shared: dict[str, Any] = {
        "help": declaration.help,
        "hidden": spelling != declaration.shown_name,  # a shell offers no alias
        "shell_complete": completer(command, declaration),
    }
    if _is_switch(declaration):
        return click.Option([f"{name}/--no-{name[2:]}", spelling], default=None, **shared)
    shared["multiple"] = True
    if bare := declaration.parser.bare:
        return click.Option([name, spelling], is_flag=False, flag_value=bare, **shared)
    return click.Option([name, spelling], **shared)


def with_example(help: str, example: str) -> str:
    return f"{help}\n\n\b\nExample: {example}"


def path_argument(name: str, **options: Any) -> click.Argument:
    return click.Argument([name], shell_complete=paths, **options)
