"""A model with its optimizer: one step, one evaluation, and their state on disk."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trainer.data.order import derive_seed
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.loss import Scorer
from trainer.engine.optimizer import Optimizer
from trainer.engine.task import Task
from trainer.host.memory import keep_freed_memory
from trainer.models.frozen import matrices_of
from trainer.models.layers import layers_of, recomputing, remember_buffers
from trainer.runs.checkpoints import OPTIMIZER, Progress
from trainer.runs.display import Advance, Working
from trainer.settings.errors import InputError

# float16 gradients underflow unless the loss is scaled up; the scale halves at each overflow.
_FIRST_LOSS_SCALE = 2.0**14
_STEPS_TO_DOUBLE_SCALE = 2000
_BACKWARD_WORK = 2  # as a multiple of the forward pass's

log = logging.getLogger(__name__)


class Learner:
    def __init__(self, task: Task, arithmetic: Arithmetic, check_stop: Callable[[], None]) -> None:
        _set_up_torch(arithmetic)
        self._task = task
        self._tokens_per_pass = arithmetic.tokens_per_pass
        self._dtype: torch.dtype = getattr(torch, arithmetic.dtype)
        self._check_stop = check_stop
        self._advance: Advance = lambda _: None
        self.model = task.build_model().to(arithmetic.device).train()
        self._scorer = Scorer(self.model, self._dtype, task.longest_row, task.shortcuts)
        if task.is_of_records and not self._scorer.packs:
            log.info("This model's layers cannot keep packed rows apart, so each runs on its own.")
        layers = layers_of(self.model)
        self._layers = len(layers)
        for index, layer in enumerate(layers):
            if arithmetic.compile:
                # Layer by layer: it compiles once for all, and the hooks stay outside the graph.
                layer.forward = torch.compile(layer.forward)
            if index < arithmetic.recomputed_layers:
                layer.forward = recomputing(layer)
            layer.register_forward_hook(self._after_layer)
        for matrix in matrices_of(self.model):
            matrix.before_tile = check_stop
        self._optimizer = Optimizer(self.model, task.settings, self._dtype)

    def step(self, before: Progress, working: Working) -> Progress:
        """Take the next step. If a stop cuts it short, nothing has changed."""
        step = before.step + 1
        scale = (before.loss_scale or _FIRST_LOSS_SCALE) if self._dtype == torch.float16 else 1.0
        batches = list(self._task.batches(step, self._tokens_per_pass))
        trained_tokens = sum(batch.trained_tokens for batch in batches)
        rate = self._task.learning_rate(step)
        undo = remember_buffers(self.model) if self._task.layout.holds_buffers else None
        try:
            total = torch.zeros((), dtype=torch.float64, device=self.model.device)
            work = (1 + _BACKWARD_WORK) * self._layers * sum(batch.tokens for batch in batches)
            with working(f"Step {step:,}", work) as self._advance:
                for index, batch in enumerate(batches):
                    self._check_stop()
                    self._seed_dropout(step, index)
                    loss = self._scorer.summed_loss(batch)
                    (loss * (scale / trained_tokens)).backward()
                    total += loss.detach()
            norm = self._clip_gradients(scale)
            mean = total.item() / trained_tokens
            is_finite = math.isfinite(norm) and math.isfinite(mean)
            if is_finite:
                self._optimizer.step(rate, self._check_stop)
                undo = None
        finally:
            if undo:
                undo()
            self._advance = lambda _: None
            torch._foreach_zero_(self._optimizer.gradients)
        after = dataclasses.replace(
            before,
            step=step,
            tokens=before.tokens + sum(batch.tokens for batch in batches),
            loss=mean if math.isfinite(mean) else None,
            grad_norm=norm if is_finite else None,
            learning_rate=rate,
            is_reported=False,
        )
        if is_finite:
            after.epoch_loss_sum += mean * trained_tokens
            after.epoch_trained_tokens += trained_tokens
        if self._dtype == torch.float16:
            after.steps_at_scale = (before.steps_at_scale + 1) % _STEPS_TO_DOUBLE_SCALE * is_finite
            after.loss_scale = scale * (0.5 if not is_finite else 1 if after.steps_at_scale else 2)
        return after

    def evaluate(self, step: int, advance: Advance) -> dict[str, float]:
        # Narrower products would round away much of a tuned model's small changes.
        scorer = self._scorer.in_float32() if self._task.steps_per_epoch else self._scorer
        # Compiling again for evaluation would cost more than it saves, and hold up a stop.
        with torch.compiler.set_stance("force_eager"):
            return {
                name: scorer.mean_loss(batches, advance)
                for name, batches in self._task.evaluation(self._tokens_per_pass, step).items()
            }

    def save_model(self, folder: Path) -> None:
        self._task.layout.save_result(folder, self.model)

    def save_state(self, folder: Path) -> None:
        self._task.layout.save_trained(folder, self.model)
        save_file(self._optimizer.state(), folder / OPTIMIZER)

    @torch.no_grad()
    def load_state(self, folder: Path, *, with_optimizer: bool) -> None:
        layout = self._task.layout
        unloaded = dict(layout.trained(self.model))
        for name, tensor in _tensors(folder / layout.weights_file):
            weight = unloaded.pop(name, None)
            if weight is None or weight.shape != tensor.shape:
                raise InputError(f"{name} in {folder} does not fit the model of these settings.")
            weight.copy_(tensor)
        if unloaded:
            raise InputError(f"{folder} lacks {next(iter(unloaded))}, which this run trains.")
        if with_optimizer:
            self._optimizer.load_state(_tensors(folder / OPTIMIZER))

    def _after_layer(self, _: nn.Module, __: Any, output: object) -> None:
        """Between layers, in both directions: look for a stop, and show that work goes on."""
        hidden = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(hidden, Tensor):
            self._check_stop()
            return
        tokens = hidden.shape[:-1].numel()

        def advance(work: int) -> None:
            self._check_stop()
            self._advance(work * tokens)

        advance(1)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: advance(_BACKWARD_WORK))

    def _seed_dropout(self, step: int, index: int) -> None:
        seed = derive_seed(self._task.settings.seed, "dropout", step, index)
        torch.default_generator.manual_seed(seed)
        if self.model.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _clip_gradients(self, scale: float) -> float:
        """Undo the loss scale and clip. Returns the norm before clipping."""
        gradients = self._optimizer.gradients
        norm = nn.utils.get_total_norm(gradients, foreach=True).item() / scale
        limit = self._task.settings.grad_clip
        factor = (limit / norm if 0 < limit < norm else 1.0) / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        return norm


def _set_up_torch(arithmetic: Arithmetic) -> None:
    keep_freed_memory()
    torch.set_num_threads(arithmetic.threads)
    if arithmetic.device == "cuda" or arithmetic.compile:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            yield name, file.get_tensor(name)
