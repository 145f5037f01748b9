"""Output as plain lines or as JSON lines. Results go to standard output, messages to error."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO

from trainer.host.memory import resident_memory
from trainer.host.units import format_bytes, format_duration
from trainer.runs.display import Advance, Display
from trainer.runs.journal import timestamp
from trainer.settings.errors import TrainerError

# Slow work says that it is alive this often.
_SECONDS_OF_SILENCE = 30.0


def write_line(stream: TextIO, text: str) -> OSError | None:
    """A reader that has gone away, or a full log disk, must not end a run."""
    try:
        stream.write(text + "\n")
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


def write_result(text: str) -> None:
    """What a command is run for: to lose it is a failure, unless its reader has had enough."""
    if (error := write_line(sys.stdout, text)) and not isinstance(error, BrokenPipeError):
        raise TrainerError(f"Cannot write the result: {error.strerror}.")


def aligned(lines: Mapping[str, object]) -> str:
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in lines.items())


def format_loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"


def format_rate(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 10 else 1}f} tokens/s"


def memory_now() -> str:
    return format_bytes(resident_memory())


class PlainDisplay(Display):
    def __init__(self) -> None:
        self._last_line = time.monotonic()
        self._steps = 0
        self._eta: float | None = None

    def message(self, level: str, text: str) -> None:
        write_line(sys.stderr, text if level == "info" else f"{level}: {text}")

    def close(self) -> None:
        """Leave the terminal as it was."""

    @contextmanager
    def working(self, label: str, total: int | None) -> Iterator[Advance]:
        done, last_said = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last_said
            done += amount
            if time.monotonic() - last_said > _SECONDS_OF_SILENCE:
                last_said = self._last_line = time.monotonic()
                share = f"{min(1, done / total):.0%}, " if total else ""
                self.message("info", f"{label}: {share}memory {memory_now()}")

        yield advance

    def summary(self, event: str, lines: Mapping[str, str], facts: Mapping[str, Any]) -> None:
        self._print(aligned(lines))

    def stepped(self, step: int, steps: int, loss: float | None, rate: float, eta: float) -> None:
        self._steps, self._eta = steps, eta
        if time.monotonic() - self._last_line > _SECONDS_OF_SILENCE:
            self._last_line = time.monotonic()
            self.message("info", f"At step {step:,} of {steps:,}, {format_duration(eta)} left.")

    def logged(self, metrics: Mapping[str, Any]) -> None:
        parts = [f"step {metrics['step']}" + (f"/{self._steps}" if self._steps else "")]
        parts.append(f"loss {format_loss(metrics['loss'])}")
        for name in ("epoch_loss", "train_loss", "val_loss"):
            if metrics.get(name) is not None:
                parts.append(f"{name} {metrics[name]:.4f}")
        parts.append(f"lr {metrics['learning_rate']:.2e}")
        if metrics["tokens_per_second"]:
            parts.append(format_rate(metrics["tokens_per_second"]))
        parts.append(f"memory {memory_now()}")
        if self._eta is not None and metrics["step"] < self._steps:
            parts.append(f"ETA {format_duration(self._eta)}")
        self._print("  ".join(parts))

    def sample(self, text: str) -> None:
        self._print(f"\nA sample from the model:\n{text}")

    def _print(self, text: str) -> None:
        self._last_line = time.monotonic()
        write_line(sys.stdout, text)


class JsonDisplay(PlainDisplay):
    def message(self, level: str, text: str) -> None:
        write_line(sys.stderr, _json_line(level, {"message": text}))

    def summary(self, event: str, lines: Mapping[str, str], facts: Mapping[str, Any]) -> None:
        self._print(_json_line(event, facts))

    def logged(self, metrics: Mapping[str, Any]) -> None:
        eta = None if self._eta is None else round(self._eta, 1)
        self._print(
            _json_line("step", {**metrics, "eta_seconds": eta, "memory_bytes": resident_memory()})
        )

    def sample(self, text: str) -> None:
        self._print(_json_line("sample", {"text": text}))


def _json_line(event: str, fields: Mapping[str, Any]) -> str:
    return json.dumps({"time": timestamp(), "event": event, **fields})


class Output(logging.Handler):
    """Holds the display in use, and sends the package's log messages to it."""

    def __init__(self) -> None:
        super().__init__()
        self.display = PlainDisplay()

    def use(self, log_format: str = "auto") -> PlainDisplay:
        if log_format == "json":
            self.display = JsonDisplay()
        elif log_format == "auto" and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from trainer.cli.terminal import TerminalDisplay

            self.display = TerminalDisplay()
        return self.display

    def emit(self, record: logging.LogRecord) -> None:
        self.display.message(record.levelname.lower(), record.getMessage())
