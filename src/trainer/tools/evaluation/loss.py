"""A model's loss on a whole split of tokens, text or records."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data.batch import IGNORED, Batch
from trainer.data.continual.token_sources import is_text
from trainer.data.records.reader import holds_records
from trainer.data.records.selection import Selection
from trainer.data.records.tokenizers import (
    USUAL_SEQ_LEN,
    sequence_length,
)
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.data.tokens.windows import Windows
from trainer.errors import InputError, TrainerError
from trainer.models.source import context_length
from trainer.objectives.fast_paths import FastPaths
from trainer.progress import Display
from trainer.settings.declare import flag
from trainer.settings.records import PreferenceFieldSettings
from trainer.settings.sources import paths_of
from trainer.settings.text import ReadSettings
from trainer.tools.evaluation.records import Preferences, RecordSplits
from trainer.tools.evaluation.sources import Wanted
from trainer.tools.evaluation.tokens import TokenSplits
from trainer.tools.saved_model import SavedModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MICRO_BATCH_LOGITS = 1 << 24
_MOST_MICRO_BATCH_TOKENS = 4096
_LONGEST_USUAL_WINDOW = 2048

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Scored:
    """The data to score."""

    split: str
    seq_len: int
    tokens: int  # that the model reads, for the progress bar
    batches: Callable[[], Iterable[Batch]]
    tokenizer: Tokenizer | None
    is_packed: bool = False
    preferences: Preferences | None = None  # the same records, if they are pairs or labelled


def read(wanted: Wanted, saved: SavedModel, cache: Path, display: Display) -> Scored:
    bos = _bos(wanted, saved)
    if not _is_records(wanted, saved):
        return _of_tokens(TokenSplits(wanted, saved, cache, display, bos=bos), wanted, saved)
    tokenizer = saved.tokenizer_for_records(wanted.settings.system)
    seq_len = sequence_length(saved.source, wanted.settings.seq_len)
    splits = RecordSplits(wanted, tokenizer, seq_len, cache, display)
    split, chosen = splits.choose()
    scored = of_selections(split, chosen, tokenizer, seq_len)
    return dataclasses.replace(scored, preferences=splits.preferences_in(chosen))


def measure(
    scored: Scored,
    model: "PreTrainedModel",
    fast_paths: FastPaths | None,
    name: str,
    display: Display,
) -> dict[str, Any]:
    import torch

    from trainer.objectives.loss import ModelLoss

    if next(iter(scored.batches()), None) is None:  # every answer is labelled as bad
        return {"split": scored.split, "seq_len": scored.seq_len}
    longest_row = scored.seq_len if scored.is_packed else None
    model_loss = ModelLoss(model, torch.float32, longest_row, fast_paths)
    with display.working("Evaluating", scored.tokens) as advance:
        loss = model_loss.mean_loss(scored.batches(), advance)
    if not loss < math.log(1e300):
        raise TrainerError(f"The loss is {loss}: the model {name} has diverged.")
    targets = [
        batch.targets[batch.targets != IGNORED].astype(np.uint32) for batch in scored.batches()
    ]
    tokens = sum(map(len, targets))
    size = scored.tokenizer.count_bytes(np.concatenate(targets)) if scored.tokenizer else None
    return {
        "split": scored.split,
        "seq_len": scored.seq_len,
        "tokens": tokens,
        "bytes": size,
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": loss * tokens / size / math.log(2) if size else None,
    }


def _is_records(wanted: Wanted, saved: SavedModel) -> bool:
    paths = paths_of(wanted.data)
    if saved.is_of_plain_text or not all(map(is_text, paths)):
        return False
    is_named_so = wanted.settings.data_format not in ("auto", "text")
    return bool(wanted.own_flag) or is_named_so or any(map(holds_records, paths))


def _bos(wanted: Wanted, saved: SavedModel) -> bool:
    """Whether documents of text get a BOS: as asked, or else as the model was trained."""
    if (asked := wanted.settings.bos) is None:
        return saved.has_bos
    # A run's splits are ranges of its own tokens.
    if (
        wanted.own_flag
        or _is_records(wanted, saved)
        or not all(map(is_text, paths_of(wanted.data)))
    ):
        log.warning("--bos and --no-bos are ignored: they are for text other than the run's own.")
        return saved.has_bos
    return asked


def of_selections(
    split: str, chosen: list[Selection], tokenizer: Tokenizer, seq_len: int
) -> Scored:
    micro_batch_tokens = max(seq_len, USUAL_SEQ_LEN)
    return Scored(
        split,
        seq_len,
        sum(part.tokens for part in chosen),
        lambda: (batch for part in chosen for batch in part.batches(micro_batch_tokens)),
        tokenizer,
        True,
    )


def _of_tokens(splits: TokenSplits, wanted: Wanted, saved: SavedModel) -> Scored:
    for name in PreferenceFieldSettings.declarations():
        if name not in ReadSettings.declarations() and wanted.resolved.is_given(name):
            log.warning("%s is ignored: %s is scored as plain text.", flag(name), wanted.shown)
    split, pieces = splits.choose()
    if not (pieces := [tokens for tokens in pieces if len(tokens) > 1]):
        raise InputError(f"The {split} split of {wanted.shown} has too few tokens to score.")
    usual = min(_LONGEST_USUAL_WINDOW, context_length(saved.source.config))
    seq_len = sequence_length(saved.source, wanted.settings.seq_len, usual)
    most = min(_MOST_MICRO_BATCH_TOKENS, _MICRO_BATCH_LOGITS // saved.vocab_size)
    return Scored(
        split,
        seq_len,
        sum(len(tokens) - 1 for tokens in pieces),
        lambda: (batch for tokens in pieces for batch in Windows(tokens, seq_len).whole(most)),
        splits.tokenizer,
    )
