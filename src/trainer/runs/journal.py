"""The JSON-lines logs of a run: metrics.jsonl and events.jsonl."""

import json
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainer.host import files


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def sync(self) -> None:
        if self.path.exists():
            files.sync(self.path)

    def keep_only(self, is_wanted: Callable[[dict[str, Any]], bool]) -> None:
        """Drop the other lines, and any line that a kill or a full disk tore."""
        if not self.path.exists():
            return
        partial = files.partial_path(self.path)
        with self.path.open("rb") as lines, partial.open("wb") as kept:
            for line in lines:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if isinstance(record, dict) and is_wanted(record):
                    kept.write(line.rstrip() + b"\n")
            kept.flush()
            os.fsync(kept.fileno())
        partial.replace(self.path)
