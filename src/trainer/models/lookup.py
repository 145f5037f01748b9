"""Finding the model that a name refers to: a folder, a run, a checkpoint or a name on the hub."""

import logging
from pathlib import Path

from trainer.errors import InputError, TrainerError
from trainer.models import hub
from trainer.models.source import ADAPTER_FILES, ModelSource
from trainer.runs.checkpoints import MARKER, WEIGHTS
from trainer.runs.folder import MANIFEST, RunFolder, find_checkpoint, holds_model
from trainer.runs.manifest import Manifest
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved
from trainer.settings.urls import is_url

log = logging.getLogger(__name__)


def find_model(
    name: str, revision: str | None = None, *, trust_remote_code: bool = False
) -> ModelSource:
    path = fetch_saved(name, Need.RESULT)
    if path.is_dir():
        return ModelSource(*_local_model(path), None, trust_remote_code).hash_small_files()
    # "runs/typo" looks like a name on the hub, but is far more likely a mistyped path.
    is_among_runs = "/" in name and any(path.parent.glob(f"*/{MANIFEST}"))
    if path.exists() or is_among_runs or not hub.is_hub_name(name):
        raise InputError(
            f"{name} is not a folder.", "Give a run, a model folder or a name on the hub."
        )
    code = ["*.py"] if trust_remote_code else []
    folder = hub.download(name, revision, hub.SMALL_FILES + code)
    found = ModelSource(folder, None, name, trust_remote_code)
    if found.is_adapter and found.has("config.json") and not found.has(*ADAPTER_FILES):
        hub.download_files(name, found.revision, [WEIGHTS])  # if it has these, it is a whole model
    return found.hash_small_files()


def find_base(adapter: ModelSource, name: str | None, revision: str | None) -> ModelSource:
    """Find an adapter's base model: the one that it names, unless another `name` is given."""
    if name is None:
        base = _named_base(adapter, revision)
    else:
        base = find_model(name, revision, trust_remote_code=adapter.trust_remote_code)
    if "quantization_config" in base.raw_config:
        raise InputError(
            f"{adapter.name} is an adapter for {base.name}, which is quantised.",
            "Give the model that it was made from with --base-model.",
        )
    return base


def _named_base(adapter: ModelSource, revision: str | None) -> ModelSource:
    config, remedy = adapter.adapter_config, "Say where that is with --base-model."
    name = config.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise InputError(f"{adapter.name} is an adapter that does not name its base model.", remedy)
    if not (hub.is_hub_name(name) or is_url(name) or Path(name).is_dir()):
        raise InputError(
            f"{adapter.name} is an adapter for the model {name}, which is not here.", remedy
        )
    if config.get("revision") != "unsloth":  # which Unsloth has written there as its mark
        revision = revision or config.get("revision")
    try:
        return find_model(name, revision, trust_remote_code=adapter.trust_remote_code)
    except TrainerError as error:
        remedy = f"That is the base of {adapter.name}. If it is elsewhere, give --base-model."
        error.args = (f"{error}\n{remedy}",)
        raise


def _local_model(path: Path) -> tuple[Path, Manifest | None]:
    """The folder of the model that `path` refers to, and its run's manifest if there is one.

    That is a model folder or checkpoint itself, or a run's result, or else its newest checkpoint.
    """
    run = RunFolder(path)
    if holds_model(path) and not (path / MARKER).exists():
        place = path.resolve()
        place = place.parent if place.parent.name == run.segments.folder.name else place
        is_in_run = place.name in (run.model.name, run.best.name, run.segments.folder.name)
        return path, RunFolder(place.parent).read_manifest() if is_in_run else None
    if holds_model(run.model):
        return run.model, run.read_manifest()
    if not (run.occupied_names() or (path / MARKER).exists()):
        raise InputError(f"{path} holds no model: it has neither config.json nor run.json.")
    checkpoint = find_checkpoint(path)
    if checkpoint.path != path:
        log.info("The run has not finished: using %s.", checkpoint.path)
    return checkpoint.path, checkpoint.manifest
