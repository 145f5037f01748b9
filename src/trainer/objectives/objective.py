"""Objectives: how the log-probabilities of the trained tokens become a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol, final

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from trainer.data.batch import Batch
    from trainer.distributed.group import ProcessGroup

Metrics = dict[str, float | None]


class Predictor(Protocol):
    """The model as it is now, with no gradient or dropout. All ranks use it together."""

    @property
    def group(self) -> "ProcessGroup": ...

    def row_log_probs(self, batches: Sequence["Batch"]) -> "NDArray[np.float64]":
        """`Objective.row_sums` of this rank's micro-batches, one after another."""


class Objective(ABC):
    """A loss function of the trained tokens' log-probabilities.

    A step's loss is the sum of `summed_loss` over its micro-batches, divided by the sum of `count`.
    An example is never split between micro-batches, so the loss may be any differentiable function
    of its rows' log-probabilities. What couples examples belongs in `for_whole_step`.
    """

    rows_per_example: ClassVar[int] = 1
    allows_dropout: ClassVar[bool] = True
    num_totals: ClassVar[int] = 0  # the length of `totals`
    # The metrics that an evaluation reports too. The first chooses best/, by its highest value.
    scores: ClassVar[tuple[str, ...]] = ()

    @property
    def temperature(self) -> float:
        """What divides the logits before the softmax."""
        return 1.0

    @abstractmethod
    def summed_loss(self, log_probs: "Tensor", batch: "Batch") -> "Tensor":
        """The loss of one micro-batch, as a sum.

        `log_probs` holds a float32 value for each trained token, row after row.
        `log_probs.split(batch.trained_per_row)` gives the rows.
        """

    @abstractmethod
    def count(self, batch: "Batch") -> int:
        """How many terms that sum has, such as the micro-batch's trained tokens or its rows."""

    def worst_sane_loss(self, vocab_size: int) -> float:
        """The loss above which a run counts as diverging, if it stays there."""
        return math.inf

    def for_whole_step(self, batches: Iterable["Batch"], predictor: Predictor) -> Iterable["Batch"]:
        """This rank's micro-batches of a step or an evaluation, with what depends on them all."""
        return batches

    def row_sums(self, log_probs: "Tensor", batch: "Batch") -> "Tensor":
        """The log-probability of each row's answer."""
        raise NotImplementedError

    def totals(self, log_probs: "Tensor", batch: "Batch") -> "Tensor | None":
        """Sums over one micro-batch, which are added up over all for `metrics`."""
        return None

    def metrics(self, totals: Sequence[float]) -> Metrics:
        """What a line of metrics.jsonl has besides the loss."""
        return {}


@final
class CrossEntropy(Objective):
    """Next-token prediction. `ModelLoss` gets it, with its gradient, in one sweep over the head."""

    def summed_loss(self, log_probs: "Tensor", batch: "Batch") -> "Tensor":
        return -log_probs.sum()

    def count(self, batch: "Batch") -> int:
        return batch.trained_tokens

    def worst_sane_loss(self, vocab_size: int) -> float:
        return max(10.0, 3 * math.log(vocab_size))  # three times the loss of a uniform guess


CROSS_ENTROPY = CrossEntropy()
