"""The memory plan: the fastest way to compute a step that fits in memory.

A `Plan` makes four choices: resident or streamed weights, the micro-batch size, how many layers use
gradient checkpointing, and DDP or FSDP. None changes the batch size. The `Planner` lists every
combination that the settings allow, sorts them by estimated time (`_cost`), and takes the first
whose estimated memory (`peak_bytes`) fits. Nothing is timed, so the same command on the same kind
of machine gets the same plan, unless other programs have taken its memory.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainer.distributed.group import ProcessGroup
from trainer.errors import InputError
from trainer.host import devices, memory
from trainer.models.footprint import (
    LOGITS_PER_FROZEN_GPU_CHUNK,
    LOGITS_PER_GPU_CHUNK,
    Footprint,
    RowSizes,
)
from trainer.objectives.objective import CROSS_ENTROPY, CrossEntropy, Objective
from trainer.settings.adapter import adapter_settings
from trainer.settings.declare import flag
from trainer.settings.layers import Resolved
from trainer.settings.rewards import RewardSettings
from trainer.settings.training import TrainSettings
from trainer.units import format_bytes, format_limit

# Estimates of memory.

# What is in use before any tensor: the libraries, or a GPU's context, kernels and workspaces.
_BASE_BYTES = {"cpu": 450 << 20, "cuda": devices.GPU_CONTEXT_BYTES + (320 << 20)}
# What the first step adds to the process besides tensors: kernels, and their buffers.
_WARM_UP_BYTES = 48 << 20
# Float32 weights, gradients, and two values of optimizer state or scratch.
_BYTES_PER_PARAMETER = 16
# NF4 has four bits, and a float32 scale for each 64 values.
_BYTES_PER_QUANTIZED_PARAMETER = {"nf4": 0.5 + 4 / 64, "int8": 1.0}
# A chunk's products, their float32 copy and their gradient.
_BYTES_PER_GPU_LOGIT = 8
# The measured share of a footprint's activations. Norms and the residual stream stay in float32.
_SHARE_ON_A_CPU = {"float32": 0.9, "bfloat16": 0.72, "float16": 0.72}
_SHARE_IN_16_BITS_ON_A_GPU = 0.72  # taken over from the CPU, and not measured on a card
# After running out of memory, the next plan may use this share of what the last one used beyond
# the smallest plan.
_SHARE_AFTER_OUT_OF_MEMORY = 0.5

# Estimates of time. A cost is the extra time for a token, as a share of the least.

_COST_OF_CHECKPOINTING = 0.4  # with gradient checkpointing on every layer
_COST_OF_STREAMING = {"cpu": 0.01, "cuda": 2.0}  # a GPU multiplies far faster than weights arrive
_COST_OF_SHARDING = 0.3
# The fixed overhead of a micro-batch, as the number of tokens that take as long.
_OVERHEAD_TOKENS = {"resident": 64, "streamed": 128, "from disk": 256}
_MOST_USEFUL_MULTIPLE = 16  # of that overhead: a larger micro-batch gains nothing
_SIZE_INCREMENT = 64  # tokens between the micro-batch sizes that are tried for an adapter
_GPU_FACTOR = 8  # on a GPU, the overhead and the increment are this much larger

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """How a step is computed. The field names are those of `Arithmetic`, and keys of run.json."""

    weights: str  # resident or streamed
    tokens_per_pass: int  # the most tokens in a micro-batch
    recomputed_layers: int  # how many layers use gradient checkpointing
    parallel: str  # ddp or fsdp; auto in one process


def _is_possible(plan: Plan) -> bool:
    return (plan.weights, plan.parallel) != ("streamed", "fsdp")


class Planner:
    """Estimates the memory and the time of each plan for one rank, and chooses among them."""

    def __init__(
        self,
        resolved: Resolved[TrainSettings],
        footprint: Footprint,
        rows: RowSizes,
        device: str,
        dtype: str,
        group: ProcessGroup | None = None,
        objective: Objective = CROSS_ENTROPY,
        *,
        compiles: bool = False,
    ) -> None:
        self._resolved = resolved
        self._settings = resolved.settings
        self._footprint = footprint
        self._rows = rows
        self._device = device
        self._dtype = dtype
        self._compiles = compiles
        group = group or ProcessGroup()
        self._processes = group.size
        self._adds_to_head_in_place = group.size == 1 and isinstance(objective, CrossEntropy)
        examples = math.ceil(self._settings.sequences_per_step / group.size)
        self._rows_per_rank = examples * rows.per_example
        self._samples = isinstance(self._settings, RewardSettings)
        self._keeps_reference = isinstance(self._settings, RewardSettings) and self._settings.beta
        adapter = adapter_settings(self._settings)
        self._quantized = adapter.quantize_base if adapter else "none"
        self._asked_weights = adapter.weights if adapter else "auto"
        self.allowed = devices.memory_of(device, self._settings.memory_limit, group.local_size)
        limit = self._settings.memory_limit
        # On a GPU this depends on the card, and not on what other programs hold just now.
        self._usually_allowed = self.allowed if device == "cpu" else devices.usual_gpu_memory(limit)
        held = memory.resident_memory() + _WARM_UP_BYTES if device == "cpu" else 0
        self._base_bytes = max(_BASE_BYTES[device], held)

    def choose(self, before: Mapping[str, Any], ceiling: int | None = None) -> Plan:
        """The plan to use. Raises InputError if not even the smallest fits.

        `before` holds the settings of the run being resumed, whose plan stays if it fits. `ceiling`
        is `ceiling_below` of a plan that ran out of memory.
        """
        plans, least = self._fastest_first, self.least()
        needed = self.peak_bytes(least)
        if ceiling is not None and needed <= self.allowed:
            return next((plan for plan in plans if self._tensor_bytes(plan) <= ceiling), least)
        wanted = self._as_before(before) if before else self._usual()
        # If that does not fit, prefer a plan that gives the same weights to the bit.
        rounding = self._what_decides_rounding(wanted)
        equivalent = (plan for plan in plans if self._what_decides_rounding(plan) == rounding)
        for plan in itertools.chain([wanted], equivalent, plans):
            if self.peak_bytes(plan) <= self.allowed:
                return plan
        if self._resolved.is_asked("tokens_per_pass") and not self._settings.memory_limit:
            tokens = least.tokens_per_pass
            log.warning("--micro-batch-tokens %d may need %s.", tokens, format_bytes(needed))
            return least
        raise self._refusal(needed)

    def ceiling_below(self, plan: Plan) -> int | None:
        """The most tensor bytes for a retry, if this plan runs out of memory.

        None if no plan is smaller.
        """
        least, own = self._tensor_bytes(self.least()), self._tensor_bytes(plan)
        return least + int(_SHARE_AFTER_OUT_OF_MEMORY * (own - least)) if own > least else None

    def least(self) -> Plan:
        """The plan that needs the least memory."""
        return min(self._fastest_first, key=self.peak_bytes)

    def fastest(self) -> Plan:
        return self._fastest_first[0]

    def peak_bytes(self, plan: Plan) -> int:
        """The estimated peak memory of one process, or on a GPU that of its card."""
        return self._base_bytes + self._tensor_bytes(plan)

    def peak_bytes_beside(self, plan: Plan, extra: int) -> int:
        """The same between steps, during forward passes that hold so many bytes of their own."""
        return self._base_bytes + self._between_steps(plan) + extra

    def usually_fits(self, plan: Plan, extra: int) -> bool:
        """Whether that fits in what this machine usually allows, whatever is in use just now."""
        needed = _BASE_BYTES[self._device] + self._between_steps(plan) + extra
        return needed <= self._usually_allowed

    def describe(self, plan: Plan) -> str:
        weights = f"weights {plan.weights}, " if self._footprint.frozen else ""
        is_parallel = self._processes > 1
        strategy = f"{plan.parallel} over {self._processes} processes, " if is_parallel else ""
        return (
            f"{strategy}{weights}micro-batches of {plan.tokens_per_pass:,} tokens, "
            f"gradient checkpointing on {plan.recomputed_layers} of {self._footprint.layers} layers"
        )

    def _usual(self) -> Plan:
        """The plan for a new run: the fastest that fits in what this machine usually allows.

        The plan changes rounding, so it should not depend on how much memory happens to be in use.
        """
        plans, room = self._fastest_first, self._usually_allowed - _BASE_BYTES[self._device]
        usual = next((plan for plan in plans if self._tensor_bytes(plan) <= room), self.least())
        if (self._device, usual.weights) != ("cuda", "streamed"):
            return usual
        # Streaming to a GPU is so slow that the last of its memory is worth using.
        resident = (plan for plan in plans if plan.weights == "resident")
        smallest = min(resident, key=self.peak_bytes, default=usual)
        return smallest if self.peak_bytes(smallest) <= self.allowed else usual

    def _what_decides_rounding(self, plan: Plan) -> tuple[object, ...]:
        """The parts of a plan that change rounding.

        Only uncompiled code on a CPU multiplies the same tiles wherever the weights are.
        """
        is_tiled_alike = self._device == "cpu" and not self._compiles
        return plan.tokens_per_pass, None if is_tiled_alike else plan.weights

    def _tensor_bytes(self, plan: Plan) -> int:
        """The peak bytes of tensors: weights and optimizer, scratch, the head and activations."""
        footprint = self._footprint
        longest = self._rows.longest
        step_tokens = min(self._rows_per_rank * longest, self._rows.max_step_tokens)
        tokens = max(longest, int(min(plan.tokens_per_pass, step_tokens)))  # a row is never split
        activations = footprint.activation_bytes(tokens, plan.recomputed_layers)
        # Except under FSDP, a frozen base that could be streamed runs on our own linear layers.
        frozen = footprint.frozen
        has_plain_layers = not frozen or frozen.obstacle or plan.parallel == "fsdp"
        if self._device == "cpu" and has_plain_layers:
            activations = int(_SHARE_ON_A_CPU[self._dtype] * activations)
        elif self._device == "cuda" and self._dtype != "float32":
            activations = int(_SHARE_IN_16_BITS_ON_A_GPU * activations)
        if self._dtype != "float32" and has_plain_layers:
            # Autocast keeps a 16-bit copy of each weight for the backward pass, sharded or not.
            activations += int(2 * footprint.in_layers * (1 - self._checkpointed_share(plan)))
        # The head's 16-bit copy or the embedding's gradient, and perhaps the head's gradient
        # before it is accumulated.
        head = (1 if self._adds_to_head_in_place else 2) * footprint.head_bytes
        return self._state_bytes(plan) + self._scratch_bytes(tokens) + head + activations

    def _between_steps(self, plan: Plan) -> int:
        footprint = self._footprint
        casts = 0 if self._dtype == "float32" else 2 * footprint.trained_parameters
        return self._state_bytes(plan) + casts + self._scratch_bytes(self._rows.longest)

    def _scratch_bytes(self, tokens: int) -> int:
        """The temporary buffers of a micro-batch of that many tokens, such as chunks of logits."""
        footprint, frozen = self._footprint, self._footprint.frozen
        if self._device == "cpu":
            return footprint.scratch_bytes
        chunk = LOGITS_PER_GPU_CHUNK if footprint.head_bytes else LOGITS_PER_FROZEN_GPU_CHUNK
        logits = _BYTES_PER_GPU_LOGIT * min(chunk, tokens * footprint.vocab_size)
        # A frozen matrix, unpacked and in float32 for an evaluation, never coexists with logits.
        return max(logits, 6 * frozen.largest_matrix if frozen else 0)

    def _state_bytes(self, plan: Plan) -> int:
        """The bytes of weights, gradients and optimizer state, which stay throughout a step."""
        footprint, frozen = self._footprint, self._footprint.frozen
        trained = _BYTES_PER_PARAMETER * footprint.trained_parameters
        trained += 4 * footprint.trained_parameters if self._keeps_reference else 0
        outside = (frozen or footprint).parameters - footprint.in_layers
        if plan.parallel == "fsdp":
            # Gathered whole, with their gradients: everything outside the layers, and two layers.
            gathered = 8 * (outside + 2 * footprint.in_layers // footprint.layers)
            sharded = trained + (4 * frozen.parameters if frozen else 0)
            return sharded // self._processes + gathered
        if frozen is None:
            return trained
        held = frozen.held_bytes(plan.weights, self._dtype, self._device)
        if self._quantized != "none" and plan.weights == "resident":
            packed = int(_BYTES_PER_QUANTIZED_PARAMETER[self._quantized] * footprint.in_layers)
            held = held * outside // frozen.parameters + packed + frozen.streamed_bytes
        return trained + held

    def _checkpointed_share(self, plan: Plan) -> float:
        return plan.recomputed_layers / self._footprint.layers

    @cached_property
    def _fastest_first(self) -> list[Plan]:
        """Every plan that the settings allow, sorted by estimated time."""
        choices = (
            self._weights_choices(),
            self._micro_batch_choices(),
            self._checkpointing_choices(),
            self._parallel_choices(),
        )
        plans = itertools.starmap(Plan, itertools.product(*choices))
        return sorted(filter(_is_possible, plans), key=self._cost)

    def _weights_choices(self) -> list[str]:
        frozen, asked = self._footprint.frozen, self._asked_weights
        if asked != "auto":
            return [asked]
        can_stream = frozen and not (frozen.obstacle or self._quantized == "nf4")
        return ["resident", "streamed"] if can_stream else ["resident"]

    def _parallel_choices(self) -> list[str]:
        if self._processes == 1:
            return ["auto"]
        if self._settings.parallel != "auto":
            return [self._settings.parallel]
        can_shard = self._footprint.in_layers and self._footprint.can_be_sharded
        can_shard = can_shard and self._quantized == "none" and not self._samples
        return ["ddp", "fsdp"] if can_shard else ["ddp"]

    def _micro_batch_choices(self) -> list[int]:
        """The micro-batch sizes to consider, in tokens.

        When all weights train, these are --batch-size rows and its halvings, and a GPU may start
        higher. For an adapter they go from the longest row upwards in even increments.
        """
        settings, longest = self._settings, self._rows.longest
        if settings.tokens_per_pass:
            return [settings.tokens_per_pass]
        most = _MOST_USEFUL_MULTIPLE * self._overhead_tokens("from disk")
        if not self._footprint.frozen:
            rows = min(settings.batch_size, self._rows_per_rank)
            if self._device == "cuda" and not self._resolved.is_given("batch_size"):
                while 2 * rows <= min(self._rows_per_rank, most // settings.seq_len):
                    rows *= 2
            return [(rows >> n) * settings.seq_len for n in range(rows.bit_length())]
        increment = _SIZE_INCREMENT * (1 if self._device == "cpu" else _GPU_FACTOR)
        most = min(longest * self._rows_per_rank, most)
        multiples = range(longest // increment + 1, math.ceil(most / increment) + 1)
        return [longest, *(count * increment for count in multiples)]

    def _checkpointing_choices(self) -> list[int]:
        settings, layers = self._settings, self._footprint.layers
        if settings.recomputed_layers is not None:
            return [min(layers, settings.recomputed_layers)]
        if settings.gradient_checkpointing:
            return [layers]
        return [0] if self._resolved.is_given("gradient_checkpointing") else list(range(layers + 1))

    def _cost(self, plan: Plan) -> float:
        """The estimated time for a token, as a multiple of the least."""
        frozen, tokens = self._footprint.frozen, float(plan.tokens_per_pass)
        exceeds_page_cache = frozen and frozen.file_bytes > self._usually_allowed / 2
        is_streamed = plan.weights == "streamed"
        is_from_disk = is_streamed and exceeds_page_cache
        overhead = self._overhead_tokens("from disk" if is_from_disk else plan.weights)
        if frozen:
            # Packing leaves a micro-batch half a row short on average, and a step's last one may
            # be nearly empty.
            rows = max(1, tokens // self._rows.longest, tokens / self._rows.mean - 0.5)
            micro_batches = math.ceil(self._rows_per_rank / rows)
            mean_tokens = self._rows_per_rank * self._rows.mean / micro_batches
            tokens = min(_MOST_USEFUL_MULTIPLE * overhead, mean_tokens)
        checkpointing = _COST_OF_CHECKPOINTING * self._checkpointed_share(plan)
        streaming = _COST_OF_STREAMING[self._device] if is_streamed else 0.0
        sharding = _COST_OF_SHARDING if plan.parallel == "fsdp" else 0.0
        return (1 + checkpointing) * (1 + overhead / tokens) + streaming + sharding

    def _overhead_tokens(self, kind: str) -> int:
        return _OVERHEAD_TOKENS[kind] * (1 if self._device == "cpu" else _GPU_FACTOR)

    def _as_before(self, before: Mapping[str, Any]) -> Plan:
        """The plan of the run being resumed, except where the command now asks for another."""
        resolved, settings = self._resolved, self._settings
        kept = (
            {"weights": before.get("weights", "resident")}
            if len(self._weights_choices()) > 1
            else {}
        )
        if before.get("parallel") in self._parallel_choices():
            kept["parallel"] = before["parallel"]
        shape_before = before["batch_size"], before["seq_len"]
        is_same_batch = shape_before == (settings.batch_size, settings.seq_len)
        if is_same_batch and not resolved.is_asked("tokens_per_pass"):
            kept["tokens_per_pass"] = before["tokens_per_pass"]
        if not any(map(resolved.is_asked, ("recomputed_layers", "gradient_checkpointing"))):
            all_or_none = self._footprint.layers if before["gradient_checkpointing"] else 0
            kept["recomputed_layers"] = before.get("recomputed_layers", all_or_none)
        plan = dataclasses.replace(self.fastest(), **kept)
        return plan if _is_possible(plan) else dataclasses.replace(plan, weights="resident")

    def _refusal(self, needed: int) -> InputError:
        """The error for a run whose smallest plan does not fit, with what the user can change."""
        settings, frozen = self._settings, self._footprint.frozen
        forced = (
            "weights",
            "tokens_per_pass",
            "recomputed_layers",
            "gradient_checkpointing",
            "parallel",
        )
        declared = settings.declarations()
        asked = [declared[name].shown_name for name in forced if self._resolved.is_asked(name)]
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
            remedy += f" To try all the same, pass --micro-batch-tokens {self._rows.longest}."
        return InputError(
            f"This run needs at least {enough} of memory, and "
            f"{self.allowed >> 20:,}MiB is allowed here ({self._footprint.parameters:,} "
            f"parameters, {self._rows.longest:,} tokens a sequence).",
            remedy,
        )
