"""What each object of a stored run is, by its name."""

import re

from trainer.runs import kept
from trainer.runs.checkpoints import MARKER
from trainer.runs.folder import ADAPTER_CONFIG, CUSTOM_CONFIG, MANIFEST, SENT
from trainer.runs.lock import NAME as LOCK
from trainer.runs.results import BEST_RECORD, MODEL, SEGMENT_RECORD

BEST, CHECKPOINTS, SEGMENTS = "best", "checkpoints", "segments"
# While a folder is replaced, this holds what a kill in between would leave out of it.
NEXT = ".next"
BEGUN = f"{NEXT}/begun"  # stands in for run.json, until a first upload has got as far as that
TRACKERS = ("tensorboard", "wandb", "mlflow")
BOOKMARKS = tuple(f"{tracker}/{SENT}" for tracker in TRACKERS)
EVENTS = "events.jsonl"
RECORDS = (MANIFEST, EVENTS, "metrics.jsonl", ".readings.jsonl", "report.html")

_WHOLE = re.compile(rf"({CHECKPOINTS}/step-\d{{8,}}|{SEGMENTS}/\d+|{BEST}|{MODEL})/")
_MARKERS = {
    CHECKPOINTS: (MARKER,),
    SEGMENTS: (SEGMENT_RECORD,),
    BEST: (BEST_RECORD,),
    MODEL: ("config.json", ADAPTER_CONFIG, CUSTOM_CONFIG),
}


def folder_of(name: str) -> str | None:
    """The checkpoint or model that the object belongs to. Such a folder counts only as a whole."""
    return found[1] if (found := _WHOLE.match(name)) else None


def is_marker(name: str) -> bool:
    """Whether this is the object that makes its folder count, and so is written last."""
    folder = folder_of(name)
    return folder is not None and name[len(folder) + 1 :] in _MARKERS[name.partition("/")[0]]


def is_export(name: str) -> bool:
    return "/" not in name and name.endswith(".gguf") and not name.startswith(".")


def is_of_run(name: str) -> bool:
    """Whether a run writes this name. Its URL may also hold other runs, data or notes."""
    top, slash, _ = name.partition("/")
    if slash:
        return folder_of(name) is not None or top in (kept.FOLDER, NEXT, *TRACKERS)
    return name in (*RECORDS, ".reference.jsonl", LOCK) or is_export(name)


def is_large(name: str) -> bool:
    """Whether a run can do without this file in a folder that it will only count and delete."""
    return name.endswith((".safetensors", "/tokenizer.json"))


def step_of(checkpoint: str) -> int:
    return int(checkpoint.rpartition("-")[2])
