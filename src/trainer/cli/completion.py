"""What a shell offers for a flag's value."""

import os
from collections.abc import Callable
from pathlib import Path

import click
from click.shell_completion import CompletionItem, split_arg_string

from trainer.settings import files
from trainer.settings.declare import Declaration

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]
_PATH_PLACEHOLDERS = ("PATH", "[PATH]", "SPEC", "FILE:NAME")


def paths(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def among(names: Callable[[], list[str] | dict[str, Path]]) -> Completer:
    """A completer that offers those of the names that begin with what was typed."""
    return lambda _, __, typed: [
        CompletionItem(_flag_in_word() + name) for name in names() if name.startswith(typed)
    ]


def _flag_in_word() -> str:
    """The `--preset=` of `--preset=cp` under zsh, which replaces the whole word; else nothing."""
    if os.environ.get("_TRAINER_COMPLETE") != "zsh_complete":
        return ""
    words = split_arg_string(os.environ["COMP_WORDS"])[int(os.environ["COMP_CWORD"]) :]
    return "".join(words[0].rpartition("=")[:2]) if words else ""


def completer(command: str, declaration: Declaration) -> Completer | None:
    placeholder = declaration.parser.placeholder
    if declaration.name == "preset":
        return among(lambda: files.presets(command))
    if declaration.name == "hardware":
        return among(files.hardware_profiles)
    if options := declaration.parser.options:
        return among(lambda: [*options])
    if "|" in placeholder:
        return among(lambda: placeholder.split("|"))
    return paths if placeholder in _PATH_PLACEHOLDERS else None
