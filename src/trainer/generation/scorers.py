"""Scores of generated answers: the built-in metrics, and the user's own reward functions."""

import asyncio
import inspect
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache
from operator import attrgetter
from typing import Any

from trainer.data.records.question import Question
from trainer.errors import InputError, TrainerError
from trainer.generation.answer import Answer, Completion
from trainer.models.custom.named_code import NamedCode
from trainer.settings.scoring import REGEX, names_code

Score = float | None  # None where the metric does not apply

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after a word or a digit, as in "pages 3-5", is no minus sign.
_NUMBER = re.compile(rf"((?<![\w)])-)?[$€£]?({_DIGITS})(?:/({_DIGITS}))?")
_LONGEST_NUMBER = 100


@dataclass(frozen=True)
class Scorer:
    name: str
    score: Callable[[Sequence[Answer]], list[Score]]
    needs_reference: bool = False
    sha256: str | None = None  # of the user's code

    def require_references(
        self, questions: Iterable[Question], remedy: str, flag: str = "--metric"
    ) -> None:
        """Refuse a metric that can score none of the references."""
        blanks = (Answer(own, Completion(), "", "", "", own.reference) for own in questions)
        if self.needs_reference and all(self.score([blank]) == [None] for blank in blanks):
            kind = {"number": " with a number in it", "json": " that is JSON"}.get(self.name, "")
            raise InputError(
                f"{flag} {self.name} needs a reference answer{kind}, and no record has one.",
                remedy,
            )


def scorer_names(specs: Sequence[str]) -> list[str]:
    """The name of each metric. Where two have one name, each is called as it was given."""
    names = ["regex" if spec.startswith(REGEX) else spec.rpartition(":")[2] for spec in specs]
    return [
        spec if names.count(name) > 1 else name for spec, name in zip(specs, names, strict=True)
    ]


def scorers_of(
    specs: Sequence[str], flag: str = "--metric", keywords: Mapping[str, object] | None = None
) -> list[Scorer]:
    """The scorers that `flag` names. The user's functions are given `keywords` too."""
    named = zip(specs, scorer_names(specs), strict=True)
    return [_scorer(spec, name, flag, keywords or {}) for spec, name in named]


def _scorer(spec: str, name: str, flag: str, keywords: Mapping[str, object]) -> Scorer:
    if spec.startswith(REGEX):
        find = re.compile(spec.removeprefix(REGEX)).search
        read = attrgetter("tagged" if "think>" in spec else "reply")
        return Scorer(name, lambda given: [float(bool(find(read(own).strip()))) for own in given])
    if names_code(spec):
        function = _RewardFunction(spec, flag, keywords)
        return Scorer(name, function.score, sha256=function.sha256)
    if of_form := _OF_FORM.get(spec):
        return Scorer(name, lambda given: [float(of_form(own)) for own in given])

    def score(answer: Answer) -> Score:
        if answer.reference is None:
            return None
        value = _BUILT_IN[spec](answer.reply.strip(), answer.reference.strip())
        return None if value is None else float(value)

    return Scorer(spec, lambda answers: list(map(score, answers)), needs_reference=True)


def _f1(prediction: str, reference: str) -> float:
    """The harmonic mean of the precision and recall of words, whatever their case and order."""
    found, wanted = (
        Counter(re.findall(r"\w+", text.casefold())) for text in (prediction, reference)
    )
    if not (found and wanted):
        return float(prediction == reference)
    return 2 * (found & wanted).total() / (found.total() + wanted.total())


def _same_number(prediction: str, reference: str) -> bool | None:
    wanted = _final_number(reference)
    return None if wanted is None else _final_number(prediction) == wanted


def _final_number(text: str) -> Fraction | None:
    """The first number after the last #### or \\boxed{, and without those the last number."""
    text = re.sub(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2", text)
    text = text.replace("{,}", ",").replace("\\$", "$").replace("\N{MINUS SIGN}", "-")
    *before, last = re.split(r"####|\\boxed\{", text)
    found = (_NUMBER.findall(last)[:1] if before else []) or _NUMBER.findall(text)
    if not found or len("".join(found[-1])) > _LONGEST_NUMBER:
        return None
    sign, *parts = found[-1]
    above, below = (Fraction(Decimal(part.replace(",", "") or 1)) for part in parts)
    return (-above if sign else above) / below if below else None


def _same_json(prediction: str, reference: str) -> bool | None:
    wanted = _as_data(reference)
    return None if wanted is None else _as_data(prediction) == wanted


def _as_data(text: str) -> str | None:
    """JSON in one spelling, or None if the text is not JSON. A Markdown fence may be around it."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL | re.IGNORECASE)
    try:
        # Compared as text, since Python takes true to equal 1.
        return json.dumps(
            json.loads(fenced[1] if fenced else text, parse_float=number), sort_keys=True
        )
    except (ValueError, RecursionError):
        return None


_BUILT_IN: dict[str, Callable[[str, str], float | None]] = {
    "exact": lambda prediction, reference: prediction == reference,
    "contains": lambda prediction, reference: reference in prediction,
    "f1": _f1,
    "number": _same_number,
    "json": _same_json,
}
_OF_FORM: dict[str, Callable[[Answer], float]] = {
    "think_format": lambda answer: answer.has_reasoning_format,
    "length_penalty": lambda answer: -len(answer.completion.ids) / answer.completion.limit,
}


class _RewardFunction(NamedCode):
    """A function with the signature of a reward function in TRL."""

    def __init__(self, spec: str, flag: str, keywords: Mapping[str, object]) -> None:
        super().__init__(spec, flag)
        self._keywords, self._is_reward = keywords, flag == "--reward"
        # Only its first call decides this, so that a resumed run passes what an unbroken one does.
        self._needs_turns: bool | None = None

    @contextmanager
    def running(self, what: str, kind: type[TrainerError]) -> Iterator[None]:
        # What it prints would spoil the JSON on standard output.
        with redirect_stdout(sys.stderr), super().running(what, kind):
            yield

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        first, last = answers[0].question, answers[-1].question
        what = f"to {first.where}" if first is last else f"from {first.where} on"
        with self.running(f"Scoring the answers {what}", InputError):
            try:
                result = self._call(answers, as_turns=bool(self._needs_turns))
            except TypeError as error:
                # As from completion[0]["content"]. Every prompt is a chat here, so it may have one.
                if self._needs_turns or not str(error).startswith("string indices"):
                    raise
                self._needs_turns = self._needs_turns is None
                result = self._call(answers, as_turns=True)
        self._needs_turns = bool(self._needs_turns)
        result = result.tolist() if hasattr(result, "tolist") else result
        if not (isinstance(result, list | tuple) and len(result) == len(answers)):
            raise InputError(
                f"{self.spec} gave {result!r:.80} for {len(answers)} completions.",
                "It must return a list with a number, or None, for each.",
            )
        return [self._checked(*pair) for pair in zip(result, answers, strict=True)]

    def _call(self, answers: Sequence[Answer], *, as_turns: bool) -> Any:
        arguments = _arguments(answers, as_turns=as_turns) | dict(self._keywords)
        if self._is_reward:  # as in TRL
            arguments["completion_ids"] = [answer.completion.with_end for answer in answers]
        result = self.function(**self._taken(arguments))
        return _event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result

    def _taken(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}

    def _checked(self, value: Any, answer: Answer) -> Score:
        if value is None or (hasattr(value, "__float__") and math.isfinite(value)):
            return None if value is None else float(value)
        raise InputError(
            f"{self.spec} gave {value!r:.80} for {answer.question.where}.",
            "A score is a finite number, or None where it does not apply.",
        )


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore belongs to the loop that first used it."""
    return asyncio.new_event_loop()


def _arguments(answers: Sequence[Answer], *, as_turns: bool) -> dict[str, Any]:
    """A list for each column, with prompts and completions as turns if the records have turns."""
    questions = [answer.question for answer in answers]
    names = dict.fromkeys(name for question in questions for name in question.columns)
    return {
        "references": [question.reference for question in questions],
        **{name: [question.columns.get(name) for question in questions] for name in names},
        "prompts": [own.messages if as_turns else own.prompt for own in questions],
        "completions": [
            [{"role": "assistant", "content": own.text}]
            if as_turns or own.question.has_turns
            else own.text
            for own in answers
        ],
        "completion_ids": [answer.completion.ids for answer in answers],
    }
