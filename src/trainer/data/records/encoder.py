"""Tokenises one record and decides its loss mask: which tokens are trained.

By default the loss is on assistant tokens only: each answer and its end token, as answers.py
finds them in the rendered text. System, user and tool turns are not trained, nor is the generation
prompt, nor an answer that is only context (`Conversation.answers`). With `--train-on all`, and for
plain text, every token is trained. A row's first token never is, since nothing predicts it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainer.data.records.answers import Answers, Exchange
from trainer.data.records.chat import ChatFormat
from trainer.data.records.history import FEW_ANSWERS, steps
from trainer.data.records.messages import Conversation, Message
from trainer.data.records.prompt_ids import PromptIds, boundary_among
from trainer.data.records.shapes import Record
from trainer.data.tokens.tokenizer import END_TOKEN, Tokenizer
from trainer.errors import BadRecordError, InputError

# Text this long cannot fit in --seq-len, and tokenising all of it would only cost memory.
_MOST_CHARS_PER_TOKEN = 64
_CHARS_ALWAYS_READ = 1 << 18
_LOSES_REASONING = "have reasoning that the template leaves out"


@dataclass
class Row:
    """One training sequence: its token ids, and in `trained` its loss mask."""

    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)

    def add(self, ids: list[int], *, trained: bool) -> None:
        self.ids += ids
        self.trained += [trained] * len(ids)


@dataclass(frozen=True)
class Example:
    """One tokenised record.

    It is usually one row. If the template rewrites earlier turns, each answer has its own row.
    """

    rows: list[Row]  # cut to --seq-len; empty if no answer is left
    length: int  # before the cut
    is_cut: bool


def end_texts(chat: ChatFormat, tokenizer: Tokenizer) -> list[str]:
    """The end tokens that a record's answers may already have."""
    return list(filter(None, (END_TOKEN, chat.end_token, tokenizer.named_tokens.get("eos_token"))))


def strip_end_tokens(record: Conversation, ends: Sequence[str]) -> bool:
    """Take those off its answers. Returns whether there were any."""
    had_any = False
    for message in record.messages:
        for end in ends if message["role"] == "assistant" else ():
            if message["content"].rstrip().endswith(end):
                message["content"] = message["content"].rstrip().removesuffix(end)
                had_any = True
    return had_any


class Encoder:
    """Turns records into examples. `remarks` counts the records that deserve each warning."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int, *, train_on_all: bool) -> None:
        self.remarks: Counter[str] = Counter()
        self._tokenizer = tokenizer
        self.chat = ChatFormat(tokenizer)
        self._answers = Answers(self.chat)
        self._seq_len = seq_len
        self._train_on_all = train_on_all
        self._most_chars = max(_CHARS_ALWAYS_READ, seq_len * _MOST_CHARS_PER_TOKEN)
        specials = [re.escape(token) for token in tokenizer.special_tokens]
        self._special = re.compile("|".join(specials) or "(?!)")

    def encode(self, record: Record) -> Example | None:
        """Tokenise and mask a record. Returns None if its text, prompt or answer is empty."""
        if isinstance(record, str):
            return self._cut([self._text_row(record)]) if record.strip() else None
        self.require_template()
        self._tidy(record)
        if record.has_an_empty_side():
            return None
        if self._train_on_all:
            return self._cut([self._whole_row(record)])
        return self._cut(*self._answer_rows(record))

    def require_template(self) -> None:
        if not self._tokenizer.chat_templates:
            raise InputError(
                "This model has no chat template to lay out prompts and answers.",
                "Use `trainer instruct`, or an instruction-tuned model, or pass --chat-template.",
            )

    def prompt_ids(self, messages: list[Message], tools: list[Any]) -> list[int]:
        """The ids after which the model answers these turns."""
        self._tidy(Conversation(messages))
        turns = self.chat.fitted(messages)
        text = self.chat.render(turns, tools, for_answer=True)
        self.chat.require_tools_shown(turns, tools, text)
        if not (ids := self._ids(text)):
            raise BadRecordError("the chat template makes nothing of its prompt.")
        return ids

    def _answer_rows(self, record: Conversation) -> tuple[list[Row], int]:
        """Build the rows of a conversation, with the loss on assistant tokens only.

        Rows are joined as ids, not as text, so that each prompt's ids at inference are a prefix of
        its row. Also returns the conversation's full length if later answers were skipped because
        they cannot fit, and otherwise 0.
        """
        indices = record.answers()
        prompt = PromptIds(self._ids, self._boundary if len(indices) > FEW_ANSWERS else None)
        rows, length, remarks = [Row()], 0, set()
        for step in steps(self._answers, record):
            same, answer = prompt.edit(step.kept, step.exchange.prompt), step.exchange.answer
            if prompt.ids[same : len(rows[-1].ids)] != rows[-1].ids[same:]:
                rows.append(Row())
                remarks.add("are split into a row for each answer, as the template rewrites turns")
            remarks.update(self._reasoning_remarks(record.messages[step.index], step.exchange))
            row = rows[-1]
            row.add(prompt.ids[len(row.ids) :], trained=False)
            answer_ids = prompt.following(answer)
            if answer_ids is None:
                answer_ids = self._ids(answer, follows=True)
            row.add(answer_ids or self._ids(self.chat.end_token), trained=True)
            if len(prompt.ids) >= self._seq_len:
                last = self._answers.exchange(record.messages[: indices[-1] + 1], record.tools)
                length = len(self._ids(last.prompt + last.answer))
                break
        self.remarks.update(remarks)
        return rows, length

    def _whole_row(self, record: Conversation) -> Row:
        """Build one row of a conversation, with the loss on every token."""
        chat, messages = self.chat, self.chat.fitted(record.messages)
        text = chat.render(messages, record.tools, for_answer=False)
        chat.require_tools_shown(messages, record.tools, text)
        text += "" if chat.end_token in text else chat.end_token
        remarks = set()
        if messages[-1]["role"] == "assistant":
            with suppress(BadRecordError):  # with every token trained, no prompt has to be found
                last = self._answers.exchange(messages, record.tools)
                text = last.prompt + last.answer if last.is_rebuilt or chat.next_role else text
                remarks.update(self._reasoning_remarks(messages[-1], last))
        if self._answers.loses_any_reasoning(messages, text):
            remarks.add(_LOSES_REASONING)
        self.remarks.update(remarks)
        ids = self._ids(text)
        return Row(ids, [True] * len(ids))

    def _reasoning_remarks(self, message: Message, exchange: Exchange) -> list[str]:
        remarks = []
        if self._answers.loses_reasoning(message, exchange.answer):
            remarks.append(_LOSES_REASONING)
        if exchange.switch:
            remarks.append(
                "have reasoning, which is trained after the prompt that the template gives with "
                f"{exchange.switch}=true; set that at inference too"
            )
        if self._answers.has_foreign_tags(message):
            remarks.append(
                "have <think> tags, which are trained as text; this model's own form of reasoning "
                "is trained from the field reasoning_content"
            )
        if self._answers.reopens_reasoning(message):
            remarks.append(
                "have inline reasoning that is never closed, or that follows other reasoning; it "
                "is trained as the reply, tag and all"
            )
        return remarks

    @cached_property
    def _boundary(self) -> str | None:
        """An added token between exchanges, at which a long chat is tokenised piece by piece."""
        tokens = self.chat.added_tokens_in(self.chat.between_exchanges)
        return boundary_among(tokens, self._tokenizer)

    def _text_row(self, text: str) -> Row:
        ids, start, end = self._ids(text), self._tokenizer.start_ids, self._tokenizer.end_id
        ids = ids if ids[: len(start)] == start else start + ids
        ids += [] if end is None or ids[-1:] == [end] else [end]
        return Row(ids, [True] * len(ids))

    def _cut(self, rows: list[Row], whole_length: int = 0) -> Example:
        """Truncate the rows to --seq-len, and drop those with no trained token left."""
        limit = self._seq_len
        # Nothing comes before a row's first token, so it cannot be trained.
        kept = [Row(row.ids[:limit], [False, *row.trained[1:limit]]) for row in rows]
        length = max(whole_length, *(len(row.ids) for row in rows))
        return Example([row for row in kept if any(row.trained)], length, length > limit)

    def _tidy(self, record: Conversation) -> None:
        """Strip the end tokens that answers already have, and count what deserves a warning."""
        remarks = set()
        if strip_end_tokens(record, end_texts(self.chat, self._tokenizer)):
            remarks.add("ended with an end token of their own, which the model's replaces")
        for message in record.messages:
            if self._special.search(message["content"]):
                remarks.add("hold the text of a control token, which is trained as that token")
        roles = [message["role"] for message in record.messages]
        if roles[:1] == ["assistant"]:
            remarks.add("open with an answer, which has no prompt and is not trained")
        if roles[:1] == ["system"] and not self.chat.shows_system:
            remarks.add("have their system text in the first prompt, for lack of a system role")
        self.remarks.update(remarks)

    def _ids(self, text: str, *, follows: bool = False) -> list[int]:
        try:
            ids: list[int] = self._tokenizer.encode(
                text[: self._most_chars], follows=follows
            ).tolist()
        except (UnicodeError, TypeError):
            raise BadRecordError("it holds half of a character, such as a cut emoji.") from None
        return ids
