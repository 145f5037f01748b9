"""Resolve a command's settings: default, hardware profile, preset, config, environment, flag."""

import dataclasses
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from trainer.errors import InputError
from trainer.settings import files, versions
from trainer.settings.declare import Declaration, Derived, Kind, Settings, Values, flag, variable
from trainer.settings.familiar import translation
from trainer.settings.familiar.meaning import Context
from trainer.settings.files import Entry
from trainer.settings.spelling import suggest_setting
from trainer.settings.urls import without_secrets

S_co = TypeVar("S_co", bound=Settings, covariant=True)

# Read by the program or set by the images, but not settings of any command.
RESERVED_VARIABLES = (
    "TRAINER_PIPELINE",
    "TRAINER_IMAGE",
    "TRAINER_IMAGE_DIGEST",
    "TRAINER_COMMIT",
    "TRAINER_TERMINATION_LOG",
    "TRAINER_POD_DISK",
)
_USER_LAYERS = ("config", "catalogue", "environment", "flag", "record")


@dataclass(frozen=True)
class Resolved(Generic[S_co]):
    """A command's settings, and where each value came from."""

    command: str
    settings: S_co
    sources: Mapping[str, str]  # the layer that each value came from
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # and how it was written
    # The familiar name by which a setting was given, if it was.
    written: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def is_given(self, name: str) -> bool:
        """Whether the user set this, rather than a default, profile or preset."""
        return self.sources[name] in _USER_LAYERS

    def is_asked(self, name: str) -> bool:
        """Whether the user set this, and did not leave it to the program."""
        value = getattr(self.settings, name, None)
        return value not in (None, "auto") and self.is_given(name)

    def unused(self, **settled: Any) -> list[str]:
        """A warning for each setting that the user gave, and that has no effect.

        `settled` holds values that the launch has found since, such as the processes.
        """
        values = self.settings.as_dict() | settled
        return [
            f"{flag(declared.shown_name)} is ignored: it applies only {when.description}."
            for name, declared in self.settings.declarations().items()
            if (when := declared.applies) and self.is_given(name) and not declared.is_used(values)
        ]

    def changed(self, source: str, **values: Any) -> "Resolved[S_co]":
        """A copy with these values, which then count as coming from `source`."""
        settings = dataclasses.replace(self.settings, **values)
        return Resolved(self.command, settings, {**self.sources, **dict.fromkeys(values, source)})

    def derived_again(self) -> "Resolved[S_co]":
        """A checked copy, with each derived default computed from the values as they are now."""
        defaults = {
            name: declaration.default
            for name, declaration in self.settings.declarations().items()
            if isinstance(declaration.default, Derived) and self.sources[name] == "default"
        }
        settings = _completed(type(self.settings), self.settings.as_dict() | defaults)
        return dataclasses.replace(self, settings=settings)

    def with_recorded(self, record: Mapping[str, Any], names: Collection[str]) -> "Resolved[S_co]":
        """A copy with a run's recorded values for those of the names that were not given now."""
        record = versions.with_revised_defaults(record, self.settings.declarations())
        left = [name for name in names if name in record and not self.is_given(name)]
        return self.changed("run", **self.values_in(record, left))

    def values_in(self, record: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The named values of a manifest's settings, parsed and checked as a user's would be."""
        declared, values = self.settings.declarations(), {}
        for name in filter(record.__contains__, names):
            if record[name] is not None:
                values[name] = _parse_recorded(record[name], declared[name])
            elif declared[name].default is None or declared[name].parser.takes_auto:
                values[name] = None
        return values


def resolve(
    command: str,
    schema: type[S_co],
    flags: Mapping[str, str],
    tolerated: Collection[str] = (),
    catalogue: Sequence[Entry] = (),
) -> Resolved[S_co]:
    """Merge the layers and check the result.

    `flags` maps a name or alias to its text. A config may also hold the `tolerated` names.
    `catalogue` holds the settings of one adapter, which override a config's.
    """
    declared = schema.declarations()
    flagged = [Entry(name, text, flag(name)) for name, text in flags.items()]
    others = {"flag": [entry for entry in flagged if not _is_own(entry, schema)]}
    layers = {
        "catalogue": _by_name(catalogue, declared),
        "environment": _by_name(_environment_entries(declared), declared),
        "flag": _by_name([entry for entry in flagged if _is_own(entry, schema)], declared),
    }

    def naming(name: str) -> Entry | None:
        """A setting that picks a file, from the layers read so far or else its default."""
        for entries in reversed(layers.values()):
            if name in entries:
                return entries[name]
        default = declared[name].default if name in declared else None
        text = default.compute({}) if isinstance(default, Derived) else default
        return Entry(name, str(text), flag(name)) if text else None

    # Each file is named by a layer above it, so they are read from the top down.
    if entry := naming("config"):
        path = Path(str(_parse(entry, declared["config"])))
        meant = [line for line in files.read_entries(path) if line.name not in tolerated]
        others = {"config": [line for line in meant if not _is_own(line, schema)], **others}
        own = [line for line in meant if _is_own(line, schema)]
        layers = {"config": _by_name(own, declared), **layers}
        if "config" in layers["config"]:
            raise InputError(f"{layers['config']['config'].where}: one file cannot name another.")
    if entry := naming("preset"):
        path = files.pick(entry, files.presets(command), f"{command} preset")
        layers = {"preset": _by_name(files.read_entries(path), declared), **layers}
    if entry := naming("hardware"):
        path = files.pick(entry, files.hardware_profiles(), "hardware profile")
        layers = {"hardware": _by_name(files.read_entries(path), declared), **layers}
    _add_familiar(layers, others, declared)

    values = {name: declaration.default for name, declaration in declared.items()}
    sources = dict.fromkeys(declared, "default")
    for layer, entries in layers.items():
        for name, entry in entries.items():
            values[name], sources[name] = _parse(entry, declared[name]), layer
    final = {name: entry for entries in layers.values() for name, entry in entries.items()}
    texts = {name: entry.text for name, entry in final.items()}
    written = {name: entry.written for name, entry in final.items() if entry.written}
    settings = schema(**Values(values))
    try:
        settings.check()
    except InputError:
        # The command may continue an older run, or take values from the run that it extends.
        # Either shows only once that run is read, and it is checked again then.
        may_be_older = sources.get(versions.NAME) == "default"
        if not (values.get("extend") or (may_be_older and _suits_older_defaults(schema, values))):
            raise
    resolved = Resolved(command, settings, sources, texts, written)
    settings.check_given(resolved.is_given)
    return resolved


def resolve_recorded(command: str, schema: type[S_co], record: Mapping[str, Any]) -> Resolved[S_co]:
    """Resolve settings from a manifest's values alone. They are checked as a user's would be."""
    declared = schema.declarations()
    values = {name: declaration.default for name, declaration in declared.items()}
    sources = dict.fromkeys(declared, "default")
    for name in declared.keys() & record.keys():
        declaration, value = declared[name], record[name]
        if value is not None:
            values[name] = _parse_recorded(value, declaration)
            # Some inputs count only if they are named.
            is_default = declaration.kind is Kind.INPUT and value == declaration.default
            sources[name] = "default" if is_default else "record"
        elif declaration.parser.takes_auto:
            values[name] = None
    return Resolved(command, _completed(schema, values), sources)


def _parse_recorded(value: object, declaration: Declaration) -> object:
    text = value if isinstance(value, str) else json.dumps(value)
    return _parse(Entry(declaration.name, text, f"{declaration.name} in run.json"), declaration)


def _completed(schema: type[S_co], values: Mapping[str, Any]) -> S_co:
    settings = schema(**Values(values))
    settings.check()
    return settings


def _suits_older_defaults(schema: type[Settings], values: Mapping[str, Any]) -> bool:
    for version in range(versions.FIRST, versions.NEWEST):
        with suppress(InputError):
            _completed(schema, {**values, versions.NAME: version})
            return True
    return False


def unknown_variables(known_names: Collection[str]) -> list[str]:
    """A warning for each TRAINER_* variable that nothing reads. A value may be secret."""
    known = [*map(variable, known_names), *RESERVED_VARIABLES]
    return [
        f"{name} is not a setting of this command and is ignored. "
        f"{suggest_setting(name, known)}".strip()
        for name in sorted(os.environ)
        if name.startswith("TRAINER_") and name not in known
    ]


def _environment_entries(declared: Mapping[str, Declaration]) -> list[Entry]:
    # An empty variable counts as unset: Compose and CI templates produce them.
    return [
        Entry(spelling, os.environ[variable(spelling)], variable(spelling))
        for declaration in declared.values()
        for spelling in declaration.spellings
        if os.environ.get(variable(spelling))
    ]


def _is_own(entry: Entry, schema: type[Settings]) -> bool:
    declared = schema.declarations()
    return entry.name in schema.spellings() and not translation.has_their_value(entry, declared)


def _add_familiar(
    layers: dict[str, dict[str, Entry]],
    others: Mapping[str, Sequence[Entry]],
    declared: Mapping[str, Declaration],
) -> None:
    """Add the config's and the flags' `others` to their layers, or refuse all that are unknown."""
    # A flag replaces the key of its name, even if it then sets nothing, as --fp16=false.
    flagged = {entry.name for entry in others["flag"]}
    others = {
        layer: [entry for entry in entries if layer == "flag" or entry.name not in flagged]
        for layer, entries in others.items()
    }
    for name in flagged:
        layers.get("config", {}).pop(name, None)
    users = [entries for layer, entries in layers.items() if layer in _USER_LAYERS]
    given = {entry.name: entry.text for entry in chain(*others.values())}
    given |= {name: entry.text for entries in users for name, entry in entries.items()}
    context = Context(declared, given, _processes(layers, declared))
    defaults = []
    for layer, entries in others.items():
        keys = [entry.name for entry in entries] + list(layers[layer])
        found = translation.translate(entries, context)
        own = {entry.name: entry for entry in found.entries} | layers[layer]
        if layer == "config":
            found.problems += translation.misread_keys(own, context, bool(entries))
        if found.problems:
            raise translation.refusal(found.problems, keys if layer == "config" else ())
        for name, entry in _by_name(found.entries, declared).items():
            _put(layers[layer], name, entry, declared[name])
        defaults += [(layer, entry) for entry in found.defaults]
    for layer, entry in reversed(defaults):
        if not any(entry.name in entries for entries in users):
            layers[layer][entry.name] = entry


def _put(layer: dict[str, Entry], name: str, entry: Entry, declaration: Declaration) -> None:
    earlier = layer.setdefault(name, entry)
    if earlier is not entry and _parse(earlier, declaration) != _parse(entry, declaration):
        raise InputError(f"{earlier.where} and {entry.where} disagree.", "Keep one of them.")


def _processes(
    layers: Mapping[str, Mapping[str, Entry]], declared: Mapping[str, Declaration]
) -> int | None:
    """How many processes will train, on all nodes; None if that depends on the GPUs found."""
    size = os.environ.get("WORLD_SIZE", "")
    if size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        return int(size)  # under the user's own torchrun
    final = {name: entry for entries in layers.values() for name, entry in entries.items()}
    counts = [_parse(final[name], declared[name]) for name in final.keys() & {"processes", "nodes"}]
    return None if None in counts else math.prod(cast(list[int], counts))


def _by_name(entries: Sequence[Entry], declared: Mapping[str, Declaration]) -> dict[str, Entry]:
    names = {spelling: name for name in declared for spelling in declared[name].spellings}
    if unknown := [entry for entry in entries if entry.name not in names]:
        problems = [translation.not_a_setting(e, declared, familiar=False) for e in unknown]
        raise translation.refusal(problems)
    layer: dict[str, Entry] = {}
    for entry in entries:
        if entry.tree and declared[names[entry.name]].parser.nests == "tree":
            entry = Entry(entry.name, entry.tree, entry.where)  # noqa: PLW2901
        if entry.nests == "list" and declared[names[entry.name]].parser.nests == "texts":
            entry = Entry(entry.name, json.dumps(entry.items), entry.where)  # noqa: PLW2901
        earlier = layer.setdefault(names[entry.name], entry)
        if earlier.text != entry.text:
            raise InputError(f"{earlier.where} and {entry.where} disagree.", "Keep one of them.")
    return layer


def _parse(entry: Entry, declaration: Declaration) -> object:
    if entry.nests not in ("", declaration.parser.nests):
        raise InputError(f"{entry.where} takes one value, not a {entry.nests}.")
    try:
        return declaration.parser.parse(entry.text)
    except ValueError as error:
        raise InputError(
            f"{entry.where} must be {error}, not {without_secrets(entry.text)[:80]!r}."
        ) from None
