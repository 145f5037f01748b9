"""Whether preference tuning has made the chosen answers unlikely, along with the rejected ones.

The loss and the accuracy do not show that, since they only compare the two.
"""

from collections.abc import Mapping

from trainer.runs.checkpoints import Progress
from trainer.runs.schemas import Outcome

_METRIC = "chosen_loss"
# In nats a token. One step has few answers, whose loss may rise more by chance.
_RISE_IN_VALIDATION, _RISE_IN_A_STEP = 1.0, 2.0


def collapse_of(progress: Progress, scores: Mapping[str, float | None]) -> Outcome | None:
    """Judge by these validation scores, or else by the last step against the reference."""
    before, after, most = (
        progress.initial_scores.get(_METRIC),
        scores.get(_METRIC),
        _RISE_IN_VALIDATION,
    )
    if before is None:
        before, after = (progress.metrics.get(name) for name in (f"reference_{_METRIC}", _METRIC))
        most = _RISE_IN_A_STEP
    if before is None or after is None or after - before <= most:
        return None
    return Outcome(
        verdict="collapsed",
        problem=f"The likelihood of the chosen answers has collapsed: their loss rose from "
        f"{before:.2f} to {after:.2f} a token, so the model may overdo their style or "
        "repeat itself.",
        advice="Train again with --sft-weight 1, a higher --beta or a lower --learning-rate.",
    )
