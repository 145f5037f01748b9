"""Pick the command, and turn its outcome into an exit status."""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from trainer import __version__
from trainer.cli.commands import Commands
from trainer.cli.output import Output
from trainer.cli.termination import conclude
from trainer.errors import InputError, Stopped, choices
from trainer.host.faults import explain_fault
from trainer.host.signals import StopRequest
from trainer.pipelines.registry import PIPELINES

# All of the text follows the commands, which fill the first screen.
_EPILOG = """Train language models reproducibly. Stop a run, kill it or move it, give the same
command again, and get the same weights. Try: trainer gpt --preset demo

Exit status: 0 finished, 1 failed, 2 bad settings or input, 75 stopped with work saved.

\b
Completion, also for zsh and fish:
  eval "$(_TRAINER_COMPLETE=bash_source trainer)"
"""

# Changes the commands or their output before one runs, for the Python API.
Adjust = Callable[[click.Group, StopRequest, Output], None]


class _Group(click.Group):
    def __init__(self, sections: Mapping[str, list[click.Command]], **described: Any) -> None:
        self._sections = sections
        super().__init__("trainer", [*itertools.chain(*sections.values())], **described)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in self._sections.items():
            formatter.write_heading(title)  # with no blank lines, so that all fit on one screen
            with formatter.indentation():
                formatter.write_dl(
                    [(f"{command.name:9}", command.get_short_help_str(80)) for command in commands]
                )
        click.Command.format_options(self, ctx, formatter)


def build(stop: StopRequest, output: Output) -> click.Group:
    group = _Group(
        Commands(stop, output).sections(),
        epilog=_EPILOG,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "max_content_width": 100,
            "token_normalize_func": lambda token: token.replace("_", "-"),
        },
    )
    return click.version_option(__version__, prog_name="trainer")(group)


def run(args: list[str], stop: StopRequest, adjust: Adjust = lambda *_: None) -> int:
    output = Output()
    output.take_log()
    try:
        with stop.at_once(lambda reason: conclude(Stopped(reason), stop, output)):
            try:
                adjust(group := build(stop, output), stop, output)
                group.main(_with_pipeline(args), "trainer", standalone_mode=False)
            finally:
                output.display.close()
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "trainer"
        return conclude(
            InputError(error.format_message(), f"See `{command} --help`."), stop, output
        )
    except Stopped as stopped:
        return conclude(stopped, stop, output)
    except Exception as error:
        if (fault := explain_fault(error)) is None:
            raise
        return conclude(fault, stop, output)
    return conclude(None, stop, output)


def _with_pipeline(args: list[str]) -> list[str]:
    """With no command, run the pipeline in TRAINER_PIPELINE, or else show the help."""
    pipeline = os.environ.get("TRAINER_PIPELINE")
    has_command = args and (not args[0].startswith("-") or args[0] in ("-h", "--help", "--version"))
    if has_command or not pipeline:
        return args or ["--help"]
    if pipeline not in PIPELINES:
        raise InputError(
            f"TRAINER_PIPELINE: there is no pipeline {pipeline!r}.",
            choices(pipeline, PIPELINES),
        )
    return [pipeline, *args]
