"""The batch size, learning rate and evaluation interval of fine-tuning, chosen from its data.

docs/defaults.md states the rule, and has the sweeps that its constants come from.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.settings import versions
from trainer.settings.adapter import adapter_settings
from trainer.settings.layers import Resolved
from trainer.settings.preferences import PreferenceSettings
from trainer.settings.records import TuneSettings
from trainer.settings.rewards import RewardSettings


class _Rates(NamedTuple):
    peak: float  # for `_RECORDS` records and a model of `_WIDTH`
    power_of_width: float
    times_if_formulaic: float = 1
    power_of_records: float = -1 / 4


# Of an adapter, and of all weights.
_SUPERVISED = _Rates(1e-3, -1 / 2, 2), _Rates(6e-5, -1, 4)
# Nothing holds a preference loss to the answers' text, so a long run must take smaller steps.
_OF_PREFERENCES = (
    _Rates(8.5e-4, -1 / 2, power_of_records=-1 / 2),
    _Rates(5e-5, -1, power_of_records=-1 / 2),
)
_OF_REWARDS = (
    _Rates(1.5e-3, -1 / 2, power_of_records=-1 / 2),
    _Rates(8e-5, -1, power_of_records=-1 / 2),
)
# Where the sweeps end, the rate stops rising.
_RECORDS, _WIDTH = 24, 576
_ALPHA = 16
_BATCH_PER_ROOT_OF_RECORDS, _LEAST_BATCH, _MOST_BATCH = 0.6, 2, 16
_FORMULAIC = 0.5
_EVALUATIONS, _LEAST_INTERVAL = 12, 10


@dataclass(frozen=True)
class DataFacts:
    records: int
    repeated_share: float  # of the answers' phrases
    width: int | None  # the model's hidden size, if its config has one

    @property
    def is_formulaic(self) -> bool:
        """Whether the answers are labels, or fill a form.

        Those must be learnt exactly. Free text would be memorised by as many and as large steps.
        """
        return self.repeated_share > _FORMULAIC


def left_to_the_data(resolved: Resolved[Any]) -> list[str]:
    """The settings that neither the user, a named preset nor an earlier run has set."""
    settings = resolved.settings
    if not isinstance(settings, TuneSettings):
        return []
    if settings.defaults_version < versions.DEFAULTS_FROM_DATA:
        return []
    unset = ("default",) if resolved.is_given("preset") else ("default", "preset")
    names = [name for name in settings.CHOSEN_FROM_DATA if resolved.sources[name] in unset]
    return [name for name in names if name != "learning_rate" or settings.optimizer == "adamw"]


def batch_and_rate(
    settings: TuneSettings, names: Collection[str], facts: DataFacts
) -> dict[str, Any]:
    """Values for those of `names` that are grad_accum or learning_rate."""
    chosen: dict[str, Any] = {}
    if "grad_accum" in names:
        chosen["grad_accum"] = max(1, round(_batch(facts) / settings.batch_size))
    if "learning_rate" in names:
        chosen["learning_rate"] = _rate(settings, facts)
    return chosen


def eval_interval(settings: TuneSettings, steps: int, epoch: int, val_records: int) -> int:
    """About a twelfth of the run, and at most the usual interval.

    Unless --patience waits for them, evaluations are kept to a small part of the time.
    """
    interval = math.ceil(steps / _EVALUATIONS)
    if not settings.patience:
        interval = max(interval, _LEAST_INTERVAL, 2 * val_records // settings.sequences_per_step)
    if interval >= (usual := settings.eval_interval or steps):
        return usual

    def least_gap(own: int) -> int:
        """An epoch's end is evaluated too, and an evaluation just beside it would tell nothing."""
        ends = range(epoch, steps + 1, epoch)[:_EVALUATIONS]
        return min((min(end % own, -end % own) or own for end in ends), default=0)

    return max(range(interval, min(usual, interval + interval // 2) + 1), key=least_gap)


def _batch(facts: DataFacts) -> int:
    batch = min(_MOST_BATCH, _BATCH_PER_ROOT_OF_RECORDS * math.sqrt(facts.records))
    return max(_LEAST_BATCH, round(batch / 2 if facts.is_formulaic else batch))


def _rate(settings: TuneSettings, facts: DataFacts) -> float:
    """The peak rate. `settings` has the customary one, for large models and data, as a floor."""
    if facts.width is None:
        return settings.learning_rate
    adapter = adapter_settings(settings)
    both = _OF_PREFERENCES if isinstance(settings, PreferenceSettings) else _SUPERVISED
    both = _OF_REWARDS if isinstance(settings, RewardSettings) else both
    rates = both[0] if adapter else both[1]
    rate = rates.peak * (max(facts.records, _RECORDS) / _RECORDS) ** rates.power_of_records
    rate *= (max(facts.width, _WIDTH) / _WIDTH) ** rates.power_of_width
    rate *= rates.times_if_formulaic if facts.is_formulaic else 1
    if adapter:  # a larger alpha makes each step count for more
        alpha = adapter.alpha * (math.sqrt(adapter.rank) if adapter.rslora else 1)
        rate *= math.sqrt(_ALPHA / max(alpha, _ALPHA))
    # Two digits can be retyped, and no platform's power function changes them.
    return max(float(f"{rate:.2g}"), settings.learning_rate)
