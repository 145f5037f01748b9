"""Finds what --data and --val-data name: each source's files, and which of them are held out."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.data.readers.data_sources import Data, DataKind, DataSource, hub_dataset
from trainer.data.readers.folders import files_at, is_stray, listed
from trainer.data.readers.hub_datasets import HubDataset, pin
from trainer.data.readers.sources import HUB_PREFIX, Source
from trainer.data.readers.split_names import SPLITS, split_of_each
from trainer.errors import InputError, choices
from trainer.runs.stored.reading import fetch_data
from trainer.settings import versions
from trainer.settings.declare import Settings
from trainer.settings.sources import GivenSource, Sources, given_sources, is_local

# What a run of earlier defaults reads from a folder.
_SUFFIXES_BEFORE = (
    *(".txt", ".text", ".md", ".rst", ".raw", ""),
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"),
)

log = logging.getLogger(__name__)


class Finder:
    """Finds sources of one kind, as a command's settings ask."""

    def __init__(
        self,
        kind: DataKind,
        settings: Settings,
        inputs_before: Mapping[str, Any] | None = None,
        settings_before: Mapping[str, Any] | None = None,
        *,
        note: Callable[[str], None] = log.warning,
    ) -> None:
        """The inputs and settings before are those of a run that read these sources earlier."""
        self._kind, self._note = kind, note
        self._values = {**settings.as_dict(), **(settings_before or {})}
        self._declared = settings.declarations()
        self._before = inputs_before or {}
        version = self._values.get(versions.NAME, versions.NEWEST)
        self._has_splits = version >= versions.SEVERAL_SOURCES

    def find(self, data: Sources, val_data: Sources | None = None) -> Data:
        given = _fetched(given_sources(data, self._declared, self._values.get("data_weights")))
        val = self.find_validation(val_data) if val_data else []
        train = [self._find(source, name, "sources") for source, name in _named(given)]
        train = self._each_file_once([self._for_training(source, val) for source in train])
        self._note_repeated_files(train)
        self._note_named_splits(train)
        if sum(len(source.files) for source in (*train, *val)) == 1 and not train[0].validation:
            return Data(train, val)
        has_flags = "data" in self._declared
        flags = ("--data", "--val-data") if has_flags else ("", "")
        return Data(
            [_among_others(source, *flags) for source in train],
            [_among_others(source, flags[1], flags[1]) for source in val],
        )

    def find_validation(self, val_data: Sources) -> list[DataSource]:
        given = _fetched(given_sources(val_data, self._declared))
        if any(source.weight for source in given):
            self._note("The weights in --val-data are ignored: each source is scored whole.")
        found = [self._find(source, name, "val_sources") for source, name in _named(given)]
        return self._each_file_once([self._for_validation(source) for source in found])

    def _each_file_once(self, sources: list[DataSource]) -> list[DataSource]:
        """The sources, with each folder less the files and folders that are sources themselves."""
        paths = [Path(source.path).resolve() for source in sources]
        for index, source in enumerate(sources):
            if self._has_splits and source.files and (folder := Path(source.path)).is_dir():
                others = set(paths) - {folder.resolve(), *folder.resolve().parents}
                rest = tuple(file for file in source.files if not _is_in(file.path, others))
                if not rest:
                    remedy = "Leave the folder out"
                    if source.validation:
                        held_out = _listed(source.validation.files, source)
                        remedy += f", and give its {held_out} as --val-data"
                    raise InputError(
                        f"Each file that is read of {source.path} is in a source of its own.",
                        f"{remedy}.",
                    )
                inner = [own for own, path in zip(sources, paths, strict=True) if path in others]
                validation = _validation_besides(source, inner)
                sources[index] = dataclasses.replace(source, files=rest, validation=validation)
        return sources

    def _note_repeated_files(self, sources: Sequence[DataSource]) -> None:
        """Name a file that two sources read in the same way, as by two spellings of its path."""
        readers: dict[tuple[Path, object], DataSource] = {}
        for source in sources:
            for path in [file.path for file in source.files] or [Path(source.path)]:
                first = readers.setdefault((path.resolve(), source.given.options), source)
                if first is not source and is_local(source.path):
                    self._note(f"{path} is read twice: {first.path} has it too.")
                    break

    def _note_named_splits(self, sources: Sequence[DataSource]) -> None:
        """Name the held-out files among those given one by one, as by `folder/*`."""
        paths = [
            Path(source.path)
            for source in sources
            if source.files and not source.given.split and os.path.exists(source.path)
        ]
        splits = split_of_each([Path(path.name) for path in paths])
        held_out = [
            str(path) for path, own in zip(paths, splits, strict=True) if own and own != "train"
        ]
        if held_out and "train" in splits:
            more = f" and {len(held_out) - 1:,} more" if len(held_out) > 1 else ""
            self._note(
                f"Training on {held_out[0]}{more} too, as each source that is named is trained. "
                "Name their folder instead, to hold its splits out."
            )

    def _find(self, given: GivenSource, name: str, key: str) -> DataSource:
        """A source with all its files. `key` is where a run's inputs record such sources."""
        path = given.path
        if path.startswith(HUB_PREFIX):
            location = self._on_hub(given, key)
            return DataSource(name, given, location, (Source(location, given.options),))
        if given.revision:
            raise InputError(f"The source {path} has a revision, and is not on the hub.")
        if path in self._kind.builtin:
            return DataSource(name, given, path, (Source(self._kind.builtin[path]),))
        if self._kind.holds_tokens(path):
            if ignored := [key for key, value in given.options if value is not None]:
                self._note(f"{path} is already tokenised, so its {', '.join(ignored)} is ignored.")
            return DataSource(name, given, os.path.abspath(path))
        files = files_at(Path(path), self._is_data, self._kind.suffixes, self._note)
        names = map(str, files) if Path(path).is_dir() else [path]
        sources = tuple(Source(file, given.options) for file in names)
        return DataSource(name, given, os.path.abspath(path), sources)

    def _is_data(self, path: Path) -> bool:
        suffix = Source(str(path)).suffix
        if not self._has_splits:
            suffix = Path(path.name.lower().removesuffix(".gz")).suffix
            return suffix in _SUFFIXES_BEFORE and suffix in self._kind.suffixes
        return suffix in self._kind.suffixes and not is_stray(path)

    def _on_hub(self, given: GivenSource, key: str) -> str:
        """The full name of a data set on the hub. A run keeps the commit that it began with."""
        dataset = hub_dataset(given)
        if not self._has_splits:
            return str(dataset)
        commit = None
        for entry in self._before.get(key, ()):
            earlier = HubDataset.parse(entry["path"]) if entry.get("commit") else None
            if entry["path"] == str(dataset):
                split = HubDataset.parse(entry["location"]).split
                return pin(
                    str(dataclasses.replace(dataset, split=split)), False, entry.get("commit")
                )
            if earlier and dataclasses.replace(earlier, split=dataset.split) == dataset:
                commit = entry["commit"]  # another split of the same data
        return pin(str(dataset), key == "val_sources", commit)

    def _splits(self, source: DataSource) -> dict[str | None, list[Source]]:
        """A folder's files by the split that they name. Empty for any other source."""
        folder, asked = Path(source.path), source.given.split
        is_folder = bool(source.files) and folder.is_dir()
        if asked not in (None, "all") and not (is_folder or source.path.startswith(HUB_PREFIX)):
            raise InputError(f"The source {source.path} has no splits to choose {asked} from.")
        if not is_folder or asked == "all":
            return {}
        splits: dict[str | None, list[Source]] = {}
        relative = [file.path.relative_to(folder) for file in source.files]
        for file, split in zip(source.files, split_of_each(relative), strict=True):
            splits.setdefault(split, []).append(file)
        if asked and SPLITS.get(asked, asked) not in splits:
            known = [*filter(None, splits), "all"]
            raise InputError(f"{folder} has no {asked} split.", choices(asked, known))
        return splits

    def _for_validation(self, source: DataSource) -> DataSource:
        splits, asked = self._splits(source), source.given.split
        if asked and splits:
            return dataclasses.replace(source, files=tuple(splits[SPLITS[asked]]))
        files = splits.get("validation") or splits.get("test")
        if "train" not in splits or not files or not self._has_splits:
            return source
        self._note(f"Of {source.path}, --val-data reads only {_listed(files, source)}.")
        return dataclasses.replace(source, files=tuple(files))

    def _for_training(self, source: DataSource, val: Sequence[DataSource]) -> DataSource:
        """The source without its held-out files."""
        if not source.files or not is_local(source.path):
            self._splits(source)
            return source
        files, validation = self._split_folder(source, has_val_data=bool(val))
        held_out = {file.path.resolve() for other in val for file in other.files}
        rest = [file for file in files if file.path.resolve() not in held_out]
        if not rest:
            raise InputError(
                f"All of --data {source.path} is in --val-data, so nothing is left to train on.",
                "Give other files, or leave --val-data out to hold out a part of --data.",
            )
        if len(rest) < len(files):
            log.info("Leaving %s out of the training data.", ", ".join(v.path for v in val))
        own = dataclasses.replace(source, files=tuple(validation)) if validation else None
        return dataclasses.replace(source, files=tuple(rest), validation=own)

    def _split_folder(
        self, source: DataSource, *, has_val_data: bool
    ) -> tuple[Sequence[Source], Sequence[Source]]:
        """A source's files to train on, and those to validate on."""
        splits, asked = self._splits(source), source.given.split
        if asked and splits:
            return splits[SPLITS[asked]], ()
        validation, test = splits.get("validation", []), splits.get("test", [])
        if not (validation or test):
            return source.files, ()
        if "train" in splits and not self._has_splits:
            if not has_val_data:
                self._note(
                    f"Training on {_listed(validation + test, source)} too, as runs of these "
                    "defaults do. A new run leaves them out."
                )
            return source.files, ()
        if "train" not in splits:
            if len(source.files) > 1 and not has_val_data:
                self._note(
                    f"Training on {_listed(validation + test, source)} too, as no file of "
                    f"{source.path} is named train. Name the files to train on in --data."
                )
            return source.files, ()
        if has_val_data or self._values.get("val_fraction") == 0:
            validation, test = [], validation + test
        held_out = {*validation, *test}
        train = [file for file in source.files if file not in held_out]
        said = [f"{source.path} has splits: training on {_listed(train, source)}"]
        said += [f"validating on {_listed(validation, source)}"] if validation else []
        said += [f"{_listed(test, source)} is left out"] if test else []
        self._note(f"{'; '.join(said)}. To train on all of it, give this source `split: all`.")
        return train, validation


def _fetched(sources: Sequence[GivenSource]) -> list[GivenSource]:
    """The sources, with each that is in an object store replaced by its local copy."""
    return [dataclasses.replace(source, path=fetch_data(source.path)) for source in sources]


def _validation_besides(source: DataSource, others: Sequence[DataSource]) -> DataSource | None:
    """A source's validation split, less the files that are in those of the others."""
    if source.validation is None:
        return None
    taken = {
        file.path.resolve() for own in others if own.validation for file in own.validation.files
    }
    rest = tuple(file for file in source.validation.files if file.path.resolve() not in taken)
    return dataclasses.replace(source.validation, files=rest) if rest else None


def _is_in(file: Path, places: set[Path]) -> bool:
    """Whether the file is one of those resolved paths, or lies below one."""
    resolved = file.resolve()
    return resolved in places or not places.isdisjoint(resolved.parents)


def _among_others(source: DataSource, flag: str, val_flag: str) -> DataSource:
    """The source, with files that know that others are read too."""
    files = tuple(dataclasses.replace(file, own_flag=flag) for file in source.files)
    validation = source.validation and _among_others(source.validation, val_flag, val_flag)
    return dataclasses.replace(source, files=files, validation=validation)


def _listed(files: Sequence[Source], folder: DataSource) -> str:
    return listed([file.path for file in files], Path(folder.path))


def _named(sources: Sequence[GivenSource]) -> list[tuple[GivenSource, str]]:
    """Each source with its name: its own, or the shortest end of its path that no other has."""
    choices_of = [_names_for(source) for source in sources]
    counts = Counter(name for names in choices_of for name in set(names))
    named = []
    for index, (source, own) in enumerate(zip(sources, choices_of, strict=True)):
        unique = next((name for name in own if counts[name] == 1), f"{own[0]}-{index + 1}")
        named.append((source, source.name or unique))
    return named


def _names_for(source: GivenSource) -> list[str]:
    if source.name:
        return [source.name]
    path = Path(os.path.abspath(source.path) if is_local(source.path) else source.path)
    stem = path.name.partition(".")[0] or path.name
    return [stem, path.name, f"{path.parent.name}/{stem}"]
