"""Output for a person at a terminal: progress bars below the lines that stay."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
)
from rich.table import Column
from rich.text import Text

from trainer.cli.display import PlainDisplay, describe_usage, format_loss
from trainer.cli.escaping import escaped
from trainer.progress import Advance
from trainer.units import format_duration, format_rate, printable

_STYLES = {"warning": "yellow", "error": "red"}


class _UsageColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(describe_usage(), no_wrap=True)


class TerminalDisplay(PlainDisplay):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            _UsageColumn(),
            console=self._console,
            refresh_per_second=4,
            transient=True,
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._training: TaskID | None = None

    def message(self, level: str, text: str) -> None:
        prefix = "" if level == "info" else f"{level}: "
        self._console.print(Text.assemble((prefix, _STYLES.get(level, "")), escaped(text)))

    def close(self) -> None:
        self._bars.stop()

    @contextmanager
    def working(self, label: str, total: int | None) -> Iterator[Advance]:
        bar = self._add_bar(label, total)
        try:
            yield lambda amount: self._bars.advance(bar, amount)
        finally:
            self._remove_bar(bar)

    def summary(self, event: str, lines: Mapping[str, str], facts: Mapping[str, Any]) -> None:
        if self._training is not None:
            self._remove_bar(self._training)
            self._training = None
        super().summary(event, lines, facts)
        if event == "start":
            self._training = self._add_bar(f"step {facts['step'] + 1}", None)

    def stepped(self, step: int, steps: int, loss: float | None, rate: float, eta: float) -> None:
        self._steps, self._eta = steps, eta
        if self._training is not None:
            self._bars.update(
                self._training,
                description=f"step {step}/{steps}",
                completed=step,
                total=steps,
                detail=f"loss {format_loss(loss)}  {format_rate(rate)}  ETA {format_duration(eta)}",
            )

    def logged(self, metrics: Mapping[str, Any]) -> None:
        is_evaluation = metrics["val_loss"] is not None or metrics.keys() & {
            "train_loss",
            "epoch_loss",
        }
        if is_evaluation or not sys.stdout.isatty():
            super().logged(metrics)

    def _print(self, text: str) -> None:
        if sys.stdout.isatty():
            self._console.print(Text(escaped(text)))
        else:
            super()._print(text)

    def _add_bar(self, label: str, total: int | None) -> TaskID:
        bar = self._bars.add_task(printable(label), total=total, detail="")
        self._bars.start()
        return bar

    def _remove_bar(self, bar: TaskID) -> None:
        self._bars.remove_task(bar)
        if not self._bars.tasks:
            self._bars.stop()
