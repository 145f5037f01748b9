"""Prints docs/settings.md from the declarations."""

from trainer.cli.commands import Commands
from trainer.cli.options import (
    FROM_THE_DATA,
    SettingsCommand,
    describe_default,
    describe_flag,
    grouped,
)
from trainer.cli.output import Output
from trainer.host.signals import StopRequest
from trainer.pipelines.registry import PIPELINES
from trainer.settings.declare import flag
from trainer.settings.familiar.accepted import ACCEPTED

_OPENING = """\
# Settings

<!-- Written by `./just reference` from the declarations in src/trainer/settings/. -->

From lowest to highest: built-in default, hardware profile, `--preset`, `--config FILE` (YAML),
environment, flag. `--dry-run` shows each value and where it came from.

One name has three spellings: `--max-steps` (or `--max_steps`), `TRAINER_MAX_STEPS`, `max_steps:`.
A switch has a `--no-` form, and takes `true` or `false` after `=`, in a variable or in YAML. An
empty variable or YAML value counts as unset. An unknown flag or key is an error; an unknown
`TRAINER_*` variable is a warning, because Kubernetes injects some. With no command, the pipeline
in `TRAINER_PIPELINE` runs. A settings file may hold up to 1 MiB.

If you give a setting where it does not apply, such as `--momentum` without SGD, a warning says so.

A run's **recipe** is what it trains: the model, the data, the seed, the effective batch size, the
optimizer, the schedule and the length. Its **arithmetic** is how that is computed: the device,
precision, threads, processes and micro-batches. A setting's kind says what happens if it has
changed when a run is [resumed](runs.md#running-again):

| Kind | What it decides | If it changes |
| --- | --- | --- |
| recipe | what is trained | refused, unless `--extend` or `--resume PATH` is given |
| input | the recipe's data and model, whose files may move | likewise, if the content differs |
| arithmetic | only rounding and dropout masks | the run resumes, and the change is logged |
| free | nothing about the weights | the run resumes |

`--batch-size` and `--grad-accum` are arithmetic, but their product, the effective batch size, is
recipe. With `--patience`, so are `--eval-interval`, the first `--metric` and `--max-new-tokens`,
and for `gpt` `--eval-iters` and `--batch-size`, which choose the validation batches.
"""
_FAMILIAR = """\
## Familiar names

A pipeline that has the setting also takes these names of TRL, transformers, PEFT, axolotl and
LLaMA-Factory, as flags and in `--config`, but not as variables or in `adapters.yaml`.
[Coming from TRL, axolotl or unsloth](coming-from.md) says how their values are converted.
"""


def render() -> str:
    lines = [_OPENING]
    for command in Commands(StopRequest(), Output()).all():
        if not isinstance(command, SettingsCommand):
            continue
        lines.append(f"## trainer {command.name}\n")
        has_kinds = command.name in PIPELINES
        columns = ["Flag", "Default", *(["Kind"] if has_kinds else []), "Meaning"]
        groups, from_data = grouped(command.schema), getattr(command.schema, "CHOSEN_FROM_DATA", ())
        if not has_kinds:
            groups = {"": [setting for settings in groups.values() for setting in settings]}
        for group, settings in groups.items():
            lines += [f"### {group}\n"] if group else []
            lines += [_row(columns), _row(["---"] * len(columns))]
            for setting in settings:
                also = "".join(f" Also `{flag(alias)}`." for alias in setting.spellings[1:])
                when = f" Applies only {setting.applies.description}." if setting.applies else ""
                kind = [setting.kind.value] if has_kinds else []
                cells = [
                    f"`{describe_flag(setting)}`",
                    FROM_THE_DATA if setting.name in from_data else describe_default(setting),
                    *kind,
                    setting.help + when + also,
                ]
                lines.append(_row(cells))
            lines.append("")
    return "\n".join([*lines, *_familiar_names()])


def _familiar_names() -> list[str]:
    by_setting: dict[str, list[str]] = {}
    for name, rule in ACCEPTED.items():
        if name != rule.sets:
            by_setting.setdefault(rule.sets, []).append(f"`{name}`")
    rows = [_row([f"`{flag(own)}`", ", ".join(names)]) for own, names in by_setting.items()]
    return [_FAMILIAR, _row(["Setting", "Familiar names"]), _row(["---"] * 2), *rows, ""]


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(render(), end="")
