"""A family of adapters: those that a data folder has files or entries for, and their runs."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.data.records.reader import Findings, RecordReader
from trainer.errors import InputError, first_line, suggest
from trainer.pipelines.lora import LoraSettings
from trainer.progress import Display
from trainer.runs.folder import RunFolder
from trainer.runs.stored.reading import fetch_data, records_of
from trainer.settings import values
from trainer.settings.catalogue import CatalogueEntry, read_catalogue
from trainer.settings.files import EXAMPLE_CATALOGUE, Entry
from trainer.settings.layers import Resolved
from trainer.settings.scoring import names_code
from trainer.settings.sources import paths_of, with_paths
from trainer.settings.urls import joined
from trainer.storage.objects.places import as_urls, local_path
from trainer.storage.volumes import data_remedy

_CATALOGUES = ("adapters.yaml", "adapters.yml")
# Not .json, since such a file beside records is more often a description of them.
_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx")
_REASONING = "_reasoning"

log = logging.getLogger(__name__)

Resolve = Callable[[Sequence[Entry]], Resolved[LoraSettings]]


def find_catalogue(folder: Path) -> Path | None:
    return next((folder / name for name in _CATALOGUES if (folder / name).is_file()), None)


class Family:
    """The adapters of a data folder, by name: its catalogue's entries and its record files."""

    def __init__(self, settings: LoraSettings, resolve: Resolve) -> None:
        """Find the adapters. `resolve` merges an adapter's entry into the command's settings."""
        if not isinstance(settings.data, str):
            raise InputError(
                "--data lists sources, and adapters are found by name in one folder.",
                "Give the folder, or leave out NAME, --list and --all to train on these sources.",
            )
        self.folder = folder = Path(fetch_data(settings.data))
        if folder.exists() and not folder.is_dir():
            raise InputError(
                f"--data {folder} is a file, and adapters are found by name in a folder.",
                "Give the folder, or leave out NAME, --list and --all to train on this file.",
            )
        self._out = settings.out
        self._resolve = resolve
        catalogue = find_catalogue(folder)
        self._listed = read_catalogue(catalogue, folder, type(settings)) if catalogue else {}
        taken = {path.resolve() for entry in self._listed.values() for path in entry.named_files}
        taken |= {local_path(path).resolve() for path in paths_of(settings.val_data)}
        self._files = _files_by_name(folder, taken)
        self.is_example = not (self._listed or self._files)
        if self.is_example:
            self._listed = read_catalogue(EXAMPLE_CATALOGUE, folder, type(settings))
        self.names = list(dict.fromkeys([*self._listed, *self._files]))

    def file_of(self, name: str) -> Path:
        found = self._files.get(name) or [self.folder / f"{name}.jsonl"]
        return self._listed.get(name, CatalogueEntry()).file or found[0]

    def resolved(self, name: str) -> Resolved[LoraSettings]:
        """The settings of one adapter's run, with its own --data and --out."""
        resolved = self._resolve(self._listed.get(name, CatalogueEntry()).settings)
        metrics = resolved.settings.metric if resolved.sources["metric"] == "catalogue" else None
        if any(map(names_code, metrics or ())):
            raise InputError(
                f"{name}: a metric of your own runs code, so it cannot be set in a catalogue.",
                "Pass it as --metric.",
            )
        given = resolved.settings.as_dict()
        for key in ("val_data", "model", "base_model"):  # which lie beside a catalogue in a store
            if resolved.sources[key] == "catalogue" and given[key]:
                paths = [as_urls(path) for path in paths_of(given[key])]
                resolved = resolved.changed("catalogue", **{key: with_paths(given[key], paths)})
        file, out = as_urls(str(self.file_of(name))), joined(self._out, name)
        return resolved.changed("catalogue", adapter=name, data=file, out=out, all=False)

    def require(self, name: str) -> Resolved[LoraSettings]:
        """The settings of one adapter's run, or an InputError if its file is missing."""
        if not self.file_of(name).exists():
            if self._listed.get(name, CatalogueEntry()).file and not self.is_example:
                raise InputError(
                    f"The file of the adapter {name}, {self.file_of(name)}, is missing."
                )
            known = [] if self.is_example else self.names
            raise InputError(
                f"There is no adapter {name}: {self.folder} holds no {name}.jsonl, no "
                f"{name}{_REASONING}.jsonl and no {_CATALOGUES[0]} that names its file.",
                f"{suggest(name, set(known) - {name})}--list shows those there."
                if known
                else data_remedy(self.folder),
            )
        if others := [path for path in self._files.get(name, []) if path != self.file_of(name)]:
            log.warning("%s trains on %s, and not on %s.", name, self.file_of(name), others[0])
        return self.resolved(name)

    def describe(self, name: str, display: Display) -> dict[str, Any]:
        """One adapter's row of --list."""
        settings, file = self.resolved(name).settings, self.file_of(name)
        out = records_of(settings.out)
        run = RunFolder(out).read_manifest() if out.is_dir() else None
        state = "new" if file.exists() else "missing"
        if run and (run.status == "finished" or run.checkpoint_step):
            state = "trained" if run.status == "finished" else "partly trained"
        records, problem = _count_records(settings, display) if file.exists() else (None, None)
        return {
            "name": name,
            "state": state,
            "records": records,
            "problem": problem,
            "step": run and run.checkpoint_step,
            "steps": run and run.settings["max_steps"],
            "file": str(file),
            "out": settings.out,
            "description": self._listed.get(name, CatalogueEntry()).description,
        }


def _files_by_name(folder: Path, taken: set[Path]) -> dict[str, list[Path]]:
    """The folder's record files by adapter name, with the likeliest file first."""
    found: dict[str, list[Path]] = {}
    for suffix in _SUFFIXES:
        for path in sorted(folder.glob("*"), key=lambda path: len(path.name)):
            if path.name.lower().endswith(suffix) and path.resolve() not in taken:
                with suppress(ValueError):
                    stem = path.name[: -len(suffix)].removesuffix(_REASONING)
                    found.setdefault(str(values.ADAPTER_NAME.parse(stem)), []).append(path)
    return dict(sorted(found.items()))


def _count_records(settings: LoraSettings, display: Display) -> tuple[int | None, str | None]:
    """The number of records in --data, and the first problem with them."""
    findings, lenient = Findings(), dataclasses.replace(settings, skip_bad_records=True)
    try:
        reader = RecordReader(str(settings.data), lenient, display)
        count = sum(1 for _ in reader.read(lambda _: None, findings))
    except InputError as error:
        return None, first_line(error)
    if not findings.broken:
        return count, None
    return count, f"{findings.broken:,} broken. First: {findings.problems[0].splitlines()[0]}"
