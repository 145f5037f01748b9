"""A pipeline in one file, for the tests: it weights each row by how badly it is predicted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from trainer.objectives.objective import Objective
from trainer.pipelines.pipeline import Pipeline
from trainer.settings import values
from trainer.settings.adapter import TuneChoiceSettings
from trainer.settings.declare import Kind, setting
from trainer.settings.records import TuneSettings


@dataclass(frozen=True, kw_only=True)
class WorstRowsSettings(TuneChoiceSettings, TuneSettings):
    DEFAULTS: ClassVar[Mapping[str, object]] = {"out": "runs/worst-rows"}

    power: float = setting(2.0, values.number(), Kind.RECIPE, "Of each row's mean loss.")


@dataclass(frozen=True)
class PowerOfRowLoss(Objective):
    power: float

    def summed_loss(self, log_probs, batch):
        return sum((-row.mean()) ** self.power for row in log_probs.split(batch.trained_per_row))

    def count(self, batch):
        return len(batch.trained_per_row)


def task(resolved, context):
    from trainer.data.records.tokenizers import with_any_template
    from trainer.pipelines.tasks.records import RecordsTask
    from trainer.pipelines.weights.adapter import AdapterWeights
    from trainer.pipelines.weights.full import FullWeights

    return RecordsTask(
        resolved,
        context,
        objective=PowerOfRowLoss(resolved.settings.power),
        weights=AdapterWeights if resolved.settings.trains_adapter else FullWeights,
        with_template=lambda own: with_any_template(own, None),
    )


PIPELINE = Pipeline(
    name="worst-rows",
    settings=WorstRowsSettings,
    task=task,
    summary="Fine-tune with most weight on the worst rows.",
    example="trainer worst-rows --data chats.jsonl",
    most_used=("model", "tune", "power"),
)
