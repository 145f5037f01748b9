"""Reads every source of records, and divides the examples into training and validation."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.mixing import joint_sha256
from trainer.data.readers.data_sources import Data, DataSource
from trainer.data.records import held_out
from trainer.data.records.mix import RecordMix
from trainer.data.records.preference_shape import Form
from trainer.data.records.reader import RecordReader
from trainer.data.records.selection import Keys, Selection, usable
from trainer.data.records.tokenising import read_examples
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.errors import InputError
from trainer.progress import Display
from trainer.settings.records import RecordSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitRecords:
    train: RecordMix
    val: Mapping[str, Selection]  # by the name of its source; none is empty
    inputs: Mapping[str, Any]  # `sources` and `val_sources`, for the run's manifest

    @property
    def val_sha256(self) -> str | None:
        return joint_sha256([part.sha256 for part in self.val.values()]) if self.val else None


class RecordSources:
    """A reader for each source of --data, for its own validation files, and for --val-data."""

    def __init__(
        self, data: Data, settings: RecordSettings, display: Display, form: Form = Form.ANSWERS
    ) -> None:
        def whole(source: DataSource) -> RecordReader:
            return RecordReader(
                source, dataclasses.replace(settings, max_examples=0), display, form
            )

        self.data = data
        self.train = [RecordReader(source, settings, display, form) for source in data.train]
        self.own_val = {
            source.name: whole(source.validation) for source in data.train if source.validation
        }
        self.val = {source.name: whole(source) for source in data.val}

    @property
    def readers(self) -> list[RecordReader]:
        return [*self.train, *self.own_val.values(), *self.val.values()]

    @property
    def validation_readers(self) -> dict[str, RecordReader]:
        """What reads the validation records of each source, by its name."""
        names = (source.name for source in self.data.train)
        return dict(zip(names, self.train, strict=True)) | self.own_val | self.val

    def read(self, tokenizer: Tokenizer, seq_len: int, cache: Path) -> "ReadRecords":
        def select(reader: RecordReader) -> Selection:
            examples = read_examples(reader, tokenizer, seq_len, cache)
            return usable(examples, reader.name, names_it=len(self.readers) > 1)

        return ReadRecords(
            self.data,
            [select(reader) for reader in self.train],
            {name: select(reader) for name, reader in self.own_val.items()},
            {name: select(reader) for name, reader in self.val.items()},
        )


@dataclass(frozen=True)
class ReadRecords:
    """The usable examples of each reader, before any is held out."""

    data: Data
    whole: Sequence[Selection]
    own_val: Mapping[str, Selection]
    val: Mapping[str, Selection]

    def split(self, fraction: float | None) -> SplitRecords:
        """Hold out a part of each source that has no validation data of its own."""
        separate = [part.keys for part in (*self.own_val.values(), *self.val.values())]
        if warning := overlap_warning([whole.keys for whole in self.whole], separate):
            log.warning("%s", warning)
        self.data.warn_if_fraction_is_unused(fraction)
        held = [
            whole.split(0 if self.val or source.validation else fraction)[1]
            for source, whole in zip(self.data.train, self.whole, strict=True)
        ]
        return self._without(held)

    def split_as(self, inputs: Mapping[str, Any]) -> SplitRecords:
        """Hold out what a run did, by its inputs. It is an error if this is other data."""
        held, own_val = [], dict[str, Selection]()
        for source, whole, record in zip(
            self.data.train, self.whole, inputs["sources"], strict=True
        ):
            found = held_out.find(self.own_val.get(source.name, whole), record, source.path)
            held.append(whole.split(0)[1] if source.validation else found)
            own_val |= {source.name: found} if source.validation else {}
        val = {
            source.name: held_out.find(self.val[source.name], record, source.path)
            for source, record in zip(self.data.val, inputs.get("val_sources", ()), strict=False)
        }
        return dataclasses.replace(self, own_val=own_val, val=val)._without(held)

    def _without(self, held: Sequence[Selection]) -> SplitRecords:
        """Train on all but `held`. What one source holds out, no other trains on either."""
        keys = np.concatenate([part.keys for part in held])
        train = [whole.where(~np.isin(whole.keys, keys)) for whole in self.whole]
        val, records = dict(self.val), []
        for source, whole, part, own in zip(self.data.train, self.whole, train, held, strict=True):
            if not len(part):
                raise InputError(
                    f"All the records of {source.path} are held out, as other sources have them.",
                    "Leave it out, or give --val-data.",
                )
            if shared := len(whole) - len(part) - len(own):
                log.info(
                    "Leaving out %d records of %s that other sources hold out.", shared, source.path
                )
            validation = self.own_val.get(source.name, own)
            records.append(source.describe() | held_out.describe(part, validation))
            if len(validation):
                val[source.name] = validation
        val_records = [
            source.describe() | held_out.describe(None, self.val[source.name])
            for source in self.data.val
        ]
        inputs = {"sources": records, "val_sources": val_records}
        return SplitRecords(RecordMix(train, self.data.weights), val, inputs)


def overlap_warning(train: Sequence[Keys], val: Sequence[Keys]) -> str | None:
    """A warning that counts the validation records that are also training records."""
    if not val:
        return None
    keys = np.concatenate(val)
    count = int(np.isin(keys, np.concatenate(train)).sum())
    if not count:
        return None
    return (
        f"{count:,} of {len(keys):,} validation records are also in the training data. This "
        "overlap makes the validation loss look better than it is: remove them from either."
    )
