"""What `trainer sample`, `eval` and `export` share: a model with its tokenizer."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.data.records.tokenizers import with_default_system, with_instruct_format
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.data.tokens.vocabulary import fixed_tokenizer, is_learnt, missing_tokenizer_error
from trainer.errors import InputError
from trainer.host.limits import usable_cores
from trainer.models.adapters.base_identity import require_own_base
from trainer.models.lookup import find_base, find_model
from trainer.pipelines.registry import PIPELINES
from trainer.pipelines.weights.base_model import vocab_size_of, with_factory
from trainer.pipelines.weights.reference_model import find_reference
from trainer.progress import Display
from trainer.settings.tools import InferenceSettings, SavedModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from trainer.objectives.fast_paths import FastPaths

log = logging.getLogger(__name__)


class SavedModel:
    def __init__(
        self, name: str, settings: SavedModelSettings, *, seed: int = 0, seq_len: int | None = None
    ) -> None:
        """Find the model, and load no weights. `seed` and `seq_len` are for --model-factory."""
        self._settings = settings
        self._found = found = find_model(
            name, settings.revision, trust_remote_code=settings.trust_remote_code
        )
        self.name, self.run = found.name, found.manifest
        self.adapter = found if found.is_adapter else None
        if settings.base_model and not self.adapter:
            raise InputError(f"--base-model is for an adapter, and {name} is a whole model.")
        base = find_base(found, settings.base_model, None) if self.adapter else found
        self.source = with_factory(base, settings, None, seed=seed, seq_len=seq_len)
        pipeline = PIPELINES.get(self.run.pipeline) if self.run else None
        # Such a model was last trained with no chat template.
        self.is_of_plain_text = pipeline is not None and not pipeline.trains_on_records
        # Whether its texts began with the tokenizer's BOS, if that adds one.
        self.has_bos = not self.is_of_plain_text or bool(self.run and self.run.inputs.get("bos"))
        self.is_from_scratch = pipeline is not None and not pipeline.starts_from_a_model

    @cached_property
    def vocab_size(self) -> int:
        source = replace(self.source, adapter=self.adapter) if self.adapter else self.source
        return vocab_size_of(source)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        own = Tokenizer.of_model(self._found)
        own = own or (Tokenizer.of_model(self.source) if self.adapter else None)
        if own and self._settings.tokenizer:
            log.warning("%s has a tokenizer of its own, so --tokenizer is not used.", self.name)
        if own or not self._settings.tokenizer:
            return own
        if is_learnt(self._settings.tokenizer):
            raise missing_tokenizer_error(self.name)
        named = fixed_tokenizer(self._settings.tokenizer)
        if named.size > self.vocab_size:
            raise InputError(
                f"--tokenizer {self._settings.tokenizer} has more tokens than the model."
            )
        return named

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.name} has no tokenizer.",
                "Name the one that made its training tokens with --tokenizer.",
            )
        return self.tokenizer

    def tokenizer_for_records(self, system: str | None) -> Tokenizer:
        """The tokenizer with an end token and a chat template: its own, or that of `instruct`."""
        tokenizer = self.require_tokenizer().with_end_and_pad()
        tokenizer = tokenizer if tokenizer.chat_templates else with_instruct_format(tokenizer)
        if (tokenizer.end_id or 0) >= self.vocab_size:
            raise InputError(f"{self.source.name} has no end token, so it cannot score answers.")
        return with_default_system(tokenizer, "") if system == "" else tokenizer

    def to_compare(self, name: str) -> "SavedModel":
        """Another model. `base` is the one that this was trained from."""
        revision = None
        if name == "base" and self.adapter and not (self.run and "adapter" in self.run.inputs):
            name, revision = self.source.name, self.source.revision
        elif name == "base":
            if not (self.run and self.run.settings.get("model")):
                raise InputError(
                    f"--compare base: {self.name} does not say what model it began from.",
                    "Give --compare a run, a folder or a name on the hub.",
                )
            name, revision = (
                find_reference(self.run, "--compare"),
                self.run.settings.get("revision"),
            )
        settings = replace(self._settings, revision=revision, base_model=None, tokenizer=None)
        return SavedModel(name, settings)

    def load(
        self, settings: InferenceSettings, longest_row: int, cache: Path, display: Display
    ) -> tuple["PreTrainedModel", "FastPaths | None"]:
        import torch

        from trainer.host.devices import take_device
        from trainer.tools.loading import open_model

        if self.adapter:
            require_own_base(self.adapter, self.source, cache, display)
        torch.set_num_threads(settings.threads or usable_cores())
        device = take_device(settings.device)
        return open_model(self.source, self.adapter, settings, device, longest_row)
