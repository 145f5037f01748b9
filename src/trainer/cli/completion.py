"""What a shell offers for a flag's value."""

from collections.abc import Callable
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from trainer.settings import files
from trainer.settings.declare import Declaration

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]
_OF_PATHS = ("PATH", "[PATH]", "SPEC", "FILE:NAME")


def paths(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def among(names: Callable[[], list[str] | dict[str, Path]]) -> Completer:
    return lambda _, __, typed: [CompletionItem(each) for each in names() if each.startswith(typed)]


def completer(command: str, declaration: Declaration) -> Completer | None:
    placeholder = declaration.parser.placeholder
    if declaration.name == "preset":
        return among(lambda: files.presets(command))
    if declaration.name == "hardware":
        return among(files.hardware_profiles)
    if "|" in placeholder:
        return among(lambda: placeholder.split("|"))
    return paths if placeholder in _OF_PATHS else None
