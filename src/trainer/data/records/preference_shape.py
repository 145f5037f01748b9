"""Reads records for preference tuning: pairs, or answers that are labelled good or bad."""

import dataclasses
from enum import Enum

from trainer.data.readers.fields import Fields, TableRow, is_blank, plain_name
from trainer.data.records.marks import verdict
from trainer.data.records.messages import Conversation
from trainer.data.records.preferences import (
    PAIR_FIELDS,
    chosen_field,
    is_transcript,
    read_pair,
    read_transcript,
)
from trainer.data.records.shapes import RESPONSES, find_shape, named_field
from trainer.data.records.supervised import CHOSEN, read_before_answer, read_conversation
from trainer.errors import BadRecordError
from trainer.settings.records import PreferenceFieldSettings

_LABELS = ("label", "kto_tag", "desirable", "is_correct", "correct", "chosen")
_SURE_LABELS = ("true", "false", "good", "bad", "desirable", "undesirable")
_NAME_THE_PAIR = "Name them with --chosen-field and --rejected-field, by name or by number."


class Form(Enum):
    """What a record is read as."""

    ANSWERS = "answers"  # to imitate
    PAIRS = "pairs"
    LABELLED = "labelled"  # good and bad answers, of which a pair gives one each
    PROMPTS = "prompts"  # for the model to answer


def form_of(fields: Fields, settings: PreferenceFieldSettings) -> Form:
    """What a record seems to hold. A label that is a number is often a class instead."""
    label = _label_field(fields, settings)
    if not settings.label_field and _pair_fields(fields, settings):
        return Form.PAIRS
    is_verdict = label and str(fields.peek(label)).strip().lower() in _SURE_LABELS
    is_labelled = label and (settings.label_field or is_verdict or "completion" in fields)
    return Form.LABELLED if is_labelled else Form.ANSWERS


class PreferenceShape:
    """Where a file has its prompts, answers and labels, as its first record shows."""

    def __init__(self, fields: Fields, settings: PreferenceFieldSettings, form: Form) -> None:
        is_labelled = form is Form.LABELLED and settings.label_field
        pair = None if is_labelled else _pair_fields(fields, settings)
        self._label = None if pair else _label_field(fields, settings)
        self._renamed: dict[str, str] = {}
        if pair:
            if settings.response_template:
                raise BadRecordError("--response-template cannot make a pair.", _NAME_THE_PAIR)
            if pair not in PAIR_FIELDS.items():
                self._renamed = dict(zip(pair, ("chosen", "rejected"), strict=True))
            settings = dataclasses.replace(
                settings,
                prompt_field=named_field(settings.prompt_field, fields),
                response_field="chosen" if self._renamed else pair[0],
            )
        elif not (self._label and form is Form.LABELLED):
            raise _unusable(fields, form, self._label)
        self.shape = find_shape(self.renamed(fields), settings)
        if self.shape.text:
            raise BadRecordError(
                f"it is plain text, with no prompt. {fields.listing()}",
                "Name the prompt and the answer with --prompt-field and --response-field.",
            )

    def renamed(self, fields: Fields) -> Fields:
        """The fields, with the usual names for a pair that has others."""
        if not self._renamed:
            return fields
        row: dict[str, object] = TableRow() if fields.is_table_row else {}
        for key, value in fields.row.items():
            name = plain_name(key)
            is_in_the_way = name in self._renamed.values()
            row[self._renamed.get(name, f"other {name}" if is_in_the_way else key)] = value
        return Fields(row)

    def read(self, fields: Fields) -> Conversation:
        """A labelled answer, or a chosen one that has the other as `rejected`."""
        if self._label:
            return self._labelled(fields, self._label)
        prompt = read_before_answer(fields, self.shape)
        name, turns = str(self.shape.response), _from_transcript(prompt)
        if turns and is_transcript(fields.peek(name)):  # the answers repeat it
            turns = prompt.first(len(prompt.messages) - 1)
        pair = read_pair(fields, name, turns or prompt)
        record, rejected = pair.chosen, pair.rejected or Conversation([])
        for side in (record, rejected) if turns and pair.rejected else ():
            side.messages[-1]["content"] = side.messages[-1]["content"].lstrip()
        record.rejected = rejected
        return record

    def _labelled(self, fields: Fields, name: str) -> Conversation:
        label = fields.require(name)
        if (is_good := verdict(label)) is None:
            found = "is blank" if is_blank(label) else f"is {str(label)[:40]!r}"
            raise BadRecordError(f"its label {name!r} {found}, not true or false, or 1 or 0.")
        record = read_conversation(fields, self.shape)
        record.remarks.discard(CHOSEN)
        if turns := _from_transcript(record.first(len(record.messages) - 1)):
            answer, record = record.messages[-1], turns
            record.messages.append(answer | {"content": answer["content"].lstrip()})
        record.make_context(max(record.answers(), default=0))  # the label is of the last answer
        record.false_label = None if is_good else name
        return record


def _from_transcript(prompt: Conversation) -> Conversation | None:
    """A prompt whose last turn is a whole transcript, in its turns. None for any other."""
    if not (prompt.messages and is_transcript(text := prompt.messages[-1]["content"])):
        return None
    turns = prompt.first(len(prompt.messages) - 1)
    turns.extend(read_transcript(text.rstrip().removesuffix("\n\nAssistant:"), "prompt"))
    return turns


def _pair_fields(fields: Fields, settings: PreferenceFieldSettings) -> tuple[str, str] | None:
    """The fields of the chosen and the rejected answer, if the record has both."""
    chosen = named_field(settings.response_field, fields, _NAME_THE_PAIR) or chosen_field(fields)
    usual = [PAIR_FIELDS.get(chosen or ""), *PAIR_FIELDS.values()]
    rejected = named_field(settings.rejected_field, fields, _NAME_THE_PAIR) or next(
        (name for name in usual if name and name != chosen and name in fields), None
    )
    chosen = chosen or next((name for name in (*RESPONSES, "messages") if name in fields), None)
    return (chosen, rejected) if chosen and rejected and chosen != rejected else None


def _label_field(fields: Fields, settings: PreferenceFieldSettings) -> str | None:
    if settings.label_field:
        return named_field(settings.label_field, fields, "Name the label with --label-field.")
    return next((name for name in _LABELS if verdict(fields.peek(name)) is not None), None)


def _unusable(fields: Fields, form: Form, label: str | None) -> BadRecordError:
    if label:
        return BadRecordError(
            f"it has one answer with a label, {label!r}, and no pair.",
            "Pass --loss kto, which trains on good and bad answers.",
        )
    plain = "`trainer sft` and `trainer lora` train on single answers."
    if form is Form.LABELLED:
        return BadRecordError(
            f"cannot tell whether the answer is good or bad. {fields.listing()}",
            f"Name a field of true and false with --label-field. {plain}",
        )
    return BadRecordError(
        f"cannot tell the chosen and the rejected answer. {fields.listing()}",
        f"{_NAME_THE_PAIR} {plain}",
    )
