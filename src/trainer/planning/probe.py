"""How long a run's work takes here, from a few seconds of the real thing on a stand-in.

The stand-in has few layers and perhaps a smaller vocabulary, so its layers are timed apart from
the rest and each is scaled up.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.batch import IGNORED, Batch, MicroBatching
from trainer.distributed.group import ProcessGroup
from trainer.distributed.strategy import ParallelStrategy
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.set_up import allow_tf32, set_up_embedding, set_up_layers, set_up_torch
from trainer.engine.task import Task
from trainer.engine.validation_answers import tokens_to_show
from trainer.host.cpu_library import multiplying_with
from trainer.host.devices import best_dtype, cpu_matrix_rate
from trainer.host.limits import available_cores
from trainer.models.layers import layers_of
from trainer.objectives.loss import ModelLoss
from trainer.objectives.router import RouterLoss
from trainer.optim.optimizer import Optimizer

_MOST_HEAD_VALUES = 1 << 25
_MOST_CPU_FLOPS_A_MICRO_BATCH = 6e11
_SECONDS_OF_TRAINING, _SECONDS_OF_OTHERS = 2.0, 0.4
_SECONDS_OF_A_PRODUCT = 2e-3  # long enough to hide the launch of a GPU's kernel


@dataclass(frozen=True)
class Timings:
    """The seconds that one process takes for each kind of work."""

    trained_token: float
    evaluated_token: float
    update: float
    sample_answers: float = 0.0  # all of one evaluation, if they run to their limit
    includes_sampling: bool = False  # whether `trained_token` has all the work of a step


def like_decoding(task: Task) -> Batch:
    """A micro-batch that takes as long to evaluate as one more token of each sample answer."""
    ids = np.zeros((1, max(1, len(task.questions()))), np.int64)
    return Batch(ids, ids, (ids.size,))


class Probe:
    """Times training, an optimizer update and evaluation on the stand-in."""

    def __init__(self, task: Task, arithmetic: Arithmetic, group: ProcessGroup) -> None:
        self._task, self._group, footprint = task, group, task.footprint
        self._is_on_gpu, self._library = arithmetic.device == "cuda", arithmetic.cpu_library
        self._tokens_to_show = tokens_to_show(task, arithmetic)
        self._checkpointed_share = arithmetic.recomputed_layers / footprint.layers
        arithmetic = dataclasses.replace(
            arithmetic,
            compile=False,  # compiling alone can take minutes
            threads=min(arithmetic.threads, max(1, available_cores() // group.local_size)),
            # Checkpointing on all layers or none, so that it holds no more than the run would.
            recomputed_layers=footprint.layers if arithmetic.recomputed_layers else 0,
        )
        set_up_torch(arithmetic, task.settings.memory_limit)
        self._vocab_size = min(task.vocab_size, _MOST_HEAD_VALUES // max(1, footprint.width))
        model = task.weights.build_stand_in(task.settings, self._vocab_size)
        model.train(task.objective.allows_dropout)
        strategy = ParallelStrategy(model, ProcessGroup(), arithmetic.device)
        dtype = getattr(torch, arithmetic.dtype)
        self._has_router_loss = RouterLoss.of(model) is not None
        self._model_loss = ModelLoss(
            model, dtype, task.longest_row, task.weights.fast_paths, task.objective
        )
        self._optimizer = Optimizer(strategy, task.settings, dtype)
        allow_tf32(arithmetic)
        layers = layers_of(model)
        set_up_embedding(model, arithmetic, group.size)
        set_up_layers(layers, arithmetic, sizes_vary=task.is_of_records)
        self._clock = _LayerClock(layers, self._now)
        self._depth = footprint.layers / len(layers)
        self._planned_tokens = self._micro_batch_tokens = arithmetic.tokens_per_pass
        if not self._is_on_gpu:
            most = int(_MOST_CPU_FLOPS_A_MICRO_BATCH / 6 / model.num_parameters())
            self._micro_batch_tokens = min(
                self._micro_batch_tokens, max(task.row_sizes.longest, most)
            )

    def timings(self) -> Timings:
        with multiplying_with(self._library):
            return self._timings()

    def _timings(self) -> Timings:
        training, evaluating = self._batches(), self._batches()
        trained = _rate(lambda: self._train(next(training)), _SECONDS_OF_TRAINING, self._task.steps)
        update = _rate(self._update, _SECONDS_OF_OTHERS, self._task.steps)
        evaluated = _rate(lambda: self._evaluate(next(evaluating)), _SECONDS_OF_OTHERS, 20)
        if self._has_router_loss:  # a step first counts the choices in all micro-batches but one
            own_tokens = self._task.tokens / self._task.steps / self._group.size
            trained += evaluated * max(0.0, 1 - self._planned_tokens / own_tokens)
        if not self._tokens_to_show:
            return Timings(trained, evaluated, update)
        batch = like_decoding(self._task)
        decoded = _rate(lambda: (self._evaluate(batch)[0], 1), _SECONDS_OF_OTHERS, 5)
        return Timings(trained, evaluated, update, decoded * self._tokens_to_show)

    def _batches(self) -> Iterator[Batch]:
        micro_batching = MicroBatching(self._micro_batch_tokens, slice(0, None, self._group.size))
        for step in itertools.cycle(range(1, min(self._task.steps, 1000) + 1)):
            for batch in self._task.batches(step, micro_batching):
                size, targets = self._vocab_size, batch.targets
                targets = np.where(targets == IGNORED, IGNORED, targets % size)
                yield dataclasses.replace(batch, inputs=batch.inputs % size, targets=targets)

    def _train(self, batch: Batch) -> tuple[float, int]:
        started = self._clock.reset()
        head_factor = 1 / batch.tokens if self._group.size == 1 else None
        self._model_loss.summed_loss(batch, head_factor).div(batch.tokens).backward()
        seconds = self._scaled_up(started)
        if self._checkpointed_share:
            seconds -= self._clock.forward * self._depth * (1 - self._checkpointed_share)
        return seconds, batch.tokens

    def _evaluate(self, batch: Batch) -> tuple[float, int]:
        model_loss = self._model_loss.for_evaluation()
        started = self._clock.reset()
        model_loss.total_loss([batch], model_loss.summed_loss)
        return self._scaled_up(started), batch.tokens

    def _update(self) -> tuple[float, int]:
        started, gradients = self._now(), self._optimizer.gradients
        nn.utils.get_total_norm(gradients, foreach=True).item()
        self._optimizer.step(0.0, lambda: None)
        torch._foreach_mul_(gradients, 1.0)  # in place of zeroing them
        scale = self._task.footprint.trained_parameters / sum(
            gradient.numel() for gradient in gradients
        )
        if self._task.settings.optimizer == "muon":  # whose work is in the layers
            scale = self._depth / self._group.size
        return (self._now() - started) * scale, 1

    def _scaled_up(self, started: float) -> float:
        """The seconds since `started`, scaled to the real model's depth and vocabulary."""
        in_layers = self._clock.stop()
        rest = self._now() - started - in_layers
        return in_layers * self._depth + rest * self._task.vocab_size / self._vocab_size

    def _now(self) -> float:
        if self._is_on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


class _LayerClock:
    """Measures the time spent in the stack of layers, in the forward and the backward pass."""

    def __init__(self, layers: list[nn.Module], now: Callable[[], float]) -> None:
        self._now = now
        self._entered: float | None = None
        self.forward = self._total = 0.0
        layers[0].register_forward_pre_hook(self._before)
        layers[-1].register_forward_hook(self._after)

    def reset(self) -> float:
        self.forward = self._total = 0.0
        return self._now()

    def stop(self) -> float:
        """Stop the clock, and return the seconds spent in the layers.

        No hook stops it below the lowest adapter, where no gradient arrives.
        """
        self._leave()
        return self._total

    def _before(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._enter()
        _on_gradient(inputs, self._leave)

    def _after(self, _: nn.Module, __: Any, output: Any) -> None:
        self._leave()
        self.forward = self._total
        _on_gradient(output, self._enter)

    def _enter(self) -> None:
        self._entered = self._entered or self._now()

    def _leave(self) -> None:
        if self._entered is not None:
            self._total += self._now() - self._entered
        self._entered = None


def matrix_rate(device: str) -> float:
    """The FLOPs a second of large matrix products on this device."""
    if device == "cpu":
        return cpu_matrix_rate()
    for size in (512, 1024, 2048, 4096, 8192):
        dtype = getattr(torch, best_dtype(device, size))
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), math.inf
        for _ in range(3):
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            torch.cuda.synchronize()
            seconds = min(seconds, time.perf_counter() - started)
        if seconds > _SECONDS_OF_A_PRODUCT:
            break
    return 2 * size**3 / seconds


def _on_gradient(values: Any, call: Callable[[], None]) -> None:
    hidden = values[0] if isinstance(values, tuple) and values else values
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        hidden.register_hook(lambda _: call())


def _rate(work: Callable[[], tuple[float, int]], seconds: float, most_times: int) -> float:
    """The seconds for a unit of work. The first call warms up, and counts only if very slow."""
    started, results = time.perf_counter(), [work()]
    if time.perf_counter() - started < _SECONDS_OF_TRAINING * 2:
        started, results = time.perf_counter(), [work()]
        while len(results) < most_times and time.perf_counter() - started < seconds:
            results.append(work())
    return sum(taken for taken, _ in results) / sum(units for _, units in results)
