"""Whether preference tuning has made the chosen answers unlikely, along with the rejected ones.

The loss and the accuracy do not show that, since they only compare the two.
"""

from collections.abc import Mapping

from trainer.runs.checkpoints import Progress
from trainer.runs.schemas import Outcome

_METRIC = "chosen_loss"
# In nats a token. Two training steps have other answers, so their losses differ more by chance.
_RISE_IN_VALIDATION, _RISE_IN_TRAINING = 1.0, 3.0


def collapse_of(progress: Progress, scores: Mapping[str, float | None]) -> Outcome | None:
    """Judge by these validation scores, or if there are none by the last step."""
    start, now, most = progress.initial_scores, scores, _RISE_IN_VALIDATION
    if start.get(_METRIC) is None:
        start, now, most = progress.first_metrics, progress.metrics, _RISE_IN_TRAINING
    before, after = start.get(_METRIC), now.get(_METRIC)
    if before is None or after is None or after - before <= most:
        return None
    return Outcome(
        verdict="collapsed",
        problem=f"The likelihood of the chosen answers has collapsed: their loss rose from "
        f"{before:.2f} to {after:.2f} a token, so the model may now write neither kind.",
        advice="Train again with --sft-weight 1, a higher --beta or a lower --learning-rate.",
    )
