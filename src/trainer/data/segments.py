"""Where in a stream each step falls. It follows from the step alone, so it is never saved."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cuts:
    """Some tokens, cut into segments. A tail of less than half a segment joins the one before."""

    tokens: int
    size: int

    def __len__(self) -> int:
        return max(1, (self.tokens + self.size // 2) // self.size)

    def bounds(self, index: int) -> tuple[int, int]:
        """Each holds the first token of the next, so that every token is a target in one."""
        is_last = index == len(self) - 1
        return index * self.size, self.tokens if is_last else (index + 1) * self.size + 1


@dataclass(frozen=True)
class Segment:
    number: int  # from 1, through all parts
    part: int
    first: int  # token, within the part
    end: int
    steps_before: int
    steps_per_epoch: int


class Segments:
    def __init__(
        self,
        part_sizes: Sequence[int],
        segment_tokens: int,
        epochs: int,
        steps_per_epoch: int | None,
        tokens_per_step: int,
    ) -> None:
        """With no `steps_per_epoch`, an epoch is one pass over its segment."""
        self._parts = [Cuts(size, segment_tokens) for size in part_sizes]
        self._epochs = epochs
        self._steps_per_epoch = steps_per_epoch
        self._tokens_per_step = tokens_per_step
        self._numbers = [0, *itertools.accumulate(map(len, self._parts))]
        self._steps = [0, *itertools.accumulate(map(self._steps_of, self._parts))]
        self.count, self.steps = self._numbers[-1], self._steps[-1]

    def at(self, step: int) -> Segment:
        """Steps count from 1."""
        part = bisect.bisect_left(self._steps, step) - 1
        cuts = self._parts[part]
        each = self._epochs * self._epoch_steps(cuts, 0)
        index = min(len(cuts) - 1, (step - 1 - self._steps[part]) // each)
        return Segment(
            self._numbers[part] + index + 1,
            part,
            *cuts.bounds(index),
            self._steps[part] + index * each,
            self._epoch_steps(cuts, index),
        )

    def _steps_of(self, cuts: Cuts) -> int:
        others = len(cuts) - 1
        return self._epochs * (
            others * self._epoch_steps(cuts, 0) + self._epoch_steps(cuts, others)
        )

    def _epoch_steps(self, cuts: Cuts, index: int) -> int:
        first, end = cuts.bounds(index)
        return self._steps_per_epoch or math.ceil((end - first - 1) / self._tokens_per_step)
