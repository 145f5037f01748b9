"""Tokenises pairs and labelled answers. Each answer is one row, and a bad one is flagged.

A pair is an example of two rows, the chosen one first. Read as labelled, it is two examples.
"""

import dataclasses
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from trainer.data.records.encoder import Example, Row
from trainer.data.records.examples import Report
from trainer.data.records.messages import Conversation, gist
from trainer.data.records.preference_shape import Form
from trainer.data.records.reader import Findings
from trainer.data.records.selection import Keys
from trainer.data.records.shapes import Record
from trainer.data.records.writer import Writer, is_all_marked

_NEARLY_ALWAYS, _ENOUGH_PAIRS = 0.85, 20
_FIRST_ANSWER_ONLY = "have more turns after the first answer that differs, which are left out"


class PreferenceWriter(Writer):
    REASONS: ClassVar[Mapping[str, str]] = {
        **{why: cause for why, cause in Writer.REASONS.items() if why != "labelled_false"},
        "equal": "equal answers",
        "equal_once_cut": "answers that are equal once cut to --seq-len",
        "other_prompt": "another prompt for each answer, as the template lays them out",
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hashes = array("q")  # of each example's tokens, since its key is of the prompt alone

    def _encode(self, record: Record) -> tuple[Record, list[Example | None]]:
        """Encode each side. A remark on both counts once."""
        assert isinstance(record, Conversation)
        encoder, sides = self._answers_encoder, filter(None, (record, record.rejected))
        examples = [encoder.encode(side) if side.messages else None for side in sides]
        if any(example and len(example.rows) > 1 for example in examples):
            record.remarks.add(_FIRST_ANSWER_ONLY)
        record.remarks |= {*encoder.remarks, *(record.rejected.remarks if record.rejected else ())}
        encoder.remarks.clear()
        return record, examples

    def _take(self, where: str, record: Record, encoded: list[Example | None]) -> None:
        assert isinstance(record, Conversation)
        examples = [example for example in encoded if example]
        if len(examples) < len(encoded):
            is_marked = is_all_marked(record) or is_all_marked(record.rejected or record)
            self._count("no_loss" if is_marked else "empty", where)
            return
        longest = max(examples, key=lambda example: example.length)
        # A side with no answer left leaves nothing to compare.
        rows = [example.rows[0] for example in examples if example.rows]
        whole = dataclasses.replace(longest, rows=rows if len(rows) == len(examples) else [])
        if reason := _why_no_pair(record, whole):
            self._count(reason, where)
            return
        if not self._is_usable(where, whole):
            return
        key, report = self._reader.key_of(record), self._report
        are_bad = [False, True] if record.rejected else [bool(record.false_label)]
        if record.rejected:
            report.preference_pairs += 1
            report.chosen_longer += sum(rows[0].trained) > sum(rows[1].trained)
        report.bad_answers += sum(are_bad)
        if self._reader.form is Form.PAIRS:
            self._write(key, rows, are_bad)
            return
        for row, is_bad in zip(rows, are_bad, strict=True):
            self._write(key, [row], [is_bad])

    def _write(self, key: int, rows: Sequence[Row], are_bad: Sequence[bool]) -> None:
        super()._write(key, rows, are_bad)
        self._hashes.append(hash((*(tuple(row.ids) for row in rows), *are_bad)))

    @property
    def _identities(self) -> Keys:
        return np.frombuffer(self._hashes, np.uint64)

    def _finish(self, findings: Findings) -> Report:
        report = super()._finish(findings)
        pairs, longer = report.preference_pairs, report.chosen_longer
        if pairs >= _ENOUGH_PAIRS and longer >= _NEARLY_ALWAYS * pairs:
            report.warnings.append(
                f"The chosen answer is the longer in {longer:,} of {pairs:,} pairs, so the model "
                "may learn only to write more. --loss simpo and ipo divide by the length."
            )
        return report


def _why_no_pair(chosen: Conversation, example: Example) -> str | None:
    """The reason to drop a pair that has nothing to compare."""
    if not chosen.rejected:
        return None
    prompts = [[*map(gist, side.prompt)] for side in (chosen, chosen.rejected)]
    if prompts[0] != prompts[1]:
        return "other_prompt"
    if not example.rows:
        return None
    first, second = example.rows
    # A template may switch reasoning on in the prompt, for the one answer that has some.
    if _prompt(first) != _prompt(second):
        return "other_prompt"
    if _trained(first) == _trained(second):
        differed = example.is_cut and chosen.messages != chosen.rejected.messages
        return "equal_once_cut" if differed else "equal"
    return None


def _trained(row: Row) -> list[int]:
    return [token for token, is_trained in zip(row.ids, row.trained, strict=True) if is_trained]


def _prompt(row: Row) -> list[int]:
    return row.ids[: row.trained.index(True)]
