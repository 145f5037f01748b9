"""The rewards of reinforcement learning: scorers with weights, whose code cannot hang a run.

The user's functions, and patterns, run in a process of their own. So one that never returns can be
ended, and none can change the state of the process that trains.
"""

import math
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from trainer.data.records.question import Question
from trainer.errors import InputError, MetricError
from trainer.generation.answer import Answer, Completion
from trainer.generation.reward_process import Call
from trainer.generation.scorers import Score, scorer_names, scorers_of
from trainer.settings.scoring import BUILT_IN_METRICS
from trainer.storage.files import sha256_json
from trainer.units import format_duration

_SECONDS_BETWEEN_CHECKS = 0.25
_LEAST_SECONDS_TO_IMPORT = 600.0  # a reward's file may load a model
_SHOWN_CHARACTERS = 200
_MADE_UP_ANSWER = "I do not know."


class Rewards:
    def __init__(
        self, specs: Sequence[str], weights: Sequence[float] | None, timeout: float
    ) -> None:
        """Load the rewards. A call of one may take `timeout` seconds."""
        self.names, self.weights = scorer_names(specs), weights or [1.0] * len(specs)
        self._specs, self._timeout = specs, timeout
        built_in = [spec for spec in specs if spec in BUILT_IN_METRICS]
        self._built_in = dict(zip(built_in, scorers_of(built_in, "--reward"), strict=True))
        others = [spec for spec in specs if spec not in built_in]
        self._process = _Process() if others else None
        hashes = {}
        for spec in others:
            limit = max(timeout, _LEAST_SECONDS_TO_IMPORT)
            hashes[spec] = self._ask(Call(spec, None, limit), "to load", lambda: None)
        self.sha256 = sha256_json([hashes.get(spec) or spec for spec in specs])

    def try_out(self, questions: Callable[[], Iterable[Question]], ids: list[int]) -> None:
        """Refuse rewards that would fail at the first step. `ids` are those of any answer."""
        for scorer in self._built_in.values():
            remedy = "Name its column with --response-field, or choose another --reward."
            scorer.require_references(questions(), remedy, "--reward")
        first = next(iter(questions()))
        texts = first.reference or _MADE_UP_ANSWER, _MADE_UP_ANSWER
        completion = Completion(ids, limit=len(ids))
        answers = [Answer(first, completion, own, "", own, first.reference, own) for own in texts]
        try:
            self.score(answers, 0, (0, 1), lambda: None)
        except MetricError as error:
            raise InputError(f"Trying the rewards on made-up answers: {error}") from None

    def score(
        self,
        answers: Sequence[Answer],
        seed: int,
        steps: tuple[int, int],
        check_stop: Callable[[], None],
    ) -> list[list[Score]]:
        """For each answer to one question, its score by each reward.

        `steps` are those that are done, and all. `seed` is for rewards that draw random numbers.
        """
        by_reward = []
        for spec in self._specs:
            if scorer := self._built_in.get(spec):
                by_reward.append(scorer.score(answers))
                continue
            question, call = answers[0].question, Call(spec, answers, self._timeout, seed, steps)
            try:
                by_reward.append(self._ask(call, f"for {question.where}", check_stop))
            except InputError as error:
                prompt = question.messages[-1]["content"][:_SHOWN_CHARACTERS]
                raise MetricError(str(error), f"The prompt was {prompt!r}.") from None
        return [list(scores) for scores in zip(*by_reward, strict=True)]

    def total(self, scores: Sequence[Score]) -> Score:
        """The weighted sum of one answer's scores, or None if no reward applies to it."""
        terms = zip(self.weights, scores, strict=True)
        given = [weight * score for weight, score in terms if score is not None]
        return math.fsum(given) if given else None

    def _ask(self, call: Call, what: str, check_stop: Callable[[], None]) -> Any:
        assert self._process
        try:
            reply = self._process.ask(call, check_stop)
        except TimeoutError:
            raise InputError(
                f"{call.spec} took more than {format_duration(call.seconds)} {what}.",
                "If it is slow and not stuck, raise --reward-timeout.",
            ) from None
        except (EOFError, OSError):
            check_stop()  # a signal to all of a job's processes is no fault of the reward
            raise InputError(
                f"{call.spec} was called {what}, and its process ended: {self._process.end()}."
            ) from None
        if isinstance(reply, InputError):
            raise reply
        return reply


class _Process:
    """The process of `reward_process.py`. It ends with this object, or with this process."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        module = "-P", "-m", "trainer.generation.reward_process"
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, *module, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # it exits when this closes, also if we are killed
                stdout=2,  # what a reward prints would spoil the JSON on standard output
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONHASHSEED": "0"},
                start_new_session=True,  # out of reach of Ctrl+C
            )
        self._kill = weakref.finalize(self, _kill, self._child, self._pipe)

    def ask(self, call: Call, check_stop: Callable[[], None]) -> object:
        self._pipe.send(call)
        waited = 0.0
        while not self._pipe.poll(_SECONDS_BETWEEN_CHECKS):
            check_stop()
            # Not by the clock, which runs on while a machine is suspended.
            if (waited := waited + _SECONDS_BETWEEN_CHECKS) >= call.seconds:
                self._kill()
                raise TimeoutError
        return self._pipe.recv()

    def end(self) -> str:
        """Make sure that it has ended, and say how it did."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self._kill()
        status = self._child.returncode
        return f"exit status {status}" if status >= 0 else f"{signal.strsignal(-status)}"


def _kill(child: "subprocess.Popen[bytes]", pipe: Connection) -> None:
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    pipe.close()
    child.communicate()
