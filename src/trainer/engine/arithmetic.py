"""Choosing how a run is computed: as asked, else as it was before, else to suit the machine."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.engine.plan import Planner
from trainer.engine.task import Task
from trainer.host import devices
from trainer.host.limits import usable_cores
from trainer.host.units import format_bytes
from trainer.settings.errors import InputError
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arithmetic:
    device: str
    dtype: str
    threads: int
    compile: bool
    weights: str
    tokens_per_pass: int
    recomputed_layers: int

    def applied_to(self, settings: TrainSettings) -> TrainSettings:
        values = dataclasses.asdict(self)
        values["gradient_checkpointing"] = self.recomputed_layers > 0
        known = values.keys() & settings.declarations().keys()
        return dataclasses.replace(settings, **{name: values[name] for name in known})


def choose_device(resolved: Resolved[TrainSettings], before: Mapping[str, Any]) -> str:
    """`before` holds the settings of the run that goes on, if there is one."""
    if before and not resolved.is_asked("device"):
        return str(before["device"]) if devices.has_gpu() else "cpu"
    return devices.choose_device(resolved.settings.device)


def choose_arithmetic(
    resolved: Resolved[TrainSettings], task: Task, device: str, before: Mapping[str, Any]
) -> tuple[Arithmetic, str]:
    """Also returns its use of memory, in words."""
    resolved = dataclasses.replace(resolved, settings=task.settings)
    settings = resolved.settings
    if before.get("device") != device:
        before = {}  # what suited one device says nothing about another

    def value(name: str) -> Any:
        return before[name] if before and not resolved.is_asked(name) else getattr(settings, name)

    dtype, best = value("dtype"), devices.best_dtype(device, task.footprint.width)
    if dtype == "auto" or not (resolved.is_asked("dtype") or devices.is_native(device, dtype)):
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
    planner = Planner(resolved, task.footprint, task.row_sizes, device, dtype)
    plan = planner.choose(before)
    threads, compiles = value("threads") or usable_cores(), value("compile") and can_compile
    return (
        Arithmetic(device, dtype, threads, compiles, **dataclasses.asdict(plan)),
        f"{planner.describe(plan)}: about {format_bytes(planner.peak_bytes(plan))} "
        f"of {format_bytes(planner.allowed)}",
    )
