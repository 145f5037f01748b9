"""`trainer grpo`: reinforcement learning from rewards, with no inference server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from trainer.pipelines.pipeline import Pipeline
from trainer.settings.adapter import EXPORT_ONLY_AN_ADAPTER
from trainer.settings.declare import Derived
from trainer.settings.image import volume
from trainer.settings.layers import Resolved
from trainer.settings.rewards import RewardSettings

if TYPE_CHECKING:
    from trainer.engine.task import Context, Task


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(RewardSettings):
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "out": volume("/output", "runs/grpo"),
        "seq_len": Derived(lambda s: s["max_new_tokens"] + 768, "--max-new-tokens + 768"),
        "epochs": 1,
        "grad_accum": 8,
        "learning_rate": Derived(
            lambda s: 1e-6 if s["tune"] == "full" else 1e-5, "1e-5, and for all weights 1e-6"
        ),
        "schedule": "wsd",
        "min_lr": 0.0,
        "weight_decay": 0.0,
        "beta2": 0.999,
        "learn_template_tokens": False,
        "log_interval": 1,
        "eval_interval": 100,
        "save_interval": 10,
        "keep_checkpoints": 2,
        "export": EXPORT_ONLY_AN_ADAPTER,
    }


def _task(resolved: Resolved[GrpoSettings], context: "Context") -> "Task":
    from trainer.pipelines.tasks.prompts import PromptTask
    from trainer.pipelines.weights.adapter import AdapterWeights
    from trainer.pipelines.weights.full import FullWeights

    weights = AdapterWeights if resolved.settings.trains_adapter else FullWeights
    return PromptTask(resolved, context, weights=weights)


PIPELINE = Pipeline(
    name="grpo",
    settings=GrpoSettings,
    task=_task,
    summary="Reinforcement learning: train a chat model to earn a reward.",
    example="trainer grpo --model runs/chats --data questions.jsonl --reward number",
    most_used=("model", "reward", "generations", "max_new_tokens", "learning_rate"),
)
