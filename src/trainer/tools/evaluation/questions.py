"""Which records `eval` has the model answer, and by which fields it reads them."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.data.order import spread
from trainer.data.records.question import Question
from trainer.data.records.questions import read_questions
from trainer.data.records.reader import RECORDS, Findings, RecordReader
from trainer.errors import InputError
from trainer.progress import Display
from trainer.tools.evaluation.sources import Wanted

_OF_THE_RESPONSE = ("response_field", "response_template", "rejected_field", "label_field")


@dataclass(frozen=True)
class SourceOfQuestions:
    """A source's records, or with `keys` those that have one of these content keys."""

    reader: RecordReader
    ends: Sequence[str] = ()  # the texts of end tokens, which are no part of a reference
    keys: frozenset[int] | None = None

    def read(self, findings: Findings) -> Iterator[Question]:
        return read_questions(self.reader, findings, self.ends, self.keys)


class Questions:
    """The questions of some sources, which are read anew each time and so never all held."""

    def __init__(self, sources: Sequence[SourceOfQuestions], most: int, name: str) -> None:
        """`most` limits the questions of each source, unless it is 0."""
        self._sources, self._most, findings = sources, most, Findings()
        self._counts, self.has_references = [0] * len(sources), False
        for place, source in enumerate(sources):
            for question in source.read(findings):
                self._counts[place] += 1
                self.has_references |= question.reference is not None
        if not len(self):
            raise InputError(f"No record of {name} has a prompt to answer.")
        self.skipped, self.unasked = findings.broken, findings.unasked

    @property
    def files(self) -> set[Path]:
        readers = (source.reader for source in self._sources)
        return {
            file.path.resolve() for reader in readers for file in reader.sources if not file.is_hub
        }

    def __len__(self) -> int:
        return sum(min(count, self._most or count) for count in self._counts)

    def __iter__(self) -> Iterator[Question]:
        for source, count in zip(self._sources, self._counts, strict=True):
            chosen = set(spread(count, self._most).tolist()) if self._most else range(count)
            for index, question in enumerate(source.read(Findings())):
                if index in chosen:
                    yield question


def whole_sources(wanted: Wanted, ends: Sequence[str] = ()) -> list[SourceOfQuestions]:
    return [
        SourceOfQuestions(RecordReader(reading.source, reading.settings, Display()), ends)
        for reading in wanted.whole(RECORDS)
    ]


def with_fields_of_run(wanted: Wanted) -> Wanted:
    """Read other data with the run's fields and templates, if it has those fields.

    Records that are only to be answered may lack those of the response.
    """
    run, resolved = wanted.run, wanted.resolved
    if run is None or wanted.own_flag:
        return wanted
    prompt, response = (
        [] if any(map(resolved.is_given, side)) else list(filter(run.settings.get, side))
        for side in (("prompt_field", "prompt_template"), _OF_THE_RESPONSE)
    )
    # Any file has a first and a second column, so its own names count for more.
    is_numbered = any(str(run.settings[name]).isdecimal() for name in prompt + response)
    if is_numbered and _is_readable(wanted):
        return wanted
    for names in filter(None, (prompt + response, prompt if resolved.settings.generates else [])):
        fitted = dataclasses.replace(wanted, resolved=resolved.with_recorded(run.settings, names))
        if _is_readable(fitted):
            return fitted
    return wanted


def _is_readable(wanted: Wanted) -> bool:
    with suppress(InputError):
        return all(next(source.read(Findings()), None) for source in whole_sources(wanted))
    return False
