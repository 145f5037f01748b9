"""The settings for reinforcement learning from rewards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings.adapter import TuneChoiceSettings
from trainer.settings.declare import Derived, Kind, When, never_here, setting
from trainer.settings.records import TemplateSettings, TuneSettings
from trainer.settings.scoring import METRIC_KINDS, METRICS, names_code
from trainer.units import counted

_LEAST_TEMPERATURE = 0.01
_WITH_ITERATIONS = When(lambda s: s["iterations"] > 1, "with --iterations above 1")


def _weights(text: str) -> list[float]:
    try:
        weights = [float(part) for part in text.strip("[]").split(",")]
    except ValueError:
        weights = [math.nan]
    if not all(map(math.isfinite, weights)):
        raise ValueError("numbers with commas between them, such as 1,0.2")
    return weights


@dataclass(frozen=True, kw_only=True)
class RewardSettings(TuneChoiceSettings, TemplateSettings, TuneSettings):
    GROUP = "Rewards and sampling"
    APPLIES: ClassVar[Mapping[str, When | None]] = {
        "train_on": never_here("to pipelines that train on given answers"),
        "lora_dropout": never_here("to `trainer lora`: reinforcement learning has no dropout"),
        "metric": never_here("to other pipelines: give it as a --reward with a weight of 0"),
    }

    reward: list[str] | None = setting(
        None,
        METRICS,
        Kind.INPUT,
        f"What scores an answer: {METRIC_KINDS}. It may repeat.",
        aliases=("reward_funcs",),
    )
    reward_weights: list[float] | None = setting(
        None,
        v.Parser("X,X", _weights, nests="list"),
        Kind.RECIPE,
        "A weight for each --reward in their sum; by default 1.",
    )
    reward_timeout: float = setting(
        60.0, v.DURATION, Kind.FREE, "How long a reward may take for the answers to one prompt."
    )
    generations: int = setting(
        8,
        v.integer(2, 4096),
        Kind.RECIPE,
        "The answers that are sampled for each prompt, and compared as a group.",
        aliases=("num_generations",),
    )
    max_new_tokens: int = setting(
        256,
        v.integer(1, 1 << 20),
        Kind.RECIPE,
        "The most tokens of an answer.",
        aliases=("max_completion_length",),
    )
    temperature: float = setting(1.0, v.number(zero=False), Kind.RECIPE, "Sampling temperature.")
    top_p: float = setting(
        1.0,
        v.number(zero=False),
        Kind.RECIPE,
        "Nucleus sampling: sample from the likeliest tokens that have this probability together.",
    )
    generation_batch: int | None = setting(
        None,
        v.or_auto(v.integer()),
        Kind.ARITHMETIC,
        "The most answers that a process generates at once; by default what memory allows.",
    )
    loss: str = setting(
        "dapo",
        v.choice("dapo", "grpo", "dr_grpo"),
        Kind.RECIPE,
        "How tokens are averaged: dapo over all of a step, grpo within each answer first, and "
        "dr_grpo as if each answer had --max-new-tokens.",
        aliases=("loss_type",),
    )
    beta: float = setting(
        0.0,
        v.number(),
        Kind.RECIPE,
        "The weight of the KL penalty, which keeps the model near its start. 0 needs no reference.",
    )
    scale_rewards: str = setting(
        "group",
        v.choice("group", "batch", "none"),
        Kind.RECIPE,
        "Divide advantages by the standard deviation of the rewards of their group, or of the "
        "whole batch, or by nothing.",
    )
    mask_truncated: bool = setting(
        False,
        v.SWITCH,
        Kind.RECIPE,
        "Leave answers that --max-new-tokens cut out of the loss.",
        aliases=("mask_truncated_completions",),
    )
    iterations: int = setting(
        1,
        v.integer(),
        Kind.RECIPE,
        "The steps that are taken on each batch of sampled answers.",
        aliases=("num_iterations",),
    )
    epsilon: float = setting(
        0.2,
        v.number(zero=False, below=1),
        Kind.RECIPE,
        "Clip the ratio of a token's probability to that when it was sampled at 1 - epsilon.",
        applies=_WITH_ITERATIONS,
    )
    epsilon_high: float = setting(
        Derived(lambda s: s["epsilon"], "--epsilon"),
        v.number(zero=False),
        Kind.RECIPE,
        "Clip that ratio from above at 1 plus this.",
        applies=_WITH_ITERATIONS,
    )

    @staticmethod
    def reward_recipe(settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[Any]:
        """What decides a validation reward besides the prompts, of a run that has rewards."""
        if "reward" not in inputs:
            return []
        return [inputs["reward"], settings["reward_weights"], settings["max_new_tokens"]]

    @property
    def inherited_names(self) -> tuple[str, ...]:
        """Add what makes the reference model: a checkpoint lacks that, so it may have moved."""
        return (*super().inherited_names, *self.SHAPE)

    def check(self) -> None:
        super().check()
        if self.metric:
            raise InputError(
                "--metric is for other pipelines: here the rewards score the validation answers.",
                "Give it as another --reward, with a 0 in --reward-weights.",
            )
        given, weights = len(self.reward or ()), self.reward_weights
        if given and weights and len(weights) != given:
            raise InputError(
                f"--reward-weights has {counted(len(weights), 'weight')} for "
                f"{counted(given, 'reward')}."
            )
        if weights and not any(weights):
            raise InputError("--reward-weights are all 0, so there is nothing to learn from.")
        if self.top_p > 1:
            raise InputError(f"--top-p must be 1 or less, not {self.top_p:g}.")
        if self.temperature < _LEAST_TEMPERATURE:
            raise InputError(
                f"--temperature must be {_LEAST_TEMPERATURE} or more: the answers of a group have "
                "to differ."
            )
        if self.parallel == "fsdp":
            raise InputError(
                "--parallel fsdp would gather every weight again for each sampled token, and keep "
                "all processes in step until the longest answer has ended.",
                "Pass --parallel ddp. A model that is too large for that can train an adapter, "
                "with --quantize-base.",
            )


def matching_rewards(recorded: Sequence[str], given: Sequence[str]) -> list[str | None]:
    """For each reward of a run, the given one that is the same, though its file may have moved."""
    moved = [spec for spec in given if names_code(spec) and spec not in recorded]
    found: list[str | None] = []
    for spec in recorded:
        name = spec.rpartition(":")[2] if names_code(spec) else None
        others = (other for other in moved if other.endswith(f":{name}") and other not in found)
        found.append(spec if spec in given else next(others, None))
    return found


def refuse_unnamed_rewards(recorded: Mapping[str, Any]) -> None:
    """Raise if the settings of a run have a reward of the user's own, which was not given now."""
    if any(map(names_code, rewards := recorded.get("reward") or [])):
        raise InputError(
            "This run has a reward of your own, whose code runs only if you name it now.",
            f"Give --reward again. The run had {', '.join(rewards)}.",
        )
