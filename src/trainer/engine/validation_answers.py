"""Answers to the validation prompts during training, for --metric and for the report."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from trainer.data.order import spread
from trainer.data.records.question import Question
from trainer.distributed.group import ProcessGroup
from trainer.engine import samples
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.learner import Learner
from trainer.engine.rewarded import SHOWN, Scored
from trainer.engine.task import Task
from trainer.errors import InputError, MetricError, first_line
from trainer.generation.answer import Answer
from trainer.generation.answering import Answerer
from trainer.generation.batched import spare_memory
from trainer.generation.sampling import Sampling
from trainer.host.memory import release_freed_memory
from trainer.progress import Advance, Display
from trainer.reporting.reporter import Reporter

_MOST_TOKENS_TO_SHOW = 128
# With this much to spare, the batches are the same whatever else the machine is doing.
_MOST_BYTES = {"cpu": 1 << 30, "cuda": 8 << 30}

Scores = dict[str, float | None]

log = logging.getLogger(__name__)


def tokens_to_show(task: Task, arithmetic: Arithmetic) -> int:
    """The most tokens of an answer in `ValidationAnswers.sample`, or 0 if it gives none."""
    is_on = samples.makes_samples(task, arithmetic) and not task.scorers
    return min(task.max_new_tokens, _MOST_TOKENS_TO_SHOW) if is_on else 0


@dataclass
class ValidationAnswers:
    """Every rank calls `score`, and only rank 0 calls `sample`."""

    task: Task
    learner: Learner
    group: ProcessGroup
    reporter: Reporter
    display: Display
    _next_sample: float = field(default=0.0, init=False)
    _has_failed: bool = field(default=False, init=False)

    def score(self, step: int) -> Scores:
        """The mean of each metric, by its name."""
        if not self.task.scorers:
            return {}
        questions = self.task.questions()
        if not self.learner.is_sharded:  # shards need every rank in every forward pass
            questions = questions[self.group.rank :: self.group.size]
        with self.display.working("Answering", len(questions)) as advance:
            answers = self._answer(questions, self.task.max_new_tokens, advance)
        self._show(step, [answers[place] for place in spread(len(answers), SHOWN)])
        scores: Scores = {}
        for scorer in self.task.scorers:
            try:
                own = scorer.score(answers) if answers else []
            except InputError as error:
                raise MetricError(str(error)) from None
            counted = [score for score in own if score is not None]
            totals, counts = self.group.all_gather(math.fsum(counted), len(counted))
            scores[scorer.name] = sum(totals) / sum(counts) if sum(counts) else None
        return scores

    def sample(self, step: int, *, is_last: bool) -> None:
        """With no metric, answer a few prompts: first and last, and between as time allows."""
        tokens, started = tokens_to_show(self.task, self.learner.arithmetic), time.monotonic()
        if not tokens or self._has_failed or not (is_last or started >= self._next_sample):
            return
        try:
            if questions := self.task.questions():
                self._show(step, self._answer(questions, tokens, lambda _: None))
        except Exception as error:  # a model's code may fail in any way, and training need not
            log.warning("No sample: %s", first_line(error))
            self._has_failed = True
        self._next_sample = started + (time.monotonic() - started) / samples.SHARE_OF_TIME

    def show_rewarded(self, step: int, answers: Sequence[tuple[Question, Scored]]) -> None:
        """Note some of the answers by which an evaluation has found its reward."""
        if answers and self._is_showing:
            texts = (
                (own.messages[-1]["content"], own.reference or "", to.text) for own, to in answers
            )
            self.reporter.answered(step, list(texts))

    def show_contrast(self, step: int) -> None:
        """Note a high and a low scoring answer of that step, if it sampled any."""
        rollouts = self.learner.rollouts
        if rollouts and rollouts.contrast and self._is_showing:
            self.reporter.contrasted(step, *rollouts.contrast)

    @property
    def _is_showing(self) -> bool:
        return self.task.settings.report_samples and self.learner.is_rank_zero

    def _answer(self, questions: Sequence[Question], tokens: int, advance: Advance) -> list[Answer]:
        task, learner, device = self.task, self.learner, self.learner.arithmetic.device
        release_freed_memory()
        spare = spare_memory(device, task.settings.memory_limit, self.group.local_size)
        spare = min(_MOST_BYTES[device], 1 << spare.bit_length() >> 1)
        if learner.is_sharded:
            spare = int(min(self.group.all_gather(spare)[0]))

        def after_token(done: int) -> None:
            learner.check_stop()
            advance(done)

        def answer() -> list[Answer]:
            assert task.tokenizer
            greedy = Sampling(tokens, task.settings.seed, temperature=0.0)
            answerer = Answerer(learner.model, task.tokenizer, greedy, spare)
            return answerer.answer(enumerate(questions), after_token)

        with torch.compiler.set_stance("force_eager"):
            answers = learner.infer(answer)
        release_freed_memory()
        return answers

    def _show(self, step: int, answers: Sequence[Answer]) -> None:
        if not self._is_showing:
            return
        self.reporter.answered(
            step,
            [
                (
                    answer.question.messages[-1]["content"],
                    answer.reference or "",
                    answer.reply + ("" if answer.completion.has_ended else " […]"),
                )
                for answer in answers
            ],
        )
