"""Reads the records of --data one at a time, and reports or counts the broken ones."""

import copy
import dataclasses
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from trainer.data.readers.data_sources import DataKind, DataSource
from trainer.data.readers.fields import Fields, as_text
from trainer.data.readers.finding import Finder
from trainer.data.readers.rows import Row, read_rows
from trainer.data.readers.sources import Source, total_size
from trainer.data.records.marks import are_verdicts, is_true_or_false, read_label
from trainer.data.records.messages import Conversation, gist
from trainer.data.records.preference_shape import Form, PreferenceShape, form_of
from trainer.data.records.question import Question
from trainer.data.records.shapes import (
    Record,
    Shape,
    find_shape,
    find_shape_for_rewards,
    find_shape_of_prompts,
    header_hints,
)
from trainer.data.records.supervised import read_before_answer, read_conversation
from trainer.data.records.turns import holds_turns
from trainer.data.records.unused import file_notes, lost_fields
from trainer.errors import BadRecordError, InputError
from trainer.progress import Advance, Display
from trainer.settings.records import PreferenceFieldSettings, RecordSettings
from trainer.settings.text import RECORD_SUFFIXES

# Model-written: questions with answers, preference pairs, and questions to reward.
_BUILTIN = {
    f"builtin:{name}": str(Path(__file__).with_name(f"{name}.jsonl"))
    for name in ("lighthouse", "brevity", "errands")
}
RECORDS = DataKind(RECORD_SUFFIXES, _BUILTIN)
_MOST_PROBLEMS_SHOWN = 3
_MOST_FIELDS_SHOWN = 30
_MOST_LABELS_READ_AHEAD = 100_000

T = TypeVar("T")


@dataclasses.dataclass
class Findings:
    """What reading found besides good records: shapes, unused fields, notes and errors."""

    shapes: dict[str, None] = dataclasses.field(default_factory=dict)  # as ordered sets
    unused_fields: dict[str, None] = dataclasses.field(default_factory=dict)
    unused_keys: dict[str, None] = dataclasses.field(default_factory=dict)  # of turns
    remarks: Counter[str] = dataclasses.field(default_factory=Counter)  # with a count of records
    notes: list[str] = dataclasses.field(default_factory=list)
    broken: int = 0
    unasked: int = 0  # records that were read for their questions, and have none
    problems: list[str] = dataclasses.field(default_factory=list)  # of the first broken records


def holds_records(name: str) -> bool:
    """Whether `name` is a source of records, as opposed to text files."""
    path = Path(name)
    found = [Source(str(file)) for file in path.rglob("*")] if path.is_dir() else [Source(name)]
    return name in _BUILTIN or any(
        source.is_hub or source.suffix in RECORD_SUFFIXES for source in found
    )


class RecordReader:
    def __init__(
        self,
        source: DataSource | str,
        settings: RecordSettings,
        display: Display,
        form: Form = Form.ANSWERS,
    ) -> None:
        """Read a source that was found, or the one at a path."""
        if isinstance(source, str):
            (source,) = Finder(RECORDS, settings).find(source).train
        self.name = source.path
        self.settings = source.reading(settings)
        self._display = display
        self.sources, self.form = source.files, form

    def reading(self, form: Form) -> "RecordReader":
        """A reader of the same source in that form."""
        other = copy.copy(self)
        other.form = form
        return other

    def fingerprint(self) -> list[object]:
        """Everything that decides which records are read, for a cache key."""
        given = self.settings.as_dict()
        chosen = [given.get(name) for name in PreferenceFieldSettings.declarations()]
        sources = [[source.name, source.fingerprint(), source.options] for source in self.sources]
        return [*sources, *chosen, self.form.value]

    def key_of(self, record: Record) -> int:
        """The hash that decides whether a record is held out, under any --system.

        For preferences and prompts it is of the prompt alone, so that its records stay together.
        """
        content: object = record
        if isinstance(record, Conversation):
            content = [record.without_system or record.messages, record.tools]
            if self.form is not Form.ANSWERS:
                question = Question.of("", record) if self.form is Form.PROMPTS else None
                turns = question.messages if question else record.prompt
                content = [gist(turn) for turn in turns if turn["role"] != "system"]
        digest = hashlib.blake2b(json.dumps(content, default=str).encode(), digest_size=8)
        return int.from_bytes(digest.digest())

    def found_form(self) -> Form:
        """What the first record seems to hold. A broken one is left for `read` to report."""
        settings = self.settings
        assert isinstance(settings, PreferenceFieldSettings)
        file = _File(self.sources[0], settings, Findings(), needs_answers=True)
        for where, row in itertools.islice(file.rows(lambda _: None, lambda _: None), 1):
            try:
                return form_of(Fields(row), settings)
            except BadRecordError as error:
                if settings.rejected_field or settings.label_field:
                    raise InputError(f"{where}: {error}") from None
        return Form.ANSWERS

    def read(
        self, use: Callable[[Record], T], findings: Findings, *, needs_answers: bool = True
    ) -> Iterator[tuple[str, T]]:
        """Yield each record's location, and what `use` returns for it.

        `use` may raise BadRecordError, which counts as any other broken record does.
        """
        with self._display.working("Reading records", total_size(self.sources)) as advance:
            for source in self.sources:
                file = _File(source, self.settings, findings, needs_answers=needs_answers)
                if self.form is Form.PROMPTS:
                    file = _PromptFile(source, self.settings, findings)
                elif self.form is not Form.ANSWERS:
                    file = _PreferenceFile(source, self.settings, findings, self.form)
                for where, row in file.rows(advance, findings.notes.append):
                    try:
                        record = file.record(row)
                        result = use(record)
                        if isinstance(record, Conversation):
                            findings.remarks.update(record.remarks)
                        yield where, result
                    except BadRecordError as error:
                        file.raise_or_skip(f"{where}: {error}")


class _File:
    """Makes records of the rows of one file, in the shape of its first."""

    def __init__(
        self, source: Source, settings: RecordSettings, findings: Findings, *, needs_answers: bool
    ) -> None:
        self._source = source
        self._settings = source.reading(settings)
        self._findings = findings
        self._find_shape = find_shape if needs_answers else find_shape_of_prompts
        self._shape: Shape | None = None
        self._judges: dict[str, bool] = {}

    def rows(self, advance: Advance, note: Callable[[str], None]) -> Iterator[Row]:
        return read_rows(self._source, self._settings, advance, header_hints(self._settings), note)

    def record(self, row: object) -> Record:
        fields, findings = self._fields(row), self._findings
        if (shape := self._shape) is None:
            shape = self._shape = self._find_shape(fields, self._settings)
            findings.shapes[shape.name] = None
            notes = file_notes(fields, shape, self._settings)
            findings.notes += [note for note in notes if note not in findings.notes]
        record: Record
        if shape.text:
            record = as_text(fields.require(shape.text), shape.text)
        else:
            record = self._conversation(fields, shape)
            record.columns = fields.row
            if len(findings.unused_keys) < _MOST_FIELDS_SHOWN:
                findings.unused_keys |= record.unused_keys
        findings.remarks.update(lost_fields(fields, shape))
        if len(findings.unused_fields) < _MOST_FIELDS_SHOWN:
            findings.unused_fields |= dict.fromkeys(fields.unread())
        return record

    def _fields(self, row: object) -> Fields:
        return Fields({"messages": row} if isinstance(row, list) and holds_turns(row) else row)

    def _conversation(self, fields: Fields, shape: Shape) -> Conversation:
        record = read_conversation(fields, shape)
        # Beside a field such as `label_text`, a label of 0 is a class and says nothing of quality.
        read_label(
            fields,
            record,
            lambda name: (
                (shape.has_usual_answer or is_true_or_false(fields.peek(name)))
                and self._judges_answers(name, shape)
            ),
        )
        return self._with_system(record)

    def _with_system(self, record: Conversation) -> Conversation:
        system = as_text(self._settings.system, "--system")
        if not system.strip():
            return record
        if not record.has_system():
            return record.with_system(system)
        record.remarks.add("have a system prompt of their own, which is used instead of --system")
        return record

    def _judges_answers(self, name: str, shape: Shape) -> bool:
        """Whether this file's field `name` holds verdicts on its answers. It reads ahead, once."""

        def labelled() -> Iterator[tuple[object, object]]:
            with suppress(InputError):  # reported when reading gets there
                rows = self.rows(lambda _: None, lambda _: None)
                for _, row in itertools.islice(rows, _MOST_LABELS_READ_AHEAD):
                    with suppress(BadRecordError):
                        fields, answer = Fields(row), shape.response
                        yield (
                            fields.get(name),
                            fields.get(answer) if isinstance(answer, str) else None,
                        )

        if name not in self._judges:
            self._judges[name] = are_verdicts(labelled())
        return self._judges[name]

    def raise_or_skip(self, problem: str) -> None:
        if not self._settings.skip_bad_records:
            hint = "--skip-bad-records skips and counts such records." if self._shape else ""
            raise InputError(problem, hint) from None
        self._findings.broken += 1
        if len(self._findings.problems) < _MOST_PROBLEMS_SHOWN:
            self._findings.problems.append(problem)


class _PromptFile(_File):
    """Makes prompts of the rows of one file. A label is only one more column for the rewards."""

    def __init__(self, source: Source, settings: RecordSettings, findings: Findings) -> None:
        super().__init__(source, settings, findings, needs_answers=False)
        self._find_shape = find_shape_for_rewards

    def _conversation(self, fields: Fields, shape: Shape) -> Conversation:
        try:
            record = read_conversation(fields, shape)
        except BadRecordError:
            if shape.prompt is None or shape.is_response_named:
                raise
            record = read_before_answer(fields, shape)  # its answer is missing, or is no text
        return self._with_system(record)


class _PreferenceFile(_File):
    """Makes pairs or labelled answers of the rows of one file."""

    def __init__(
        self, source: Source, settings: RecordSettings, findings: Findings, form: Form
    ) -> None:
        super().__init__(source, settings, findings, needs_answers=True)
        self._form = form
        self._found: PreferenceShape | None = None

    def _fields(self, row: object) -> Fields:
        fields = super()._fields(row)
        if self._found is None:
            assert isinstance(self._settings, PreferenceFieldSettings)
            found = self._found = PreferenceShape(fields, self._settings, self._form)
            self._find_shape = lambda fields, settings: found.shape
        return self._found.renamed(fields)

    def _conversation(self, fields: Fields, shape: Shape) -> Conversation:
        assert self._found
        read = self._found.read(fields)
        record = self._with_system(read)
        record.rejected = read.rejected and self._with_system(read.rejected)
        return record
