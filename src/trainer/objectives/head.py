"""The output layer, computed without ever holding the logits of a whole micro-batch.

Those logits, with their softmax and gradient, can outweigh the model. A head in memory takes a
chunk of positions at a time. For cross-entropy each chunk's gradient is taken at once; for any
other objective the backward pass computes the chunk again, which costs a fourth matrix product.
A frozen head is read once for any objective, a tile of the vocabulary at a time, with a running
softmax. An adapter's trained token rows are one more tile, and the only one that gets a gradient.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.models.adapters.token_rows import TrainedRows, trained_rows
from trainer.models.footprint import LOGITS_PER_FROZEN_GPU_CHUNK, LOGITS_PER_GPU_CHUNK
from trainer.models.streaming.frozen_linear import FrozenLinear
from trainer.models.streaming.matrices import HeldMatrix, Matrix

LOGITS_PER_CHUNK = 1 << 24
# A GPU's fast products need aligned rows, so a vocabulary such as 50,257 is padded to a multiple.
_GPU_ALIGNMENT = 64
_GPU_SLICE_ROWS = 1 << 14


class Head:
    """A model's output layer, with the scaling and soft cap of its logits, fused with the loss."""

    def __init__(self, linear: nn.Linear | FrozenLinear, config: object) -> None:
        self._linear = linear
        self.trained_rows = trained_rows(linear)
        self._vocab_size = len(linear.weight)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._cap = getattr(config, "final_logit_softcapping", None)
        self.in_training = self.in_place

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head | None":
        """The model's head, or None if it is not a separate linear layer without a bias."""
        linear = model.get_output_embeddings()
        is_plain = type(linear) in (nn.Linear, FrozenLinear) and linear.bias is None
        if not is_plain or model.base_model is model:
            return None
        return cls(linear, model.config.get_text_config())

    def divide_logits(self, temperature: float) -> None:
        self._scale /= temperature
        self._cap = self._cap and self._cap / temperature

    def logits(self, hidden: Tensor) -> Tensor:
        return self._adjust(self._linear(hidden))

    def log_probs(self, hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        """The log-probability of each target, for autograd to take through any objective."""
        weight = self._weight(dtype)
        if isinstance(weight, Matrix):
            return -self._tiled_losses(hidden, weight, targets, dtype)
        return _ChunkedLogProbs.of(hidden, weight, targets, self, dtype)

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, dtype: torch.dtype, factor: float | None = None
    ) -> Tensor:
        """The sum of the targets' negative log-probabilities, in one sweep.

        A caller that will only multiply the result by a constant may give that as `factor`. The
        weight's gradient is then added to its `grad` here, which spares a tensor of its size, and
        no hook of autograd sees it.
        """
        weight, rest = self._weight(dtype), (targets, self, dtype, torch.is_grad_enabled())
        if isinstance(weight, Matrix):
            return self._tiled_losses(hidden, weight, targets, dtype).sum()
        has_gradient = weight.is_leaf and weight.grad is not None
        return _ChunkedCrossEntropy.of(hidden, weight, *rest, factor if has_gradient else None)

    def logits_and_slope(self, products: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits, which overwrite `products`, and their derivative with respect to those."""
        logits = self._adjust(products)
        return logits, (1 - (logits / self._cap) ** 2) * self._scale if self._cap else self._scale

    def compile(self, *, sizes_vary: bool) -> None:
        self.in_training = torch.compile(self._as_formula, dynamic=sizes_vary)

    def _as_formula(self, products: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The same as `in_place` without mutation, which the compiler turns into one kernel."""
        logits, slope = self.logits_and_slope(products.to(torch.float32, copy=True))
        columns = torch.arange(logits.shape[1], device=targets.device)
        is_target = columns == targets[:, None]
        log_probs = logits.where(columns < self._vocab_size, -torch.inf).log_softmax(1)
        gradient = (log_probs.exp() - is_target.float()) * slope
        return -log_probs.where(is_target, 0).sum(), gradient.to(products.dtype)

    def in_place(self, products: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Cross-entropy and its gradient, which overwrites `products`: autograd would copy it."""
        log_probs, slope = self.log_softmax(products)
        columns = targets[:, None]
        chosen = log_probs.gather(1, columns)
        gradient = log_probs.exp_().scatter_(1, columns, chosen.expm1())
        return -chosen.sum(), _times(gradient, slope).to(products.dtype)

    def log_softmax(self, products: Tensor) -> tuple[Tensor, Tensor | float]:
        """The log-probabilities of the whole vocabulary, in place, and the slope of the logits."""
        logits, slope = self.logits_and_slope(products.float())
        logits[:, self._vocab_size :].fill_(-torch.inf)
        return torch.log_softmax(logits, 1, out=logits), slope

    def _tiled_losses(
        self, hidden: Tensor, matrix: Matrix, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        rows = self.trained_rows.weight if self.trained_rows else None
        return _TiledLosses.of(hidden, rows, matrix, targets, self, dtype, torch.is_grad_enabled())

    def _weight(self, dtype: torch.dtype) -> Tensor | Matrix:
        """A tensor to multiply in chunks, or a frozen matrix to read in tiles."""
        if not isinstance(self._linear, FrozenLinear):
            weight = self._linear.weight
            return HeldMatrix(weight.detach()) if self.trained_rows else weight
        if self.trained_rows:
            return self._linear.matrix
        whole = self._linear.matrix.whole
        # Chunks are faster on a GPU, but tiles need no converted or padded copy of the head.
        if whole is not None and whole.is_cuda and whole.dtype == dtype and not _padding(whole):
            return whole
        return self._linear.matrix

    def _adjust(self, products: Tensor) -> Tensor:
        logits = products if self._scale == 1 else products.mul_(self._scale)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits


class _Function(torch.autograd.Function):
    @classmethod
    def of(cls, *arguments: object) -> Tensor:
        """Call `apply`, with a typed result."""
        apply: Callable[..., Tensor] = cls.apply
        return apply(*arguments)


class _ChunkedCrossEntropy(_Function):
    """Summed cross-entropy, a chunk of positions at a time.

    The forward pass computes the gradients too, and the backward pass only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        head: Head,
        dtype: torch.dtype,
        is_training: bool,
        factor: float | None,
    ) -> Tensor:
        matrix = _padded(weight, dtype)
        loss_and_gradient = head.in_training if is_training else head.in_place
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = None
        if is_training and weight.requires_grad:
            weight_gradient = torch.zeros_like(weight) if factor is None else weight.grad
        for chunk, inputs, products in _chunks(hidden, matrix, _positions_per_chunk(weight)):
            # A copy, since the compiler would tell views of other tensors apart.
            loss, gradient = loss_and_gradient(products, targets[chunk].clone())
            total += loss
            if is_training:
                hidden_gradient[chunk] = gradient @ matrix
            if weight_gradient is not None:
                _add_product(weight_gradient, gradient.T, inputs, 1 if factor is None else factor)
        ctx.gradients = hidden_gradient, weight_gradient if factor is None else None
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if gradient is None else gradient.mul_(outer[0]) for gradient in gradients]
        return *scaled, None, None, None, None, None


class _ChunkedLogProbs(_Function):
    """The targets' log-probabilities, a chunk of positions at a time.

    It saves only its inputs and computes each chunk again in the backward pass, because only then
    is each position's weight in the loss known.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.head, ctx.dtype, ctx.chunk_size = head, dtype, _positions_per_chunk(weight)
        log_probs = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        for chunk, _, products in _chunks(hidden, _padded(weight, dtype), ctx.chunk_size):
            log_probs[chunk] = head.log_softmax(products)[0].gather(1, targets[chunk, None])
        return log_probs.flatten()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        matrix = _padded(weight, ctx.dtype)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk, inputs, products in _chunks(hidden, matrix, ctx.chunk_size):
            _, gradient = ctx.head.in_training(products, targets[chunk].clone())
            scale = -outer[0][chunk, None]  # `gradient` is that of the negative log-probability
            hidden_gradient[chunk] = gradient @ matrix * scale
            if weight_gradient is not None:
                _add_product(weight_gradient, gradient.T, (inputs * scale).to(ctx.dtype))
        return hidden_gradient, weight_gradient, None, None, None


class _TiledLosses(_Function):
    """Each target's negative log-probability under a frozen head.

    That depends on one position's hidden state alone, so the forward pass can leave a gradient
    for each position, which the backward pass scales without reading the head again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor | None,  # the weight of `head.trained_rows`
        matrix: Matrix,
        targets: Tensor,
        head: Head,
        dtype: torch.dtype,
        is_training: bool,
    ) -> Tensor:
        inputs = hidden.to(dtype)
        # For each position: its largest logit so far, and sums of exp(logit - largest).
        largest = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        sums, chosen = torch.zeros_like(largest), torch.zeros_like(largest)
        expected_rows = torch.zeros_like(hidden, dtype=torch.float32)
        target_rows = torch.zeros_like(expected_rows)
        if head.trained_rows:
            slots = head.trained_rows.slots[targets]
            targets = targets.where(slots < 0, matrix.shape[0] + slots)
        for rows, tile, is_replaced in _tiles(matrix, head.trained_rows, dtype):
            logits, slope = head.logits_and_slope((inputs @ tile.T).float())
            if is_replaced is not None:
                logits.masked_fill_(is_replaced, -torch.inf)
            # By masks and not by a list of places, whose length would mean a wait for the GPU.
            is_here = ((rows.start <= targets) & (targets < rows.stop))[:, None]
            columns = (targets - rows.start).clamp_(0, len(tile) - 1)[:, None]
            chosen = logits.gather(1, columns).where(is_here, chosen)
            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            fading, weights = (before - largest).exp_(), logits.sub_(largest).exp_()
            sums = sums * fading + weights.sum(1, keepdim=True)
            if is_training:
                target_slope = slope.gather(1, columns) if isinstance(slope, Tensor) else slope
                target_rows.addcmul_(tile[columns[:, 0]].float(), is_here * target_slope)
                _add_product(expected_rows.mul_(fading), _times(weights, slope).to(dtype), tile)
        ctx.gradient = expected_rows.div_(sums).sub_(target_rows).to(hidden.dtype)
        log_sums, ctx.for_rows = sums.log() + largest, None
        if trained is not None and is_training:
            logits, slope = head.logits_and_slope((inputs @ trained.to(dtype).T).float())
            is_target = slots[:, None] == torch.arange(len(trained), device=slots.device)
            ctx.for_rows = (
                _times(logits.sub_(log_sums).exp_().sub_(is_target.float()), slope),
                inputs,
            )
        return (log_sums - chosen).flatten()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradient = ctx.gradient, None
        scale, rows_gradient = outer[0][:, None], None
        if ctx.for_rows:
            (of_products, inputs), ctx.for_rows = ctx.for_rows, None
            rows_gradient = of_products.mul_(scale).T @ inputs.float()
        return gradient.mul_(scale), rows_gradient, None, None, None, None, None


def _tiles(
    matrix: Matrix, trained: TrainedRows | None, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Yield each tile's rows and values, and a mask of the rows that trained ones replace.

    The trained rows are numbered on from the matrix's. They come first, so that the largest logit
    is finite even if they replace a whole tile.
    """
    ids = trained.ids if trained else []
    if trained:
        yield slice(matrix.shape[0], matrix.shape[0] + len(ids)), trained.weight.to(dtype), None
    for rows, tile in matrix.tiles(dtype, "loss"):
        has_any = bisect_left(ids, rows.start) < bisect_left(ids, rows.stop)
        yield rows, tile, trained.slots[rows] >= 0 if trained and has_any else None


def _chunks(hidden: Tensor, matrix: Tensor, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk's positions, inputs and products with the head. All share one buffer."""
    products = matrix.new_empty(min(size, len(hidden)), len(matrix))
    for first in range(0, len(hidden), size):
        chunk = slice(first, first + size)
        inputs = hidden[chunk].to(matrix.dtype)
        # Detached, since the compiler would tell views of other tensors apart.
        yield chunk, inputs, torch.mm(inputs, matrix.T, out=products[: len(inputs)]).detach()


def _padded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    matrix, padding = weight.to(dtype), _padding(weight)
    return F.pad(matrix, (0, 0, 0, padding)) if padding else matrix


def _padding(weight: Tensor) -> int:
    """How many rows of zeros pad the head in products on a GPU. Their logits are ignored."""
    return -len(weight) % _GPU_ALIGNMENT if weight.is_cuda and len(weight) % 8 else 0


def _positions_per_chunk(weight: Tensor) -> int:
    if not weight.is_cuda:
        return max(1, LOGITS_PER_CHUNK // len(weight))
    logits = LOGITS_PER_GPU_CHUNK if weight.requires_grad else LOGITS_PER_FROZEN_GPU_CHUNK
    return max(1, logits // len(weight) // _GPU_ALIGNMENT) * _GPU_ALIGNMENT


def _times(values: Tensor, slope: Tensor | float) -> Tensor:
    return values.mul_(slope) if isinstance(slope, Tensor) or slope != 1 else values


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float = 1) -> None:
    """Add `factor * left @ right` to `total`. Rows of `left` beyond its rows are padding."""
    if left.dtype == total.dtype:
        total.addmm_(left[: len(total)], right, alpha=factor)
        return
    # In slices, since the product and its upcast copy would each be as large as the total.
    size = _GPU_SLICE_ROWS if total.is_cuda else max(1, -(-len(total) // 8))
    for part, rows in zip(total.split(size), left.split(size), strict=True):
        part.add_((rows @ right)[: len(part)], alpha=factor)
