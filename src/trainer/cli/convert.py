"""`trainer convert`: another trainer's config as one of ours."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import click

from trainer.cli.display import write_data, write_result
from trainer.cli.options import SettingsCommand, path_argument, with_example
from trainer.errors import InputError
from trainer.settings.convert import ConvertSettings
from trainer.settings.layers import resolve


def convert_command() -> click.Command:
    return SettingsCommand(
        "convert",
        ConvertSettings,
        _convert,
        [path_argument("file", metavar="CONFIG.yaml")],
        help=with_example(
            "Convert an axolotl, LLaMA-Factory or TRL config.\n\nIt lists each key as mapped, "
            "automatic here, or without an equal, and gives the command that runs the result.",
            "trainer convert qlora.yml --out ours.yaml",
        ),
    )


def _convert(file: str, flags: Mapping[str, str]) -> None:
    from trainer.tools.convert.conversion import convert
    from trainer.tools.convert.rendering import account_lines, as_facts, as_yaml

    options = resolve("convert", ConvertSettings, flags).settings
    out = Path(options.out) if options.out and "out" in flags else None  # TRAINER_OUT is a run's
    template_file = out.parent / f"{out.stem}.chat_template.jinja" if out else None
    conversion = convert(Path(file), options, template_file)
    command = shlex.join(["trainer", conversion.pipeline, "--config", str(out or "FILE")])
    text = as_yaml(conversion, command)
    if out and template_file:
        template = {template_file: conversion.template} if conversion.template else {}
        _write_new({out: f"{text}\n", **template})
    if options.json:
        facts = {**as_facts(conversion), "command": command, "out": out and str(out), "yaml": text}
        write_data(json.dumps(facts))
    elif out:
        closing = f"Wrote {out}. To check it, add --dry-run to:\n  {command}"
        write_result("\n".join([*account_lines(conversion), "", closing]))
    else:
        write_data(text)


def _write_new(texts: Mapping[Path, str]) -> None:
    if taken := next(filter(os.path.lexists, texts), None):
        raise InputError(f"{taken} exists already.", "Choose another --out, or delete it.")
    for path, text in texts.items():
        try:
            with path.open("x", encoding="utf-8", errors="replace", newline="") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
