"""How fast a run goes, and when it will end."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from trainer.engine.task import Task

_RECENT_STEPS = 200


def count_evaluations_and_saves(
    step: int, task: Task, last_step: int | None = None
) -> tuple[int, int]:
    """How many evaluations and saves are due from the end of that step on."""
    settings, steps, epoch = task.settings, last_step or task.steps, task.steps_per_epoch

    def times(*intervals: int | None) -> int:
        """Count the last step, and the steps that are a multiple of any of the intervals."""
        if not (given := list(filter(None, intervals))):
            return 1
        first, *others = given
        own = (steps - 1) // first - (step - 1) // first
        return own + times(*others) - times(*(math.lcm(first, other) for other in others)) + 1

    evaluating = [settings.eval_interval, epoch]
    # A segment ends with a save too.
    saving = [
        settings.steps_between_saves,
        epoch if settings.save_each_epoch else task.steps_per_segment,
    ]
    if settings.always_save_checkpoint:
        saving += evaluating
    return times(*evaluating), times(*saving)


class Pace:
    """A run's speed. It counts only steps since the launch, so a resume cannot inflate it."""

    def __init__(self, save_every: float | None = None) -> None:
        self._save_every = save_every or math.inf
        self._last_save = time.monotonic()
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)
        self._steps = 0
        self._unlogged_tokens = 0
        self._unlogged_seconds = 0.0
        self.evaluation_seconds = 0.0
        self.save_seconds = 0.0

    def stepped(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        if self._steps == 2:
            self._recent.clear()  # the first step also warms up and compiles
        self._recent.append((tokens, seconds))
        self._unlogged_tokens += tokens
        self._unlogged_seconds += seconds

    @property
    def is_save_due(self) -> bool:
        """Whether --save-every has passed since the last save, or since training began."""
        return time.monotonic() - self._last_save >= self._save_every

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._last_save = time.monotonic()
        self.save_seconds = self._last_save - started

    @property
    def rate(self) -> float:
        """Tokens a second, over the recent steps."""
        return sum(tokens for tokens, _ in self._recent) / sum(
            seconds for _, seconds in self._recent
        )

    @property
    def step_seconds(self) -> float:
        return sum(seconds for _, seconds in self._recent) / len(self._recent)

    def rate_since_last_asked(self) -> float | None:
        """Tokens a second since the last call, to four digits. None if there was no step."""
        tokens, seconds = self._unlogged_tokens, self._unlogged_seconds
        self._unlogged_tokens, self._unlogged_seconds = 0, 0.0
        return float(f"{tokens / seconds:.4g}") if seconds else None

    def eta(self, steps: int, evaluations: int, saves: int, evaluation_tokens: int) -> float:
        """The seconds that this many more steps, evaluations and saves will take."""
        # Until an evaluation has been timed: a forward pass is a third of the work of training.
        evaluation_seconds = self.evaluation_seconds or evaluation_tokens / self.rate / 3
        pauses = evaluations * evaluation_seconds + saves * self.save_seconds
        return (steps * self.step_seconds + pauses) * (1 + self.save_seconds / self._save_every)
