"""Comparing the runs of a folder: which is best, and in which settings they differ."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainer.runs.manifest import Manifest
from trainer.settings.declare import Declaration, Kind

# These mostly follow from other settings.
_FOLLOWING = (
    *("max_steps", "warmup_steps", "min_lr", "muon_lr_multiplier", "muon_momentum"),
    *("schedule_start", "resume", "extend"),
)
_CHOSEN_ARITHMETIC = ("batch_size", "grad_accum")


class Listed(NamedTuple):
    status: Mapping[str, Any]
    run: Manifest
    declared: Mapping[str, Declaration]


def ranked(runs: Sequence[Listed]) -> list[dict[str, Any]]:
    """Each run's status with its `rank` and its differing `settings`, best first.

    Only runs that were scored alike are ranked together. Such groups keep their order.
    """
    groups: dict[str, list[Listed]] = {}
    for listed in runs:
        groups.setdefault(_scored_on(listed.run), []).append(listed)
    names = _differing(runs)
    return [
        {
            **listed.status,
            "rank": place if _is_scored(listed.status) else None,
            "settings": {name: listed.run.settings[name] for name in names},
        }
        for group in groups.values()
        for place, listed in enumerate(sorted(group, key=_worse_is_greater), start=1)
    ]


def _scored_on(run: Manifest) -> str:
    """A text that is equal for runs whose scores can be compared."""
    rewards = (
        [run.inputs["reward"], run.settings.get("reward_weights")] if run.has_rewards else None
    )
    if metrics := run.settings.get("metric") or (rewards and [rewards]):
        # A score does not depend on the tokenizer.
        sources = [*run.inputs.get("sources", ()), *run.inputs.get("val_sources", ())]
        return json.dumps([metrics[0], [source.get("held_out_keys") for source in sources]])
    return json.dumps(run.inputs.get("val_data") or run.inputs.get("stream", {}).get("validation"))


def _is_scored(status: Mapping[str, Any]) -> bool:
    return status["val_loss"] is not None and status["state"] != "failed"


def _worse_is_greater(listed: Listed) -> tuple[float, float]:
    if not _is_scored(status := listed.status):
        return math.inf, math.inf
    score = next((metric["value"] for metric in status["metrics"].values()), None)
    return math.inf if score is None else -score, status["val_loss"]


def _differing(runs: Sequence[Listed]) -> list[str]:
    """The settings that all the runs have and that differ, without those that only follow."""

    def column(name: str) -> list[str]:
        return [json.dumps(listed.run.settings[name]) for listed in runs]

    declared = runs[0].declared if runs else {}
    names = [
        name
        for name, own in declared.items()
        if own.kind is not Kind.FREE and all(name in listed.run.settings for listed in runs)
        if len(set(column(name))) > 1
    ]
    following = [
        name
        for name in names
        if name in _FOLLOWING
        or (declared[name].kind is Kind.ARITHMETIC and name not in _CHOSEN_ARITHMETIC)
    ]

    def kinds_of_run(chosen: list[str]) -> int:
        return max(1, len(set(zip(*map(column, chosen), strict=True))))

    chosen = [name for name in names if name not in following]
    for name in following:
        chosen += [name] if kinds_of_run([*chosen, name]) > kinds_of_run(chosen) else []
    return chosen
