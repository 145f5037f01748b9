"""A run's curves and samples, in bounded memory however long the run is."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeGuard

from trainer.runs.folder import RunFolder, is_reading

_OF_PREFERENCES = ("reward_accuracy", "reward_margin", "chosen_log_prob", "rejected_log_prob")
_OF_REWARDS = ("reward", "completion_tokens", "cut_answers", "flat_groups", "entropy", "kl")
_MAX_CONTRASTS = 8
_MAX_POINTS = 800
_MAX_SAMPLES = 6
_MAX_ANSWERED_STEPS = 50
_LARGEST = 1e100  # no real measurement is larger, and sums of larger ones could overflow


@dataclass
class Point:
    """A point of a curve: one value, or a summary of several consecutive ones."""

    step: int  # of the last
    mean: float
    low: float
    high: float
    count: int = 1

    def absorb(self, later: "Point") -> "Point":
        self.count += later.count
        self.mean += (later.mean - self.mean) * later.count / self.count
        self.step = later.step
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        return self


class Curve:
    """A metric by step. When it is full, neighbouring points are merged in pairs."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.last: float | None = None
        self._per_point = 1

    def add(self, step: int, value: float) -> None:
        self.last, points, new = value, self.points, Point(step, value, value, value)
        if points and points[-1].count < self._per_point:
            points[-1].absorb(new)
            return
        if len(points) == _MAX_POINTS:
            points[:] = map(Point.absorb, points[::2], points[1::2])
            self._per_point *= 2
        points.append(new)


class History:
    def __init__(self) -> None:
        self.curves: defaultdict[str, Curve] = defaultdict(Curve)
        self.samples: list[dict[str, Any]] = []  # the first, and the newest
        self.answers: dict[int, list[list[str]]] = {}  # by step: the first, and the newest
        self.contrasts: dict[int, list[Any]] = {}  # by step, from all along the run
        self.last_step: dict[str, Any] = {}
        self.last_reading: dict[str, Any] = {}

    @classmethod
    def read(
        cls, folder: RunFolder, last_bytes: int | None = None, last_step: float = math.inf
    ) -> "History":
        history = cls()
        for line in filter(is_reading, folder.readings.records(last_bytes)):
            if line["step"] <= last_step:
                history.add_reading(line)
        for line in folder.logged_steps(last_bytes):
            if line["step"] <= last_step:
                history.add_step(line)
        return history

    def add_step(self, line: dict[str, Any]) -> None:
        self.last_step = line
        names = ("loss", "train_loss", "epoch_loss", "probe_loss", *_of_validation(line))
        self._add(line, *_OF_PREFERENCES, *_OF_REWARDS)
        self._add(line, *(name for name in line if name.startswith("reward/")))
        self._add(line, *names, "learning_rate", "grad_norm", "tokens_per_second")

    def add_reading(self, line: dict[str, Any]) -> None:
        if "sample" in line:
            self.samples = [old for old in self.samples if old["step"] != line["step"]] + [line]
            del self.samples[1 : -_MAX_SAMPLES + 1]
        elif "answers" in line:
            self.answers[line["step"]] = line["answers"]
            if len(self.answers) > _MAX_ANSWERED_STEPS:
                del self.answers[sorted(self.answers)[1]]
        elif "contrast" in line:
            self.contrasts[line["step"]] = line["contrast"]
            if len(steps := sorted(self.contrasts)) > _MAX_CONTRASTS:
                crowded = min(
                    range(1, len(steps) - 1), key=lambda at: steps[at + 1] - steps[at - 1]
                )
                del self.contrasts[steps[crowded]]
        elif line["step"] == 0:  # of the model that the run starts from
            self._add(line, "probe_loss", *_of_validation(line))
        else:
            self.last_reading = line
            self._add(line, "memory_bytes", "gpu_memory_bytes")

    def _add(self, line: dict[str, Any], *names: str) -> None:
        for name in names:
            if is_measure(value := line.get(name)):
                self.curves[name].add(line["step"], value)


def _of_validation(line: dict[str, Any]) -> list[str]:
    return [name for name in line if name.startswith("val_")]


def is_measure(value: object) -> TypeGuard[float]:
    """Whether the value is a number that can be plotted."""
    return isinstance(value, int | float) and abs(value) < _LARGEST
