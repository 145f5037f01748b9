"""A click command made from declared settings."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import click

from trainer.settings import values
from trainer.settings.declare import Declaration, Derived, Settings, flag
from trainer.settings.errors import InputError, suggest

_GROUP_ORDER = (
    "Settings",
    "Run",
    "Model",
    "Length and batches",
    "Reading files",
    "Optimizer",
    "Computing",
    "Saving and reporting",
)


def describe_default(declaration: Declaration) -> str:
    default = declaration.default
    if isinstance(default, Derived):
        return default.description
    if default is None or default == "":
        return ""
    if isinstance(default, bool):
        return "on" if default else "off"
    return f"{default:g}" if isinstance(default, float) else str(default)


class SettingsCommand(click.Command):
    """Hands its callback each flag that was given, as text: parsing is the settings' job."""

    def __init__(
        self,
        name: str,
        schema: type[Settings],
        callback: Callable[..., None],
        arguments: Sequence[click.Argument] = (),
        **described: Any,
    ) -> None:
        self.schema = schema
        self._declared = schema.declarations()
        options = [
            _option(spelling, declaration)
            for declaration in self._declared.values()
            for spelling in declaration.spellings
        ]

        def call(**given: Any) -> None:
            positional = [given.pop(str(argument.name)) for argument in arguments]
            callback(
                *positional, {key: str(text) for key, text in given.items() if text is not None}
            )

        super().__init__(name, callback=call, params=[*arguments, *options], **described)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, self._with_plain_switches(args))
        except click.NoSuchOption as error:
            known = [name for each in self.params for name in (*each.opts, *each.secondary_opts)]
            raise InputError(
                f"{error.option_name} is not a flag of `trainer {self.name}`.",
                f"{suggest(error.option_name, known)}`trainer {self.name} --help` lists them all.",
            ) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for each in self._declared.values():
            name = f"--[no-]{flag(each.name)[2:]}" if _is_switch(each) else flag(each.name)
            notes = [f"also {', '.join(map(flag, each.aliases))}"] if each.aliases else []
            if (default := describe_default(each)) not in ("", "off"):
                notes.insert(0, f"default: {default}")
            text = f"{each.help} [{'; '.join(notes)}]" if notes else each.help
            groups[each.group].append((f"{name} {each.parser.placeholder}".strip(), text))
        for group in sorted(groups, key=_GROUP_ORDER.index):
            with formatter.section(group):
                formatter.write_dl(groups[group], col_max=28)

    def _with_plain_switches(self, args: list[str]) -> list[str]:
        """nanoGPT's scripts write a switch as `--compile=False`."""
        switches = {flag(each.name) for each in self._declared.values() if _is_switch(each)}
        plain = []
        for argument in args:
            if argument.replace("_", "-") == "--no-resume":
                argument = "--resume=false"  # noqa: PLW2901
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


def _is_switch(declaration: Declaration) -> bool:
    return declaration.parser is values.SWITCH


def _option(spelling: str, declaration: Declaration) -> click.Option:
    name = flag(spelling)
    if _is_switch(declaration):
        return click.Option([f"{name}/--no-{name[2:]}", spelling], default=None)
    if declaration.parser is values.SWITCH_OR_PATH:
        return click.Option([name, spelling], is_flag=False, flag_value="true")
    return click.Option([name, spelling])
