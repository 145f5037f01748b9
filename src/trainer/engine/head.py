"""The output layer fused with the loss, a chunk of positions at a time.

The logits of a whole pass, with their softmax and gradient, can outweigh the model. Here each
chunk's gradient is taken at once, so that one chunk is all that ever exists.
"""

from collections.abc import Callable
from typing import Any

import torch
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
        apply: Callable[..., Tensor] = _ChunkedLoss.apply
        return apply(hidden, self._linear.weight, targets, self, dtype, torch.is_grad_enabled())

    def loss_and_gradient(self, products: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient takes the place of `products`; autograd would hold four such tensors."""
        logits = self._adjust(products)
        slope = (1 - (logits / self._cap) ** 2) * self._scale if self._cap else self._scale
        logits -= logits.amax(1, keepdim=True)
        rows = torch.arange(len(targets), device=targets.device)
        chosen = logits[rows, targets]
        sums = logits.exp_().sum(1)
        gradient = logits.div_(sums[:, None])
        gradient[rows, targets] -= 1
        return (sums.log() - chosen).sum(), gradient.mul_(slope)

    def _adjust(self, products: Tensor) -> Tensor:
        logits = products if self._scale == 1 else products.mul_(self._scale)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        head: Head,
        dtype: torch.dtype,
        is_training: bool,
    ) -> Tensor:
        matrix = weight.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if is_training and weight.requires_grad else None
        rows = max(1, LOGITS_PER_CHUNK // len(weight))
        for first in range(0, len(hidden), rows):
            chunk = slice(first, first + rows)
            inputs = hidden[chunk].to(dtype)
            loss, gradient = head.loss_and_gradient((inputs @ matrix.T).float(), targets[chunk])
            total += loss
            if is_training:
                gradient = gradient.to(dtype)
                hidden_gradient[chunk] = gradient @ matrix
            if weight_gradient is not None:
                _add_product(weight_gradient, gradient.T, inputs)
        ctx.gradients = hidden_gradient, weight_gradient
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if each is None else each.mul_(outer[0]) for each in gradients]
        return *scaled, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    # In slices, since the product and its widened copy would each be as large as the head.
    for part, rows in zip(total.chunk(8), left.chunk(8), strict=True):
        part.add_(rows @ right)
