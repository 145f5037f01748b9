"""Encodes records, writes their tokens, and counts what was dropped or cut."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import BinaryIO, ClassVar

import numpy as np
import numpy.typing as npt

from trainer.data.records.encoder import Encoder, Example, Row
from trainer.data.records.examples import REJECTED, STARTS_EXAMPLE, STARTS_ROW, TRAINED, Report
from trainer.data.records.marked_answers import without_marked_answers
from trainer.data.records.messages import Conversation
from trainer.data.records.reader import Findings, RecordReader
from trainer.data.records.shapes import Record
from trainer.data.records.supervised import CHOSEN
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.units import counted

_MARKED_PROMPTS = 'have a prompt marked as "no loss", which --train-on all trains anyway'


class Writer:
    # Why a record may be dropped: a key of the report, and the rest of "Dropped records with".
    REASONS: ClassVar[Mapping[str, str]] = {
        "empty": "an empty prompt or answer",
        "no_answer": "no answer left within --seq-len",
        "short": "fewer tokens than --min-tokens",
        "broken": "an error",
        "labelled_false": "a label that marks the answer as bad, as for `trainer dpo --loss kto`",
        "no_loss": 'a "no loss" mark on every answer',
    }

    def __init__(
        self, file: BinaryIO, reader: RecordReader, tokenizer: Tokenizer, seq_len: int
    ) -> None:
        self.index = array("Q")  # for each example, its key and where it ends
        self._file = file
        self._reader = reader
        self._trains_all = reader.settings.train_on == "all"
        self._encoder = Encoder(tokenizer, seq_len, train_on_all=self._trains_all)
        self._answers_encoder = Encoder(tokenizer, seq_len, train_on_all=False)
        self._report = Report(seq_len=seq_len)
        self._digest = hashlib.sha256()
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._lengths: Counter[int] = Counter()

    def write_all(self) -> Report:
        findings = Findings()
        for where, encoded in self._reader.read(self._encode, findings):
            self._take(where, *encoded)
            if 0 < (most := self._reader.settings.max_examples) <= self._report.kept:
                findings.notes.append(
                    f"Reading stops at --max-examples {most}; 0 reads all records."
                )
                break
        return self._finish(findings)

    def _encode(self, record: Record) -> tuple[Record, list[Example | None]]:
        """The record with the example of each of its sides. None stands for an empty one."""
        if isinstance(record, Conversation) and record.false_label:
            return record, [None]
        example = self._encoder.encode(record)
        if example and self._trains_all and isinstance(record, Conversation):
            if len(record.marked) > len(record.marked_answers()):
                record.remarks.add(_MARKED_PROMPTS)
            if record.marked_answers():
                example = without_marked_answers(example, record, self._answers_encoder)
        return record, [example]

    def _take(self, where: str, record: Record, encoded: list[Example | None]) -> None:
        """Write a record, or count why it is dropped."""
        (example,) = encoded
        if isinstance(record, Conversation) and record.false_label:
            self._count("labelled_false", f"{where}, by its field {record.false_label!r}")
        elif example is None:
            self._count("no_loss" if is_all_marked(record) else "empty", where)
        elif self._is_usable(where, example):
            self._write(self._reader.key_of(record), example.rows, [False] * len(example.rows))
            if isinstance(record, Conversation):
                self._report.no_loss_answers += len(record.marked_answers())

    def _is_usable(self, where: str, example: Example) -> bool:
        """Count the example's length, and whether it is cut or too long or short to keep."""
        self._lengths[1 << max(4, (example.length - 1).bit_length())] += 1
        self._report.longest = max(self._report.longest, example.length)
        if not example.rows or example.length < self._reader.settings.min_tokens:
            self._count("short" if example.rows else "no_answer", where)
            return False
        if example.is_cut:
            self._count("cut", where)
        return True

    def _count(self, what: str, where: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, where)

    def _write(self, key: int, rows: Sequence[Row], are_bad: Sequence[bool]) -> None:
        for number, (row, is_bad) in enumerate(zip(rows, are_bad, strict=True)):
            tokens = np.array(row.ids, "<u4")
            tokens[row.trained] |= TRAINED
            tokens[0] |= STARTS_ROW | (0 if number else STARTS_EXAMPLE)
            tokens[0] |= REJECTED if is_bad else 0
            self._file.write(tokens.tobytes())
            self._digest.update(tokens.tobytes())
            self._report.tokens += len(tokens)
            self._report.trained_tokens += sum(row.trained)
        self._report.kept += 1
        self.index.extend((key, self._report.tokens))

    @property
    def _identities(self) -> npt.NDArray[np.uint64]:
        """A number for each kept example, which its duplicates share."""
        return np.frombuffer(self.index, np.uint64)[::2]

    def _length_for_most(self) -> int:
        """A --seq-len that keeps nine in ten records whole."""
        bounds, counts = zip(*sorted(self._lengths.items()), strict=True)
        return int(bounds[np.searchsorted(np.cumsum(counts), 0.9 * sum(counts))])

    def _finish(self, findings: Findings) -> Report:
        report, counts = self._report, self._counts + Counter(broken=findings.broken)
        report.shape = ", ".join(findings.shapes)
        report.unused_fields = [*findings.unused_fields, *findings.unused_keys]
        report.preference_pairs += findings.remarks[CHOSEN]
        report.dropped_for = {reason: counts[reason] for reason in self.REASONS}
        report.dropped, report.truncated = sum(report.dropped_for.values()), counts["cut"]
        report.records = report.kept + report.dropped
        report.duplicates = report.kept - len(np.unique(self._identities))
        report.sha256 = self._digest.hexdigest()
        report.histogram = {str(bound): count for bound, count in sorted(self._lengths.items())}

        def share(count: int) -> str:
            return f"{count:,} of {counted(report.records, 'record')}"

        report.warnings = list(findings.notes)
        for reason, cause in self.REASONS.items():
            if counts[reason]:
                first = self._first.get(reason) or "\n".join(findings.problems)
                report.warnings.append(
                    f"Dropped {share(counts[reason])} with {cause}. First: {first}"
                )
        if report.truncated:
            report.warnings.append(
                f"Cut {share(report.truncated)} to --seq-len {report.seq_len}, losing the end "
                f"token; the longest has {report.longest:,} tokens. First: {self._first['cut']}"
            )
        if 2 * (report.truncated + counts["no_answer"]) > report.records:
            report.warnings.append(
                f"--seq-len {report.seq_len} cuts most answers, so the model will hardly learn to "
                f"end one. --seq-len {self._length_for_most()} keeps nine in ten whole."
            )
        if report.no_loss_answers:
            marked = counted(report.no_loss_answers, "answer")
            report.warnings.append(f'Not training {marked} marked as "no loss", kept as context.')
        if findings.unused_keys:
            keys = ", ".join(map(repr, findings.unused_keys))
            report.warnings.append(
                f'These keys of turns are not used: {keys}. "weight": 0 marks a turn as no loss.'
            )
        remarks = sorted((findings.remarks + self._encoder.remarks).items())
        report.warnings += [f"{share(count)} {remark}." for remark, count in remarks]
        return report


def is_all_marked(record: Record) -> bool:
    """Whether it has answers, and each is marked as "no loss"."""
    return not isinstance(record, str) and bool(record.marked_answers()) and not record.answers()
