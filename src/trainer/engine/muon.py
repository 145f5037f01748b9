"""Muon: momentum, orthogonalised by Newton-Schulz rounds (Jordan et al., 2024).

torch.optim.Muon computes in bfloat16, which most CPUs emulate at a crawl, takes one matrix at a
time, and cannot be interrupted although on a CPU it may need many seconds.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
_VALUES_PER_BATCH = 1 << 22  # bounds scratch memory, and the time between looks for a stop


def orthogonalise(matrices: Tensor, check_stop: Callable[[], None]) -> Tensor:
    """Bring the singular values of a stack of wide matrices near 1."""
    a, b, c = _COEFFICIENTS
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ROUNDS):
        check_stop()
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    def __init__(
        self,
        fan_ins: Mapping[Tensor, int],
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        """`fan_ins` maps each matrix to its input width, which its layout does not tell."""
        self.state: dict[Tensor, dict[str, Tensor]] = {
            weight: {"momentum": torch.zeros_like(weight)} for weight in fan_ins
        }
        self._momentum = momentum
        self._weight_decay = weight_decay
        self._dtype = dtype
        self._gains = {
            weight: max(1, weight.numel() / fan_in**2) ** 0.5 for weight, fan_in in fan_ins.items()
        }
        by_shape = defaultdict(list)
        for weight in fan_ins:
            by_shape[_wide(weight).shape].append(weight)
        self._batches = [
            weights[first : first + count]
            for shape, weights in by_shape.items()
            for count in [max(1, _VALUES_PER_BATCH // shape.numel())]
            for first in range(0, len(weights), count)
        ]

    @torch.no_grad()
    def step(self, rate: float, check_stop: Callable[[], None]) -> None:
        """All the slow work comes first and changes nothing, so `check_stop` may raise."""
        updates: list[tuple[Tensor, Tensor]] = []
        for weights in self._batches:
            # Nesterov's look-ahead, written in terms of the momentum before this step.
            ahead = [
                _wide(_gradient(weight).lerp(self.state[weight]["momentum"], self._momentum**2))
                for weight in weights
            ]
            directions = orthogonalise(torch.stack(ahead).to(self._dtype), check_stop)
            updates += zip(weights, directions, strict=True)
        for weight, direction in updates:
            self.state[weight]["momentum"].lerp_(_gradient(weight), 1 - self._momentum)
            weight.mul_(1 - rate * self._weight_decay)
            _wide(weight).add_(direction, alpha=-rate * self._gains[weight])


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _gradient(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return weight.grad
