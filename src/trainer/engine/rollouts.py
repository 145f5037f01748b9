"""What a step of reinforcement learning trains on: scored answers from that step's own weights.

Answers that serve several steps are part of the run's `Progress` until the last of those, so a
checkpoint between them has all that the next step needs.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trainer.data.batch import Batch, MicroBatching
from trainer.data.records.sampled_batches import sampled_batches
from trainer.engine.rewarded import Asked, Rewarder, Scored, Validation, mean_rewards
from trainer.errors import LastingError
from trainer.objectives.loss import ModelLoss
from trainer.objectives.objective import Metrics
from trainer.objectives.policy import deviation
from trainer.progress import Advance, Working
from trainer.runs.checkpoints import Progress
from trainer.runs.schemas import Rollout, SampledAnswer, SampledGroup


class Contrast(NamedTuple):
    """The highest and the lowest scoring answer of the group in which those differ most."""

    prompt: str
    high: str
    high_reward: float
    low: str
    low_reward: float


class Rollouts:
    """Samples each step's answers. All ranks call it together, and get the same."""

    def __init__(
        self,
        rewarder: Rewarder,
        trained: Mapping[str, Tensor],
        model_loss: ModelLoss,
        micro_batching: MicroBatching,
    ) -> None:
        """`trained` are the weights that train, while they still are those of the reference."""
        self._rewarder, self._task, self._settings = rewarder, rewarder.task, rewarder.task.settings
        self._model_loss, self._micro_batching = model_loss, micro_batching
        weights = trained.values() if self._settings.beta else ()
        self._swapped = [(weight, weight.detach().clone()) for weight in weights]
        self.contrast: Contrast | None = None  # of the newest answers

    def for_step(self, before: Progress, working: Working) -> Rollout:
        """The answers for the next step. A stop in here changes nothing."""
        step = before.step + 1
        self.contrast = None
        if before.rollout:
            return before.rollout
        prompts = self._task.prompts(step)
        count = len(prompts) * self._settings.generations
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            with (
                working(f"Sampling for step {step:,}", count) as advance,
                self._model_loss.precision(),
            ):
                groups = self._rewarder.sample(prompts, step, advance)
            rollout = self._rollout(prompts, groups)
            if self._settings.iterations > 1:
                self._add_log_probs(rollout, "old_log_probs", nullcontext())
            if self._settings.beta:
                self._add_log_probs(rollout, "reference_log_probs", self._as_reference())
        self.contrast = _contrast(prompts, groups)
        return rollout

    def validate(self, steps_done: int, advance: Advance) -> Validation | None:
        """Score greedy answers, in the precision in which the others are sampled."""
        with torch.compiler.set_stance("force_eager"), self._model_loss.precision():
            return self._rewarder.validate(steps_done, advance)

    def batches(self, rollout: Rollout) -> list[Batch]:
        """This rank's micro-batches. It need not train the groups that it sampled."""
        tokens, share = self._micro_batching
        return [*sampled_batches(rollout["groups"][share], tokens)]

    def noted(self, after: Progress, rollout: Rollout) -> Progress:
        """The progress after a step, with what it has to keep of its answers."""
        metrics = rollout["metrics"]
        return dataclasses.replace(
            after,
            metrics=metrics | after.metrics,
            rollout=rollout if after.step % self._settings.iterations else None,
            steps_without_signal=0 if rollout["has_signal"] else after.steps_without_signal + 1,
        )

    def _rollout(self, prompts: Sequence[Asked], groups: Sequence[Sequence[Scored]]) -> Rollout:
        settings, objective = self._settings, self._task.objective
        advantages = objective.advantages([[own.reward for own in group] for group in groups])
        kept: list[SampledGroup] = []
        lengths, tokens = [], 0
        for prompt, group, of_group in zip(prompts, groups, advantages, strict=True):
            copies: Counter[tuple[tuple[int, ...], float]] = Counter()
            for answer, advantage in zip(group, of_group, strict=True):
                is_masked = settings.mask_truncated and answer.is_cut
                lengths.append(0 if is_masked else len(answer.ids))
                tokens += len(prompt.ids) + len(answer.ids) - 1
                if not is_masked and (advantage or settings.beta):  # or its gradient is zero
                    copies[tuple(answer.ids), advantage] += 1
            # Sorted, so that answers which begin alike are neighbours, and share those tokens.
            answers = [
                SampledAnswer(ids=list(ids), advantage=advantage, copies=count)
                for (ids, advantage), count in sorted(copies.items())
            ]
            kept += [SampledGroup(prompt=prompt.ids, answers=answers)] if answers else []
        return Rollout(
            groups=kept,
            divisor=objective.divisor(lengths),
            tokens=tokens,
            has_signal=any(own["advantage"] for group in kept for own in group["answers"]),
            metrics=_metrics(groups, advantages, self._task.rewards.names),
        )

    def _add_log_probs(
        self,
        rollout: Rollout,
        key: Literal["old_log_probs", "reference_log_probs"],
        weights: AbstractContextManager[None],
    ) -> None:
        """Give every answer the log-probabilities of its tokens under those weights."""
        group, own = self._rewarder.group, list[list[float]]()
        with weights:
            for batch in self.batches(rollout):
                rows = self._model_loss.log_probs(batch).cpu().split(batch.trained_per_row)
                own += (row.tolist() for row in rows)
        for rank, theirs in enumerate(group.all_gather_objects(own, self._rewarder.check_stop)):
            groups = rollout["groups"][rank :: group.size]
            answers = (answer for sampled in groups for answer in sampled["answers"])
            for answer, log_probs in zip(answers, theirs, strict=True):
                if not torch.tensor(log_probs).isfinite().all():
                    raise LastingError(
                        "The model gives log-probabilities that are not finite.",
                        "Pass --dtype float32, or check it with `trainer eval`.",
                    )
                answer[key] = log_probs

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        """A context in which the model has its first weights. No second model is needed."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, other in self._swapped:
            weight.data, other.data = other.data, weight.data


def _metrics(
    groups: Sequence[Sequence[Scored]], advantages: Sequence[Sequence[float]], names: Sequence[str]
) -> Metrics:
    answers = [answer for group in groups for answer in group]
    tokens = sum(len(answer.ids) for answer in answers)
    entropies = [answer.entropy for answer in answers if answer.entropy is not None]
    return mean_rewards(answers, names) | {
        "reward_std": deviation([answer.reward for answer in answers]),
        "completion_tokens": tokens / len(answers),
        "cut_answers": sum(answer.is_cut for answer in answers) / len(answers),
        "flat_groups": sum(not any(group) for group in advantages) / len(groups),
        "entropy": sum(entropies) / tokens if entropies else None,
    }


def _contrast(prompts: Sequence[Asked], groups: Sequence[Sequence[Scored]]) -> Contrast | None:
    found = []
    for prompt, group in zip(prompts, groups, strict=True):
        if scored := sorted((own.reward, own.text) for own in group if own.reward is not None):
            asked = prompt.question.messages[-1]["content"]
            found.append(Contrast(asked, *scored[-1][::-1], *scored[0][::-1]))
    return max(found, key=lambda own: own.high_reward - own.low_reward, default=None)
