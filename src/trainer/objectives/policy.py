"""GRPO's advantages and losses, with TRL's definitions. docs/grpo.md has the formulas."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.records.sampled_batches import SampledBatch
from trainer.models.to_device import to_device
from trainer.objectives.objective import Metrics, Objective
from trainer.settings.rewards import RewardSettings

Rewards = Sequence[float | None]  # None where no reward applies

_ADDED_TO_DEVIATION = 1e-4


class _Tokens(NamedTuple):
    """A value for each trained token."""

    losses: Tensor
    divergences: Tensor
    is_clipped: Tensor


@dataclass(frozen=True)
class PolicyObjective(Objective):
    """The clipped policy gradient, and --beta times the KL divergence from the reference."""

    settings: RewardSettings

    allows_dropout = False  # the model that trains must be the one that sampled
    num_totals = 3

    @property
    def temperature(self) -> float:
        return self.settings.temperature

    def advantages(self, groups: Sequence[Rewards]) -> list[list[float]]:
        """By how much each answer beats the others to its prompt. One with no reward has 0."""
        scale_by = self.settings.scale_rewards
        of_batch = deviation([reward for group in groups for reward in group])

        def of(group: Rewards) -> list[float]:
            if not (own := deviation(group)):  # so that equal rewards give exactly 0
                return [0.0] * len(group)
            mean = statistics.fmean(reward for reward in group if reward is not None)
            scale = (of_batch if scale_by == "batch" else own) + _ADDED_TO_DEVIATION
            scale = 1.0 if scale_by == "none" else scale
            return [0.0 if reward is None else (reward - mean) / scale for reward in group]

        return list(map(of, groups))

    def divisor(self, trained_lengths: Sequence[int]) -> int:
        """What a step's summed loss is divided by, given the trained tokens of every answer.

        Answers that are left out of the backward pass count here, so skipping them changes nothing.
        """
        if self.settings.loss == "dapo":
            return max(1, sum(trained_lengths))
        each = self.settings.max_new_tokens if self.settings.loss == "dr_grpo" else 1
        return each * len(trained_lengths)

    def summed_loss(self, log_probs: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch, SampledBatch):  # a dummy to compile on
            return log_probs.sum()
        weights = batch.copies
        if self.settings.loss not in ("dapo", "dr_grpo"):
            weights = weights / np.repeat(batch.trained_per_row, batch.trained_per_row)
        losses = self._tokens(log_probs, batch).losses
        return (losses.double() * to_device(weights, log_probs.device)).sum()

    def count(self, batch: Batch) -> int:
        return batch.trained_tokens

    def totals(self, log_probs: Tensor, batch: Batch) -> Tensor | None:
        if not isinstance(batch, SampledBatch):
            return None
        tokens, copies = self._tokens(log_probs, batch), to_device(batch.copies, log_probs.device)
        values = torch.stack([copies, copies * tokens.divergences, copies * tokens.is_clipped])
        return values.double().sum(1)

    def metrics(self, totals: Sequence[float]) -> Metrics:
        tokens, *sums = totals
        divergence, clipped = (own / max(1, tokens) if np.isfinite(own) else None for own in sums)
        metrics = {"kl": divergence} if self.settings.beta else {}
        return metrics | ({"clip_ratio": clipped} if self.settings.iterations > 1 else {})

    def _tokens(self, log_probs: Tensor, batch: SampledBatch) -> _Tokens:
        settings, device = self.settings, log_probs.device
        old, reference = batch.old_log_probs, batch.reference_log_probs
        ratios = (log_probs - (log_probs.detach() if old is None else to_device(old, device))).exp()
        advantages = to_device(batch.advantages, device)
        gains = ratios * advantages
        clipped = ratios.clamp(1 - settings.epsilon, 1 + settings.epsilon_high) * advantages
        losses, divergences = -torch.minimum(gains, clipped), torch.zeros_like(log_probs)
        if reference is not None:
            gaps = to_device(reference, device) - log_probs
            # The ratio makes this the gradient of the divergence, and not only its value.
            divergences = (gaps.expm1() - gaps) * ratios
            losses = losses + settings.beta * divergences
        return _Tokens(losses, divergences, clipped < gains)


def deviation(rewards: Rewards) -> float:
    """The sample standard deviation of those that apply, or 0 if fewer than two do."""
    given = [reward for reward in rewards if reward is not None]
    return statistics.stdev(given) if len(given) > 1 else 0.0
