"""Data for reinforcement learning: prompts for the model to answer, and the rewards."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from trainer.data.batch import Batch, MicroBatching
from trainer.data.records.examples import ID_BITS, Examples, Report
from trainer.data.records.preference_shape import Form
from trainer.data.records.question import Question
from trainer.data.records.sampled_batches import sampled_batches
from trainer.data.records.splitting import RecordSources
from trainer.data.records.tokenizers import with_any_template
from trainer.engine.rewarded import Asked, RewardedTask
from trainer.engine.task import Context
from trainer.errors import InputError
from trainer.generation.rewards import Rewards
from trainer.models.footprint import RowSizes
from trainer.objectives.policy import PolicyObjective
from trainer.pipelines.tasks.records import RecordsTask
from trainer.pipelines.weights.pretrained import PretrainedWeights
from trainer.pipelines.weights.reference_model import reference_inputs, with_first_model
from trainer.runs.schemas import SampledAnswer, SampledGroup
from trainer.settings.data_defaults import DataFacts
from trainer.settings.layers import Resolved
from trainer.settings.rewards import RewardSettings
from trainer.settings.scoring import METRIC_KINDS, names_code
from trainer.storage.files import sha256_json
from trainer.units import counted

_MOST_TO_VALIDATE = 1000
_COST_OF_GENERATING = 2  # an estimate, in forward passes over the generated tokens

log = logging.getLogger(__name__)


class PromptTask(RewardedTask, RecordsTask):
    settings: RewardSettings
    objective: PolicyObjective

    def __init__(
        self,
        resolved: Resolved[RewardSettings],
        context: Context,
        *,
        weights: type[PretrainedWeights],
    ) -> None:
        settings = resolved.settings
        if not settings.reward:
            raise InputError("There is no --reward to learn from.", f"Name one: {METRIC_KINDS}.")
        self.rewards = Rewards(settings.reward, settings.reward_weights, settings.reward_timeout)
        self._has_own_reward = any(map(names_code, settings.reward))
        super().__init__(
            with_first_model(resolved, context) if settings.beta else resolved,
            context,
            objective=PolicyObjective(settings),
            weights=weights,
            with_template=lambda own: with_any_template(own, settings.chat_template),
            form=Form.PROMPTS,
            builds_on_checkpoint=not settings.beta,
        )
        if settings.beta:
            self.inputs = {**self.inputs, **reference_inputs(self, self.settings.model, context)}
        weighted = zip(self.rewards.names, self.rewards.weights, strict=True)
        terms = " + ".join(name if x == 1 else f"{x:g} x {name}" for name, x in weighted)
        penalty = f", beta {settings.beta:g}" if settings.beta else ""
        self.summary = {
            **self.summary,
            "reward": f"{terms}, for {settings.generations} answers to each prompt, of up to "
            f"{counted(settings.max_new_tokens, 'token')}; {settings.loss} loss{penalty}",
        }
        self._warn_of_little_room()

    def prompts(self, step: int) -> Sequence[Asked]:
        settings = self.settings
        batch = math.ceil(step / settings.iterations)
        chosen = self._train.for_step(batch, settings.sequences_per_step, settings.seed)
        return [
            self._asked_of(self._train.parts[source].examples, index) for source, index in chosen
        ]

    def validation_prompts(self) -> Sequence[Asked]:
        return self._validation_prompts

    def batches(self, step: int, micro_batching: MicroBatching) -> Iterable[Batch]:
        """The most that a step can train on: answers that all differ, and reach their limit."""
        groups = [
            SampledGroup(
                prompt=prompt.ids,
                answers=[
                    SampledAnswer(ids=[first % self.vocab_size] * room, advantage=1.0, copies=1)
                    for first in range(self.settings.generations)
                ],
            )
            for prompt in self.prompts(step)[micro_batching.share]
            for room in [self._room_after(len(prompt.ids))]
        ]
        return sampled_batches(groups, micro_batching.tokens)

    def evaluation(self, micro_batching: MicroBatching, step: int) -> Mapping[str, Iterable[Batch]]:
        return {}

    def predicted_tokens(self, steps_done: int, last_step: int) -> float:
        settings = self.settings
        answers = settings.generations * min(settings.sequences_per_step, len(self._train))
        passes = _COST_OF_GENERATING + bool(settings.beta) + (settings.iterations > 1)
        return (
            passes * answers * self.row_sizes.mean * (last_step - steps_done) / settings.iterations
        )

    @property
    def row_sizes(self) -> RowSizes:
        """A row is an answer at its limit. Each has an equal part of its prompt."""
        generations, prompt = self.settings.generations, self._mean_prompt
        mean = prompt / generations + self._room_after(round(prompt))
        return RowSizes(mean, self._longest_read, per_example=generations)

    @property
    def _epoch_tokens(self) -> float:
        settings = self.settings
        row = self._mean_prompt + self._room_after(round(self._mean_prompt)) - 1
        return row * len(self._train) * settings.generations * settings.iterations

    @property
    def _longest_read(self) -> int:
        return min(super()._longest_read + self.settings.max_new_tokens - 1, self.longest_row or 0)

    @property
    def _repeated_share(self) -> float:
        return 1.0  # a step has several answers to each prompt, so the smaller batch will do

    def _noun_for(self, facts: DataFacts) -> str:
        return "prompt"

    @property
    def _mean_prompt(self) -> float:
        return sum(self._train.epoch_tokens) / len(self._train) - 1

    @cached_property
    def _validation_prompts(self) -> list[Asked]:
        parts = {name: part.spread(_MOST_TO_VALIDATE) for name, part in self._val.items()}
        used, held_out = (sum(map(len, own.values())) for own in (parts, self._val))
        if used < held_out:
            log.info("Validating on %s of %s prompts.", f"{used:,}", f"{held_out:,}")
        return [
            self._asked_of(part.examples, at)._replace(
                loss_name=self._data.metric("val_loss", name)
            )
            for name, part in parts.items()
            for at in part.indices.tolist()
        ]

    def _set_up_answers(self, sources: RecordSources) -> dict[str, str]:
        """Try the rewards. Returns the input that they add."""
        text = self.tokenizer.encode("0 1").tolist()
        self.rewards.try_out(self._training_questions, text)
        inputs, prompts = {"reward": self.rewards.sha256}, self.validation_prompts()
        recipe = self.settings.reward_recipe(self.settings.as_dict(), inputs)
        self.validation_key = sha256_json([self.validation_key, recipe])
        self.evaluation_tokens = sum(
            len(own.ids) + self._room_after(len(own.ids)) for own in prompts
        )
        return inputs

    def questions(self) -> Sequence[Question]:
        return ()

    def _describe_data(self, report: Report) -> dict[str, str]:
        unused = [] if self._has_own_reward else report.unused_fields
        held_out = sum(map(len, self._val.values()))
        return {
            "records": self._describe_records(report, unused),
            "data": f"{len(self._train):,} prompts to train and {held_out:,} to validate",
        }

    def _training_questions(self) -> Iterator[Question]:
        for part in self._train.parts:
            yield from (self._asked_of(part.examples, at).question for at in part.indices.tolist())

    def _asked_of(self, examples: Examples, index: int) -> Asked:
        assert examples.questions
        (row,), question = examples.rows(index), examples.questions[index]
        columns = self._empty_columns | dict(question.columns)
        return Asked(dataclasses.replace(question, columns=columns), (row[:-1] & ID_BITS).tolist())

    @cached_property
    def _empty_columns(self) -> dict[str, object]:
        """A reward gets None for a column that only other records have, as from `datasets`."""
        stored = (part.examples.questions for part in (*self._train.parts, *self._val.values()))
        return {name: None for own in stored if own for name in own.column_names}

    def _room_after(self, prompt_tokens: int) -> int:
        assert self.longest_row
        return min(self.settings.max_new_tokens, self.longest_row - prompt_tokens)

    def _warn_of_little_room(self) -> None:
        settings = self.settings
        lengths = [part.examples.lengths[part.indices] - 1 for part in self._train.parts]
        most = settings.seq_len - settings.max_new_tokens
        if count := sum(int((own > most).sum()) for own in lengths):
            log.warning(
                "After %s, --seq-len %d leaves an answer fewer tokens than --max-new-tokens %d.",
                *(counted(count, "prompt"), settings.seq_len, settings.max_new_tokens),
            )
