"""Local copies of what a URL names, for the commands and inputs that only read it."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trainer.runs.checkpoints import is_of_optimizer
from trainer.runs.folder import MANIFEST, RunFolder
from trainer.runs.lock import NAME as LOCK
from trainer.runs.stored import layout
from trainer.runs.stored.download import Download, Need
from trainer.settings.urls import is_url, joined, key_below
from trainer.storage.objects import lease, places
from trainer.storage.objects.copies import copies_of_input, fetch, while_unchanged
from trainer.storage.objects.store import PATIENCE, Store, Version, retrying

# The ends of a URL that name a part of a run, if there is a run before them.
_PART = re.compile(
    rf"/({layout.CHECKPOINTS}(?:/step-\d+)?|{layout.SEGMENTS}/\d+|best|model|{re.escape(MANIFEST)})$"
)
# Weights in other formats, which published models often have beside their safetensors.
_NEVER_READ = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".tflite")


def fetch_run(url: str, need: Need, part: str | None = None, tree: str = places.INPUTS) -> Path:
    """Download what is needed of a run. Where there is none, the folder is empty or absent."""
    with copies_of_input(url, tree) as copies:
        while_unchanged(lambda: Download(copies).run(need, part), url)
        return copies.folder


def records_of(place: str, need: Need = Need.RECORDS) -> Path:
    """A folder with the manifest and the logs of the run at a path or a URL, if there is one."""
    return fetch_run(place, need, tree=places.RECORDS) if is_url(place) else Path(place)


def fetch_saved(place: str, need: Need) -> Path:
    """A local path for a run, a part of one, or a model folder. A URL is downloaded."""
    if not is_url(place):
        return Path(place)
    if run := run_around(place):
        part = key_below(place, run)
        is_whole = part and layout.folder_of(f"{part}/")
        need = Need.CHECKPOINT if part == layout.CHECKPOINTS else need
        fetch_run(run, Need.RECORDS if is_whole else need, part)
        return places.local_copy(place)
    return fetch(place, _of_model)


def fetch_weights(checkpoint: str) -> Path:
    """Download a checkpoint without its optimizer's state, which opens as a model."""
    return fetch(
        checkpoint,
        lambda listed: {name: own for name, own in listed.items() if not is_of_optimizer(name)},
    )


def fetch_tokenizer(place: str) -> Path:
    """A local path for a tokenizer's file or folder, or a run. Of a URL, no weights come."""

    def choose(listed: Mapping[str, Version]) -> dict[str, Version]:
        return {
            name: version
            for name, version in listed.items()
            if "/" not in name.removeprefix("model/")
            and not name.endswith((".safetensors", *_NEVER_READ))
        }

    return fetch(place, choose) if is_url(place) else Path(place)


def fetch_data(place: str) -> str:
    """A local path for a source of data. A URL is downloaded."""
    return str(fetch(place, _of_data)) if is_url(place) else place


def run_around(url: str) -> str | None:
    """The URL of the run that this one is, or is a part of."""
    url = url.rstrip("/")
    scheme, _, rest = url.partition("://")
    for run in dict.fromkeys([url, f"{scheme}://{_PART.sub('', rest)}"]):
        store = Store(run)
        if any(retrying(partial(store.stat, name), PATIENCE) for name in (MANIFEST, LOCK)):
            return run
    return None


def stored_runs_below(url: str, depth: int) -> list[str]:
    """The URLs of the runs in up to that many levels of folders."""
    names = retrying(Store(url).list, PATIENCE)
    folders = (name.removesuffix(f"/{MANIFEST}") for name in names if name.endswith(f"/{MANIFEST}"))
    visible = (name for name in folders if "/." not in f"/{name}" and name.count("/") < depth)
    return [joined(url, name) for name in sorted(visible)]


def is_held(folder: RunFolder) -> bool | None:
    """Whether a run holds the folder's lock, or the lease of the stored run that it copies."""
    if is_url(url := places.as_urls(str(folder.path))):
        return retrying(partial(lease.is_live, Store(url)), PATIENCE)
    return folder.lock.is_live()


def _of_model(listed: Mapping[str, Version]) -> dict[str, Version]:
    has_safetensors = any(name.endswith(".safetensors") for name in listed)
    return {
        name: version
        for name, version in listed.items()
        if ("/" not in name or name.endswith((".jinja", ".py")))
        and not (has_safetensors and name.endswith(_NEVER_READ))
    }


def _of_data(listed: Mapping[str, Version]) -> dict[str, Version]:
    """All that is not hidden, nor in a run that is kept inside the data's folder."""
    signs = (f"/{LOCK}", f"/{lease.NAME}")
    runs = tuple(f"{name.rpartition('/')[0]}/" for name in listed if name.endswith(signs))
    return {
        name: version
        for name, version in listed.items()
        if "/." not in f"/{name}" and not name.startswith(runs)
    }
