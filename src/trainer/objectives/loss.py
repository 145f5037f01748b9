"""A micro-batch's loss: the forward pass, then the head, then the objective."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from trainer.data.batch import IGNORED, Batch, SharedRows
from trainer.models.kernels import packing
from trainer.models.to_device import to_device
from trainer.objectives.fast_paths import FastPaths
from trainer.objectives.head import Head
from trainer.objectives.objective import CROSS_ENTROPY, CrossEntropy, Objective
from trainer.objectives.router import RouterLoss, Routing, outputs_router_logits
from trainer.progress import Advance

TRIAL_ROWS = (7, 5)


class ModelLoss:
    """Computes an objective's loss for a model, by the fast paths that are valid for it."""

    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        longest_row: int | None,
        known: FastPaths | None = None,
        objective: Objective = CROSS_ENTROPY,
    ) -> None:
        """Choose the fast paths. With `longest_row`, batches are flattened rows.

        A fast path is used only if it gives the model's own logits on a trial: here, or on the copy
        of the model that `known` comes from.
        """
        self.model = model
        self._dtype = dtype
        self._objective = objective
        self._is_our_own = longest_row is None
        self.head: Head | None = None
        self.packs = False
        self._keeps_casts = True
        self._totals: Tensor | None = None  # the objective's, since `take_totals`
        self._has_routers = outputs_router_logits(model)
        if known:
            self.head = Head.of(model) if known.fuses_head else None
            self.packs = known.packs and longest_row is not None
            if self.packs:
                model.set_attn_implementation(packing.ROW_ATTENTION)
        elif longest_row is not None:
            was_training = model.training
            self._try_fast_paths(longest_row)
            model.train(was_training)
        if self.head:
            self.head.divide_logits(objective.temperature)

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths(self.head is not None, self.packs)

    def tune(self, *, compiled: bool, sizes_vary: bool, keeps_casts: bool) -> None:
        """Compile the head if asked, and set whether autocast caches its casts.

        The cache holds a lower-precision copy of each weight until the forward pass ends, which
        undoes sharding.
        """
        self._keeps_casts = keeps_casts
        if compiled and self.head:
            self.head.compile(sizes_vary=sizes_vary)

    def for_evaluation(self) -> "ModelLoss":
        """A copy for evaluation, which computes in float32 if the model is a loaded one.

        Lower precision would round away much of a tuned model's small changes.
        """
        exact = copy.copy(self)
        exact._dtype = self._dtype if self._is_our_own else torch.float32
        exact._totals = None
        return exact

    def summed_loss(self, batch: Batch, factor: float | None = None) -> Tensor:
        """The objective's loss for one micro-batch.

        `factor` is as in `Head.cross_entropy`. No other objective uses it.
        """
        return self.loss_and_routing(batch, factor, None)[0]

    def loss_and_routing(
        self, batch: Batch, factor: float | None, router: RouterLoss | None
    ) -> tuple[Tensor, Routing | None]:
        """`summed_loss`, and what `router` needs of the same forward pass."""
        outputs, targets, routing = self._at_trained_tokens(batch, router)
        if isinstance(self._objective, CrossEntropy):
            if self.head:
                return self.head.cross_entropy(outputs, targets, self._dtype, factor), routing
            return F.cross_entropy(outputs.float(), targets, reduction="sum"), routing
        log_probs = self._log_probs(outputs, targets)
        if not batch.trained_tokens:  # an idle rank still takes part in the backward pass
            return log_probs.sum(), routing
        if (totals := self._objective.totals(log_probs.detach(), batch)) is not None:
            self._totals = totals if self._totals is None else self._totals + totals
        return self._objective.summed_loss(log_probs, batch), routing

    def take_totals(self) -> Tensor:
        """The sum of the objective's totals since the last call."""
        totals, self._totals = self._totals, None
        if totals is None:
            size, device = self._objective.num_totals, self.model.device
            return torch.zeros(size, dtype=torch.float64, device=device)
        return totals

    def row_sums(self, batch: Batch) -> Tensor:
        """The log-probability of each row's answer."""
        return self._objective.row_sums(self.log_probs(batch), batch)

    def expert_choices(self, batch: Batch, router: RouterLoss) -> Tensor:
        """How often the routers choose each expert for this micro-batch."""
        routing = self._at_trained_tokens(batch, router)[2]
        assert routing
        return routing.choices

    def count(self, batch: Batch) -> int:
        """This micro-batch's part of what the summed loss is divided by."""
        return self._objective.count(batch) if batch.trained_tokens else 0

    def log_probs(self, batch: Batch) -> Tensor:
        """The log-probability of each trained token, row after row."""
        return self._log_probs(*self._at_trained_tokens(batch, None)[:2])

    def mean_loss(self, batches: Iterable[Batch], advance: Advance) -> float:
        """The mean loss over these batches. It is not finite if any batch's loss is not."""
        total, count = self.watched_total(batches, advance)
        return total / count if count else math.nan

    def watched_total(self, batches: Iterable[Batch], advance: Advance) -> tuple[float, int]:
        """`total_loss` in this process alone, with progress."""

        def loss_of(batch: Batch) -> Tensor:
            loss = self.summed_loss(batch)
            advance(batch.tokens)
            return loss

        return self.total_loss(batches, loss_of)

    @torch.no_grad()
    def total_loss(
        self, batches: Iterable[Batch], loss_of: Callable[[Batch], Tensor]
    ) -> tuple[float, int]:
        """The summed loss with dropout off, and the count to divide it by."""
        was_training = self.model.training
        self.model.eval()
        try:
            total = torch.zeros((), dtype=torch.float64, device=self.model.device)
            count = 0
            for batch in batches:
                total += loss_of(batch)
                count += self.count(batch)
            return total.item(), count
        finally:
            self.model.train(was_training)

    def _log_probs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.head:
            return self.head.log_probs(outputs, targets, self._dtype)
        logits, temperature = outputs.float(), self._objective.temperature
        logits = logits if temperature == 1 else logits / temperature
        return -F.cross_entropy(logits, targets, reduction="none")

    def _at_trained_tokens(
        self, batch: Batch, router: RouterLoss | None
    ) -> tuple[Tensor, Tensor, Routing | None]:
        """The model's outputs and the targets, at the positions that have a target.

        With a `router`, also the routing of all positions.
        """
        shared = batch.shared_rows() if self.packs and batch.row_lengths else None
        places = shared.places if shared else np.arange(batch.tokens)
        router_logits: list[tuple[Tensor, ...]] = []
        with self.precision():
            outputs = self._outputs(batch, shared, router_logits if router else None)
        is_trained = batch.targets.ravel() != IGNORED
        targets = self._tensor(batch.targets.ravel()[is_trained])
        if not is_trained.all() or len(outputs) < batch.tokens:
            outputs = outputs.index_select(0, self._tensor(places[is_trained]))
        if not router:
            return outputs, targets, None
        layers = [torch.cat(rows) for rows in zip(*router_logits, strict=True)]
        # A shared token stands for that of each row, and an idle micro-batch for nothing.
        repeats = np.bincount(places) * is_trained.any()
        return outputs, targets, router.routing(layers, self._tensor(repeats))

    def _outputs(
        self,
        batch: Batch,
        shared: SharedRows | None,
        router_logits: list[tuple[Tensor, ...]] | None = None,
    ) -> Tensor:
        """The fused head's input at each position, or the logits if the head is not fused.

        With `shared` the rows are packed, and only the positions that it holds are computed. Each
        forward pass appends its layers' logits to `router_logits`, if that is given.
        """

        def run(ids: Tensor, **options: Any) -> Tensor:
            if self._has_routers:
                options["output_router_logits"] = router_logits is not None
            module = self.model.base_model if self.head else self.model
            output = module(input_ids=ids, use_cache=False, **options)
            if router_logits is not None:
                router_logits.append(output.router_logits)
            # A router's loss would come before the logits.
            values: Tensor = output.logits if self._has_routers and not self.head else output[0]
            return values.flatten(0, 1)

        if shared:
            inputs, positions = batch.inputs[:, shared.held], batch.positions[:, shared.held]
            rows = packing.Rows(
                shared.lengths, shared.prefixes, shared.places, in_blocks=batch.attends_in_blocks
            )
            return run(self._tensor(inputs), position_ids=self._tensor(positions), rows=rows)
        ids, lengths = self._tensor(batch.inputs), batch.row_lengths
        if lengths is None:
            return run(ids)
        return torch.cat([run(row) for row in ids.split(lengths, dim=1)])

    @torch.no_grad()
    def _try_fast_paths(self, longest_row: int) -> None:
        model = self.model.eval()
        first, second = (min(length, longest_row) for length in TRIAL_ROWS)
        ids = np.arange(first + second)[None] % model.config.get_text_config().vocab_size
        ids[0, first] = ids[0, 0]  # so that the rows have a shared prefix
        rows = Batch(ids, np.full_like(ids, IGNORED), (first, second))
        own = self._outputs(rows, None)

        def agrees(logits: Callable[[Tensor], Tensor]) -> bool:
            shared = rows.shared_rows() if self.packs else None
            expected = own[self._tensor(shared.held)] if shared else own
            try:
                error = (logits(self._outputs(rows, shared)) - expected).norm()
            except (TypeError, ValueError, RuntimeError):
                return False
            return bool(error <= 1e-4 * expected.norm())

        head = self.head = Head.of(model)
        if head and not agrees(head.logits):
            self.head = None
        usual = model.config._attn_implementation
        if packing.has_plain_attention(model, longest_row):
            model.set_attn_implementation(packing.ROW_ATTENTION)
            self.packs = model.config._attn_implementation == packing.ROW_ATTENTION
            if not (
                self.packs and agrees(self.head.logits if self.head else lambda logits: logits)
            ):
                model.set_attn_implementation(usual)
                self.packs = False

    def precision(self) -> torch.autocast:
        is_mixed = self._dtype != torch.float32
        return torch.autocast(self.model.device.type, self._dtype, is_mixed, self._keeps_casts)

    def _tensor(self, array: Any) -> Tensor:
        return to_device(array, self.model.device)
