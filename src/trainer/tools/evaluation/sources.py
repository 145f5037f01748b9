"""Decides which sources `eval` reads, and whether they are those of the model's run."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.data.readers.data_sources import DataKind, DataSource
from trainer.data.readers.finding import Finder
from trainer.data.readers.hub_datasets import HubDataset
from trainer.data.readers.sources import HUB_PREFIX
from trainer.errors import InputError
from trainer.launch.recorded import located
from trainer.pipelines.registry import PIPELINES
from trainer.runs.manifest import Manifest
from trainer.settings import versions
from trainer.settings.layers import Resolved
from trainer.settings.records import PreferenceFieldSettings
from trainer.settings.sources import Sources, as_maps, as_text, is_local, paths_of, with_settings
from trainer.settings.tools import EvalSettings
from trainer.settings.urls import is_url

_FLAGS = ("data", "val_data")
_RECORDED_AS = {"data": "sources", "val_data": "val_sources"}


@dataclass(frozen=True)
class Reading:
    """A source, and the settings to read it with."""

    source: DataSource
    settings: EvalSettings
    # If it is read as a source of the run: what the run recorded of that. An earlier version
    # recorded nothing.
    record: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Wanted:
    """The data to score."""

    resolved: Resolved[EvalSettings]
    data: Sources
    run: Manifest | None = None
    # `data` or `val_data`, if these are the run's sources of that flag, and their places in it.
    own_flag: str | None = None
    places: Sequence[int] = ()

    @classmethod
    def of(cls, resolved: Resolved[EvalSettings], run: Manifest | None, model: str) -> "Wanted":
        asked = resolved.settings.data
        if run is None:
            if asked is None:
                raise InputError(f"{model} does not say what it was trained on.", "Pass --data.")
            return cls(resolved, asked)
        if asked is None:
            has_val_data = run.settings["val_data"] and resolved.settings.split in ("auto", "val")
            flag = "val_data" if has_val_data else "data"
            paths = paths_of(located(run, flag))
            if gone := [path for path in paths if is_local(path) and not os.path.exists(path)]:
                raise InputError(
                    f"The run read {gone[0]}, which is not there now.",
                    "Say where its data is with --data.",
                )
            return cls(resolved, [*paths], run, flag, range(len(paths)))
        for flag in _FLAGS:
            if places := _places_in(_resolved(located(run, flag)), _resolved(asked)):
                return cls(resolved, asked, run, flag, places)
        return cls(resolved, asked, run)

    @cached_property
    def settings(self) -> EvalSettings:
        """Those that were given, and for the run's own data also those that it was read with."""
        if self.run is None:
            return self.resolved.settings
        names, recorded = ["seq_len", "system"], self.run.settings
        names += PreferenceFieldSettings.declarations() if self.own_flag else ()
        if self.is_of_preference_run:  # where it is only of the supervised part of the loss
            recorded = recorded | {"train_on": "answers"}
        recorded = recorded | ({"max_examples": 0} if self.own_flag == "val_data" else {})
        return self.resolved.with_recorded(recorded, names).settings

    @property
    def split(self) -> str:
        return self.resolved.settings.split

    @property
    def is_of_preference_run(self) -> bool:
        pipeline = PIPELINES.get(self.run.pipeline) if self.run else None
        return pipeline is not None and pipeline.trains_on_preferences

    @property
    def is_of_own_prompts(self) -> bool:
        """Whether this is data that the run read as prompts to answer, and so has no loss."""
        return bool(self.run and self.run.has_rewards and self.own_flag)

    @property
    def is_named(self) -> bool:
        """Whether --data names the data, rather than the run."""
        return self.resolved.settings.data is not None

    @property
    def shown(self) -> str:
        """The data as the user named it, now or to the run."""
        is_recorded = self.run and self.own_flag and not self.is_named
        return as_text(self.recorded(str(self.own_flag)) if is_recorded else self.data)

    @property
    def held_out_fraction(self) -> float | None:
        """The share of its --data that the run held out."""
        return 0 if self.recorded("val_data") else self.recorded("val_fraction")

    def recorded(self, name: str) -> Any:
        """A setting of the run, if there is one."""
        return self.run.settings.get(name) if self.run else None

    @property
    def sources(self) -> Sources:
        """The data. Each source of the run has its recorded settings, unless they are given."""
        if self.own_flag is None:
            return self.data
        own, given = as_maps(self.recorded(self.own_flag)), self.resolved.is_given
        # --max-examples limits what is scored. The run's limit says where to look for that.
        overridden = set(filter(given, PreferenceFieldSettings.declarations())) - {"max_examples"}
        return [
            with_settings(item, own[place], overridden)
            for item, place in zip(as_maps(self.data), self.places, strict=True)
        ]

    def whole(self, kind: DataKind) -> list[Reading]:
        """Each source with all its files, or for --split test with its test files."""
        sources: Sources = [_with_split(item, self.split) for item in as_maps(self.sources)]
        if self.own_flag is None:
            found = Finder(kind, self.settings).find(sources).train
        elif self.split == "test" or self.own_flag == "val_data":
            found = self.finder(kind).find(sources).train
        else:
            found = self.finder(kind).find(sources, self._val_data_here).train
        return [Reading(source, self.settings) for source in found]

    def by_folder(self, kind: DataKind) -> list[Reading]:
        """Each source as a new run would find it, with its validation split if it has one."""
        found = Finder(kind, self.settings, note=lambda _: None).find(self.sources).train
        return [
            Reading(source, self.settings) if source.validation or self.split == "train" else whole
            for source, whole in zip(found, self.whole(kind), strict=True)
        ]

    def as_in_run(self, kind: DataKind) -> list[Reading]:
        """The run's own sources, with their files divided as it divided them."""
        assert self.run
        assert self.own_flag
        if self.own_flag == "val_data":
            found = self.finder(kind).find_validation(self.sources)
        else:
            found = self.finder(kind).find(self.sources, self._val_data_here).train
        records = self.run.inputs.get(_RECORDED_AS[self.own_flag])
        return [
            Reading(source, self.settings, records[place] if records else None)
            for source, place in zip(found, self.places, strict=True)
        ]

    def as_if_moved(self, kind: DataKind, index: int) -> Iterator[Reading]:
        """A source of other data, read as each of the run's: it may be one at another place."""
        item = as_maps(self.data)[index]
        for place, path in enumerate(paths_of(self.recorded("data"))):
            if _name_on_hub(item["path"]) not in (None, _name_on_hub(path)):
                continue  # not worth a second download
            moved = dataclasses.replace(self, data=[item], own_flag="data", places=[place])
            with suppress(InputError):
                yield from moved.as_in_run(kind)

    def finder(self, kind: DataKind) -> Finder:
        """A finder that has the run's defaults, and knows its commits on the hub."""
        assert self.run
        as_run = {name: self.run.settings[name] for name in (versions.NAME, "val_fraction")}
        return Finder(kind, self.settings, self.run.inputs, as_run, note=lambda _: None)

    @property
    def _val_data_here(self) -> Sources | None:
        """The run's --val-data, which it left out of a folder that held it."""
        val_data = located(self.run, "val_data") if self.run else None
        items = as_maps(val_data or [])
        return [item for item in items if is_url(item["path"]) or os.path.exists(item["path"])]


def _with_split(item: dict[str, str], split: str) -> dict[str, str]:
    if split == "test":
        return item | {"split": "test"}
    return {"split": "all"} | item if is_local(item["path"]) or is_url(item["path"]) else item


def _name_on_hub(path: str) -> str | None:
    return HubDataset.parse(path).repository if path.startswith(HUB_PREFIX) else None


def _resolved(value: Sources | None) -> list[str]:
    return [
        str(Path(path).resolve()) if is_local(path) else path.rstrip("/")
        for path in paths_of(value)
    ]


def _places_in(own: Sequence[str], asked: Sequence[str]) -> Sequence[int]:
    """The place of each path among the run's. Empty unless the run has them all."""
    if asked == own:  # which may hold one path twice, with other settings
        return range(len(own))
    return [own.index(path) for path in asked] if set(asked) <= set(own) else []
