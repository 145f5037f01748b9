"""Output as plain lines or as JSON lines. Results go to standard output, messages to error."""

import json
import math
import os
import select
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TextIO

import click

from trainer.cli.escaping import escaped
from trainer.errors import TrainerError
from trainer.host.monitor import usage
from trainer.progress import Advance, Display
from trainer.runs.journal import timestamp
from trainer.storage.objects.places import as_urls
from trainer.units import format_bytes, format_duration, format_rate, printable

# Slow work prints a line this often, to show that it is alive.
_SECONDS_OF_SILENCE = 30.0


class Green(str):
    """A part of a result that a terminal shows in green."""


def write_line(stream: TextIO, text: str) -> OSError | None:
    """Write a line, returning any error: a closed pipe or a full log disk must not end a run."""
    return _write(stream, escaped(text))


def write_result(*parts: str) -> None:
    """Print a command's result, with no space between its parts."""
    in_colour = sys.stdout.isatty()
    shown = (
        click.style(escaped(part), fg="green")
        if in_colour and isinstance(part, Green)
        else escaped(part)
        for part in parts
    )
    _write_result(as_urls("".join(shown)))


def write_data(text: str) -> None:
    """Print a result that programs read: exactly as it is, unless it goes to a terminal."""
    _write_result(escaped(text) if sys.stdout.isatty() else text)


def _write_result(text: str) -> None:
    """Failing to print a result is an error, unless the reader closed the pipe."""
    if (error := _write(sys.stdout, text)) and not isinstance(error, BrokenPipeError):
        raise TrainerError(f"Cannot write the result: {error.strerror}.")


def _write(stream: TextIO, text: str) -> OSError | None:
    try:
        stream.write(text + "\n")
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


def shown_value(value: object) -> str:
    """A setting's value as its flag takes it."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def aligned(lines: Mapping[str, object]) -> str:
    """Format names and values as two columns."""
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {printable(str(value))}" for name, value in lines.items())


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"


def describe_usage() -> str:
    now = usage()
    parts = [] if now.cpu_percent is None else [f"CPU {now.cpu_percent}%"]
    parts.append(f"RAM {format_bytes(now.memory_bytes)}")
    if now.gpu_memory_bytes is not None:
        load = "" if now.gpu_percent is None else f"{now.gpu_percent}% "
        parts.append(f"GPU {load}{format_bytes(now.gpu_memory_bytes)}")
    return "  ".join(parts)


def step_in_words(metrics: Mapping[str, Any], steps: int) -> list[str]:
    """The parts of the log's line for a step."""
    parts = [f"step {metrics['step']}" + (f"/{steps}" if steps else "")]
    if "segment" in metrics:
        parts.append(f"segment {metrics['segment']}  epoch {metrics['epoch']}")
    of_validation = [name for name in metrics if name.startswith("val_")]
    names = ["reward_accuracy", "epoch_loss", "train_loss", *of_validation, "probe_loss"]
    if "flat_groups" in metrics:  # the loss of reinforcement learning stays near 0
        names = ["reward", *(name for name in of_validation if name != "val_loss")]
    else:
        parts.append(f"loss {format_loss(metrics['loss'])}")
    for name in names:
        if metrics.get(name) is not None:
            parts.append(f"{name} {metrics[name]:.4f}")
    if "flat_groups" in metrics:
        parts.append(f"length {metrics['completion_tokens']:.0f}")
        parts.append(f"cut {metrics['cut_answers']:.0%}  flat {metrics['flat_groups']:.0%}")
    parts.append(f"lr {metrics['learning_rate']:.2e}")
    if metrics["tokens_per_second"]:
        parts.append(format_rate(metrics["tokens_per_second"]))
    return parts


def _has_keyboard() -> bool:
    """Whether this is a terminal's foreground job. A background job is suspended if it reads."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False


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
                share = f"{min(1, done / total):.0%}  " if total else ""
                self.message("info", f"{label}: {share}{describe_usage()}")

        yield advance

    def summary(self, event: str, lines: Mapping[str, str], facts: Mapping[str, Any]) -> None:
        self._print(as_urls(aligned(lines)))

    def stepped(self, step: int, steps: int, loss: float | None, rate: float, eta: float) -> None:
        self._steps, self._eta = steps, eta
        if time.monotonic() - self._last_line > _SECONDS_OF_SILENCE:
            self._last_line = time.monotonic()
            self.message("info", f"At step {step:,} of {steps:,}, {format_duration(eta)} left.")

    def logged(self, metrics: Mapping[str, Any]) -> None:
        parts = step_in_words(metrics, self._steps)
        parts.append(describe_usage())
        if self._eta is not None and metrics["step"] < self._steps:
            parts.append(f"ETA {format_duration(self._eta)}")
        self._print("  ".join(parts))

    def wants_restart(self, seconds: float) -> bool:
        if not _has_keyboard():
            return False
        wait = format_duration(seconds)
        self.message("info", f"Type s to stop or r to restart, then Enter. It restarts in {wait}.")
        deadline = time.monotonic() + seconds
        while select.select([sys.stdin], [], [], max(0, deadline - time.monotonic()))[0]:
            answer = os.read(sys.stdin.fileno(), 1024)
            if not answer or answer.strip()[:1].lower() in (b"s", b"q", b"r"):
                return answer.strip()[:1].lower() == b"r"
            self.message("info", "Type s or r.")
        return True

    def sample(self, text: str) -> None:
        self._print(f"\nA sample from the model:\n{text}")

    def _print(self, text: str) -> None:
        self._last_line = time.monotonic()
        write_line(sys.stdout, text)


class JsonDisplay(PlainDisplay):
    def message(self, level: str, text: str) -> None:
        write_line(sys.stderr, _json_line(level, {"message": text}))

    def summary(self, event: str, lines: Mapping[str, str], facts: Mapping[str, Any]) -> None:
        self._print(as_urls(_json_line(event, {**facts, "text": aligned(lines)})))

    def logged(self, metrics: Mapping[str, Any]) -> None:
        eta = None if self._eta is None else round(self._eta, 1)
        self._print(_json_line("step", {**metrics, "eta_seconds": eta, **asdict(usage())}))

    def sample(self, text: str) -> None:
        self._print(_json_line("sample", {"text": text}))


def _json_line(event: str, fields: Mapping[str, Any]) -> str:
    return json.dumps({"time": timestamp(), "event": event, **fields})


def write_facts(facts: Mapping[str, Any], as_json: bool) -> None:
    """Print a command's result as one JSON object, or as aligned lines."""
    for name, value in facts.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise TrainerError(f"{name} is {value}: the model has diverged.")
    shown = {
        name: f"{value:.4f}" if isinstance(value, float) else "unknown" if value is None else value
        for name, value in facts.items()
    }
    write_result(json.dumps(facts) if as_json else aligned(shown))
