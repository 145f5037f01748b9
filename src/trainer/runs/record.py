"""A recorded run, for `reproduce` and `diff`: its manifest and metrics, wherever they were put."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainer.errors import InputError
from trainer.runs.folder import MANIFEST, RunFolder
from trainer.runs.manifest import Manifest
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved
from trainer.storage.json_files import DamageError, read_json
from trainer.units import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    folder: RunFolder
    manifest: Manifest

    @classmethod
    def open(cls, name: str, need: Need = Need.RECORDS) -> "Record":
        """Open a run folder, or a run.json under any name with its metrics.jsonl beside it.

        A damaged run.json is an error here: a checkpoint's copy is older, and would verify less.
        """
        path = fetch_saved(name, need)
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Give a run folder, or its run.json.")
        folder = RunFolder(path if path.is_dir() else path.parent)
        file = path / MANIFEST if path.is_dir() else path
        try:
            manifest = Manifest.from_json(read_json(file), file)
        except DamageError as damage:
            below = min(path.glob(f"*/{MANIFEST}"), default=None)
            example = f", such as {below.parent}" if below else ""
            raise InputError(
                f"{path} is not a run: {damage}.", f"Give a run folder{example}, or its run.json."
            ) from None
        if unread := folder.metrics.count_lines() - sum(1 for _ in folder.logged_steps()):
            log.warning(
                "Skipping %s of %s: not a step as trainer writes it.",
                counted(unread, "line"),
                folder.metrics.path,
            )
        return cls(folder, manifest)

    def metrics(self) -> Iterator[dict[str, Any]]:
        return self.folder.logged_steps()

    @property
    def weights_sha256(self) -> str | None:
        result = self.manifest.result if self.manifest.status == "finished" else None
        return result["weights_sha256"] if result else None
