"""Forward passes that train nothing, for an objective or a reference to look at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.distributed.group import ProcessGroup


@dataclass(frozen=True)
class ModelPredictor:
    """A `Predictor` over a function that gives the summed log-probabilities of each row."""

    row_sums: Callable[[Batch], Tensor]
    group: ProcessGroup
    # Adds idle micro-batches, where all ranks must make equally many forward passes.
    padded: Callable[[Sequence[Batch]], Sequence[Batch]] = list

    @torch.no_grad()
    def row_log_probs(self, batches: Sequence[Batch]) -> npt.NDArray[np.float64]:
        sums = [self.row_sums(batch) for batch in self.padded(batches)][: len(batches)]
        return torch.cat(sums).cpu().numpy() if sums else np.zeros(0)
