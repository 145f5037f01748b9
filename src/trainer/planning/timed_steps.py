"""How long a run's work takes here, from real steps of the real model, which are thrown away.

Unlike `probe.py` this pays for loading and compiling, and so sees the speed that the run will have.
"""

import copy
import dataclasses
import gc
import itertools
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trainer.data.batch import Batch, MicroBatching
from trainer.distributed.group import ProcessGroup
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.compiling import naming_compile_failures
from trainer.engine.learner import Learner
from trainer.engine.rewarded import RewardedTask
from trainer.engine.task import Task
from trainer.engine.validation_answers import tokens_to_show
from trainer.host.memory import MemoryGuard, forget_peak, release_freed_memory
from trainer.planning.probe import Timings, like_decoding
from trainer.progress import Display
from trainer.runs.checkpoints import Progress

# The run builds and compiles its model again, but finds imports, files and kernels in the caches.
_SHARE_OF_A_SECOND_START = 0.3
_SHARE_FOR_EVALUATING = 0.1
_LEAST_SHARE_IN_MICRO_BATCHES = 0.2  # of a step; a lower reading is noise


@dataclass(frozen=True)
class Measurement:
    timings: Timings
    starting: float  # seconds that the run will take to get to its first step


class _Work(NamedTuple):
    seconds: float
    tokens: int


def time_steps(
    task: Task, arithmetic: Arithmetic, group: ProcessGroup, seconds: float
) -> Measurement:
    """Train for about that long after warming up, and time it. All ranks must call it together."""
    with naming_compile_failures(compiles=arithmetic.compile):
        measured = _measure(task, arithmetic, group, seconds)
    # The run needs the memory that this model has held.
    if arithmetic.compile:
        torch.compiler.reset()
    gc.collect()
    if arithmetic.device == "cuda":
        torch.cuda.empty_cache()
    release_freed_memory()
    forget_peak()
    return measured


def _measure(
    task: Task, arithmetic: Arithmetic, group: ProcessGroup, seconds: float
) -> Measurement:
    started = time.perf_counter()
    timer = _Timer(task, arithmetic, group)
    first = timer.step(micro_batches=1)
    starting = time.perf_counter() - started
    if first.seconds > seconds and not (timer.was_cut or arithmetic.compile):
        token, update = first.seconds / first.tokens, 0.0  # too slow to do it twice
    else:
        token, update = _step_costs(timer, seconds)
    evaluated = timer.evaluate(micro_batches=1)
    if (more := int(_SHARE_FOR_EVALUATING * seconds / evaluated.seconds)) or arithmetic.compile:
        evaluated = timer.evaluate(more + 1)
    evaluated_token = evaluated.seconds / evaluated.tokens if evaluated.tokens else 0.0
    starting = max(0.0, starting - first.tokens * token - update)
    shown = tokens_to_show(task, arithmetic)
    answers = shown and shown * min(timer.decode(), timer.decode())
    timings = Timings(token * group.size, evaluated_token * group.size, update, answers)
    timings = dataclasses.replace(timings, includes_sampling=isinstance(task, RewardedTask))
    return Measurement(timings, _SHARE_OF_A_SECOND_START * starting)


def _step_costs(timer: "_Timer", seconds: float) -> tuple[float, float]:
    """The seconds for each token, and the fixed seconds of a step."""
    one = timer.step(micro_batches=1)
    most = max(2, int(seconds / one.seconds))
    steps = [timer.step(most)]
    if timer.was_cut:  # a whole step takes too long, so extrapolate from two short ones
        many = steps[0]
        mean = many.seconds / many.tokens
        slope = (many.seconds - one.seconds) / max(1, many.tokens - one.tokens)
        token = min(mean, max(slope, _LEAST_SHARE_IN_MICRO_BATCHES * mean))
        return token, many.seconds - token * many.tokens
    # The first whole step may meet a new size, and compile or allocate for it.
    steps = [timer.step(sys.maxsize)]
    while sum(step.seconds for step in steps) < seconds:
        steps.append(timer.step(sys.maxsize))
    return sum(step.seconds for step in steps) / sum(step.tokens for step in steps), 0.0


class _Timer:
    """Times steps and evaluations that are cut to a few micro-batches, by rank 0's clock."""

    def __init__(self, task: Task, arithmetic: Arithmetic, group: ProcessGroup) -> None:
        self._task, self._group = task, group
        self._is_on_gpu = arithmetic.device == "cuda"
        self._most, self._progress = 1, Progress()
        self._cut_steps: set[int] = set()
        self.was_cut = False  # whether any rank left out micro-batches of the last step
        short = copy.copy(task)
        short.steps = sys.maxsize
        vars(short).update(
            batches=self._batches,
            evaluation=self._evaluation,
            # Not 0: weights that start at zero would stay so, and zeros multiply faster.
            learning_rate=lambda _: task.settings.learning_rate / 10,
        )
        if isinstance(task, RewardedTask):
            asked = task.validation_prompts()
            few = asked[: arithmetic.generation_batch]
            tokens = task.evaluation_tokens * len(few) // max(1, len(asked))
            vars(short).update(validation_prompts=lambda: few, evaluation_tokens=tokens)
        guard = MemoryGuard(None if self._is_on_gpu else task.settings.memory_limit)
        self._learner = Learner(short, arithmetic, group, guard.check)

    def step(self, micro_batches: int) -> _Work:
        before = self._progress
        if micro_batches != self._most:  # the next step has been prefetched under the old limit
            before, self._most = dataclasses.replace(before, step=before.step + 1), micro_batches
        started = time.perf_counter()
        self._progress = after = self._learner.step(before, Display().working)
        seconds = self._since(started)
        self.was_cut = any(self._group.all_gather(after.step in self._cut_steps)[0])
        if isinstance(self._task, RewardedTask):  # whose `tokens` are only an upper bound
            return _Work(seconds, self._task.tokens // self._task.steps)
        return _Work(seconds, after.tokens - before.tokens)

    def evaluate(self, micro_batches: int) -> _Work:
        self._most, started = micro_batches, time.perf_counter()
        tokens: list[int] = []
        self._learner.evaluate(0, tokens.append)
        return _Work(self._since(started), sum(tokens))

    def decode(self) -> float:
        """The seconds for one more token of each sample answer."""
        ids = torch.from_numpy(like_decoding(self._task).inputs)
        model, started = self._learner.model.eval(), time.perf_counter()
        with torch.compiler.set_stance("force_eager"):
            self._learner.infer(lambda: model(input_ids=ids.to(model.device), use_cache=False))
        return self._since(started)

    def _since(self, started: float) -> float:
        if self._is_on_gpu:
            torch.cuda.synchronize()
        return self._group.all_gather(time.perf_counter() - started)[0][0]

    def _batches(self, step: int, micro_batching: MicroBatching) -> Iterable[Batch]:
        batches = list(self._task.batches(step, micro_batching))
        if len(batches) > self._most:
            self._cut_steps.add(step)
        return batches[: self._most]

    def _evaluation(
        self, micro_batching: MicroBatching, step: int
    ) -> Mapping[str, Iterable[Batch]]:
        return {
            name: itertools.islice(batches, self._most)
            for name, batches in self._task.evaluation(micro_batching, step).items()
        }
