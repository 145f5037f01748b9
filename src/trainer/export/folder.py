"""Results as ordinary transformers folders."""

from pathlib import Path
from typing import TYPE_CHECKING

from trainer.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_model(folder: Path, model: "PreTrainedModel", tokenizer: Tokenizer | None) -> None:
    from transformers import GenerationConfig

    # save_pretrained refuses generation settings that many published models have, such as a
    # temperature without sampling. They are written as they came instead.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    save_description(folder, model, tokenizer)


def save_description(folder: Path, model: "PreTrainedModel", tokenizer: Tokenizer | None) -> None:
    """All but the weights. With it, a checkpoint opens as a model too."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer:
        tokenizer.save(folder)
