"""Data for fine-tuning: chat and instruction records, in epochs, packed into micro-batches."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trainer.data.batch import Batch, MicroBatching
from trainer.data.mixing import share_lines, weights_input
from trainer.data.readers.finding import Finder
from trainer.data.records.chat import ChatFormat
from trainer.data.records.examples import Report
from trainer.data.records.held_out import warn_if_trained_before
from trainer.data.records.joint_report import joint_report
from trainer.data.records.preference_shape import Form
from trainer.data.records.question import Question
from trainer.data.records.reader import RECORDS, RecordReader
from trainer.data.records.selection import Selection
from trainer.data.records.splitting import RecordSources
from trainer.data.records.tokenizers import for_records, own_tokenizer, with_default_system
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.engine.rewarded import SHOWN
from trainer.engine.task import Context, Position, Task, epochs_offset
from trainer.errors import InputError
from trainer.generation.scorers import scorers_of
from trainer.models.footprint import RowSizes
from trainer.objectives.objective import Objective
from trainer.pipelines.tasks.record_vocabulary import RecordVocabulary
from trainer.pipelines.tasks.validation_questions import ValidationQuestions
from trainer.pipelines.weights import base_model
from trainer.pipelines.weights.pretrained import DataNeeds, PretrainedWeights
from trainer.runs.manifest import RECORD_LIMIT
from trainer.settings.custom import CustomSettings
from trainer.settings.data_defaults import (
    DataFacts,
    batch_and_rate,
    eval_interval,
    left_to_the_data,
)
from trainer.settings.declare import flag
from trainer.settings.layers import Resolved
from trainer.settings.records import TuneSettings
from trainer.storage.files import sha256_json
from trainer.units import counted

_MANY_EPOCHS = 10

log = logging.getLogger(__name__)


class RecordsTask(Task):
    settings: TuneSettings
    tokenizer: Tokenizer
    is_of_records = True

    def __init__(
        self,
        resolved: Resolved[TuneSettings],
        context: Context,
        *,
        objective: Objective,
        weights: type[PretrainedWeights],
        with_template: Callable[[Tokenizer], Tokenizer],
        form: Form = Form.ANSWERS,
        builds_on_checkpoint: bool = True,
    ) -> None:
        """Read and tokenize the records. `with_template` gives the tokenizer a chat template.

        Unless it `builds_on_checkpoint`, the model is built as the run first began, also where
        --resume PATH will then load other weights into it.
        """
        parent = context.parent
        of_weights = context if builds_on_checkpoint else dataclasses.replace(context, parent=None)
        self.settings = settings = resolved.settings
        self.objective = objective
        self._data = data = Finder(RECORDS, settings, context.inputs_before).find(
            settings.data, settings.val_data
        )
        sources = RecordSources(data, settings, context.display, form)
        saved = weights.find(resolved, of_weights)
        self.settings = settings = weights.settle(resolved, saved).settings
        named = settings.tokenizer if isinstance(settings, CustomSettings) else None
        own = own_tokenizer(parent or saved, named)
        vocabulary = RecordVocabulary(
            own, with_template(for_records(own, sources.readers)), settings, context
        )
        tokenizer = vocabulary.tokenizer
        source = base_model.with_factory(
            saved,
            settings,
            tokenizer.size,
            added=tokenizer.size - own.size,
            seed=settings.seed,
            seq_len=settings.seq_len,
        )
        self.tokenizer = with_default_system(tokenizer, settings.system)
        seq_len = self.longest_row = base_model.seq_len_for(source, resolved)

        read = sources.read(self.tokenizer, seq_len, context.cache)
        if settings.eval_only and "sources" in context.inputs_before:
            split = read.split_as(context.inputs_before)
        else:
            split = read.split(settings.val_fraction)
            if parent and parent.manifest:
                warn_if_trained_before(split.val, parent.manifest.inputs)
        self._train, self._val = split.train, split.val
        self._from_data = left_to_the_data(resolved)
        self._chosen, chosen_line = self._choose_batch_and_rate(source.config)
        settings = dataclasses.replace(settings, **self._chosen)
        batches = math.ceil(len(self._train) / settings.sequences_per_step)
        self.steps_per_epoch = batches * _steps_per_batch(settings.as_dict())
        data_sha256 = self._train.sha256
        self.epochs_offset = epochs_offset(parent, settings, data_sha256, self._epochs_in)
        if resolved.is_given("epochs"):
            self.most_steps = self._steps_for(settings)
        self._given_warmup = settings.warmup_steps
        self.settings = dataclasses.replace(
            settings,
            seq_len=seq_len,
            revision=settings.revision if saved is parent else source.given.revision,
            model=settings.model if saved else source.name,
        )

        val_sha256 = split.val_sha256
        self.validation_key = val_sha256 or ""
        self.evaluation_tokens = sum(part.tokens for part in self._val.values())
        metric_inputs = self._set_up_answers(sources)
        tokens = vocabulary.needs_of(self._train.parts, self._val.values())
        self._new_tokens = len(tokens.new)
        needs = DataNeeds(self.tokenizer, self._longest_read, tokenizer.size, self._end_id, tokens)
        self.weights = trained = weights(source, self.settings, needs)
        self.inputs = {
            "data": data_sha256,
            "val_data": val_sha256,
            "data_weights": weights_input(data.weights),
            "tokenizer": self.tokenizer.vocabulary_sha256,
            **trained.inputs(settings, of_weights),
            **vocabulary.inputs,
            **split.inputs,
            **metric_inputs,
        }
        self.vocab_size = max(source.config.get_text_config().vocab_size, self.tokenizer.size)
        report = joint_report([whole.examples.report for whole in read.whole])
        self.summary = {
            **trained.summary,
            **vocabulary.summary,
            **self._describe_data(report),
            **_limit_line(sources.train, read.whole),
            **chosen_line,
        }
        self.resize(settings)

    def _describe_data(self, report: Report) -> dict[str, str]:
        held_out = sum(map(len, self._val.values()))
        return {
            "records": self._describe_records(report, report.unused_fields),
            "data": f"{len(self._train):,} to train and {held_out:,} to validate; loss on "
            f"{report.trained_tokens:,} of {report.tokens:,} tokens",
        }

    @staticmethod
    def _describe_records(report: Report, unused_fields: Sequence[str]) -> str:
        unused = f"; not used: {', '.join(unused_fields)}" if unused_fields else ""
        return f"{report.kept:,} of {report.records:,} kept, as {report.shape}{unused}"

    def _choose_batch_and_rate(self, config: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """Those of the two that are left to the data, and the summary's line for them."""
        if {"grad_accum", "learning_rate"}.isdisjoint(self._from_data):
            return {}, {}
        width = getattr(config.get_text_config(), "hidden_size", None)
        facts = DataFacts(len(self._train), self._repeated_share, width)
        chosen = batch_and_rate(self.settings, self._from_data, facts)
        flags = " ".join(f"{flag(name)} {value:g}" for name, value in chosen.items())
        return chosen, {"chosen": f"{flags}, for {counted(facts.records, self._noun_for(facts))}"}

    def _noun_for(self, facts: DataFacts) -> str:
        """What the summary calls a training example."""
        if self.objective.rows_per_example == 2:
            return "pair"
        return "formulaic answer" if facts.is_formulaic else "free-form answer"

    def _set_up_answers(self, sources: RecordSources) -> dict[str, str]:
        """Choose the questions and load the metrics. Returns the inputs that those add."""
        settings = self.settings
        every = ValidationQuestions(self._val, sources.validation_readers)
        self._asked = every.to_score() if settings.metric else every.to_show(SHOWN)
        self._questions: list[Question] | None = None
        if self._asked.may_have_prompts:
            self.max_new_tokens = settings.max_new_tokens or self._asked.answer_limit
        if not settings.metric:
            return {}
        if settings.eval_only:
            log.warning("--metric is ignored under --eval-only: `trainer eval` scores answers.")
            return {}
        if not self.questions():
            raise InputError(
                "--metric needs validation records, each with a prompt to answer.",
                "Give --val-data, or a larger --val-fraction.",
            )
        if unasked := len(self._asked) - len(self.questions()):
            log.warning(
                "--metric leaves out %s with no prompt to answer.",
                counted(unasked, "validation record"),
            )
        self.scorers = scorers_of(settings.metric)
        self.scored_tokens, first = self._asked.tokens, self.scorers[0]
        for scorer in self.scorers:
            scorer.require_references(self.questions(), "Choose another --metric.")
            if scorer.name in ("loss", *self.objective.scores):
                raise InputError(
                    f"--metric: val_{scorer.name} is taken.", "Give the function another name."
                )
        scoring = [first.sha256 or settings.metric[0], self.max_new_tokens]
        self.validation_key = sha256_json([self.validation_key, *scoring])
        return {"metric": first.sha256} if settings.patience and first.sha256 else {}

    def questions(self) -> Sequence[Question]:
        if self._questions is None:
            self._questions = self._asked.read(self.tokenizer) if self.max_new_tokens else []
        return self._questions

    def resize(self, settings: TuneSettings) -> None:
        settings = dataclasses.replace(settings, **self._chosen)
        self.steps = settings.max_steps or self._steps_for(settings)
        if "eval_interval" in self._from_data:
            assert self.steps_per_epoch
            held_out = sum(map(len, self._val.values()))
            interval = eval_interval(settings, self.steps, self.steps_per_epoch, held_out)
            self.settings = dataclasses.replace(self.settings, eval_interval=interval)
        warmup = self._given_warmup
        if warmup is None:
            warmup = math.ceil(self.steps * settings.warmup_ratio)
        self.settings = dataclasses.replace(
            self.settings, max_steps=self.steps, warmup_steps=warmup
        )
        epochs = self._epochs_in(self.steps, settings.as_dict())
        self.epochs = epochs + self.epochs_offset
        tokens = self._train.epoch_tokens
        self.tokens = round(epochs * self._epoch_tokens)
        shares, parts = self._train.shares, self._train.parts
        self.summary = {
            **self.summary,
            "length": f"{counted(self.steps, 'step')} with a batch size of "
            f"{settings.sequences_per_step}, {self.epochs:.2f} epochs",
            **share_lines(
                [source.name for source in self._data.train],
                shares,
                [
                    self.epochs * share * len(self._train) / len(part)
                    for share, part in zip(shares, parts, strict=True)
                ],
                [
                    f"{counted(len(part), 'record')}, {own / sum(tokens):.1%} of the tokens"
                    for part, own in zip(parts, tokens, strict=True)
                ],
            ),
        }

    def position(self, step: int) -> Position:
        position = super().position(step)
        if not self.epochs_offset:
            return position
        return dataclasses.replace(position, epoch=math.ceil(self._epochs_after(step)))

    def _epochs_in(self, steps: int, settings: Mapping[str, Any]) -> float:
        batch_size, records = settings["batch_size"] * settings["grad_accum"], len(self._train)
        batches = math.ceil(steps / _steps_per_batch(settings))
        epochs, batches = divmod(batches, math.ceil(records / batch_size))
        return float(epochs + batches * batch_size / records)

    def _epochs_after(self, step: int) -> float:
        return round(self._epochs_in(step, self.settings.as_dict()) + self.epochs_offset, 9)

    def _steps_for(self, settings: TuneSettings) -> int:
        """The step at which --epochs are done. Only --extend counts the earlier steps' own."""
        assert self.steps_per_epoch
        if not settings.extend:
            return settings.epochs * self.steps_per_epoch
        most = math.ceil(settings.epochs - self.epochs_offset) * self.steps_per_epoch
        wanted = float(settings.epochs)
        return max(1, bisect.bisect_left(range(most), wanted, key=self._epochs_after))

    def length_warning(self, steps_done: int) -> str | None:
        if not self.settings.time_budget or self.most_steps or self.epochs <= _MANY_EPOCHS:
            return None
        return (
            f"--time-budget makes {self.epochs:,.0f} epochs of these records, so the model may "
            "memorise them. Add --epochs 3 to end sooner."
        )

    @property
    def row_sizes(self) -> RowSizes:
        return self._sizes_up_to(self._longest_read)

    @property
    def _longest_read(self) -> int:
        """The tokens of the longest row that the model reads."""
        parts = (*self._train.parts, *self._val.values())
        return min(max(part.examples.report.longest for part in parts), self.settings.seq_len)

    @property
    def _epoch_tokens(self) -> float:
        """The tokens that an epoch trains on. A row's last one is only a target."""
        return sum(self._train.epoch_tokens) - len(self._train) * self.objective.rows_per_example

    @property
    def _repeated_share(self) -> float:
        return self._train.repeated_share

    def _sizes_up_to(self, longest: int) -> RowSizes:
        tokens = round(sum(self._train.epoch_tokens))
        # With weights, a step may draw one long record again and again.
        most = math.inf if self._train.weights else tokens
        return RowSizes(min(longest, tokens / len(self._train)), longest, most)

    @property
    def _end_id(self) -> int | None:
        """The id of the token that ends an answer."""
        if not self.tokenizer.chat_templates:
            return self.tokenizer.end_id
        return ChatFormat(self.tokenizer).end_id

    def batches(self, step: int, micro_batching: MicroBatching) -> Iterable[Batch]:
        settings = self.settings
        return self._train.batches(step, settings.sequences_per_step, settings.seed, micro_batching)

    def evaluation(self, micro_batching: MicroBatching, step: int) -> Mapping[str, Iterable[Batch]]:
        return {
            self._data.metric("val_loss", name): part.batches(*micro_batching)
            for name, part in self._val.items()
        }


def _steps_per_batch(settings: Mapping[str, Any]) -> int:
    """The steps that are taken on each batch, under these settings or a manifest's."""
    return int(settings.get("iterations", 1))


def _limit_line(readers: Sequence[RecordReader], read: Sequence[Selection]) -> dict[str, str]:
    """The summary's line for a run in which --max-examples ended the reading of a source."""
    limits = {
        len(examples)
        for reader, examples in zip(readers, read, strict=True)
        if 0 < reader.settings.max_examples <= len(examples)
    }
    if not limits:
        return {}
    counts = " or ".join(f"{limit:,}" for limit in sorted(limits))
    each = " of a source" if len(readers) > 1 else ""
    return {
        RECORD_LIMIT: f"Only the first {counts} records{each} are used. --max-examples 0 uses all."
    }
