"""Choosing the display, and sending log messages to it."""

import io
import logging
import os
import sys
from pathlib import Path

from trainer.cli.display import JsonDisplay, PlainDisplay
from trainer.errors import InputError, TrainerError
from trainer.storage.objects.places import as_urls


def in_words(error: TrainerError) -> str:
    """Bad input is named by its URL, and a fault of this machine by its local path."""
    return as_urls(str(error)) if isinstance(error, InputError) else str(error)


class Output(logging.Handler):
    """Holds the display in use, and sends the package's log messages to it."""

    def __init__(self) -> None:
        super().__init__()
        self.display = PlainDisplay()
        self.out: Path | None = None  # the folder of the run that is being trained

    def take_log(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # no text may fail to print
        log = logging.getLogger("trainer")
        log.handlers, log.propagate = [self], False
        log.setLevel(logging.INFO)

    def use(self, log_format: str = "auto") -> PlainDisplay:
        if log_format == "json":
            self.display = JsonDisplay()
        elif log_format == "auto" and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from trainer.cli.terminal import TerminalDisplay

            self.display = TerminalDisplay()
        return self.display

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        is_error = record.levelno >= logging.ERROR
        self.display.message(record.levelname.lower(), text if is_error else as_urls(text))
