"""Reads records as questions for a model to answer."""

from collections.abc import Container, Iterator, Sequence

from trainer.data.records.encoder import strip_end_tokens
from trainer.data.records.messages import Conversation
from trainer.data.records.question import Question
from trainer.data.records.reader import Findings, RecordReader
from trainer.data.records.shapes import Record
from trainer.errors import BadRecordError


def read_questions(
    reader: RecordReader,
    findings: Findings,
    ends: Sequence[str],
    keys: Container[int] | None = None,
    *,
    skips_text: bool = False,
) -> Iterator[Question]:
    """Yield the question of each record, or of those with these content keys.

    A record is left out if its prompt is blank, or if a label marks its answer as bad. Plain text
    is a broken record, unless it is to be skipped.
    """

    def use(record: Record) -> Conversation | None:
        return None if skips_text and isinstance(record, str) else as_conversation(record)

    for where, record in reader.read(use, findings, needs_answers=False):
        if record is None:
            continue
        strip_end_tokens(record, ends)
        if record.false_label or (keys is not None and reader.key_of(record) not in keys):
            continue
        if question := Question.of(where, record):
            yield question
        else:
            findings.unasked += 1


def as_conversation(record: Record) -> Conversation:
    """The record, which is a broken one unless it has turns."""
    if isinstance(record, str):
        raise BadRecordError("it is plain text, with no prompt. Name one with --prompt-field.")
    if not record.messages:
        raise BadRecordError("it has no turns.")
    return record
