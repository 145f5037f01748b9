"""run.json: what a run is, and how far it has come."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.runs.schemas import Status, find_problem, manifest_problem
from trainer.settings import versions
from trainer.storage.files import sha256_json
from trainer.storage.json_files import DamageError, read_json

FORMAT = 1
# Where the data is. run.json has these beside `inputs`, which are equal wherever equal files lie.
_PLACES = ("sources", "val_sources")
MODEL_LOCATION = "model_location"  # among the inputs of a run that needs its first model again
# Inputs that describe the data and how it was divided. The other inputs hash its content.
DESCRIPTIONS = ("stream", *_PLACES, MODEL_LOCATION)
RECORD_LIMIT = "limit"  # the key in `summary` that says if --max-examples left records out
# Inputs that a run of an earlier version lacks. Each is a hash, or hashes by the names of files.
SIDE_INPUTS = ("chat_template", "model_files", "tokenizer_files")


@dataclass
class Manifest:
    """The content of run.json. Each field is a key of that file."""

    pipeline: str
    settings: dict[str, Any]
    inputs: dict[str, Any]
    environment: dict[str, Any]
    run_id: str = ""
    status: Status = "running"
    step: int = 0
    checkpoint_step: int | None = None  # of the newest save, so that its loss is noticed
    # How the steps were computed: an entry for the start and for each change, with `from_step`.
    arithmetic: list[dict[str, Any]] = field(default_factory=list)
    # An entry for each --resume PATH that was applied, oldest first.
    origins: list[dict[str, Any]] = field(default_factory=list)
    result: dict[str, Any] | None = None
    recipe_checks: dict[str, str] = field(default_factory=dict)
    steps: int | None = None  # in all
    epochs_offset: float = 0.0  # the epochs read, less those that `step` and `settings` suggest
    summary: dict[str, str] = field(default_factory=dict)  # of the model, the data and the plan
    card: dict[str, Any] | None = None  # what the model card needs of the inputs

    @property
    def has_grown(self) -> bool:
        """Whether data was appended to its stream after it began."""
        stream = self.inputs.get("stream", {})
        return len(stream.get("rounds") or stream.get("parts", ())) > 1

    @property
    def has_rewards(self) -> bool:
        """Whether it trains on rewards. Its `val_loss` is then the negative of their mean."""
        return "reward" in self.inputs

    @property
    def has_stopped_early(self) -> bool:
        return bool(self.result and self.result.get("stopped_early"))

    @property
    def model_step(self) -> int:
        """The step whose weights are the result: the last, or with --patience the best."""
        best = self.result and self.settings.get("patience") and self.result.get("best_step")
        return best or self.step

    @property
    def hashed_inputs(self) -> dict[str, Any]:
        apart = (*DESCRIPTIONS, *SIDE_INPUTS)
        hashes = {name: value for name, value in self.inputs.items() if name not in apart}
        return hashes | side_hashes(self.inputs, SIDE_INPUTS)

    def as_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"format": FORMAT, **vars(self), "inputs": dict(self.inputs)}
        places = {key: content["inputs"].pop(key) for key in _PLACES if key in self.inputs}
        return content | places

    @classmethod
    def from_json(cls, content: dict[str, Any], source: Path) -> "Manifest":
        require_known_format(content, FORMAT, source)
        if isinstance(inputs := content.get("inputs"), dict):
            places = {key: content[key] for key in _PLACES if key in content}
            content = content | {"inputs": inputs | places}
        if problem := manifest_problem(content):
            raise DamageError(f"{source.name} {problem}")
        names = content.keys() & {declared.name for declared in dataclasses.fields(cls)}
        content = _versioned(content) | {"origins": list(map(_versioned, content["origins"]))}
        return cls(**{name: content[name] for name in names})


def side_hashes(inputs: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    """Those of the `SIDE_INPUTS` as one hash for each name, such as model/tokenizer.json."""
    hashes: dict[str, str] = {}
    for key in keys:
        if isinstance(value := inputs.get(key), dict):
            hashes |= {f"{key.removesuffix('_files')}/{name}": own for name, own in value.items()}
        elif value:
            hashes[key] = value
    return hashes


def _versioned(run: dict[str, Any]) -> dict[str, Any]:
    """A manifest or an origin, with the version of its defaults even if it records none."""
    version = run["settings"].get(versions.NAME, versions.FIRST)
    return run | {"settings": run["settings"] | {versions.NAME: version}}


def recipe_checks(recipe: Mapping[str, Any]) -> dict[str, str]:
    """A short hash of each recipe setting, so that a replay can name one that was edited.

    The hashes prove nothing: the replay does.
    """
    # A tool that rewrites the file may turn 1.0 into 1.
    plain = {name: float(value) if type(value) is int else value for name, value in recipe.items()}
    return {name: sha256_json([name, value])[:8] for name, value in plain.items()}


def read_if_valid(path: Path, schema: type) -> dict[str, Any]:
    """Read a JSON object, or return an empty one if the file is missing or damaged."""
    with suppress(DamageError):
        if not find_problem(content := read_json(path), schema):
            return content
    return {}


def require_known_format(content: dict[str, Any], newest: int, source: Path) -> None:
    found = content.get("format")
    if not isinstance(found, int):
        raise DamageError(f"{source.name} has no format number")
    if found > newest:
        raise InputError(
            f"{source} has format {found}, and this version of trainer reads up to {newest}.",
            "Use the version that wrote it, or a newer one.",
        )
