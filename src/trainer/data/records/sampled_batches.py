"""Micro-batches of sampled answers, in which the answers to one prompt share its tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from trainer.data.batch import Batch, Prefix, with_row_before
from trainer.data.records.examples import TRAINED
from trainer.data.records.selection import as_batch
from trainer.runs.schemas import SampledAnswer, SampledGroup

Floats = npt.NDArray[np.float32]

_Row = tuple[list[int], SampledAnswer]  # a prompt, and an answer to it


@dataclass(frozen=True, kw_only=True)
class SampledBatch(Batch):
    """A row for each distinct answer. The arrays have a value for each trained token."""

    advantages: Floats
    copies: Floats  # how often its answer was sampled
    old_log_probs: Floats | None  # None if the model is still the one that sampled
    reference_log_probs: Floats | None

    attends_in_blocks = True

    def _prefixes(self) -> list[Prefix]:
        """A group's prompt with any equal start of its answers, or else a system prompt."""
        return with_row_before(self.rows)


def sampled_batches(groups: Sequence[SampledGroup], most_tokens: int) -> Iterator[SampledBatch]:
    """Pack the groups in their order. One is divided only if no micro-batch can hold it."""
    waiting: list[_Row] = []
    tokens = 0
    for group in groups:
        prompt, answers = group["prompt"], group["answers"]
        whole = len(prompt) + sum(len(answer["ids"]) for answer in answers)
        for place, answer in enumerate(answers):
            size = len(answer["ids"]) + (0 if place else len(prompt))
            needed = whole if place == 0 and whole <= most_tokens else size
            if waiting and tokens + needed > most_tokens:
                yield _batch(waiting)
                waiting, tokens = [], len(prompt) if place else 0
            waiting.append((prompt, answer))
            tokens += size
    if waiting:
        yield _batch(waiting)


def _batch(rows: Sequence[_Row]) -> SampledBatch:
    answers = [answer for _, answer in rows]
    lengths = [len(answer["ids"]) for answer in answers]
    stored = ([*prompt, *(token | TRAINED for token in own["ids"])] for prompt, own in rows)
    packed = as_batch([np.array(row, np.uint32) for row in stored])

    def joined(parts: Sequence[Sequence[float]]) -> Floats | None:
        return np.concatenate(parts, dtype=np.float32) if all(parts) else None

    return SampledBatch(
        packed.inputs,
        packed.targets,
        packed.row_lengths,
        advantages=np.repeat([own["advantage"] for own in answers], lengths).astype(np.float32),
        copies=np.repeat([own["copies"] for own in answers], lengths).astype(np.float32),
        old_log_probs=joined([own.get("old_log_probs", ()) for own in answers]),
        reference_log_probs=joined([own.get("reference_log_probs", ()) for own in answers]),
    )
