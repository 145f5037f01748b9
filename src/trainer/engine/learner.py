"""A model with its optimizer, which takes one training step or one evaluation at a time."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trainer.checkpoint.sharded import ShardedState
from trainer.checkpoint.state import State, StreamedState
from trainer.data.batch import Batch, MicroBatching
from trainer.data.mixing import mean_losses
from trainer.data.order import derive_seed
from trainer.data.records.question import Question
from trainer.distributed.group import ProcessGroup
from trainer.distributed.strategy import parallelize
from trainer.engine.arithmetic import Arithmetic
from trainer.engine.compiling import typical_micro_batch
from trainer.engine.predictor import ModelPredictor
from trainer.engine.rewarded import RewardedTask, Rewarder, Scored
from trainer.engine.rollouts import Rollouts
from trainer.engine.set_up import allow_tf32, set_up_embedding, set_up_layers, set_up_torch
from trainer.engine.task import Task
from trainer.errors import MemoryShortError, Stopped, TrainerError
from trainer.host.cpu_library import multiplying_with
from trainer.models.layers import layers_of, remember_buffers
from trainer.models.streaming.frozen import matrices_of
from trainer.objectives.loss import ModelLoss
from trainer.objectives.objective import Metrics, Predictor
from trainer.objectives.router import RouterLoss
from trainer.optim.optimizer import Optimizer
from trainer.progress import Advance, Working
from trainer.runs.checkpoints import Progress

# float16 gradients underflow unless the loss is scaled up; the scale halves at each overflow.
_FIRST_LOSS_SCALE = 2.0**14
_STEPS_TO_DOUBLE_SCALE = 2000
_BACKWARD_WORK = 2  # for the progress bar: a backward pass costs two forward passes

T = TypeVar("T")

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    losses: dict[str, float]  # the mean on each of the task's sets, by the name of its metric
    scores: Metrics  # the objective's own, over all of them
    shown: Sequence[tuple[Question, Scored]] = ()  # a few answers, if the evaluation generated any


class Learner:
    """One rank's model, optimizer and loss. All ranks call `step` and `evaluate` together."""

    def __init__(
        self,
        task: Task,
        arithmetic: Arithmetic,
        group: ProcessGroup,
        check_stop: Callable[[], None],
    ) -> None:
        """Build the model. `check_stop` raises when the run must stop, and only on rank 0."""
        set_up_torch(arithmetic, task.settings.memory_limit)
        self._task, self.group = task, group
        self.arithmetic = arithmetic
        self.is_rank_zero = group.is_rank_zero
        self._is_on_gpu = arithmetic.device == "cuda"
        self._dtype: torch.dtype = getattr(torch, arithmetic.dtype)
        self._check_own_stop = check_stop
        self._advance: Advance = lambda _: None  # moves the progress bar, during a step
        self._prefetched: dict[int, list[Batch]] = {}
        self.is_updating = False  # while True, a fault may leave the weights half updated

        self.model = task.weights.build(task.settings).train(task.objective.allows_dropout)
        self._strategy = parallelize(self.model, arithmetic.parallel, group, arithmetic.device)
        self.is_sharded = self._strategy.is_sharded
        with torch.no_grad():
            self._router = self._strategy.run(partial(RouterLoss.of, self.model))
        self._model_loss = self._make_model_loss()
        self.micro_batching = self._choose_micro_batching()
        self.rollouts = self._make_rollouts()

        layers = layers_of(self.model)
        self._num_layers = len(layers)
        set_up_embedding(self.model, arithmetic, group.size)
        set_up_layers(layers, arithmetic, sizes_vary=task.is_of_records)
        self._to_compile_on: list[Batch] = []
        if arithmetic.compile and task.is_of_records:
            self._to_compile_on.append(typical_micro_batch(task, self.micro_batching.tokens))
        for layer in layers:
            layer.register_forward_hook(self._after_layer)
        for matrix in matrices_of(self.model):
            matrix.before_tile = check_stop

        self._optimizer = Optimizer(self._strategy, task.settings, self._dtype)
        kind = ShardedState if self.is_sharded else StreamedState if self._is_on_gpu else State
        self.state = kind(task.weights.layout, self._strategy, self._optimizer, task.settings)

    def step(self, before: Progress, working: Working) -> Progress:
        """Take the next optimizer step, and return the progress after it.

        The update is skipped if the loss or the gradient is not finite. If a stop interrupts the
        step, nothing has changed.
        """
        with multiplying_with(self.arithmetic.cpu_library):
            return self._step(before, working)

    def _step(self, before: Progress, working: Working) -> Progress:
        step, is_float16 = before.step + 1, self._dtype == torch.float16
        loss_scale = (before.loss_scale or _FIRST_LOSS_SCALE) if is_float16 else 1.0
        # `count` divides the summed loss. For cross-entropy it is the step's trained tokens.
        if self.rollouts:
            rollout = self.rollouts.for_step(before, working)
            batches = self.rollouts.batches(rollout)
            tokens, count = rollout["tokens"], rollout["divisor"]
        else:
            batches = self._prefetched.pop(step, []) or self._micro_batches(step)
            own = sum(batch.tokens for batch in batches), sum(map(self._model_loss.count, batches))
            tokens, count = map(int, map(sum, self.group.all_gather(*own)))
        learning_rate = self._task.learning_rate(step)

        # A forward pass may change buffers, such as running statistics. A dropped step must not.
        holds_buffers = self._task.weights.layout.holds_buffers
        restore_buffers = remember_buffers(self.model) if holds_buffers else None
        try:
            if self._to_compile_on:  # once, so that the kernels never depend on the first batch
                self._backward(step, [self._to_compile_on.pop()], 0.0, count)
                torch._foreach_zero_(self._optimizer.gradients)
                if restore_buffers:
                    restore_buffers()
            work = (1 + _BACKWARD_WORK) * self._num_layers * sum(batch.tokens for batch in batches)
            if self._router:
                work += self._num_layers * sum(batch.tokens for batch in batches[1:])
            # An objective's own forward passes move the bar too.
            predicted = 0 if self.rollouts else self._task.predicted_tokens(1, 2)
            work += int(self._num_layers * predicted / self.group.size)
            with working(f"Step {step:,}", work) as self._advance:
                predictor = self.predictor(lambda _: None)
                batches = list(self._task.objective.for_whole_step(batches, predictor))
                self._model_loss.take_totals()  # those of a dropped step
                # DDP and FSDP average the gradients over the ranks, and the sum is wanted.
                factor = loss_scale * self.group.size / count
                own_loss = self._backward(step, batches, factor, count)
            self._prefetch(step + 1)
            summed_loss, scaled_norm, metrics = self._gather_results(own_loss)
            loss, grad_norm = summed_loss / count, scaled_norm / loss_scale
            self._unscale_and_clip(grad_norm, loss_scale)
            is_finite = math.isfinite(grad_norm) and math.isfinite(loss)
            if is_finite:
                if holds_buffers:
                    self._strategy.broadcast_buffers()
                self._update(learning_rate)
                restore_buffers = None
        finally:
            if restore_buffers:
                restore_buffers()
            self._advance = lambda _: None
            torch._foreach_zero_(self._optimizer.gradients)

        after = dataclasses.replace(
            before,
            step=step,
            tokens=before.tokens + tokens,
            loss=loss if math.isfinite(loss) else None,
            grad_norm=grad_norm if is_finite else None,
            learning_rate=learning_rate,
            metrics=metrics,
            is_reported=False,
        )
        if is_finite:
            after.epoch_loss_sum += loss * count
            after.epoch_trained_tokens += count
        if is_float16:
            after.loss_scale, after.steps_at_scale = _next_loss_scale(
                loss_scale, before.steps_at_scale, has_overflowed=not is_finite
            )
        return self.rollouts.noted(after, rollout) if self.rollouts else after

    def evaluate(self, step: int, advance: Advance) -> Evaluation:
        if self.rollouts:
            with multiplying_with(self.arithmetic.cpu_library):
                found = self.rollouts.validate(step, advance)
            return Evaluation(*found) if found else Evaluation({}, {})
        model_loss, objective = self._model_loss.for_evaluation(), self._task.objective
        predictor = self.predictor(lambda _: None, for_evaluation=True)

        def loss_of(batch: Batch) -> Tensor:
            self.check_stop()
            loss = self._strategy.run(partial(model_loss.summed_loss, batch))
            advance(batch.tokens * self.group.size)
            return loss

        totals = {}
        library = multiplying_with(self.arithmetic.cpu_library)
        # Compiling again for evaluation would cost more than it saves, and hold up a stop.
        with torch.compiler.set_stance("force_eager"), library:
            for name, own in self._task.evaluation(self.micro_batching, step).items():
                batches = objective.for_whole_step(own, predictor)
                own_total, own_count = model_loss.total_loss(
                    self._padded_with_idle(batches) if self.is_sharded else batches, loss_of
                )
                total, count = map(sum, self.group.all_gather(own_total, own_count))
                totals[name] = total, count
        sums = self.group.all_gather(*model_loss.take_totals().tolist()) if objective.scores else []
        metrics = objective.metrics([*map(sum, sums)])
        return Evaluation(
            mean_losses(totals), {name: metrics[name] for name in objective.scores if totals}
        )

    @torch.no_grad()
    def infer(self, work: Callable[[], T]) -> T:
        """Run `work`, which may call the model many times and set it to evaluation mode."""
        try:
            return self._strategy.run(work)
        finally:
            self.model.train(self._task.objective.allows_dropout)

    def predictor(self, advance: Advance, *, for_evaluation: bool = False) -> Predictor:
        """The model in the precision of training, or of an evaluation. `advance` counts tokens."""
        model_loss = self._model_loss.for_evaluation() if for_evaluation else self._model_loss

        def row_sums(batch: Batch) -> Tensor:
            self.check_stop()
            library = multiplying_with(self.arithmetic.cpu_library)
            with torch.compiler.set_stance("force_eager"), library:  # as in `evaluate`
                self.model.eval()
                sums = self.infer(partial(model_loss.row_sums, batch))
            advance(batch.tokens * self.group.size)
            return sums

        padded = self._padded_with_idle if self.is_sharded else list
        return ModelPredictor(row_sums, self.group, padded)

    def check_stop(self) -> None:
        """Raise if the run must stop. Under FSDP all ranks stop together, as saving needs all."""
        try:
            self._check_own_stop()
        except (Stopped, MemoryShortError):
            if self.is_sharded:
                self.group.all_gather(1)
            raise
        if self.is_sharded and any(self.group.all_gather(0)[0]):
            raise Stopped("rank 0")

    def _make_model_loss(self) -> ModelLoss:
        """Make the loss, which may first test its fast paths on the model, with TF32 still off."""
        task = self._task
        arguments = self._dtype, task.longest_row, task.weights.fast_paths, task.objective
        with torch.no_grad():
            model_loss = self._strategy.run(partial(ModelLoss, self.model, *arguments))
        allow_tf32(self.arithmetic)
        model_loss.tune(
            compiled=self.arithmetic.compile,
            sizes_vary=task.is_of_records,
            keeps_casts=not self.is_sharded,
        )
        return model_loss

    def _make_rollouts(self) -> Rollouts | None:
        """What samples the answers, for a task that trains on the model's own."""
        if not isinstance(self._task, RewardedTask):
            return None
        assert self.arithmetic.generation_batch
        rows = self.arithmetic.generation_batch
        rewarder = Rewarder.of(self._task, self.model, self.group, self.check_stop, rows)
        return Rollouts(rewarder, self._strategy.trained, self._model_loss, self.micro_batching)

    def _choose_micro_batching(self) -> MicroBatching:
        """The most tokens in a micro-batch, and which rows of a step this rank takes."""
        tokens = self.arithmetic.tokens_per_pass
        if self._task.is_of_records and not self._model_loss.packs:
            log.info("This model's layers cannot keep packed rows apart, so each runs on its own.")
            # FSDP gathers shards in each forward pass, so all ranks must make equally many.
            if self.is_sharded:
                tokens = 1  # one example in each micro-batch
        return MicroBatching(tokens, slice(self.group.rank, None, self.group.size))

    def _micro_batches(self, step: int) -> list[Batch]:
        return list(self._task.batches(step, self.micro_batching))

    def _backward(self, step: int, batches: list[Batch], factor: float, count: int) -> Tensor:
        """Accumulate the gradients of `factor` times the loss, and return this rank's summed loss.

        The step's summed loss will be divided by `count`. Nothing in here waits for a GPU, except
        to share a router's choices among ranks.
        """
        total = torch.zeros((), dtype=torch.float64, device=self.model.device)
        batches = self._padded_with_idle(batches)
        # Given the factor, the head adds to its gradient directly. That bypasses autograd's hooks,
        # on which DDP and FSDP rely.
        head_factor = factor if self.group.size == 1 else None
        router, later_choices = self._router, self._later_expert_choices(step, batches)
        for index, batch in enumerate(batches):
            self.check_stop()
            self._seed_dropout(step, index)
            is_last = index == len(batches) - 1
            if router:
                forward = partial(self._model_loss.loss_and_routing, batch, head_factor, router)
                loss, routing = self._strategy.run(forward, is_last=is_last)
                assert routing
                if index == 0:
                    choices = self._sum_over_ranks(sum(later_choices, routing.choices))
                loss = loss + count * router.part(routing, choices)
            else:
                loss = self._strategy.run(
                    partial(self._model_loss.summed_loss, batch, head_factor), is_last=is_last
                )
            (loss * factor).backward()
            total += loss.detach()
        return total

    @torch.no_grad()
    def _later_expert_choices(self, step: int, batches: list[Batch]) -> list[Tensor]:
        """Count the router's choices in all micro-batches but the first, ahead of training on them.

        The first is counted as it trains.
        """
        if not self._router:
            return []
        choices = []
        with torch.compiler.set_stance("force_eager"):  # as in `evaluate`
            for index, batch in enumerate(batches[1:], 1):
                self.check_stop()
                self._seed_dropout(step, index)
                count = partial(self._model_loss.expert_choices, batch, self._router)
                choices.append(self._strategy.run(count))
        return choices

    def _sum_over_ranks(self, counts: Tensor) -> Tensor:
        if self.group.size == 1:
            return counts
        return counts.new_tensor([int(sum(own)) for own in self.group.all_gather(*counts.tolist())])

    def _padded_with_idle(self, batches: Iterable[Batch]) -> list[Batch]:
        """Add micro-batches that train nothing, so that this rank joins every collective.

        DDP needs at least one on each rank, and FSDP equally many on all.
        """
        own = list(batches)
        needed = int(max(self.group.all_gather(len(own))[0])) if self.is_sharded else 1
        rows = self._task.objective.rows_per_example if self._task.is_of_records else None
        return own + [Batch.idle(rows)] * (needed - len(own))

    def _seed_dropout(self, step: int, index: int) -> None:
        """Seed the generators for this rank's micro-batch of that index."""
        number = index * self.group.size + self.group.rank
        seed = derive_seed(self._task.settings.seed, "dropout", step, number)
        torch.default_generator.manual_seed(seed)
        if self._is_on_gpu:
            torch.cuda.manual_seed(seed)

    def _prefetch(self, step: int) -> None:
        """Read a step's micro-batches while the GPU is still busy with the step before.

        An error is ignored here, since it comes again when that step is due. Sampled answers must
        come from the updated weights, so they are never made ahead.
        """
        if self._is_on_gpu and not self.rollouts and step <= self._task.steps:
            with suppress(TrainerError, OSError):
                self._prefetched = {step: self._micro_batches(step)}

    def _gather_results(self, own_loss: Tensor) -> tuple[float, float, Metrics]:
        """The summed loss, gradient norm and metrics of all ranks. The norm has the loss scale."""
        own_norm = nn.utils.get_total_norm(self._optimizer.gradients, foreach=True)
        own = torch.cat(
            [torch.stack([own_loss, own_norm.double()]), self._model_loss.take_totals()]
        )
        # Read together: apart from a look at the whole step, only here does it wait for a GPU.
        losses, norms, *totals = self.group.all_gather(*own.tolist())
        norm = math.hypot(*norms) if self.is_sharded else norms[0]
        return sum(losses), norm, self._task.objective.metrics([*map(sum, totals)])

    def _unscale_and_clip(self, grad_norm: float, loss_scale: float) -> None:
        """Divide the gradients by the loss scale, and clip them. `grad_norm` is unscaled."""
        limit = self._task.settings.grad_clip
        factor = (limit / grad_norm if 0 < limit < grad_norm else 1.0) / loss_scale
        if factor != 1:
            torch._foreach_mul_(self._optimizer.gradients, factor)

    def _update(self, learning_rate: float) -> None:
        self.is_updating = True
        self._optimizer.step(learning_rate, self._check_between_layers)
        self.is_updating = False

    def _after_layer(self, _: nn.Module, __: Any, output: object) -> None:
        """A forward hook that checks for a stop and moves the progress bar, in both directions."""
        hidden = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(hidden, Tensor):
            self._check_between_layers()
            return
        tokens = hidden.shape[:-1].numel()

        def advance(work: int) -> None:
            self._check_between_layers()
            self._advance(work * tokens)

        advance(1)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: advance(_BACKWARD_WORK))

    def _check_between_layers(self) -> None:
        # Under FSDP a check is a collective, and a GPU's layer is too fast to be worth one.
        if not (self.is_sharded and self._is_on_gpu):
            self.check_stop()


def _next_loss_scale(
    scale: float, steps_at_scale: int, *, has_overflowed: bool
) -> tuple[float, int]:
    """The float16 loss scale for the next step, and how many steps have been taken at it."""
    if has_overflowed:
        return scale / 2, 0
    steps = (steps_at_scale + 1) % _STEPS_TO_DOUBLE_SCALE
    return (scale if steps else 2 * scale), steps
