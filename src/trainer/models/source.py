"""A saved model: its config, weights and hashes, read from its folder on demand."""

import copy
import json
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError
from trainer.models import hub
from trainer.models.side_files import settings_sha256, side_files
from trainer.progress import Display
from trainer.runs.checkpoints import (
    ADAPTER_WEIGHTS,
    PICKLED_ADAPTER_WEIGHTS,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from trainer.runs.folder import ADAPTER_CONFIG, CUSTOM_CONFIG
from trainer.runs.manifest import Manifest
from trainer.runs.results import RecordedWeights, joined_sha256
from trainer.storage.files import sha256_json
from trainer.storage.hashes import FileCache
from trainer.storage.json_files import DamageError, read_json
from trainer.storage.objects.places import as_urls
from trainer.storage.unchanged import HashedFile
from trainer.storage.volumes import lasting_cache

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

ADAPTER_FILES = (ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS)
GENERATION_CONFIG = "generation_config.json"
_USUAL_CONTEXT = 2048

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model's folder, from which its config and weights are read on demand.

    For a hub model, only the small files are fetched until its weights are asked for.
    """

    path: Path
    manifest: Manifest | None = None  # of the run that it came from, if that is available
    hub_name: str | None = None
    trust_remote_code: bool = False
    # Whether it opens with its vision and audio towers, even if it has a class for text alone.
    with_towers: bool = field(default=False, kw_only=True)
    # The adapter that --model named, if this is its base. Training starts from the two together.
    adapter: "ModelSource | None" = field(default=None, kw_only=True)
    # The files that have been hashed so far, and must hold the same when they are read.
    hashed: dict[Path, HashedFile] = field(default_factory=dict, kw_only=True, compare=False)

    @property
    def name(self) -> str:
        return self.hub_name or as_urls(str(self.path))

    @property
    def revision(self) -> str | None:
        return self.path.name if self.hub_name else None

    @property
    def given(self) -> "ModelSource":
        """What --model named: this model, or an adapter on it."""
        return self.adapter or self

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The content of config.json, read without the slow import of transformers."""
        if self.is_adapter:
            raise InputError(
                f"{self.name} is a LoRA adapter, not a whole model.",
                "Make it one: trainer export RUN --format hf --merge --out FOLDER",
            )
        if self.is_custom:
            raise InputError(
                f"{self.name} is a model of your own, whose code runs only if you name it now.",
                "continual, instruct, sample and eval take --model-factory. "
                f"It was trained with {self.custom_config.get('factory')!r}.",
            )
        return self._read("config.json")

    @cached_property
    def raw_generation_config(self) -> dict[str, Any]:
        return self._read(GENERATION_CONFIG) if (self.path / GENERATION_CONFIG).is_file() else {}

    @property
    def end_ids(self) -> list[int]:
        """The ids of the tokens at which the model stops generating."""
        ends = self.raw_generation_config.get("eos_token_id", self.raw_config.get("eos_token_id"))
        return [end for end in (ends if isinstance(ends, list) else [ends]) if type(end) is int]

    @property
    def is_custom(self) -> bool:
        return (self.path / CUSTOM_CONFIG).is_file()

    @cached_property
    def custom_config(self) -> dict[str, Any]:
        return self._read(CUSTOM_CONFIG)

    @property
    def is_adapter(self) -> bool:
        """Whether it is an adapter, beside which some programs leave the base's config.json."""
        is_whole = self.has("config.json") and self.has(WEIGHTS, WEIGHTS_INDEX)
        return self.has(ADAPTER_CONFIG) and not is_whole

    def has(self, *names: str) -> bool:
        """Whether its folder has any of these files."""
        return any((self.path / name).is_file() for name in names)

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        return self._read(ADAPTER_CONFIG)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return read_json(self.path / name)
        except DamageError as damage:
            raise InputError(f"{self.name} is not a whole model: {damage}.") from None

    @cached_property
    def meta_model(self) -> "PreTrainedModel":
        """The model on the meta device, with no storage. It is shared, so do not change it."""
        return empty_model(self.config, self)

    @cached_property
    def as_named(self) -> "ModelSource":
        """This model in the class that its config names, which may hold more than text needs."""
        from transformers.models.auto import modeling_auto as auto

        kind = self.config.model_type
        named = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
        is_named = named in (self.config.architectures or ())
        is_other = is_named and named != type(self.meta_model).__name__
        return replace(self, with_towers=True) if is_other else self

    @property
    def auto_class(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        return AutoModelForImageTextToText if self.with_towers else AutoModelForCausalLM

    @cached_property
    def config(self) -> "PretrainedConfig":
        from transformers import AutoConfig

        if "quantization_config" in self.raw_config:
            raise InputError(f"{self.name} is quantised.", "Give the model that it was made from.")
        with hub.loading(f"the model {self.name}"):
            config: PretrainedConfig = AutoConfig.from_pretrained(
                self.path, trust_remote_code=self.trust_remote_code
            )
        return config

    def weight_files(self) -> list[Path]:
        """The paths of the safetensors files, downloaded first if the model is on the hub.

        Refuses a run's result that no longer has its recorded hash.
        """
        return self._weight_files

    @cached_property
    def _weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if self.is_adapter:
            names = [self._adapter_file()]
        elif self.has(WEIGHTS_INDEX) and not self.has(WEIGHTS):
            with hub.loading(f"the model {self.name}"):
                names = sorted(
                    set(json.loads((self.path / WEIGHTS_INDEX).read_bytes())["weight_map"].values())
                )
        if self.hub_name and not all((self.path / name).is_file() for name in names):
            log.info("Downloading the weights of %s.", self.hub_name)
            hub.download_files(self.hub_name, self.revision, names)
        for name in names:
            if not (self.path / name).is_file():
                raise InputError(
                    f"{self.name} has no {name}.",
                    "Only safetensors weights are read; save_pretrained writes them.",
                )
        paths = [self.path / name for name in names]
        while recorded := RecordedWeights.of(self.path, self.manifest):
            if joined_sha256(self._hashes(paths, lasting_cache(), Display())) == recorded.sha256:
                break
            if recorded == RecordedWeights.of(self.path, self.manifest):
                raise recorded.error(self.path)
            self.hashed.clear()  # a live run has just replaced its best/
        return paths

    def _adapter_file(self) -> str:
        """The name of an adapter's weights file, which is downloaded if it is on the hub."""
        for name in ADAPTER_FILES:
            if self.hub_name and not self.has(*ADAPTER_FILES):
                hub.download_files(self.hub_name, self.revision, [name])
        return next(filter(self.has, ADAPTER_FILES), ADAPTER_WEIGHTS)

    def sha256(self, cache: Path | None, display: Display) -> str:
        """The hash of the config and the weights."""
        paths = [
            self.path / (ADAPTER_CONFIG if self.is_adapter else "config.json"),
            *self.weight_files(),
        ]
        return sha256_json(self._hashes(paths, cache, display))

    @cached_property
    def side_hashes(self) -> dict[str, str]:
        """The hashes of the other files that a result depends on, by name."""
        paths = side_files(self.path, with_code=self.trust_remote_code)
        return {
            str(path.relative_to(self.path)): settings_sha256(path) or sha256
            for path, sha256 in zip(paths, self._hashes(paths, None, Display()), strict=True)
        }

    def hash_small_files(self) -> "ModelSource":
        """Hash all but the weights now, before anything has read them."""
        described = [self.path / name for name in ("config.json", WEIGHTS_INDEX, ADAPTER_CONFIG)]
        self._hashes([*filter(Path.is_file, described)], None, Display())
        _ = self.side_hashes
        return self

    def _hashes(self, paths: list[Path], cache: Path | None, display: Display) -> list[str]:
        """The hash of each file, as it was when this was first asked."""
        if new := [path for path in paths if path not in self.hashed]:
            size = sum(path.stat().st_size for path in new)
            with display.working("Checking the model", size) as advance:
                for path in new:
                    self.hashed[path] = (
                        FileCache(cache).hashed(path, advance) if cache else HashedFile.of(path)
                    )
        return [self.hashed[path].sha256 for path in paths]

    def load(self, device: str = "cpu", *, may_map: bool = True) -> "PreTrainedModel":
        """Load the model in float32, whatever type it was stored in.

        Lower-precision weights would round away small updates. Unless it `may_map` its files while
        it loads, it takes more memory meanwhile, and survives one being cut short.
        """
        import torch

        from trainer.models.unmap import copy_mapped_tensors

        self.weight_files()
        with hub.loading(f"the model {self.name}"):
            loaded: Any = self.auto_class.from_pretrained(
                self.path,
                config=self.config,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **({} if may_map else {"disable_mmap": True}),
            )
        # transformers fills missing weights at random, and only warns.
        model: PreTrainedModel = loaded[0]
        if missing := sorted(loaded[1]["missing_keys"]):
            are_buffers = self.manifest and dict(model.named_buffers()).keys() >= {*missing}
            raise InputError(
                f"{self.name} lacks {len(missing)} weights, such as {missing[0]}.",
                "`trainer export --format hf` writes a copy that has them." if are_buffers else "",
            )
        torch.nn.Module.to(model, device)
        copy_mapped_tensors(model)
        return model


def context_length(config: "PretrainedConfig") -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or _USUAL_CONTEXT)


def empty_model(config: "PretrainedConfig", source: ModelSource) -> "PreTrainedModel":
    """A model on the meta device, with no storage behind its weights."""
    import torch

    with hub.loading(f"the model {source.name}"), torch.device("meta"):
        model: PreTrainedModel = source.auto_class.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=source.trust_remote_code
        )
    return model
