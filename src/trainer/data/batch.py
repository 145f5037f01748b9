"""What one forward pass takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer.data.order import Indices

IGNORED = -100


class Passes(NamedTuple):
    """How one process takes its sequences."""

    tokens: int  # at most, in each pass
    share: slice = slice(None)  # of the sequences of all processes


@dataclass(frozen=True)
class Batch:
    inputs: Indices  # rows x positions
    targets: Indices  # the token that follows each input, or IGNORED
    row_lengths: tuple[int, ...] | None = None  # where rows are laid end to end as one

    @classmethod
    def idle(cls, *, as_rows: bool) -> "Batch":
        """One that goes through the whole model and trains nothing."""
        inputs = np.zeros((1, 2), np.int64)
        return cls(inputs, np.full_like(inputs, IGNORED), (2,) if as_rows else None)

    @property
    def tokens(self) -> int:
        return int(self.inputs.size)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))
