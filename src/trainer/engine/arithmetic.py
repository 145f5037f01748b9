"""Choosing how a run is computed: as asked, else as it was before, else to suit the machine."""

import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.engine.task import Task
from trainer.host import devices
from trainer.host.limits import usable_cores
from trainer.host.units import format_bytes
from trainer.settings.errors import InputError
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings

# The libraries, or on a GPU its context and workspaces.
_BASE_BYTES = 450 << 20
# Float32 weights, gradients, and two values of optimizer state or scratch.
_BYTES_PER_PARAMETER = 16
# The allocator holds more than is live.
_ACTIVATION_OVERHEAD = 1.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arithmetic:
    device: str
    dtype: str
    threads: int
    tokens_per_pass: int
    compile: bool
    gradient_checkpointing: bool


def choose_device(resolved: Resolved[TrainSettings], before: Mapping[str, Any]) -> str:
    """`before` holds the settings of the run that goes on, if there is one."""
    if before and not _is_asked(resolved, "device"):
        return str(before["device"]) if devices.has_gpu() else "cpu"
    return devices.choose_device(resolved.settings.device)


def choose_arithmetic(
    resolved: Resolved[TrainSettings], task: Task, device: str, before: Mapping[str, Any]
) -> Arithmetic:
    settings = resolved.settings
    if before.get("device") != device:
        before = {}  # what suited one device says nothing about another

    def value(name: str) -> Any:
        return before[name] if before and not _is_asked(resolved, name) else getattr(settings, name)

    dtype, best = value("dtype"), devices.best_dtype(device, task.footprint.width)
    if dtype == "auto" or not (_is_asked(resolved, "dtype") or devices.is_native(device, dtype)):
        dtype = best
    if not devices.is_native(device, dtype):
        log.warning(
            "This %s has no %s arithmetic, and emulating it can be a hundred times slower. "
            "Pass --dtype %s.",
            "GPU" if device == "cuda" else "CPU",
            dtype,
            best,
        )
    can_compile = device != "cpu" or shutil.which(os.environ.get("CXX", "g++")) is not None
    if settings.compile and not can_compile:
        raise InputError(
            "--compile on a CPU needs a C++ compiler, and there is none here.",
            "Pass --no-compile, or install g++.",
        )
    is_same_batch = all(
        before.get(key) == getattr(settings, key) for key in ("batch_size", "seq_len")
    )
    tokens = value("tokens_per_pass") if is_same_batch else settings.tokens_per_pass
    tokens, recomputing = _fit_memory(
        resolved,
        task,
        devices.memory_of(device),
        tokens or settings.batch_size * settings.seq_len,
        value("gradient_checkpointing"),
    )
    threads = value("threads") or usable_cores()
    return Arithmetic(device, dtype, threads, tokens, value("compile") and can_compile, recomputing)


def peak_bytes(task: Task, tokens_per_pass: int, *, recomputing: bool) -> int:
    tokens = min(tokens_per_pass, task.settings.sequences_per_step * task.settings.seq_len)
    activations = task.footprint.activation_bytes(tokens, recomputing=recomputing)
    state = _BYTES_PER_PARAMETER * task.footprint.parameters + task.footprint.scratch_bytes
    return _BASE_BYTES + state + int(_ACTIVATION_OVERHEAD * activations)


def _fit_memory(
    resolved: Resolved[TrainSettings], task: Task, memory: int, tokens: int, recomputing: bool
) -> tuple[int, bool]:
    """Shrink the pass, then recompute, until the estimate fits. The step stays as it is."""
    seq_len = task.settings.seq_len
    if _is_asked(resolved, "tokens_per_pass"):
        if (needed := peak_bytes(task, tokens, recomputing=recomputing)) > memory:
            log.warning("--tokens-per-pass %d may need %s.", tokens, format_bytes(needed))
        return tokens, recomputing
    may_recompute = recomputing or not resolved.is_given("gradient_checkpointing")
    for recompute in dict.fromkeys((recomputing, may_recompute)):
        size = tokens
        while size > seq_len and peak_bytes(task, size, recomputing=recompute) > memory:
            size = max(1, size // seq_len // 2) * seq_len
        if peak_bytes(task, size, recomputing=recompute) <= memory:
            if (size, recompute) != (tokens, recomputing):
                also = " and recomputing activations" if recompute else ""
                log.info("To fit in %s: %d tokens a pass%s.", format_bytes(memory), size, also)
            return size, recompute
    least = peak_bytes(task, seq_len, recomputing=may_recompute)
    raise InputError(
        f"This run needs about {format_bytes(least)} of memory, and {format_bytes(memory)} is "
        f"allowed here ({task.footprint.parameters:,} parameters, {seq_len} tokens a sequence).",
        "Give it more memory, or choose a smaller model or --seq-len. "
        f"To try all the same, pass --tokens-per-pass {seq_len}.",
    )


def _is_asked(resolved: Resolved[TrainSettings], name: str) -> bool:
    return resolved.is_given(name) and getattr(resolved.settings, name) not in (None, "auto")
