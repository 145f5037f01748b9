"""Divides sources of records as a model's run divided them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data.readers.data_sources import DataSource
from trainer.data.records import held_out
from trainer.data.records.examples import Examples
from trainer.data.records.preference_shape import Form
from trainer.data.records.reader import RECORDS, Findings, RecordReader
from trainer.data.records.selection import Selection, usable
from trainer.data.records.tokenising import read_examples
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.errors import InputError, OtherDataError, first_line
from trainer.progress import Display
from trainer.settings.tools import EvalSettings
from trainer.tools.evaluation.sources import Reading, Wanted
from trainer.tools.evaluation.splits import Divided, Splits

# These decide the examples that a run kept, and so their hash.
_SELECTING = ("seq_len", "system", "train_on", "min_tokens", "max_examples")

log = logging.getLogger(__name__)


class Preferences(NamedTuple):
    parts: Sequence[Selection]
    form: Form


class RecordSplits(Splits[Selection]):
    KIND = RECORDS

    def __init__(
        self, wanted: Wanted, tokenizer: Tokenizer, seq_len: int, cache: Path, display: Display
    ) -> None:
        super().__init__(wanted)
        self._tokenizer, self._seq_len = tokenizer, seq_len
        self._cache, self._display = cache, display
        self._readers: list[tuple[Examples, RecordReader]] = []

    def choose(self) -> tuple[str, list[Selection]]:
        split, parts = super().choose()
        most = self.wanted.resolved.settings.max_examples or None
        return split, [Selection(part.examples, part.indices[:most]) for part in parts]

    def reader_of(self, part: Selection) -> RecordReader:
        """What read the records of a part that `choose` gave."""
        return next(reader for examples, reader in self._readers if examples is part.examples)

    def preferences_in(self, parts: Sequence[Selection]) -> Preferences | None:
        """Those parts as pairs or labelled answers, if they all are of one of these forms."""
        readers = list(map(self.reader_of, parts))
        if self.wanted.is_of_preference_run:
            forms = {reader.form for reader in readers}
            is_one = len(forms) == 1 and Form.ANSWERS not in forms
            return Preferences(parts, forms.pop()) if is_one else None
        forms = {reader.found_form() for reader in readers}
        if len(forms) != 1 or (form := forms.pop()) is Form.ANSWERS:
            return None
        try:
            return Preferences([self._read_as(form, part) for part in parts], form)
        except InputError as error:
            log.warning("The preferences are not scored: %s", first_line(error))
            return None

    def _read_as(self, form: Form, part: Selection) -> Selection:
        """The examples in that form that have the prompts of these."""
        reader = self.reader_of(part)
        other = reader.reading(form)
        whole = usable(
            read_examples(other, self._tokenizer, self._seq_len, self._cache), reader.name
        )
        if len(part) == len(part.examples):
            return whole
        wanted = frozenset(part.keys.tolist())
        both = reader.read(lambda record: (reader.key_of(record), other.key_of(record)), Findings())
        prompts = np.array([prompt for _, (key, prompt) in both if key in wanted], np.uint64)
        if not len(found := whole.where(np.isin(whole.keys, prompts))):
            raise InputError(f"none of these records of {reader.name} is a usable one.")
        return found

    def _as_other_data(self, reading: Reading) -> Divided[Selection]:
        whole = self._usable(reading.source, reading.settings)
        if separate := self._validation_split(reading):
            return Divided([whole], [separate], [whole, separate])
        train, val = whole.split(self.wanted.held_out_fraction)
        return Divided([train], [val] if len(val) else [], [whole], prefers_val=False)

    def _as_training_data(self, reading: Reading) -> Divided[Selection]:
        whole = self._usable(reading.source, self._with_limit_of_run(reading))
        separate = self._validation_split(reading)
        record = reading.record or self._derived_record(reading)
        if record is None:
            raise OtherDataError(reading.source.path)
        val = held_out.find(separate or whole, record, reading.source.path)
        train = whole.where(~np.isin(whole.keys, val.keys))
        return Divided([train], [val] if len(val) else [], [whole], is_trained=True)

    def _as_validation_data(self, reading: Reading) -> Divided[Selection]:
        whole = self._usable(reading.source, dataclasses.replace(reading.settings, max_examples=0))
        if reading.record:
            return Divided([], [], [held_out.find(whole, reading.record, reading.source.path)])
        assert self.wanted.run
        if self._as_kept(reading, max_examples=0).sha256 != self.wanted.run.inputs.get("val_data"):
            raise OtherDataError(reading.source.path)
        return Divided([], [], [whole])

    def _is_run_source(self, reading: Reading) -> bool:
        return 2 * self._share_of_trained(reading) > 1

    def _holds_trained(self, reading: Reading) -> bool:
        return self._share_of_trained(reading) > 0

    def _share_of_trained(self, reading: Reading) -> float:
        record = reading.record or self._derived_record(reading)
        if not (record and "trained_keys" in record):
            return 0
        examples = self._examples(reading.source, self._with_limit_of_run(reading), self._seq_len)
        return held_out.share_of_trained(examples.keys, record)

    def _derived_record(self, reading: Reading) -> Mapping[str, Any] | None:
        """For a run that recorded only hashes: its split, made again and checked against them."""
        run = self.wanted.run
        if not (run and "warmup_ratio" in run.settings and len(kept := self._as_kept(reading))):
            return None
        train, val = kept.split(self.wanted.held_out_fraction)
        is_same = train.sha256 == run.inputs["data"] or val.sha256 == run.inputs.get("val_data")
        return held_out.describe(train, val) if is_same else None

    def _as_kept(self, reading: Reading, **changes: Any) -> Selection:
        """The examples that the run would keep, whatever is asked for now."""
        recorded = {name: self.wanted.recorded(name) for name in _SELECTING} | changes
        settings = dataclasses.replace(reading.settings, **recorded)
        examples = self._examples(reading.source, settings, recorded["seq_len"])
        return Selection(examples, np.arange(len(examples)))

    def _with_limit_of_run(self, reading: Reading) -> EvalSettings:
        """What the run held out is among as many records as it read."""
        return dataclasses.replace(
            reading.settings, max_examples=self.wanted.recorded("max_examples") or 0
        )

    def _validation_split(self, reading: Reading) -> Selection | None:
        source, settings = reading.source.validation, reading.settings
        return (
            self._usable(source, dataclasses.replace(settings, max_examples=0)) if source else None
        )

    def _usable(self, source: DataSource, settings: EvalSettings) -> Selection:
        examples = self._examples(source, settings, self._seq_len)
        return usable(examples, source.path, names_it=len(self.wanted.places) > 1)

    def _examples(self, source: DataSource, settings: EvalSettings, seq_len: int) -> Examples:
        reader = RecordReader(source, settings, self._display)
        if self.wanted.is_of_own_prompts:
            reader = reader.reading(Form.PROMPTS)
        elif self.wanted.is_of_preference_run:
            as_trained = Form.LABELLED if self.wanted.recorded("loss") == "kto" else Form.PAIRS
            reader = reader.reading(as_trained if self.wanted.own_flag else reader.found_form())
        examples = read_examples(reader, self._tokenizer, seq_len, self._cache)
        self._readers.append((examples, reader))
        return examples
