"""What `trainer lora` does besides one run: a family of adapters, and the report on memory."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.cli.display import aligned, table, write_result
from trainer.cli.series import train_each
from trainer.errors import InputError
from trainer.host.signals import StopRequest
from trainer.pipelines.lora import LoraSettings
from trainer.progress import Display
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.folder import RunFolder, holds_model
from trainer.runs.stored.reading import fetch_data
from trainer.settings.files import EXAMPLE_CATALOGUE
from trainer.settings.layers import Resolved, resolve
from trainer.settings.sources import Sources, paths_of
from trainer.tools.adapter_family import Family, find_catalogue
from trainer.units import format_bytes

log = logging.getLogger(__name__)


class FamilyCommand:
    def __init__(
        self, stop: StopRequest, display: Display, train: Callable[[Resolved[LoraSettings]], None]
    ) -> None:
        self._stop = stop
        self._display = display
        self._train = train

    def run(self, resolved: Resolved[LoraSettings], flags: Mapping[str, str]) -> None:
        settings, command, schema = resolved.settings, resolved.command, type(resolved.settings)
        if settings.all:  # under --extend that is put off, and an adapter may have no run
            settings.check()
        for key in ("resume", "extend"):
            if _took_a_name(key, settings, flags):
                flags = {**flags, "adapter": flags[key], key: "true"}
                settings = resolve(command, schema, flags).settings
        has_runs_data = settings.extend and not resolved.is_given("data")
        catalogue = None if has_runs_data else _catalogue_in(settings.data)
        if settings.adapter or settings.list or settings.all:
            family = Family(settings, lambda own: resolve(command, schema, flags, (), own))
            if settings.list:
                self._list(family, settings.json)
                return
            if settings.adapter:
                resolved = family.require(settings.adapter)
            elif not settings.pagefile_info:
                self._train_all(family, settings)
                return
        elif catalogue and not settings.pagefile_info:
            raise InputError(
                f"{catalogue} lists adapters, each with records of its own.",
                "Give the NAME of one, or --all, or --list; or name one file in --data.",
            )
        if settings.pagefile_info:
            from trainer.tools.memory_info import memory_info

            facts = memory_info(resolved)
            write_result(json.dumps(facts) if settings.json else _describe_memory(facts))
        else:
            self._train(resolved)

    def _list(self, family: Family, as_json: bool) -> None:
        if family.is_example:
            log.info("%s has no adapters. These are those of %s.", family.folder, EXAMPLE_CATALOGUE)
        adapters = [family.describe(name, self._display) for name in family.names]
        write_result(json.dumps({"adapters": adapters}) if as_json else _table(adapters))

    def _train_all(self, family: Family, settings: LoraSettings) -> None:
        """Train every adapter. A failure does not stop the others, but decides the exit status."""
        if settings.json:
            raise InputError("--json gives one object, so it needs a NAME in place of --all.")
        present = [name for name in family.names if family.file_of(name).exists()]
        if not present:
            raise InputError(f"{family.folder} holds no adapter's records.", "See --list.")
        if missing := [name for name in family.names if name not in present]:
            log.warning("Leaving out, as their files are missing: %s.", ", ".join(missing))
        runs = {name: family.require(name) for name in present}  # a bad entry shows at once
        if failure := train_each(runs, "adapter", lambda _, run: self._train(run), self._stop):
            raise failure


def _catalogue_in(data: Sources) -> Path | None:
    return next(
        filter(None, (find_catalogue(Path(fetch_data(path))) for path in paths_of(data))), None
    )


def _took_a_name(key: str, settings: LoraSettings, flags: Mapping[str, str]) -> bool:
    """Whether this is `lora --resume NAME` or the like, where the flag took NAME for its path."""
    value = settings.as_dict()[key]
    if settings.adapter or not isinstance(value, str) or key not in flags:
        return False
    path = Path(value)
    is_word = path.name == value and isinstance(settings.data, str) and Path(settings.data).is_dir()
    is_saved_work = RunFolder(path).occupied_names() or holds_model(path)
    return is_word and not (is_saved_work or Checkpoints(path).steps())


def _table(adapters: list[dict[str, Any]]) -> str:
    rows = [("NAME", "RECORDS", "STATE", "FILE", "")]
    for adapter in adapters:
        is_partial = adapter["state"] == "partly trained"
        progress = f" (step {adapter['step']:,} of {adapter['steps']:,})" if is_partial else ""
        records = "-" if adapter["records"] is None else f"{adapter['records']:,}"
        note = adapter["problem"] or adapter["description"]
        rows.append((adapter["name"], records, adapter["state"] + progress, adapter["file"], note))
    return table(rows)


def _describe_memory(facts: Mapping[str, Any]) -> str:
    def size(key: str) -> str:
        return format_bytes(facts[key]) if facts[key] else "none"

    there = {
        "RAM": f"{size('ram_bytes')}, of which {size('free_ram_bytes')} is free",
        "swap (page file)": f"{size('swap_bytes')}; training needs none",
        "container limit": size("container_limit_bytes"),
        "--memory-limit": size("memory_limit_bytes"),
    }
    labels = {"least": "at least", "here": "here", "fastest": "at most"}
    needs = {"unknown": facts["problem"]}
    if plans := facts["needs"]:
        needs = {
            label: f"{format_bytes(plans[name]['peak_memory_bytes'])}: {plans[name]['description']}"
            if name in plans
            else "it does not fit"
            for name, label in labels.items()
        }
    return (
        f"{aligned(there)}\n\nWhat this run of {facts['model']} needs, with rows of full length:\n"
        f"{aligned(needs)}\n\nHow to raise each:\n{aligned(facts['ways_to_raise'])}"
    )
