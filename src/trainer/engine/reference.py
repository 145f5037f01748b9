"""The reference model's log-probabilities, which are computed once and kept with the run.

The learner's own model computes them while it still has its first weights, so there is never a
second model. Each block is stored under a hash of all that decides its values, the arithmetic
included. So a stored value is exactly what computing it again would give.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.data.batch import MicroBatching
from trainer.data.records.preference_batches import Floats, ReferenceBlock
from trainer.engine.learner import Learner
from trainer.engine.task import Task
from trainer.errors import LastingError
from trainer.objectives.objective import Predictor
from trainer.progress import Display
from trainer.runs.journal import Journal
from trainer.storage.files import sha256_json

log = logging.getLogger(__name__)


class Reference:
    """Fills in a task's reference log-probabilities. All ranks call `fill` together."""

    def __init__(
        self, task: Task, learner: Learner, store: Journal, computing: Mapping[str, Any]
    ) -> None:
        """`computing` is the run's arithmetic and machine. Only rank 0 uses it, and `store`."""
        self._task, self._learner, self._store = task, learner, store
        # Without a backward pass, gradient checkpointing changes nothing.
        arithmetic = {**computing, "recomputed_layers": None}
        self._key = sha256_json([task.reference_key, arithmetic])
        self.has_advanced = False

    def fill(self, steps_done: int, display: Display) -> None:
        """Read or compute what the steps after those, and the evaluations, will need."""
        if not (blocks := self._task.reference_blocks(steps_done, self._learner.check_stop)):
            return
        learner, missing = self._learner, []
        stored = learner.group.broadcast(self._read(blocks) if learner.is_rank_zero else [])
        for block, values in zip(blocks, stored, strict=True):
            if values is None:
                missing.append(block)
            else:
                block.examples.reference[block.numbers] = values
        if not missing:
            return
        if steps_done:
            log.info(
                "Computing reference log-probabilities that are not stored for this data, machine "
                "and arithmetic."
            )
        tokens = sum(block.examples.count_tokens(block.numbers) for block in missing)
        with display.working("Computing the reference", tokens) as advance:
            for block in missing:
                predictor = learner.predictor(advance, for_evaluation=block.is_validation)
                computed = compute_reference(block, predictor, learner.micro_batching)
                if learner.is_rank_zero:
                    self._store.append(self._line(block, computed.tolist()))
                self.has_advanced = True

    def _read(self, blocks: Sequence[ReferenceBlock]) -> list[list[list[float]] | None]:
        """Each block's values, or None. Drops lines that are damaged or of another key."""
        self._store.keep_only(lambda line: line.get("key") == self._key[:16])
        lines = {str(line.get("block")): line for line in self._store.records()}
        found = []
        for block in blocks:
            line = lines.get(_name(block), {})
            is_intact = line == self._line(block, line.get("log_probs"))
            found.append(line["log_probs"] if is_intact else None)
        return found

    def _line(self, block: ReferenceBlock, log_probs: object) -> dict[str, Any]:
        line = {"key": self._key[:16], "block": _name(block), "log_probs": log_probs}
        return line | {"check": sha256_json(line)[:16]}


def compute_reference(
    block: ReferenceBlock, predictor: Predictor, micro_batching: MicroBatching
) -> Floats:
    """Give the block's examples their log-probabilities under that model, and return those."""
    batches = list(block.examples.batches(block.numbers, micro_batching))
    own = predictor.row_log_probs(batches)
    if block.examples.has_mismatched:
        others = [batch.mismatched for batch in batches if batch.mismatched]
        own = np.column_stack([own, predictor.row_log_probs(others)])
    values = np.zeros((len(block.numbers), 2))
    values[micro_batching.share] = own.reshape(-1, 2)
    values[:] = np.sum(predictor.group.all_gather(*values.flat), 1).reshape(-1, 2)
    if not np.isfinite(values).all():
        raise LastingError(
            "The model that training starts from gives log-probabilities that are not finite.",
            "Pass --dtype float32, or check it with `trainer eval`.",
        )
    block.examples.reference[block.numbers] = values
    return values


def _name(block: ReferenceBlock) -> str:
    return sha256_json([block.is_validation, block.numbers.tolist()])[:16]
