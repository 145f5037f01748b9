"""The command that reproduces a run, with every setting that decides its result."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from trainer.runs.manifest import Manifest
from trainer.settings import sources, values
from trainer.settings.declare import Declaration, Kind, Values, flag
from trainer.settings.scoring import deciding_early_stop, names_code

# The first four are replaced by the run's origin, and a budget by the steps that it set.
# Gradient checkpointing changes no result.
_NOT_AS_GIVEN = (
    "resume",
    "extend",
    "reset_optimizer",
    "reset_step",
    "time_budget",
    "gradient_checkpointing",
    "recomputed_layers",
)
_LINE = 96

Shorten = Callable[[str], str]


class CommandLine(NamedTuple):
    text: str
    promise: str  # a sentence on what running it gives


def command_line(
    run: Manifest, declared: Mapping[str, Declaration], short: Shorten = str
) -> CommandLine:
    """Build the command that reproduces a run. `short` rewrites each path in it."""
    words = ["trainer", run.pipeline, *_flags(run, declared, short), "--out=reproduced"]
    return CommandLine(_wrapped(words), _promise(run))


def _promise(run: Manifest) -> str:
    if run.has_grown:
        return (
            "Its data grew on the way, and this command ran after each addition. run.json gives "
            "the size of each part."
        )
    if run.origins:
        return (
            f"It went on from step {run.origins[-1]['step']:,} of an earlier run, whose settings "
            "are under `origins` in run.json. From that checkpoint, this command reproduces it."
        )
    return "This command reproduces it, in a folder that holds the files that it names."


def _flags(run: Manifest, declared: Mapping[str, Declaration], short: Shorten) -> Iterator[str]:
    names = [name for name, declaration in declared.items() if declaration.kind is not Kind.FREE]
    names += deciding_early_stop(run.settings)
    # A setting that is newer than the run gets its default from the run's --defaults-version.
    chosen = {
        name: run.settings.get(name) for name in ("preset", *names) if name not in _NOT_AS_GIVEN
    }
    chosen |= {
        name: True
        for name in ("trust_remote_code", "allow_partial_weights")
        if run.settings.get(name)
    }
    # What has no effect would only draw a warning.
    defaults = {name: declaration.default for name, declaration in declared.items()}
    recorded = Values(defaults | run.settings | {"time_budget": None})
    chosen = {name: chosen[name] for name in chosen if declared[name].is_used(recorded)}
    if run.settings["processes"] * run.settings["nodes"] == 1:
        chosen["nodes"] = None
    chosen["schedule_start"] = chosen.get("schedule_start") or None
    if run.origins:
        origin = run.origins[-1]
        chosen["resume"] = f"step-{origin['step']:08d}"
        chosen |= {name: True for name in ("reset_optimizer", "reset_step") if origin[name]}
    for name, value in chosen.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif value is not None:
            text = _text(name, value, declared[name], short)
            yield f"{flag(declared[name].shown_name)}={shlex.quote(text)}"


def _text(name: str, value: Any, declaration: Declaration, short: Shorten) -> str:
    if name in ("metric", "model_factory"):  # only the first metric decides the weights
        return _code_text(value[0] if name == "metric" else value, short)
    if name == "reward":
        specs = [_code_text(spec, short) for spec in value]
        return specs[0] if len(specs) == 1 else json.dumps(specs)
    if declaration.parser is sources.SOURCES:
        return sources.as_text(value, short)
    if declaration.parser in (values.PATH, values.PATH_OR_URL, values.TOKENIZER):
        return short(value)
    return json.dumps(value) if isinstance(value, Mapping | list) else str(value)


def _code_text(spec: str, short: Shorten) -> str:
    place, _, function = spec.rpartition(":")
    return f"{short(place)}:{function}" if names_code(spec) else spec


def _wrapped(words: list[str]) -> str:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < _LINE:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return " \\\n".join(lines)
