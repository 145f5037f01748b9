"""Results as ordinary transformers folders."""

from pathlib import Path
from typing import TYPE_CHECKING

from trainer.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_model(folder: Path, model: "PreTrainedModel", tokenizer: Tokenizer | None) -> None:
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save(folder)


def save_description(folder: Path, model: "PreTrainedModel", tokenizer: Tokenizer | None) -> None:
    """All but the weights. With it, a checkpoint opens as a model too."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if tokenizer:
        tokenizer.save(folder)
