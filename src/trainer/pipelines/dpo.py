"""`trainer dpo`: preference tuning, with no second model in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from trainer.pipelines.pipeline import Pipeline
from trainer.settings.adapter import EXPORT_ONLY_AN_ADAPTER
from trainer.settings.declare import Derived
from trainer.settings.image import volume
from trainer.settings.layers import Resolved
from trainer.settings.preferences import PREFERENCE_SEQ_LEN, PreferenceSettings

if TYPE_CHECKING:
    from trainer.engine.task import Context, Task


@dataclass(frozen=True, kw_only=True)
class DpoSettings(PreferenceSettings):
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "out": volume("/output", "runs/dpo"),
        "seq_len": PREFERENCE_SEQ_LEN,
        "epochs": 1,
        "grad_accum": 16,
        "learning_rate": Derived(
            lambda s: 5e-7 if s["tune"] == "full" else 5e-6, "5e-6, and for all weights 5e-7"
        ),
        "min_lr": 0.0,
        "warmup_ratio": 0.1,
        "weight_decay": 0.0,
        "beta2": 0.999,
        "train_on": Derived(
            lambda s: "all" if s["loss"] == "orpo" else "answers", "answers, and for orpo all"
        ),
        "learn_template_tokens": False,
        "log_interval": 10,
        "eval_interval": 200,
        "save_interval": 50,
        "keep_checkpoints": 2,
        "export": EXPORT_ONLY_AN_ADAPTER,
    }


def _task(resolved: Resolved[DpoSettings], context: "Context") -> "Task":
    from trainer.objectives.preference import preference_objective
    from trainer.pipelines.tasks.preferences import PreferenceTask
    from trainer.pipelines.weights.adapter import AdapterWeights
    from trainer.pipelines.weights.full import FullWeights

    return PreferenceTask(
        resolved,
        context,
        objective=preference_objective(resolved.settings),
        weights=AdapterWeights if resolved.settings.trains_adapter else FullWeights,
    )


PIPELINE = Pipeline(
    name="dpo",
    settings=DpoSettings,
    task=_task,
    summary="Tune a chat model on preferences: DPO, IPO, SimPO, ORPO or KTO.",
    example="trainer dpo --model runs/chats --data pairs.jsonl --out runs/polite",
    most_used=("model", "tune", "loss", "beta", "epochs", "learning_rate"),
)
