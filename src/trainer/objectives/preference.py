"""Preference losses, with TRL's definitions. docs/dpo.md has the formulas and the differences."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.records.preference_batches import PreferenceBatch
from trainer.models.to_device import to_device
from trainer.objectives.objective import Metrics, Objective, Predictor
from trainer.settings.preferences import PreferenceSettings

# Keeps the odds of an answer finite once the model is sure of it.
_LARGEST_MEAN_LOG_PROB = -1e-7


class Answers(NamedTuple):
    """A value for each row of a micro-batch."""

    log_probs: Tensor  # summed over the answer's tokens
    lengths: Tensor
    reference: Tensor
    is_rejected: Tensor

    @classmethod
    def of(cls, sums: Tensor, batch: PreferenceBatch) -> "Answers":
        lengths = _row_masks(batch, batch.is_answer).sum(1)
        arrays = lengths, batch.reference, batch.is_rejected
        return cls(sums, *(to_device(array, sums.device) for array in arrays))

    @property
    def log_ratios(self) -> Tensor:
        return self.log_probs - self.reference

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.lengths


class _Totals(NamedTuple):
    """Sums over the examples, in the order that `totals_of` gives them."""

    examples: float
    right: float
    chosen_tokens: float
    chosen: float
    rejected: float
    chosen_rewards: float
    rejected_rewards: float
    chosen_log_probs: float
    rejected_log_probs: float


@dataclass(frozen=True)
class PreferenceObjective(Objective):
    """A loss for each example, and --sft-weight times the step's supervised loss."""

    settings: PreferenceSettings

    allows_dropout = False  # it would be noise in the difference from the reference
    num_totals = len(_Totals._fields)
    scores = ("reward_accuracy", "reward_margin", "chosen_loss")

    @abstractmethod
    def _losses(self, answers: Answers, baseline: float) -> Tensor:
        """The loss of each example."""

    def _rewards(self, answers: Answers) -> Tensor:
        return self.settings.beta * answers.log_ratios

    def _leads(self, answers: Answers) -> Tensor:
        """For each example, by how much its rewards agree with its label."""
        return _margins(self._rewards(answers))

    def credits(self, answers: Answers) -> Tensor:
        """For each example, 1 if its rewards agree with its label, 0 if not, and 0.5 for a tie."""
        return (self._leads(answers).sign() + 1) / 2

    def summed_loss(self, log_probs: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch, PreferenceBatch):  # a dummy to compile on or to time
            return log_probs.sum()
        answers = Answers.of(self.row_sums(log_probs, batch), batch)
        loss = self._losses(answers, batch.baseline).sum()
        if not (self.settings.sft_weight and batch.chosen_tokens):
            return loss
        is_chosen = np.repeat(~batch.is_rejected, batch.trained_per_row)
        supervised = -log_probs.where(to_device(is_chosen, log_probs.device), 0).double().sum()
        return loss + self.settings.sft_weight * supervised / batch.chosen_tokens

    def count(self, batch: Batch) -> int:
        return len(batch.trained_per_row) // self.rows_per_example

    def row_sums(self, log_probs: Tensor, batch: Batch) -> Tensor:
        """Each answer's log-probability, in float64: the loss is of small differences of these."""
        is_answer = batch.is_answer if isinstance(batch, PreferenceBatch) else True
        masks = to_device(_row_masks(batch, is_answer), log_probs.device)
        return log_probs.double().where(masks, 0).sum(1)

    def totals(self, log_probs: Tensor, batch: Batch) -> Tensor | None:
        if not isinstance(batch, PreferenceBatch):
            return None
        return self.totals_of(self.row_sums(log_probs, batch), batch)

    def totals_of(self, row_sums: Tensor, batch: PreferenceBatch) -> Tensor:
        answers = Answers.of(row_sums, batch)
        sides = torch.stack([~answers.is_rejected, answers.is_rejected])
        right = self.credits(answers)
        by_side = (torch.ones_like(row_sums), self._rewards(answers), row_sums)
        chosen_tokens = answers.lengths.where(sides[0], 0).double()
        firsts = [values.sum() for values in (torch.ones_like(right), right, chosen_tokens)]
        return torch.cat([torch.stack(firsts), *(own.where(sides, 0).sum(1) for own in by_side)])

    def metrics(self, totals: Sequence[float]) -> Metrics:
        sums = _Totals(*totals)
        chosen = _mean(sums.chosen_rewards, sums.chosen)
        rejected = _mean(sums.rejected_rewards, sums.rejected)
        metrics = {
            "reward_accuracy": _mean(sums.right, sums.examples),
            "reward_margin": None if chosen is None or rejected is None else chosen - rejected,
            "chosen_log_prob": _mean(sums.chosen_log_probs, sums.chosen),
            "rejected_log_prob": _mean(sums.rejected_log_probs, sums.rejected),
            "chosen_loss": _mean(-sums.chosen_log_probs, sums.chosen_tokens),
        }
        if self.settings.has_reference:
            of_reference = sums.chosen_log_probs - sums.chosen_rewards / self.settings.beta
            metrics["reference_chosen_loss"] = _mean(-of_reference, sums.chosen_tokens)
        return metrics


class _Paired(PreferenceObjective):
    rows_per_example = 2

    def _smoothed_log_loss(self, margins: Tensor) -> Tensor:
        flipped = self.settings.label_smoothing
        return -(1 - flipped) * F.logsigmoid(margins) - flipped * F.logsigmoid(-margins)


class Dpo(_Paired):
    def _losses(self, answers: Answers, baseline: float) -> Tensor:
        return self._smoothed_log_loss(self._leads(answers))


class Ipo(_Paired):
    def _losses(self, answers: Answers, baseline: float) -> Tensor:
        margins = _margins(answers.log_ratios / answers.lengths)
        return (margins - 1 / (2 * self.settings.beta)) ** 2


class _WithoutReference(_Paired):
    def _rewards(self, answers: Answers) -> Tensor:
        return self.settings.beta * answers.mean_log_probs


class Simpo(_WithoutReference):
    def _losses(self, answers: Answers, baseline: float) -> Tensor:
        return self._smoothed_log_loss(self._leads(answers) - self.settings.simpo_gamma)


class Orpo(_WithoutReference):
    def _losses(self, answers: Answers, baseline: float) -> Tensor:
        means = answers.mean_log_probs.clamp(max=_LARGEST_MEAN_LOG_PROB)
        log_odds = means - torch.log(-torch.expm1(means))
        return -self.settings.beta * F.logsigmoid(_margins(log_odds))


class Kto(PreferenceObjective):
    def for_whole_step(self, batches: Iterable[Batch], predictor: Predictor) -> Iterable[Batch]:
        """Give each micro-batch the baseline: the mean log-ratio of all mismatched rows, or 0."""
        own = [batch for batch in batches if isinstance(batch, PreferenceBatch)]
        others = [batch.mismatched for batch in own if batch.mismatched]
        log_probs = predictor.row_log_probs(others)
        total = (log_probs - np.concatenate([[], *(batch.reference for batch in others)])).sum()
        total, count = map(sum, predictor.group.all_gather(total, len(log_probs)))
        baseline = max(total / max(1, count), 0.0)
        return [dataclasses.replace(batch, baseline=baseline) for batch in own]

    def _leads(self, answers: Answers) -> Tensor:
        rewards = self._rewards(answers)
        return rewards.where(~answers.is_rejected, -rewards)

    def _losses(self, answers: Answers, baseline: float) -> Tensor:
        settings = self.settings
        gains = settings.beta * (answers.log_ratios - baseline)
        of_good = settings.desirable_weight * torch.sigmoid(-gains)
        return of_good.where(~answers.is_rejected, settings.undesirable_weight * gains.sigmoid())


_BY_NAME: dict[str, type[PreferenceObjective]] = {
    "sigmoid": Dpo,
    "ipo": Ipo,
    "simpo": Simpo,
    "orpo": Orpo,
    "kto": Kto,
}


def preference_objective(settings: PreferenceSettings) -> PreferenceObjective:
    return _BY_NAME[settings.loss](settings)


def _row_masks(batch: Batch, is_counted: np.ndarray | bool) -> np.ndarray:
    """For each row, which of the micro-batch's trained tokens are its own, and are counted."""
    counts = batch.trained_per_row
    rows = np.arange(len(counts))
    return np.asarray((rows[:, None] == np.repeat(rows, counts)) & is_counted)


def _margins(values: Tensor) -> Tensor:
    """For each pair, the chosen row's value less the rejected one's."""
    return values[::2] - values[1::2]


def _mean(total: float, count: float) -> float | None:
    return total / count if count and np.isfinite(total) else None
