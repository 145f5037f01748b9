"""Resolve a command's settings: default, hardware profile, preset, config, environment, flag."""

import dataclasses
import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainer.errors import InputError, suggest
from trainer.settings import files, versions
from trainer.settings.declare import Declaration, Derived, Kind, Settings, Values, flag, variable
from trainer.settings.files import Entry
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
    layers = {
        "catalogue": _by_name(catalogue, declared),
        "environment": _by_name(_environment_entries(declared), declared),
        "flag": _by_name([Entry(name, text, flag(name)) for name, text in flags.items()], declared),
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
        layers = {"config": _by_name(meant, declared), **layers}
        if "config" in layers["config"]:
            raise InputError(f"{layers['config']['config'].where}: one file cannot name another.")
    if entry := naming("preset"):
        path = files.pick(entry, files.presets(command), f"{command} preset")
        layers = {"preset": _by_name(files.read_entries(path), declared), **layers}
    if entry := naming("hardware"):
        path = files.pick(entry, files.hardware_profiles(), "hardware profile")
        layers = {"hardware": _by_name(files.read_entries(path), declared), **layers}

    values = {name: declaration.default for name, declaration in declared.items()}
    sources = dict.fromkeys(declared, "default")
    for layer, entries in layers.items():
        for name, entry in entries.items():
            values[name], sources[name] = _parse(entry, declared[name]), layer
    texts = {name: entry.text for entries in layers.values() for name, entry in entries.items()}
    settings = schema(**Values(values))
    try:
        settings.check()
    except InputError:
        # The command may continue an older run, or take values from the run that it extends.
        # Either shows only once that run is read, and it is checked again then.
        may_be_older = sources.get(versions.NAME) == "default"
        if not (values.get("extend") or (may_be_older and _suits_older_defaults(schema, values))):
            raise
    resolved = Resolved(command, settings, sources, texts)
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
        f"{name} is not a setting of this command and is ignored. {suggest(name, known)}".strip()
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


def _by_name(entries: Sequence[Entry], declared: Mapping[str, Declaration]) -> dict[str, Entry]:
    names = {spelling: name for name in declared for spelling in declared[name].spellings}
    layer: dict[str, Entry] = {}
    for entry in entries:
        if entry.name not in names and entry.nests == "map":
            raise InputError(f"{entry.where} is not a setting.", "Write settings in no groups.")
        if entry.name not in names:
            raise InputError(
                f"{entry.where} is not a setting.",
                f"{suggest(entry.name, names)}--help lists them all.",
            )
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
