"""Sample text from the model being trained: for the report, and at the end if asked."""

import logging
import math
import time

import torch

from trainer.engine.arithmetic import Arithmetic
from trainer.engine.learner import Learner
from trainer.engine.task import Task
from trainer.errors import first_line
from trainer.generation.sampling import Sampling
from trainer.generation.text import TextGenerator
from trainer.host.signals import StopRequest
from trainer.progress import Display
from trainer.reporting.reporter import Reporter
from trainer.runs.manifest import Manifest

SHARE_OF_TIME = 0.01
_LEAST_SECONDS, _LEAST_SECONDS_FOR_LAST = 0.15, 0.04
_USUAL_TOKENS, _MOST_PROMPT_BYTES = 200, 500

log = logging.getLogger(__name__)


def makes_samples(task: Task, arithmetic: Arithmetic) -> bool:
    """Whether rank 0 generates text for the report whenever it has the time."""
    # A sharded model needs every rank, and a streamed one reads all its files for each token.
    is_costly = arithmetic.parallel == "fsdp" or arithmetic.weights == "streamed"
    # A user's own module may change as it runs, and the clock must not decide any weights.
    return task.settings.report_samples and not (is_costly or task.weights.is_custom)


class Samples:
    """Generates samples, and keeps those for the report to `SHARE_OF_TIME` of the run's time."""

    def __init__(self, task: Task, learner: Learner, reporter: Reporter, launched: float) -> None:
        self._task, self._settings = task, task.settings
        self._learner = learner
        self._reporter = reporter
        self._launched = launched
        self._spent, self._least_seconds = 0.0, _LEAST_SECONDS
        # Neither the memory plan nor the time limit covers reading a long prompt.
        prompt_bytes = len(task.settings.sample_prompt.encode())
        is_costly = prompt_bytes > max(_MOST_PROMPT_BYTES, task.row_sizes.longest)
        self._is_on = makes_samples(task, learner.arithmetic) and not is_costly
        # Validation prompts say more than a greeting, and `ValidationAnswers` shows those.
        self._is_on &= bool(
            task.settings.sample_prompt or not (task.max_new_tokens or learner.rollouts)
        )

    def offer(self, step: int, *, is_last: bool) -> None:
        """Generate a sample after an evaluation, as long as the time saved up for it allows."""
        started = time.monotonic()
        # The last one matters most, and has a share of its own.
        seconds = SHARE_OF_TIME * (started - self._launched) - (0.0 if is_last else self._spent)
        is_due = seconds >= (_LEAST_SECONDS_FOR_LAST if is_last else self._least_seconds)
        if self._is_on and is_due and not (is_last and self._settings.sample_tokens):
            self._generate(step, seconds, Display())
            self._spent += (taken := time.monotonic() - started)
            if taken >= seconds:  # it was cut short, and few long ones say more than many stubs
                self._least_seconds = 2 * taken

    def show_last(self, run: Manifest, display: Display, stop: StopRequest) -> None:
        """Show the sample that --sample-tokens asks for, from the finished model."""
        if not self._settings.sample_tokens:
            return
        reasons = {
            f"{stop.received} has come": stop.received,
            "the model is sharded": self._learner.is_sharded,
            "the result is of an earlier step": run.model_step != run.step,
        }
        if why := next(filter(reasons.get, reasons), None):
            log.warning("No sample: %s. `trainer sample` gives one.", why)
        elif (text := self._generate(run.step, math.inf, display)) is not None:
            display.sample(text)
            self._reporter.renew()

    def _generate(self, step: int, seconds: float, display: Display) -> str | None:
        settings, tokenizer, model = self._settings, self._task.tokenizer, self._learner.model
        if tokenizer is None:
            return None
        tokens = settings.sample_tokens or _USUAL_TOKENS
        sampling = Sampling(tokens, settings.seed, max_seconds=seconds)
        # Without autocast, frozen weights in lower precision would be upcast for every token.
        uses_autocast = self._task.weights.is_adapter and settings.dtype != "float32"
        precision = torch.autocast(settings.device, getattr(torch, settings.dtype), uses_autocast)
        started = time.monotonic()
        try:
            with torch.compiler.set_stance("force_eager"), precision:
                generator = TextGenerator(model, tokenizer, sampling, display)
                text = generator.reply(
                    settings.sample_prompt,
                    is_of_records=self._task.is_of_records,
                    with_start=self._task.has_bos,
                )
        except Exception as error:  # a model's code may fail in any way, and training need not
            log.warning("No sample: %s", first_line(error))
            self._is_on = False
            return None
        finally:
            model.train(self._task.objective.allows_dropout)
        if settings.report_samples:
            was_cut_short = time.monotonic() - started > seconds
            self._reporter.sampled(step, f"{text} […]" if was_cut_short else text)
        return text
