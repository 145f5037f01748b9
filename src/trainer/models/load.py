"""Finding and opening the model that a path means."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.models import hub
from trainer.runs.checkpoints import MARKER
from trainer.runs.folder import RunFolder, find_checkpoint
from trainer.runs.manifest import DamageError, Manifest, read_json
from trainer.settings.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    manifest: Manifest | None  # of the run that it came from, if that is at hand


def find_model(path: Path) -> ModelFolder:
    """A model folder or checkpoint itself, or a run's result, or else its newest checkpoint."""
    run = RunFolder(path)
    if (path / "config.json").is_file() and not (path / MARKER).exists():
        is_in_run = path.resolve().name in (run.model.name, run.best.name)
        return ModelFolder(
            path, RunFolder(path.resolve().parent).read_manifest() if is_in_run else None
        )
    if (run.model / "config.json").is_file():
        return ModelFolder(run.model, run.read_manifest())
    if not path.is_dir():
        raise InputError(f"{path} is not a folder.", "Give a run, a checkpoint or a model folder.")
    checkpoint = find_checkpoint(path)
    if checkpoint.path != path:
        log.info("The run has not finished: using %s.", checkpoint.path)
    return ModelFolder(checkpoint.path, checkpoint.manifest)


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / "config.json")
    except DamageError as damage:
        raise InputError(f"{folder} is not a whole model: {damage}.") from None


def load_model(folder: Path, device: str) -> "PreTrainedModel":
    import torch
    from transformers import AutoModelForCausalLM

    with hub.loading(f"the model in {folder}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    # transformers fills missing weights at random, and only warns.
    if missing := sorted(loaded[1]["missing_keys"]):
        raise InputError(
            f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}."
        )
    torch.nn.Module.to(model, device)
    return model


def context_length(model: "PreTrainedModel") -> int:
    return int(getattr(model.config, "max_position_embeddings", None) or 2048)
