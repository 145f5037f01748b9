"""Saves results as PEFT adapter folders."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from trainer.data.tokens.tokenizer import Tokenizer
from trainer.export.folder import ModelFolder
from trainer.models.adapters import token_rows
from trainer.models.adapters.base_identity import base_identity
from trainer.models.adapters.lora import Lora, LoraLinear, has_experts
from trainer.models.adapters.naming import Naming
from trainer.models.adapters.saved import KEY_PREFIX
from trainer.models.adapters.variants import Outline
from trainer.models.source import ModelSource
from trainer.runs.checkpoints import ADAPTER_WEIGHTS
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.storage.files import write_json
from trainer.storage.objects.places import as_urls


class AdapterFolder(ModelFolder):
    weights_file = ADAPTER_WEIGHTS
    key_prefix = KEY_PREFIX

    def __init__(self, tokenizer: Tokenizer | None, base: ModelSource, lora: Lora) -> None:
        super().__init__(tokenizer)
        self._base = base
        self._lora = lora
        # Other programs open the base in the class that its config names.
        self._naming = Naming(base.as_named.meta_model)

    def use_text_names(self) -> None:
        """Name the keys after the text-only class, as the first release did."""
        self._naming = Naming(self._base.meta_model)

    def keys(self, names: Iterable[str]) -> Mapping[str, str]:
        return {self.current_key(name): name for name in names}

    def current_key(self, saved: str) -> str:
        return KEY_PREFIX + self._naming.of(saved.removeprefix(KEY_PREFIX))

    def save_result(self, folder: Path, model: PreTrainedModel) -> None:
        self.save_trained(folder, model)

    def _save_config(self, folder: Path, model: PreTrainedModel) -> None:
        """Write adapter_config.json.

        It has only keys that PEFT has long had, since PEFT warns of any that it does not know.
        """
        modules = dict(model.named_modules())
        adapted = {name: layer for name, layer in modules.items() if isinstance(layer, LoraLinear)}
        # PEFT would take a kind such as down_proj to mean the experts too.
        targets = self._naming.target_modules(adapted, by_kind=not has_experts(model))
        config = {
            "peft_type": "LORA",
            **_naming_base(self._base),
            "r": self._lora.rank,
            "lora_alpha": self._lora.alpha,
            "lora_dropout": self._lora.dropout,
            "use_rslora": self._lora.rslora,
            "target_modules": targets,
            "fan_in_fan_out": any(layer.is_transposed for layer in adapted.values()),
            "bias": "none",
            "inference_mode": True,
            **token_rows.peft_config(model),
        }
        write_json(folder / ADAPTER_CONFIG, config)


class PeftFolder(ModelFolder):
    """The folder of an adapter that peft runs, with the tensors and keys that peft would save."""

    weights_file = ADAPTER_WEIGHTS
    key_prefix = KEY_PREFIX

    def __init__(
        self, tokenizer: Tokenizer | None, base: ModelSource, outline: Outline, rows: Iterable[str]
    ) -> None:
        """`rows` names the parameters of trained token rows, which are ours and not peft's."""
        super().__init__(tokenizer)
        self._base = base
        self._outline = outline
        self._names = outline.names | {KEY_PREFIX + name: name for name in rows}

    def save_result(self, folder: Path, model: PreTrainedModel) -> None:
        self.save_trained(folder, model)

    def trained(self, model: PreTrainedModel) -> Mapping[str, Tensor]:
        """All that the adapter holds, which may include buffers and frozen embeddings."""
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        return {key: tensors[name] for key, name in self._names.items()}

    def keys(self, names: Iterable[str]) -> Mapping[str, str]:
        return self._names

    def _save_config(self, folder: Path, model: PreTrainedModel) -> None:
        config = self._outline.config | token_rows.peft_config(model)
        config |= _naming_base(self._base) | {"inference_mode": True}
        write_json(folder / ADAPTER_CONFIG, config)


def _naming_base(base: ModelSource) -> dict[str, Any]:
    """The keys of adapter_config.json that say which model it is for, and in which class."""
    named = type(base.as_named.meta_model)
    # Given a task, PEFT's auto classes would open the text-only class, where no key fits.
    by_class = {"base_model_class": named.__name__, "parent_library": named.__module__}
    has_towers = base.as_named.with_towers
    return {
        "task_type": None if has_towers else "CAUSAL_LM",
        "auto_mapping": by_class | base_identity(base),
        "base_model_name_or_path": base.hub_name or as_urls(str(base.path.absolute())),
        "revision": base.revision,
    }
