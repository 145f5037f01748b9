"""The output layer fused with the loss, a chunk of positions at a time.

The logits of a whole pass, with their softmax and gradient, can outweigh the model. Here each
chunk's gradient is taken at once, so that one chunk is all that ever exists.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

LOGITS_PER_CHUNK = 1 << 24


class Head:
    def __init__(self, linear: nn.Linear, config: object) -> None:
        self._linear = linear
        self._scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._cap = getattr(config, "final_logit_softcapping", None)

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head | None":
        linear = model.get_output_embeddings()
        if type(linear) is not nn.Linear or linear.bias is not None or model.base_model is model:
            return None
        return cls(linear, model.config.get_text_config())

    def logits(self, hidden: Tensor) -> Tensor:
        return self._adjust(self._linear(hidden))

    def summed_loss(self, hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        weight, is_training = self._linear.weight, torch.is_grad_enabled()
        apply: Callable[..., Tensor] = _ChunkedLoss.apply
        return apply(hidden, weight, targets, self._adjust, dtype, is_training)

    def _adjust(self, logits: Tensor) -> Tensor:
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        adjust: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        is_training: bool,
    ) -> Tensor:
        matrix = weight.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient, weight_gradient = torch.empty_like(hidden), None
        rows = max(1, LOGITS_PER_CHUNK // len(weight))
        for first in range(0, len(hidden), rows):
            chunk = slice(first, first + rows)
            inputs = hidden[chunk].to(dtype)
            logits = (inputs @ matrix.T).requires_grad_(is_training)
            with torch.set_grad_enabled(is_training):
                loss = F.cross_entropy(adjust(logits.float()), targets[chunk], reduction="sum")
            total += loss
            if not is_training:
                continue
            (gradient,) = torch.autograd.grad(loss, logits)
            hidden_gradient[chunk] = gradient @ matrix
            if ctx.needs_input_grad[1]:
                if weight_gradient is None:
                    weight_gradient = (gradient.T @ inputs).to(weight.dtype)
                elif dtype == weight.dtype:
                    weight_gradient.addmm_(gradient.T, inputs)
                else:
                    weight_gradient += gradient.T @ inputs
        ctx.gradients = hidden_gradient, weight_gradient
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if each is None else each.mul_(outer[0]) for each in gradients]
        return *scaled, None, None, None, None
