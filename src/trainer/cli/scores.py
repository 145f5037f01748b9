"""The scores of generated answers, as lines for people."""

from collections.abc import Mapping
from typing import Any


def with_scores_in_words(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts of `eval`, with a line for each metric in place of the nested ones."""
    lines = {name: value for name, value in facts.items() if name not in ("metrics", "compare")}
    if "reference" in facts:
        lines["reference"] = facts["reference"] or "none: a reward is the mean log-probability"
        del lines["reward_accuracy"]  # which has a line with its interval
    if other := facts.get("compare"):
        lines["compared with"] = other["model"]
    for name, estimate in facts.get("metrics", {}).items():
        line = _estimate(estimate)
        if other:
            theirs, lead = other["metrics"][name], other["difference"][name]
            line += f", against {_estimate(theirs)}; difference {_estimate(lead, '+')}"
        lines[f"metric {name}"] = line
    return lines


def _estimate(estimate: Mapping[str, Any], sign: str = "") -> str:
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    if low is None:
        return "none" if value is None else f"{value:{sign}.3f}"
    return f"{value:{sign}.3f} (95%: {low:{sign}.3f} to {high:{sign}.3f})"
