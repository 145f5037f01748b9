"""LoRA layers, with PEFT's formulas and names. They are tested against PEFT.

PEFT's own layers need the base weights whole in memory, and sweep each output more often.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError, choices
from trainer.models.adapters.naming import matches_target
from trainer.models.streaming.frozen import is_linear, linear_in_layers
from trainer.models.streaming.frozen_linear import FrozenLinear
from trainer.settings.values import ALL_LINEAR


@dataclass(frozen=True)
class Lora:
    """An adapter's hyperparameters."""

    rank: int
    alpha: float
    rslora: bool = False
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Module, lora: Lora) -> None:
        super().__init__()
        self.base_layer = base
        self.is_transposed = is_transposed(base)
        outputs, inputs = linear_shape(base)
        device = "cpu" if self.weight.is_meta else self.weight.device
        self.lora_A = nn.Linear(inputs, lora.rank, bias=False, device=device)
        self.lora_B = nn.Linear(lora.rank, outputs, bias=False, device=device)
        self._lora = lora
        self.constants: tuple[Tensor, Tensor] | None = None  # see `adapters_as_constants`

    @property
    def weight(self) -> Tensor:
        """The base layer's weight, since some models ask a layer's weight for its type."""
        return cast(Tensor, self.base_layer.weight)

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor | None, self.base_layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1])
        # The base comes last: gradient checkpointing reruns only up to the last saved tensor.
        update = self._update(F.dropout(flat, self._lora.dropout, self.training))
        base = self.base_layer
        outputs = base(flat, update) if isinstance(base, FrozenLinear) else base(flat) + update
        return cast(Tensor, outputs).view(*inputs.shape[:-1], -1)

    def _update(self, inputs: Tensor) -> Tensor:
        if self.constants:
            return inputs @ self.constants[0] @ self.constants[1]
        down, up, scale = self.lora_A.weight, self.lora_B.weight, self._lora.scale
        if inputs.is_cuda:
            return F.linear(F.linear(inputs, down) * scale, up)
        # MKL is up to five times as fast where a result has few rows as where it has few columns.
        # These layouts give the backward pass that kind too.
        return (down @ inputs.T * scale).T @ up.T.contiguous()


@contextmanager
def adapters_as_constants(model: nn.Module) -> Iterator[None]:
    """A context for generating, in which adapters are scaled and cast once for all tokens."""
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLinear)]
    for layer in layers:
        down, up = layer.lora_A.weight.detach() * layer._lora.scale, layer.lora_B.weight.detach()
        device = down.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else up.dtype
        layer.constants = down.to(dtype).T, up.T.contiguous().to(dtype)
    try:
        yield
    finally:
        for layer in layers:
            layer.constants = None


def is_transposed(module: nn.Module) -> bool:
    """Whether the layer's weight has a row for each input, as in GPT-2's linear layers."""
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def linear_shape(module: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs, however its weight is laid out."""
    rows, columns = cast(Tensor, module.weight).shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


def find_targets(model: PreTrainedModel, target_modules: str) -> list[str]:
    """The full names of the linear layers that --target-modules selects."""
    if not (linear := linear_in_layers(model)):
        raise InputError(f"The layers of a {model.config.model_type} model hold nothing to adapt.")
    if target_modules == ALL_LINEAR:
        return linear
    wanted = target_modules.split(",")
    for target in wanted:
        if not any(matches_target(name, [target]) for name in linear):
            known = sorted({name.rpartition(".")[2] for name in linear})
            raise InputError(
                f"--target-modules: the layers of this model hold no linear layer {target!r}.",
                choices(target, known),
            )
    return [name for name in linear if matches_target(name, wanted)]


def of_same_kinds(model: PreTrainedModel, targets: Sequence[str]) -> list[str]:
    """The linear layers of `model` that are of the same kinds as `targets`, such as q_proj.

    `model` is a copy, with fewer layers, of the model that `targets` belong to.
    """
    kinds = sorted({name.rpartition(".")[2] for name in targets})
    linear = (name for name, module in model.named_modules() if is_linear(module))
    return [name for name in linear if matches_target(name, kinds)]


def has_experts(model: PreTrainedModel) -> bool:
    """Whether it is a mixture of experts whose matrices are stacked, and not linear layers."""
    return any("expert" in name and weight.ndim == 3 for name, weight in model.named_parameters())


def count_parameters(model: PreTrainedModel, targets: Sequence[str], rank: int) -> int:
    """The number of parameters in an adapter of this rank on `targets`."""
    return rank * sum(sum(model.get_parameter(f"{name}.weight").shape) for name in targets)


@torch.no_grad()
def attach(model: PreTrainedModel, targets: Sequence[str], lora: Lora, seed: int) -> None:
    """Freeze the model, and add adapters that as yet change nothing."""
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name in targets:
        layer = LoraLinear(model.get_submodule(name), lora).train(model.training)
        down, bound = layer.lora_A.weight, layer.lora_A.in_features**-0.5
        down.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
        layer.lora_B.weight.zero_()
        model.set_submodule(name, layer)
