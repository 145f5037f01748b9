"""Keeping the readings and report.html up to date. No failure here may end a run."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from trainer.errors import LostLockError, first_line
from trainer.host import monitor
from trainer.host.memory import resident_memory
from trainer.reporting import report
from trainer.reporting.history import History
from trainer.runs import kept
from trainer.runs.folder import RunFolder
from trainer.runs.journal import timestamp
from trainer.runs.manifest import Manifest
from trainer.settings.declare import Declaration
from trainer.storage import files

_SECONDS_BETWEEN_READINGS = 10.0
_MOST_CHARACTERS = 1200  # of a prompt or an answer in the report

log = logging.getLogger(__name__)


class Reporter:
    """Records speed, memory and samples during a run, and rewrites its report."""

    def __init__(
        self, folder: RunFolder, run: Manifest, declared: Mapping[str, Declaration]
    ) -> None:
        self._folder = folder
        self._run = run
        self._declared = declared
        self.history = History()
        self._pace: dict[str, Any] = {}
        self._last_read = 0.0
        self._has_warned = False

    def recall(self, last_step: int) -> None:
        """Load the history up to that step from the run's logs."""
        with self._errors_as_warning():
            self.history = History.read(self._folder, last_step=last_step)

    def begin(self, last_step: int) -> None:
        """Drop the readings after that step, which will be taken again, and write the report."""
        kept_steps = range(1 if last_step == 0 else 0, last_step + 1)
        with self._errors_as_warning():
            # A stop waits for this, so the slower check of each line's schema is left to readers.
            self._folder.readings.keep_only(
                lambda line: type(line.get("step")) is int and line["step"] in kept_steps
            )
        self.renew()

    def stepped(self, step: int, loss: float | None, rate: float, eta: float) -> None:
        self._pace = {"tokens_per_second": float(f"{rate:.4g}"), "eta_seconds": round(eta, 1)}
        self._pace["loss"] = loss
        if time.monotonic() - self._last_read > _SECONDS_BETWEEN_READINGS:
            self._take_reading(step)

    def logged(self, line: dict[str, Any]) -> None:
        self.history.add_step(line)
        # A thousand readings are enough to fill a chart.
        if line["step"] - self.history.last_reading.get("step", 0) > (self._run.steps or 0) / 1000:
            self._take_reading(line["step"])

    def evaluated_first(self, losses: Mapping[str, float | None]) -> None:
        self._note({"step": 0, **losses})

    def sampled(self, step: int, text: str) -> None:
        self._note({"step": step, "sample": text})

    def answered(self, step: int, answers: Sequence[tuple[str, str, str]]) -> None:
        """Note some validation prompts, each with its reference and the model's answer."""
        self._note({"step": step, "answers": [list(map(_shortened, texts)) for texts in answers]})

    def contrasted(
        self, step: int, prompt: str, high: str, high_reward: float, low: str, low_reward: float
    ) -> None:
        """Note a high and a low scoring answer to one prompt, at up to a hundred steps."""
        last = max(self.history.contrasts, default=None)
        if last is None or step - last >= (self._run.steps or 0) / 100:
            prompt, high, low = map(_shortened, (prompt, high, low))
            self._note({"step": step, "contrast": [prompt, high, high_reward, low, low_reward]})

    def renew(self) -> None:
        """Rewrite report.html."""
        folder = self._folder
        with self._errors_as_warning():
            if folder.report.exists() and not folder.has_own_report():
                kept.set_aside(folder.path, [folder.report], "this run did not write it")
            files.write_text(
                folder.report, report.render(folder, self._run, self.history, self._declared)
            )

    def _take_reading(self, step: int) -> None:
        self._last_read, on_gpu = time.monotonic(), monitor.usage().gpu_memory_bytes
        memory = {"memory_bytes": resident_memory(), "gpu_memory_bytes": on_gpu}
        self._note({"step": step, **memory, **self._pace})

    def _note(self, reading: dict[str, Any]) -> None:
        reading = {"time": timestamp(), **reading}
        self.history.add_reading(reading)
        with self._errors_as_warning():
            self._folder.readings.append(reading)

    @contextmanager
    def _errors_as_warning(self) -> Iterator[None]:
        try:
            yield
        except LostLockError:
            raise
        except Exception as error:
            if not self._has_warned:
                log.warning("%s may be out of date: %s", self._folder.report, first_line(error))
            self._has_warned = True


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
