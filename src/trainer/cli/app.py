"""Pick the command, and turn its outcome into an exit status."""

import io
import logging
import os
import sys

import click

from trainer import __version__
from trainer.cli.commands import PIPELINES, Commands
from trainer.cli.display import Output
from trainer.host.faults import explain_fault
from trainer.host.signals import StopRequest
from trainer.settings.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError, Stopped, suggest

_HELP = """Train language models reproducibly.

Stop a run, kill it or move it, give the same command again, and get the same weights.

\b
Try: trainer gpt --preset demo
"""
_EPILOG = "Exit status: 0 finished, 1 failed, 2 bad settings or input, 75 stopped with work saved."


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def build(stop: StopRequest, output: Output) -> click.Group:
    group = _Group(
        "trainer",
        commands=Commands(stop, output).all(),
        help=_HELP,
        epilog=_EPILOG,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "max_content_width": 100,
            "token_normalize_func": lambda token: token.replace("_", "-"),
        },
    )
    return click.version_option(__version__, prog_name="trainer")(group)


def run(args: list[str], stop: StopRequest) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # no text may fail to print
    output = Output()
    log = logging.getLogger("trainer")
    log.handlers, log.propagate = [output], False
    log.setLevel(logging.INFO)

    def say_stopped(reason: str) -> None:
        output.display.close()
        log.info("Stopped by %s. %s", reason, stop.how_to_continue)

    try:
        with stop.at_once(say_stopped):
            try:
                build(stop, output).main(_with_pipeline(args), "trainer", standalone_mode=False)
            finally:
                output.display.close()
    except Stopped as stopped:
        say_stopped(str(stopped))
        return EXIT_STOPPED
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "trainer"
        log.error("%s\nSee `%s --help`.", error.format_message(), command)
        return EXIT_BAD_INPUT
    except Exception as error:
        if (fault := explain_fault(error)) is None:
            raise
        log.error("%s", fault)
        return fault.exit_status
    return 0


def _with_pipeline(args: list[str]) -> list[str]:
    """With no command, run the pipeline in TRAINER_PIPELINE, or else show the help."""
    pipeline = os.environ.get("TRAINER_PIPELINE")
    has_command = args and (not args[0].startswith("-") or args[0] in ("-h", "--help", "--version"))
    if has_command or not pipeline:
        return args or ["--help"]
    if pipeline not in PIPELINES:
        raise InputError(
            f"TRAINER_PIPELINE: there is no pipeline {pipeline!r}.",
            f"{suggest(pipeline, PIPELINES)}Choose from: {', '.join(PIPELINES)}.",
        )
    return [pipeline, *args]
