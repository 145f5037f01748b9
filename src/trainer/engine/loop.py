"""The training loop, which is the same for every pipeline.

`Loop.run` alternates a step with whatever is due after it: an evaluation, a line of metrics, a
checkpoint. The `Task` gives the data, the `Learner` computes, and the `Recorder` writes the run
folder. Every rank runs the loop, and only rank 0 records.
"""

import dataclasses
import logging
import math
import time
import traceback
from contextlib import nullcontext
from functools import partial

import torch

from trainer.engine.compiling import naming_compile_failures
from trainer.engine.early_stopping import Standing, count_evaluation, is_out_of_patience
from trainer.engine.learner import Evaluation, Learner
from trainer.engine.pace import Pace, count_evaluations_and_saves
from trainer.engine.recorder import Recorder
from trainer.engine.samples import Samples
from trainer.engine.task import Position, Task
from trainer.engine.validation_answers import ValidationAnswers
from trainer.errors import CompileError, LastingError, MemoryShortError, MetricError, Stopped
from trainer.host.signals import StopRequest
from trainer.objectives.objective import Metrics
from trainer.progress import Display
from trainer.reporting.scores import scores_in_words
from trainer.runs.checkpoints import Progress

# Bad steps in a row before a run counts as diverged: enough for a float16 loss scale to settle.
MOST_BAD_STEPS = 25
_SLOW_STEP_SECONDS = 2.0  # a slower step gets a progress bar of its own
# Failures that may leave an update half done, or that only some ranks meet.
_FAILURES = (torch.OutOfMemoryError, CompileError, MetricError)

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        task: Task,
        learner: Learner,
        recorder: Recorder,
        samples: Samples,
        answers: ValidationAnswers,
        stop: StopRequest,
        display: Display,
    ) -> None:
        self._task = task
        self._settings = task.settings
        self._learner = learner
        self._state = learner.state
        self._recorder = recorder
        self._samples = samples
        self._answers = answers
        self._stop = stop
        self._display = display
        self._pace = Pace(task.settings.save_every)
        self._worst_sane_loss = task.objective.worst_sane_loss(task.vocab_size)

    def run(self, progress: Progress) -> None:
        """Train from `progress` to the last step, and write the final model.

        On a stop request, a lack of memory, or a failure of the compiler or of a metric, save a
        checkpoint and raise.
        """
        first_step, state, recorder = progress.step, self._state, self._recorder
        try:
            if progress.step == 0 and self._task.weights.is_pretrained:
                self._evaluate_before_training(progress)
            if not progress.is_reported:  # a stop came between the saved step and its metrics
                progress = self._after_step(progress)
            while not self._is_over(progress):
                self._learner.check_stop()
                progress = self._step(progress, is_first=progress.step == first_step)
                progress = self._after_step(progress)
        except (Stopped, MemoryShortError, *_FAILURES) as reason:
            traceback.clear_frames(reason.__traceback__)  # they hold the step's activations
            if self._can_save_after(reason):
                state.on_rank_zero(partial(recorder.save, progress, state.save_checkpoint))
            raise
        state.on_rank_zero(partial(self._finish, progress))

    def _is_over(self, progress: Progress) -> bool:
        is_last = progress.step >= self._task.steps
        return is_last or is_out_of_patience(progress, self._task.patience)

    def _finish(self, progress: Progress) -> None:
        """Write the model, unless a signal came while the last checkpoint was being saved."""
        self._stop.check_signal()
        self._recorder.finish(progress, self._state.save_result)

    def _step(self, before: Progress, *, is_first: bool) -> Progress:
        """Take one step, count it as good or bad, and show it."""
        started = time.perf_counter()
        # The compiler never checks for a stop, so a signal exits at once. That loses nothing,
        # since this launch has not taken a step yet.
        may_compile = is_first and self._settings.compile
        is_slow = is_first or self._pace.step_seconds > _SLOW_STEP_SECONDS
        working = (self._display if is_slow else Display()).working  # a plain Display is silent
        with (
            self._stop.at_once(self._recorder.stopped) if may_compile else nullcontext(),
            naming_compile_failures(compiles=self._settings.compile),
        ):
            progress = self._learner.step(before, working)
        self._pace.stepped(progress.tokens - before.tokens, time.perf_counter() - started)

        if progress.grad_norm is None and progress.loss_scale is None:  # float16 skips by design
            log.warning(
                "Step %d is not applied: its loss or gradient is not finite.", progress.step
            )
        if progress.step == 1:
            progress.first_loss = progress.loss
        is_bad = progress.grad_norm is None or not self._is_sane(progress, progress.loss)
        progress.bad_steps = before.bad_steps + 1 if is_bad else 0

        if not may_compile:  # a step that compiles says nothing about the speed
            step, rate, eta = progress.step, self._pace.rate, self._eta(progress.step)
            self._display.stepped(step, self._task.steps, progress.loss, rate, eta)
            if self._learner.is_rank_zero:
                self._recorder.reporter.stepped(step, progress.loss, rate, eta)
        return progress

    def _after_step(self, progress: Progress) -> Progress:
        """Check for divergence, then evaluate, sample, log and save as is due.

        If a stop interrupts this, the resumed run does it again.
        """
        settings, step = self._settings, progress.step
        if progress.bad_steps >= min(MOST_BAD_STEPS, self._task.steps):
            raise _diverged(step, f"for {progress.bad_steps} steps the loss was")
        position, is_last = self._task.position(step), step == self._task.steps
        is_eval_due = is_last or position.ends_epoch or _is_multiple(step, settings.eval_interval)
        losses, scores, _ = self._evaluate(step) if is_eval_due else Evaluation({}, {})
        if is_last and not self._ends_well(progress, losses):
            raise _diverged(step, "the final loss is")
        if is_eval_due:
            progress = self._judged(progress, losses, scores)
        self._state.on_rank_zero(
            partial(self._record, progress, position, losses, was_evaluated=is_eval_due)
        )
        return progress

    def _judged(self, before: Progress, losses: dict[str, float], scores: Metrics) -> Progress:
        """Score and sample the model, and count this evaluation towards --patience.

        `before` stays as it is, since a stop in here saves that, to be evaluated again.
        """
        started, progress = time.perf_counter(), dataclasses.replace(before)
        is_sound = all(map(math.isfinite, losses.values()))
        progress.scores = self._answers.score(before.step) | scores if is_sound else {}
        self._pace.evaluation_seconds += time.perf_counter() - started
        count_evaluation(progress, self._standing(progress, losses))
        is_last = self._is_over(progress)
        if is_last and self._task.patience and progress.best_loss is None:
            raise _diverged(before.step, "every validation loss was")
        if self._learner.is_rank_zero and is_sound and not progress.bad_steps:
            self._answers.sample(before.step, is_last=is_last)
            self._samples.offer(before.step, is_last=is_last)
        return progress

    def _standing(self, progress: Progress, losses: dict[str, float]) -> Standing | None:
        loss = losses.get(self._task.best_metric, math.nan)
        score = next(iter(progress.scores.values()), None)
        return Standing(score, loss) if math.isfinite(loss) else None

    def _record(
        self,
        progress: Progress,
        position: Position,
        losses: dict[str, float],
        *,
        was_evaluated: bool,
    ) -> None:
        """Write what is due after a step: best/, a segment's model, metrics and a checkpoint."""
        settings, step = self._settings, progress.step
        metrics = progress.metrics | _none_if_not_finite(losses)
        if losses:
            progress.val_loss = metrics.get("val_loss")
            progress.probe_loss = metrics.get("probe_loss")
            metrics |= _as_metrics(progress.scores)
            if standing := self._standing(progress, losses):
                key, save = self._task.validation_key, self._state.save_result
                self._recorder.offer_best(progress, standing, key, save)
        if position.segment and position.ends_segment:
            self._recorder.save_segment(position.segment, progress, self._state.save_result)
        metrics |= _epoch_metrics(progress, position, self._is_over(progress))
        if was_evaluated or _is_multiple(step, settings.log_interval):
            self._answers.show_contrast(step)
            rate = self._pace.rate_since_last_asked()
            self._display.logged(self._recorder.log(progress, rate, metrics))
        self._recorder.warn_of_no_signal(progress)
        progress.is_reported = True
        self._save_if_due(progress, position, keep=bool(losses) and settings.always_save_checkpoint)
        # A replay's last step and --max-segments end the run as a stop request does.
        self._stop.step = step
        if position.ends_segment and self._stop.segments_left:
            self._stop.segments_left -= 1

    def _save_if_due(self, progress: Progress, position: Position, *, keep: bool) -> None:
        """Save a checkpoint if one is due or SIGUSR1 asked. `keep` exempts it from pruning."""
        settings, step = self._settings, progress.step
        saver, is_asked = self._recorder.saver, self._stop.take_save_request()
        saver.settle(wait=False)
        is_awaited = is_asked or self._is_over(progress)
        is_due = _is_multiple(step, settings.steps_between_saves) or self._pace.is_save_due
        is_due &= not saver.waits_for_store
        is_due |= position.ends_epoch and settings.save_each_epoch
        # While steps are going wrong, a save could push out the last good checkpoint.
        if is_awaited or keep or position.ends_segment or (is_due and not progress.bad_steps):
            with self._pace.saving():
                save_state = self._state.save_checkpoint
                self._recorder.save(progress, save_state, keep=keep, may_defer=not is_awaited)
        if is_asked:
            self._recorder.note("save", step, "SIGUSR1")
            log.info("Saved step %s, as SIGUSR1 asked.", f"{step:,}")

    def _can_save_after(self, reason: BaseException) -> bool:
        """Whether a checkpoint can be saved after this interruption.

        A planned stop always allows it. A failure may leave an update half done, and shards can be
        saved only if all ranks stop together.
        """
        is_failure = isinstance(reason, _FAILURES)
        return not (is_failure and (self._learner.is_updating or self._learner.is_sharded))

    def _evaluate_before_training(self, progress: Progress) -> None:
        """Note the losses and scores of the pretrained model, to compare the result with."""
        evaluation = self._evaluate(0)
        losses = _none_if_not_finite(evaluation.losses)
        progress.initial_val_loss = losses.get("val_loss")
        progress.initial_probe_loss = losses.get("probe_loss")
        scores = {} if None in losses.values() else self._answers.score(0) | evaluation.scores
        progress.initial_scores = scores
        if self._learner.is_rank_zero:
            self._recorder.reporter.evaluated_first(losses | _as_metrics(scores))
            if scores:
                log.info("Before training: %s.", scores_in_words(scores))
            self._answers.sample(0, is_last=False)

    def _evaluate(self, step: int) -> Evaluation:
        started = time.perf_counter()
        with self._display.working("Evaluating", self._task.evaluation_tokens) as advance:
            evaluation = self._learner.evaluate(step, advance)
        self._pace.evaluation_seconds = time.perf_counter() - started
        self._answers.show_rewarded(step, evaluation.shown)
        return evaluation

    def _is_sane(self, progress: Progress, loss: float | None) -> bool:
        """Whether the loss is low enough to count as learning. A custom model may start high."""
        limit = max(self._worst_sane_loss, 2 * (progress.first_loss or 0))
        return loss is not None and loss <= limit

    def _ends_well(self, progress: Progress, losses: dict[str, float]) -> bool:
        """Whether the model after the last step counts as a result, and not as diverged."""
        is_finite = all(map(math.isfinite, losses.values()))
        # One skipped step may be chance, and float16 skips some by design.
        is_stuck = progress.bad_steps > 1 and progress.loss_scale is None
        last_loss = losses.get("train_loss", progress.loss)
        return is_finite and not is_stuck and self._is_sane(progress, last_loss)

    def _eta(self, step: int) -> float:
        task = self._task
        evaluations, saves = count_evaluations_and_saves(step, task)
        return self._pace.eta(task.steps - step, evaluations, saves, task.evaluation_tokens)


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _epoch_metrics(progress: Progress, position: Position, is_last: bool) -> dict[str, float]:
    """The step's segment and epoch, and the epoch's mean loss once it ends.

    At an epoch's end this also resets the sums in `progress` for the next one.
    """
    numbers = {"segment": position.segment, "epoch": position.epoch}
    metrics: dict[str, float] = {name: number for name, number in numbers.items() if number}
    if position.epoch and (position.ends_epoch or is_last) and progress.epoch_trained_tokens:
        metrics["epoch_loss"] = progress.epoch_loss_sum / progress.epoch_trained_tokens
    if position.ends_epoch:
        progress.epoch_loss_sum, progress.epoch_trained_tokens = 0.0, 0
    return metrics


def _as_metrics(scores: dict[str, float | None]) -> dict[str, float | None]:
    return {f"val_{name}": score for name, score in scores.items()}


def _none_if_not_finite(losses: dict[str, float]) -> dict[str, float | None]:
    return {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}


def _diverged(step: int, symptom: str) -> LastingError:
    return LastingError(
        f"Training diverged at step {step}: {symptom} not finite, or far worse than guessing.",
        "Lower --learning-rate, and add --overwrite, or --extend with an earlier checkpoint.",
    )
