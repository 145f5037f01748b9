"""Choosing how a run is computed: as asked, else as it was before, else to suit the machine."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.distributed.group import ProcessGroup
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.rewarded import RewardedTask
from trainer.engine.task import Task
from trainer.errors import InputError
from trainer.host import cpu_library, devices
from trainer.host.limits import usable_cores
from trainer.planning.generation import GenerationPlanner
from trainer.planning.memory import Planner
from trainer.settings.declare import flag
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.units import counted, format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """The arithmetic that was chosen, with the memory that it needs."""

    arithmetic: Arithmetic
    description: str  # of its use of memory
    peak_bytes: int
    allowed_bytes: int
    ceiling: int | None  # for the next plan, if this one turns out too large


def choose_device(resolved: Resolved[TrainSettings], before: Mapping[str, Any]) -> str:
    """Choose the device and take it. `before` holds the settings of a run being resumed."""
    wanted = resolved.settings.device
    if before and not resolved.is_asked("device"):
        # If the hardware profile wants a GPU, a missing one is an error: a CPU would be too slow.
        wanted = "cpu" if before["device"] == "cpu" else "cuda" if wanted == "cuda" else "auto"
    if resolved.settings.portable:
        _require_portable(resolved)
        return "cpu"
    return devices.take_device(wanted)


def choose_arithmetic(
    resolved: Resolved[TrainSettings],
    task: Task,
    device: str,
    before: Mapping[str, Any],
    group: ProcessGroup,
    ceiling: int | None,
) -> Choice:
    """Choose the precision, the memory plan, the threads and whether to compile.

    `before` and `ceiling` are as in `Planner.choose`.
    """
    resolved = dataclasses.replace(resolved, settings=task.settings)
    settings, given = resolved.settings, resolved.settings.as_dict()
    if before.get("device") != device:
        before = {}  # what suited one device says nothing about another

    def value(name: str) -> Any:
        is_kept = name in before and not resolved.is_asked(name)
        return before[name] if is_kept else given[name]

    dtype, best = value("dtype"), devices.best_dtype(device, task.footprint.width)
    if dtype == "auto" or not (resolved.is_asked("dtype") or devices.is_native(device, dtype)):
        dtype = best
    dtype = "float32" if settings.portable else dtype
    if not devices.is_native(device, dtype):
        log.warning(
            "This %s has no %s arithmetic, and emulating it can be a hundred times slower. "
            "Pass --dtype %s.",
            "GPU" if device == "cuda" else "CPU",
            dtype,
            best,
        )
    has_failed_to_compile = resolved.sources["compile"] == "restart"
    compiles = value("compile") and not (settings.portable or has_failed_to_compile)
    compiles = compiles and _can_compile(resolved, device, was_compiled=bool(before))
    is_plain_cpu = device == "cpu" and not (compiles or settings.portable)
    library = _choose_library(value("cpu_library"), task.footprint.width, is_possible=is_plain_cpu)
    if resolved.is_asked("cpu_library") and library != settings.cpu_library:
        log.warning(
            "--cpu-library onednn is ignored: it needs a CPU with AVX-512 bfloat16 and no AMX, "
            "and neither --compile nor --portable."
        )
    planner = Planner(
        resolved,
        task.footprint,
        task.row_sizes,
        device,
        dtype,
        group,
        task.objective,
        compiles=compiles,
    )
    plan = planner.choose(before, ceiling)
    # Threads that suited one process would crowd several.
    is_same_group = before.get("processes", 1) == group.local_size
    threads = (value("threads") if is_same_group else settings.threads) or usable_cores()
    repeatable = value("deterministic"), settings.portable
    description, peak, rows = planner.describe(plan), planner.peak_bytes(plan), None
    if isinstance(task, RewardedTask):
        generation = GenerationPlanner(task, planner, plan, device, dtype, group.size)
        asked = task.settings.generation_batch if resolved.is_asked("generation_batch") else None
        rows = generation.choose(asked, before, is_retry=ceiling is not None)
        description += f", {counted(rows, 'answer')} generated at once"
        peak = max(peak, generation.peak_bytes(rows))
    return Choice(
        Arithmetic(
            *(device, dtype, threads, compiles, *repeatable),
            **vars(plan),
            cpu_library=library,
            generation_batch=rows,
        ),
        f"{description}: about {format_bytes(peak)} of {format_bytes(planner.allowed)}",
        peak,
        planner.allowed,
        planner.ceiling_below(plan),
    )


def _choose_library(wanted: str, width: int, *, is_possible: bool) -> str:
    if not is_possible or wanted == cpu_library.DEFAULT:
        return cpu_library.DEFAULT
    if wanted == "auto":
        return cpu_library.best_library(width)
    return cpu_library.ONEDNN if cpu_library.has_onednn_float32() else cpu_library.DEFAULT


def _require_portable(resolved: Resolved[TrainSettings]) -> None:
    """Refuse settings that --portable rules out.

    Their kernels choose instructions by the processor, and cannot be told otherwise.
    """
    pinned = {"device": "cpu", "dtype": "float32", "compile": False, "quantize_base": "none"}
    for name, value in pinned.items():
        if resolved.is_asked(name) and resolved.settings.as_dict()[name] != value:
            raise InputError(
                f"--portable is plain float32 on a CPU, which rules out this {flag(name)}.",
                "Leave that out, or pass --no-portable.",
            )


def _can_compile(resolved: Resolved[TrainSettings], device: str, *, was_compiled: bool) -> bool:
    """Whether to compile here. A missing compiler is an error only if --compile was asked for."""
    is_asked = resolved.sources["compile"] != "hardware" and resolved.settings.compile
    if device == "cpu" and not (is_asked or was_compiled):
        return False  # a hardware profile turns compiling on only for its GPU
    variable, compiler = ("CXX", "g++") if device == "cpu" else ("CC", "gcc")
    if shutil.which(os.environ.get(variable, compiler)):
        return True
    if is_asked:
        language = "C++" if device == "cpu" else "C"
        raise InputError(
            f"--compile on a {'CPU' if device == 'cpu' else 'GPU'} needs a {language} compiler, "
            "and there is none here.",
            f"Pass --no-compile, or install {compiler}.",
        )
    log.warning("There is no %s, so nothing is compiled, which is slower.", compiler)
    return False
