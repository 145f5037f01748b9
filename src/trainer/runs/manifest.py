"""run.json: what a run is, and how far it has come."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainer.settings.errors import InputError

FORMAT = 1
Status = Literal["running", "stopped", "finished", "failed"]


class DamageError(Exception):
    """Something that a run wrote is missing, cut short or changed."""


@dataclass
class Manifest:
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

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, content: dict[str, Any], source: Path) -> "Manifest":
        require_known_format(content, FORMAT, source)
        try:
            manifest = cls(**{each.name: content[each.name] for each in dataclasses.fields(cls)})
        except KeyError as error:
            raise DamageError(f"{source.name} lacks {error}") from None
        parts = (manifest.settings, manifest.inputs, manifest.environment)
        if not all(isinstance(part, dict) for part in parts):
            raise DamageError(f"{source.name} is not a run's manifest")
        return manifest


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamageError(f"{path.name} is missing") from None
    except (ValueError, RecursionError):
        raise DamageError(f"{path.name} is not valid JSON") from None
    if not isinstance(content, dict):
        raise DamageError(f"{path.name} is not a JSON object")
    return content


def require_known_format(content: dict[str, Any], newest: int, source: Path) -> None:
    found = content.get("format")
    if not isinstance(found, int):
        raise DamageError(f"{source.name} has no format number")
    if found > newest:
        raise InputError(
            f"{source} has format {found}, and this version of trainer reads up to {newest}.",
            "Use the version that wrote it, or a newer one.",
        )
