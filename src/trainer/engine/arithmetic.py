"""A run's arithmetic: the settings that change its rounding, and not what it trains.

`planning/arithmetic.py` chooses them. The field names are keys of run.json.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from trainer.settings.training import TrainSettings


@dataclass(frozen=True)
class Arithmetic:
    device: str
    dtype: str
    threads: int
    compile: bool
    deterministic: bool
    portable: bool
    weights: str  # resident or streamed
    tokens_per_pass: int  # the most tokens in a micro-batch
    recomputed_layers: int  # how many layers use gradient checkpointing
    parallel: str  # ddp or fsdp; auto in one process
    cpu_library: str  # default or onednn
    generation_batch: int | None = None  # the most answers at once, if the run trains on its own

    def as_dict(self) -> dict[str, Any]:
        """The values that the run's pipeline has."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def applied_to(self, settings: TrainSettings) -> TrainSettings:
        """The settings with these values in place of the given ones."""
        values = self.as_dict()
        values["gradient_checkpointing"] = self.recomputed_layers > 0
        known = values.keys() & settings.declarations().keys()
        return dataclasses.replace(settings, **{name: values[name] for name in known})
