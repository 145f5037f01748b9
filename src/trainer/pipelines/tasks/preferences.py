"""Data for preference tuning: pairs or labelled answers, and the reference's part in each step."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from trainer.data.batch import Batch, MicroBatching
from trainer.data.order import Indices
from trainer.data.readers.data_sources import DataSource
from trainer.data.records.preference_batches import PreferenceSet, ReferenceBlock
from trainer.data.records.preference_shape import Form
from trainer.data.records.selection import Selection
from trainer.data.records.tokenizers import with_any_template
from trainer.engine.task import Context
from trainer.errors import InputError
from trainer.models.footprint import RowSizes
from trainer.objectives.objective import Objective
from trainer.pipelines.tasks.records import RecordsTask
from trainer.pipelines.weights.pretrained import PretrainedWeights
from trainer.pipelines.weights.reference_model import reference_inputs, with_first_model
from trainer.settings.layers import Resolved
from trainer.settings.preferences import PreferenceSettings
from trainer.storage.files import sha256_json
from trainer.units import counted

_LEAST_VALIDATION_BLOCK = 32
_STEPS_BETWEEN_CHECKS = 256
_MOST_IMBALANCE = 2  # of KTO's good and bad answers, each times its weight

log = logging.getLogger(__name__)


class PreferenceTask(RecordsTask):
    settings: PreferenceSettings

    def __init__(
        self,
        resolved: Resolved[PreferenceSettings],
        context: Context,
        *,
        objective: Objective,
        weights: type[PretrainedWeights],
    ) -> None:
        settings = resolved.settings
        super().__init__(
            with_first_model(resolved, context) if settings.has_reference else resolved,
            context,
            objective=objective,
            weights=weights,
            with_template=lambda own: with_any_template(own, settings.chat_template),
            form=Form.PAIRS if settings.is_paired else Form.LABELLED,
            builds_on_checkpoint=not settings.has_reference,
        )
        self.validation_key = sha256_json(
            [self.validation_key, settings.loss_recipe(settings.as_dict())]
        )
        reference = "no reference model"
        if settings.has_reference:
            self._require_known_tokens()
            self.inputs = {**self.inputs, **reference_inputs(self, self.settings.model, context)}
            reference = "against the model that training starts from"
        self.summary = {
            **self.summary,
            "loss": f"{settings.loss}, beta {settings.beta:g}, {reference}",
        }
        if not settings.is_paired:
            self._warn_of_imbalance()

    def batches(self, step: int, micro_batching: MicroBatching) -> Iterable[Batch]:
        examples, numbers = self._train_set, self._numbers_of(step)
        return examples.batches(numbers, micro_batching, examples.chosen_tokens(numbers))

    def evaluation(self, micro_batching: MicroBatching, step: int) -> Mapping[str, Iterable[Batch]]:
        def batches(source: int) -> Iterator[Batch]:
            for numbers in self._validation_blocks(source):
                yield from self.val_set.batches(numbers, micro_batching, self._val_chosen_tokens)

        names = (self._data.metric("val_loss", name) for name in self._val)
        return {name: batches(source) for source, name in enumerate(names)}

    @property
    def reference_key(self) -> object:
        settings = self.settings
        if not settings.has_reference:
            return None
        inputs = ("data", "val_data", "model_files", "token_rows", "model", "adapter")
        names = (*settings.shape_names, "quantize_base", "seq_len", "seed")
        return [
            [self.inputs.get(name) for name in inputs],
            [settings.is_paired, *map(settings.as_dict().get, names)],
            [self._with_prompts(sources) for sources in (self._data.train, self._data.val)],
        ]

    def reference_blocks(self, steps_done: int, check: Callable[[], None]) -> list[ReferenceBlock]:
        """A block holds the examples that a step is the first to train on.

        So a short run computes no more than it uses, and in step 1 the model meets the very
        micro-batches that the reference was computed on.
        """
        if not self.settings.has_reference:
            return []
        is_needed = np.zeros(len(self._train_set), bool)
        for numbers in self._new_in_each_step(steps_done + 1, check):
            is_needed[numbers] = True
        blocks = [
            ReferenceBlock(self.val_set, numbers, is_validation=True)
            for source in range(len(self._val))
            for numbers in self._validation_blocks(source)
        ]
        if steps_done >= self.steps:
            return blocks
        return blocks + [
            ReferenceBlock(self._train_set, numbers, is_validation=False)
            for numbers in self._new_in_each_step(1, check)
            if is_needed[numbers].any()
        ]

    def predicted_tokens(self, steps_done: int, last_step: int) -> float:
        settings, per_step = self.settings, self.tokens / self.steps
        assert self.steps_per_epoch
        first_epoch = min(last_step, self.steps_per_epoch) * per_step + self.evaluation_tokens
        reference = first_epoch if settings.has_reference and not steps_done else 0
        # KTO also reads a mismatched row for each.
        return (
            reference if settings.is_paired else 2 * reference + (last_step - steps_done) * per_step
        )

    @property
    def row_sizes(self) -> RowSizes:
        """A pair counts as one row, since it is never divided between micro-batches."""
        parts = (*self._train.parts, *self._val.values())
        longest = max(int(part.examples.lengths[part.indices].max()) for part in parts)
        return self._sizes_up_to(longest)

    @property
    def _longest_read(self) -> int:
        """A mismatched row may have the longest prompt with the longest answer."""
        longest = super()._longest_read
        return longest if self.settings.is_paired else min(2 * longest, self.settings.seq_len)

    @property
    def _repeated_share(self) -> float:
        return 0.0  # unlike labels, preferences need not be learnt exactly

    @cached_property
    def _train_set(self) -> PreferenceSet:
        return self._set_of(self._train.parts, self._data.train)

    @cached_property
    def val_set(self) -> PreferenceSet:
        by_name = {source.name: source for source in (*self._data.train, *self._data.val)}
        return self._set_of([*self._val.values()], [by_name[name] for name in self._val])

    @cached_property
    def _val_chosen_tokens(self) -> float:
        return self.val_set.chosen_tokens(np.arange(len(self.val_set)))

    def _set_of(self, parts: Sequence[Selection], sources: Sequence[DataSource]) -> PreferenceSet:
        longest = None if self.settings.is_paired else self._longest_read
        return PreferenceSet(
            parts, with_prompts=self._with_prompts(sources), mismatched_up_to=longest
        )

    def _with_prompts(self, sources: Sequence[DataSource]) -> list[bool]:
        """For each source, whether the supervised loss covers its prompts."""
        settings = self.settings
        return [
            bool(settings.sft_weight) and source.reading(settings).train_on == "all"
            for source in sources
        ]

    def _numbers_of(self, step: int) -> Indices:
        examples = self._train.for_step(step, self.settings.sequences_per_step, self.settings.seed)
        return self._train_set.numbers_of(examples)

    def _new_in_each_step(self, first: int, check: Callable[[], None]) -> Iterator[Indices]:
        """For each step from `first` on, the examples that none since `first` has had."""
        is_new = np.ones(left := len(self._train_set), bool)
        for step in range(first, self.steps + 1):
            if step % _STEPS_BETWEEN_CHECKS == 0:
                check()
            numbers = np.fromiter(dict.fromkeys(self._numbers_of(step).tolist()), np.int64)
            yield (numbers := numbers[is_new[numbers]])
            is_new[numbers] = False
            if not (left := left - len(numbers)):
                return

    def _validation_blocks(self, source: int) -> list[Indices]:
        numbers = self.val_set.numbers_in(source)
        size = max(_LEAST_VALIDATION_BLOCK, self.settings.sequences_per_step)
        return np.split(numbers, range(size, len(numbers), size))

    def _require_known_tokens(self) -> None:
        if self._new_tokens:
            raise InputError(
                f"This would add {counted(self._new_tokens, 'token')} that the reference model "
                "has not learnt.",
                "Teach them first, with `trainer sft` or `trainer lora`, and give that run as "
                "--model. Or pass --loss orpo, which needs no reference.",
            )

    def _warn_of_imbalance(self) -> None:
        reports = [part.examples.report for part in self._train.parts]
        bad = sum(report.bad_answers for report in reports)
        good = sum(report.kept for report in reports) - bad
        if not (good and bad):
            log.warning("All answers are labelled as %s. KTO needs both.", "bad" if bad else "good")
            return
        settings = self.settings
        ratio = good * settings.desirable_weight / (bad * settings.undesirable_weight)
        if max(ratio, 1 / ratio) > _MOST_IMBALANCE and not self._train.weights:
            log.warning(
                "%s answers are good and %s bad. %s would balance them.",
                *(f"{good:,}", f"{bad:,}"),
                f"--undesirable-weight {ratio * settings.undesirable_weight:.2g}"
                if ratio > 1
                else f"--desirable-weight {settings.desirable_weight / ratio:.2g}",
            )
