"""Whether a finished run ended well. The log, `status`, the report and the card all show this.

A validation loss is measured on fixed batches, so a small rise is real. A training loss is of
other data at each step, so only a rise far beyond its noise counts.
"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainer.reporting.history import History, is_measure
from trainer.runs.manifest import Manifest
from trainer.runs.schemas import Outcome
from trainer.settings.preferences import PreferenceSettings
from trainer.settings.rewards import RewardSettings


class _Margin(NamedTuple):
    """How far a loss may lie above another: so many nats, or a share of it if that is more."""

    nats: float
    share: float

    def is_exceeded(self, loss: float, reference: float) -> bool:
        return loss - reference > max(self.nats, self.share * abs(reference))


_ABOVE_START, _ABOVE_BEST = _Margin(0.02, 0.02), _Margin(0.1, 0.05)
# Rises of the training loss, in nats: the least that counts, one that counts however noisy the loss
# is, and one that counts even if the data changed on the way, such as from code to prose.
_LEAST_RISE, _LARGE_RISE, _RISE_ON_OTHER_DATA = 1.5, 2.5, 3.0
_TIMES_THE_NOISE = 3
_ENOUGH_VALUES = 3
_PARTS = 5  # the end of a run is the last of so many parts

_OK = Outcome(verdict="ok", problem=None, advice=None)


def judge(
    run: Manifest, result: Mapping[str, Any], history: History, first_loss: float | None
) -> Outcome:
    """Judge a run by its validation loss, and where that cannot tell, by its training loss.

    `first_loss` is the training loss of step 1.
    """
    if is_measure(result.get(_judged_loss(result))):
        start = _start(run, result)
        if (outcome := _by_validation(run, result, start)) or start:
            return outcome or _OK
    return _by_training(run, history, first_loss) or _OK


def outcome_of(run: Manifest) -> Outcome | None:
    """A finished run's outcome. One that records none is judged by its validation losses."""
    if run.status != "finished" or run.result is None:
        return None
    return run.result.get("outcome") or judge(run, run.result, History(), None)


def outcome_of_best(run: Manifest) -> Outcome | None:
    """The outcome of a finished run if its best/ is worse than its start too, and else None."""
    result = run.result or {}
    best, start = result.get("best_val_loss"), _start(run, result)
    is_worse = is_measure(best) and start and best > start[0]
    return outcome_of(run) if is_worse else None


def warning_of(outcome: Outcome | None) -> str | None:
    """What went wrong and what to try, or None for a run that ended well."""
    if outcome is None or outcome["problem"] is None:
        return None
    return f"{outcome['problem']} {outcome['advice']}"


def has_same_validation(origin: Mapping[str, Any], run: Manifest) -> bool:
    """Whether a run is evaluated on the same batches and loss as its first checkpoint was."""

    def batches(settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        iterations = settings.get("eval_iters")  # without it, all records are scored
        windows = iterations and (iterations, settings["batch_size"])
        data = inputs.get("val_data"), inputs.get("data_weights")
        loss = RewardSettings.reward_recipe(settings, inputs) or PreferenceSettings.loss_recipe(
            settings
        )
        return data, settings["seq_len"], windows, loss

    return batches(origin["settings"], origin["inputs"]) == batches(run.settings, run.inputs)


def _judged_loss(result: Mapping[str, Any]) -> str:
    """A stream's val_loss is of other text in each segment. Its probe loss is not."""
    return "probe_loss" if "probe_loss" in result else "val_loss"


def _start(run: Manifest, result: Mapping[str, Any]) -> tuple[float, str] | None:
    """The loss to beat, and when it was measured: before training, or where this run took over."""
    initial = result.get(f"initial_{_judged_loss(result)}")
    starts = [(initial, "before training")] if is_measure(initial) else []
    origin = run.origins[-1] if run.origins else None
    if origin and is_measure(loss := origin.get("val_loss")) and has_same_validation(origin, run):
        starts.append((loss, f"in the checkpoint of step {origin['step']:,}"))
    return min(starts, default=None)


def _by_validation(
    run: Manifest, result: Mapping[str, Any], start: tuple[float, str] | None
) -> Outcome | None:
    key = _judged_loss(result)
    final, best, step = result[key], result.get("best_val_loss"), result.get("best_step")
    if not (is_measure(best) and is_measure(step)):
        return None
    ended = f"its {'probe' if key == 'probe_loss' else 'validation'} loss is {final:.4f}"
    at_best = f"{best:.4f} at step {step:,}"
    use_best = (
        "Use best/ in place of model/. To end nearer that loss, train for fewer steps, at a lower "
        "--learning-rate or on more data."
    )
    if start and _ABOVE_START.is_exceeded(final, start[0]):
        problem = f"The run ended worse than it began: {ended}, and was {start[0]:.4f} {start[1]}."
        if best <= start[0]:
            problem, advice = f"{problem} best/ has {at_best}.", use_best
        else:
            problem += f" Even best/ is worse than that, with {at_best}."
            advice = f"{_lower_rate(run)} If the training loss fell, check the validation data."
        return Outcome(verdict="worse_than_start", problem=problem, advice=advice)
    # The validation data of a stream that has grown says nothing of what was added.
    if _ABOVE_BEST.is_exceeded(final, best) and not run.has_grown:
        problem = f"The run ended well past its best: {ended}, and was {at_best}."
        return Outcome(verdict="past_best", problem=problem, advice=use_best)
    return None


def _by_training(run: Manifest, history: History, first_loss: float | None) -> Outcome | None:
    points = history.curves["loss"].points
    losses = [point.mean for point in points if point.step > 1]
    if not losses:
        return None
    size = min(len(losses), max(_ENOUGH_VALUES, len(losses) // _PARTS))
    end, earlier = losses[-size:], losses[:-size]
    data_varies = history.last_step.get("segment") not in (None, 1) or any(
        origin["inputs"]["data"] != run.inputs["data"] for origin in run.origins
    )
    ended = f"its training loss is about {statistics.median(end):.2f}"
    if first_loss is not None and _has_risen(end, first_loss, data_varies=data_varies):
        problem = f"The run ended worse than it began: {ended}, and was {first_loss:.2f} at step 1."
        return Outcome(verdict="worse_than_start", problem=problem, advice=_lower_rate(run))
    windows = (earlier[first : first + size] for first in range(len(earlier) - size + 1))
    lowest = min(map(statistics.median, windows), default=None)
    if lowest is not None and _has_risen(end, lowest, data_varies=data_varies):
        problem = f"The run ended well past its best: {ended}, and had been down to {lowest:.2f}."
        return Outcome(verdict="past_best", problem=problem, advice=_lower_rate(run))
    return None


def _has_risen(end: Sequence[float], reference: float, *, data_varies: bool) -> bool:
    """Whether the last training losses are higher than noise or other data would explain."""
    rise = statistics.median(end) - reference
    if data_varies:
        return rise > _RISE_ON_OTHER_DATA
    if rise > _LARGE_RISE or len(end) < _ENOUGH_VALUES:
        return rise > _LARGE_RISE
    noise = statistics.median(abs(b - a) for a, b in itertools.pairwise(end))
    return min(end) - reference > max(_LEAST_RISE, _TIMES_THE_NOISE * noise)


def _lower_rate(run: Manifest) -> str:
    rate = run.settings.get("learning_rate")
    example = f", such as {rate / 10:.2g}" if is_measure(rate) else ""
    return f"Train again in another --out, with a lower --learning-rate{example}."
