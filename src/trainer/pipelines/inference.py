"""What `trainer sample` and `trainer eval` share: a model with its tokenizer."""

from functools import cached_property
from typing import TYPE_CHECKING

from trainer.data.tokenizer import Tokenizer
from trainer.data.vocabulary import fixed_tokenizer
from trainer.host.limits import usable_cores
from trainer.models.source import find_model
from trainer.settings.errors import InputError
from trainer.settings.tools import InferenceSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class SavedModel:
    def __init__(self, name: str, settings: InferenceSettings) -> None:
        self._settings = settings
        self.source = find_model(
            name, settings.revision, trust_remote_code=settings.trust_remote_code
        )
        self.run = self.source.manifest
        # Such a model has seen neither a start token nor any chat template that its tokenizer has.
        self.is_of_plain_text = self.run is not None and self.run.pipeline == "gpt"

    @cached_property
    def vocab_size(self) -> int:
        return int(self.source.config.get_text_config().vocab_size)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        own = Tokenizer.of_model(self.source)
        if own or not self._settings.tokenizer:
            return own
        named = fixed_tokenizer(self._settings.tokenizer)
        if named.size > self.vocab_size:
            raise InputError(
                f"--tokenizer {self._settings.tokenizer} has more tokens than the model."
            )
        return named

    @property
    def val_fraction(self) -> float | None:
        """The share of its --data that the run held out."""
        if self.run is None:
            return None
        return 0 if self.run.settings["val_data"] else self.run.settings["val_fraction"]

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.source.name} has no tokenizer.",
                "Name the one that made its training tokens with --tokenizer.",
            )
        return self.tokenizer

    def load(self) -> "PreTrainedModel":
        import torch

        from trainer.host.devices import choose_device

        torch.set_num_threads(self._settings.threads or usable_cores())
        return self.source.load(choose_device(self._settings.device))
