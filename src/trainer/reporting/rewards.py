"""What can go wrong in reinforcement learning, with the likely cause and what to do."""

from collections.abc import Mapping
from typing import Any

from trainer.runs.checkpoints import Progress
from trainer.runs.schemas import Outcome
from trainer.units import counted

STEPS_BEFORE_WARNING = 5
_MOSTLY = 0.5
_LOW_ENTROPY = 0.05  # in nats a token
_LEAST_FALL = 0.1  # of the validation reward, as a share of its size if that is above 1


def lack_of_signal(progress: Progress, settings: Mapping[str, Any]) -> Outcome:
    """Explain the last steps, in which no answer was better than the others to its prompt."""
    metrics = progress.metrics
    reward, entropy = metrics.get("reward"), metrics.get("entropy")
    if reward is None:
        cause = "No reward applies to these answers: each gave None."
        advice = "Check the reward, and that the records have the answer or columns that it needs."
    elif (metrics.get("cut_answers") or 0) > _MOSTLY and (
        reward <= 0 or settings["mask_truncated"]
    ):
        cause = f"Most answers are cut at --max-new-tokens {settings['max_new_tokens']}."
        advice = "Raise it, or ask for short answers with --system."
    elif reward > 0 and not metrics.get("reward_std"):
        cause = f"Every answer earns {reward:.3g}."
        advice = (
            "If that is the most, the task is learnt: stop, or give harder prompts. If not, read "
            "the samples in the report, since the model may have found a trick."
        )
    elif entropy is not None and entropy < _LOW_ENTROPY:
        cause = f"The model always gives the same answer: its entropy is {entropy:.2g}."
        advice = "Train again with a lower --learning-rate, a higher --temperature or --beta 0.04."
    else:
        cause = "The model never happens on a better answer, so the task may be too hard for it."
        advice = (
            "Teach it some answers with `trainer lora` first, add a --reward for partial credit, "
            "give easier prompts, or raise --generations."
        )
    problem = (
        f"For {counted(progress.steps_without_signal, 'step')} no answer has had a higher reward "
        f"than the others to its prompt, and the model learns only from such differences. {cause}"
    )
    return Outcome(verdict="no_signal", problem=problem, advice=advice)


def judge_rewards(
    progress: Progress, result: Mapping[str, Any], settings: Mapping[str, Any]
) -> Outcome:
    """Judge a finished run by whether it ever had a signal, and by its validation reward."""
    if progress.steps_without_signal >= progress.step:
        return lack_of_signal(progress, settings)
    reward = result.get("metrics", {}).get("reward", {})
    final, initial, best = (reward.get(key) for key in ("value", "initial", "best"))

    def is_below(other: float | None) -> bool:
        return None not in (final, other) and other - final > _LEAST_FALL * max(1, abs(other or 0))

    advice = "Use best/ in place of model/, or train again with a lower --learning-rate."
    if is_below(initial):
        problem = (
            f"The run ended worse than it began: its reward fell from {initial:.3f} to {final:.3f}."
        )
        is_best_usable = best is not None and best > initial
        advice = advice if is_best_usable else "Train again with a lower --learning-rate."
        return Outcome(verdict="worse_than_start", problem=problem, advice=advice)
    if is_below(best):
        problem = (
            f"The run ended well past its best: its reward fell from {best:.3f} to {final:.3f}."
        )
        return Outcome(verdict="past_best", problem=problem, advice=advice)
    return Outcome(verdict="ok", problem=None, advice=None)
