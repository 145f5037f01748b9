"""What one forward pass takes."""

from dataclasses import dataclass

import numpy as np

from trainer.data.order import Indices

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    inputs: Indices  # rows x positions
    targets: Indices  # the token that follows each input, or IGNORED
    row_lengths: tuple[int, ...] | None = None  # where rows are laid end to end as one

    @property
    def tokens(self) -> int:
        return int(self.inputs.size)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))
