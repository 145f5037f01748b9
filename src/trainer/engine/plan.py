"""The fastest way through a step that fits in memory."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainer.host import devices, memory
from trainer.host.units import format_bytes, format_limit
from trainer.models.footprint import Footprint, RowSizes
from trainer.settings.declare import flag
from trainer.settings.errors import InputError
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings

# The libraries, or on a GPU its context and workspaces.
_BASE_BYTES = 450 << 20
# What the first step adds to the process besides tensors: kernels, and their buffers.
_WARM_UP_BYTES = 48 << 20
# Float32 weights, gradients, and two values of optimizer state or scratch.
_BYTES_PER_PARAMETER = 16
_COST_OF_RECOMPUTING = 0.4
# What a pass costs whatever its size, in tokens. Over 16 times that, a larger pass gains nothing.
_COST_OF_A_PASS = {"resident": 64, "streamed": 128, "from disk": 256}
_GPU_FACTOR = 8
_PASS_GRAIN = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    weights: str
    tokens_per_pass: int
    recomputed_layers: int


class Planner:
    def __init__(
        self,
        resolved: Resolved[TrainSettings],
        footprint: Footprint,
        rows: RowSizes,
        device: str,
        dtype: str,
    ) -> None:
        self._resolved = resolved
        self._settings = resolved.settings
        self._footprint = footprint
        self._rows = rows
        self._device = device
        self._dtype = dtype
        self.allowed = devices.memory_of(device, self._settings.memory_limit)
        held = memory.resident_memory() + _WARM_UP_BYTES if device == "cpu" else 0
        self._base = max(_BASE_BYTES, held)

    def choose(self, before: Mapping[str, Any]) -> Plan:
        """`before` holds the settings of the run that goes on, whose plan stays if it fits."""
        plans = self._fastest_first
        # Only the size of a pass changes rounding, so it must not hang on a reading of memory.
        usual = (each for each in plans if _BASE_BYTES + self._own_bytes(each) <= self.allowed)
        wanted = self._as_before(before) if before else next(usual, plans[0])
        similar = (each for each in plans if each.tokens_per_pass == wanted.tokens_per_pass)
        for plan in itertools.chain([wanted], similar, plans):
            if self.peak_bytes(plan) <= self.allowed:
                return plan
        least = self.least()
        needed = self.peak_bytes(least)
        if self._resolved.is_asked("tokens_per_pass") and not self._settings.memory_limit:
            tokens = least.tokens_per_pass
            log.warning("--tokens-per-pass %d may need %s.", tokens, format_bytes(needed))
            return least
        raise self._refusal(needed)

    def least(self) -> Plan:
        return min(self._fastest_first, key=self.peak_bytes)

    def fastest(self) -> Plan:
        return self._fastest_first[0]

    def peak_bytes(self, plan: Plan) -> int:
        return self._base + self._own_bytes(plan)

    def describe(self, plan: Plan) -> str:
        weights = f"weights {plan.weights}, " if self._footprint.frozen else ""
        return (
            f"{weights}{plan.tokens_per_pass:,} tokens a pass, "
            f"{plan.recomputed_layers} of {self._footprint.layers} layers recomputed"
        )

    def _own_bytes(self, plan: Plan) -> int:
        footprint, settings = self._footprint, self._settings
        tokens = min(plan.tokens_per_pass, settings.sequences_per_step * settings.seq_len)
        tokens = max(tokens, self._rows.longest)
        return (
            _BYTES_PER_PARAMETER * footprint.trained_parameters
            + (footprint.frozen.held_bytes(plan.weights, self._dtype) if footprint.frozen else 0)
            + footprint.scratch_bytes
            + footprint.activation_bytes(tokens, plan.recomputed_layers)
        )

    @cached_property
    def _fastest_first(self) -> list[Plan]:
        choices = itertools.product(self._weights(), self._pass_sizes(), self._recomputed())
        return sorted(itertools.starmap(Plan, choices), key=self._cost)

    def _weights(self) -> list[str]:
        frozen, asked = self._footprint.frozen, getattr(self._settings, "weights", "auto")
        if asked != "auto":
            return [asked]
        return ["resident", "streamed"] if frozen and not frozen.obstacle else ["resident"]

    def _pass_sizes(self) -> list[int]:
        settings, longest = self._settings, self._rows.longest
        if settings.tokens_per_pass:
            return [settings.tokens_per_pass]
        if not self._footprint.frozen:
            halved = (settings.batch_size >> n for n in range(settings.batch_size.bit_length()))
            return [rows * settings.seq_len for rows in halved]
        grain = _PASS_GRAIN * (1 if self._device == "cpu" else _GPU_FACTOR)
        most = min(longest * settings.sequences_per_step, 16 * self._pass_cost("from disk"))
        grains = range(longest // grain + 1, math.ceil(most / grain) + 1)
        return [longest, *(count * grain for count in grains)]

    def _recomputed(self) -> list[int]:
        settings, layers = self._settings, self._footprint.layers
        if settings.recomputed_layers is not None:
            return [min(layers, settings.recomputed_layers)]
        if settings.gradient_checkpointing:
            return [layers]
        return [0] if self._resolved.is_given("gradient_checkpointing") else list(range(layers + 1))

    def _cost(self, plan: Plan) -> float:
        """The time for a token, as a multiple of the least."""
        frozen, tokens = self._footprint.frozen, float(plan.tokens_per_pass)
        is_cold = frozen and plan.weights == "streamed" and frozen.file_bytes > self.allowed / 2
        per_pass = self._pass_cost("from disk" if is_cold else plan.weights)
        if frozen:
            # A pass is left half a row short on average, and a step's last may be nearly empty.
            rows = max(1, tokens // self._rows.longest, tokens / self._rows.mean - 0.5)
            per_step = self._settings.sequences_per_step
            tokens = min(16 * per_pass, per_step * self._rows.mean / math.ceil(per_step / rows))
        share = plan.recomputed_layers / self._footprint.layers
        is_streamed = plan.weights == "streamed"
        return (1 + _COST_OF_RECOMPUTING * share) * (1 + per_pass / tokens) + 0.01 * is_streamed

    def _pass_cost(self, kind: str) -> int:
        return _COST_OF_A_PASS[kind] * (1 if self._device == "cpu" else _GPU_FACTOR)

    def _as_before(self, before: Mapping[str, Any]) -> Plan:
        resolved, settings = self._resolved, self._settings
        kept = {"weights": before.get("weights", "resident")} if len(self._weights()) > 1 else {}
        is_same_batch = all(
            before[key] == getattr(settings, key) for key in ("batch_size", "seq_len")
        )
        if is_same_batch and not resolved.is_asked("tokens_per_pass"):
            kept["tokens_per_pass"] = before["tokens_per_pass"]
        if not any(map(resolved.is_asked, ("recomputed_layers", "gradient_checkpointing"))):
            everywhere = before["gradient_checkpointing"] * self._footprint.layers
            kept["recomputed_layers"] = before.get("recomputed_layers", everywhere)
        return dataclasses.replace(self.fastest(), **kept)

    def _refusal(self, needed: int) -> InputError:
        settings, frozen = self._settings, self._footprint.frozen
        forced = ("weights", "tokens_per_pass", "recomputed_layers", "gradient_checkpointing")
        asked = [name for name in forced if self._resolved.is_asked(name)]
        # With room for the libraries to take a little more on the next start.
        enough = format_limit(needed + (16 << 20))
        remedies = [
            f"Raise --memory-limit to {enough}"
            if settings.memory_limit == self.allowed
            else "Give it more",
            *(f"leave {flag(name)} to the program" for name in asked),
            "or choose a smaller model or --seq-len.",
        ]
        remedy = ", ".join(remedies)
        if frozen and frozen.obstacle:
            remedy += f" Its weights cannot be streamed: {frozen.obstacle}."
        if not settings.memory_limit:
            remedy += f" To try all the same, pass --tokens-per-pass {self._rows.longest}."
        return InputError(
            f"This run needs at least {enough} of memory, and "
            f"{self.allowed >> 20:,}MiB is allowed here ({self._footprint.parameters:,} "
            f"parameters, {self._rows.longest:,} tokens a sequence).",
            remedy,
        )
