"""How many answers a process generates at once, in a run that trains on its own answers.

That changes rounding, and so which tokens are sampled. So it is planned and recorded as arithmetic.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.engine.rewarded import RewardedTask
from trainer.errors import InputError
from trainer.generation.batched import MOST_ROWS, bytes_of_a_row
from trainer.planning.memory import Plan, Planner
from trainer.units import format_limit


@dataclass(frozen=True)
class GenerationPlanner:
    task: RewardedTask
    planner: Planner
    plan: Plan
    device: str
    dtype: str
    processes: int

    def choose(self, asked: int | None, before: Mapping[str, Any], *, is_retry: bool) -> int:
        """The number that was asked for, else the run's own if it fits, else the most that fits.

        After running out of memory it is half of that.
        """
        allowed, settings = self.planner.allowed, self.task.settings
        if asked:
            if self.peak_bytes(asked) > allowed and settings.memory_limit:
                raise self._refusal(asked, "Lower --generation-batch, or leave it to the program.")
            return asked
        prompts = math.ceil(settings.sequences_per_step / self.processes)
        most = min(prompts * settings.generations, MOST_ROWS[self.device])
        # Whole groups if possible, so that each prompt is read once.
        sizes = [*range(most, 0, -1)]
        sizes = [
            size for size in sizes if size < settings.generations or not size % settings.generations
        ]
        usual = (size for size in sizes if self.planner.usually_fits(self.plan, self._bytes(size)))
        wanted = before.get("generation_batch") or next(usual, 1)
        wanted = max(1, wanted // 2) if is_retry else wanted
        for size in (wanted, *(size for size in sizes if size < wanted)):
            if self.peak_bytes(size) <= allowed:
                return int(size)
        raise self._refusal(1, "Give it more, or lower --max-new-tokens.")

    def peak_bytes(self, rows: int) -> int:
        """The estimated peak memory of one process while it generates so many answers."""
        return self.planner.peak_bytes_beside(self.plan, self._bytes(rows))

    def _bytes(self, rows: int) -> int:
        """A validation prompt has one answer, so each row may have a prompt of its own."""
        task, source = self.task, self.task.weights.source
        assert source
        config, width = source.config.get_text_config(), task.footprint.width
        heads = getattr(config, "num_attention_heads", None) or 1
        size = getattr(config, "head_dim", None) or width // heads
        values = (
            2 * task.footprint.layers * size * (getattr(config, "num_key_value_heads", 0) or heads)
        )
        cache = task.row_sizes.longest * values * (4 if self.dtype == "float32" else 2)
        return int(rows * bytes_of_a_row(cache, task.vocab_size))

    def _refusal(self, rows: int, remedy: str) -> InputError:
        return InputError(
            f"Generating answers, {rows} at a time, needs {format_limit(self.peak_bytes(rows))} of "
            f"memory, and {self.planner.allowed >> 20:,}MiB is allowed here.",
            remedy,
        )
