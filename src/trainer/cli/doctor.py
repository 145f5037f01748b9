"""The output of `trainer doctor`, and its advice."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trainer.cli.display import aligned, write_result
from trainer.errors import TrainerError
from trainer.pipelines.registry import PIPELINES
from trainer.settings.layers import Resolved
from trainer.settings.tools import DoctorSettings
from trainer.tools.doctor import Check, examine
from trainer.units import printable

_GIB = 1 << 30
# The first includes activations and scratch space. The second is needed whatever the model.
_BYTES_PER_TUNED_PARAMETER, _BYTES_BESIDES_TUNING = 18, _GIB


def run_doctor(resolved: Resolved[DoctorSettings]) -> None:
    settings = resolved.settings
    checks = examine(settings, needs_data=resolved.is_given("data"))
    facts = {check.name: check.facts for check in reversed(checks)}  # of the first source
    facts = {check.name: facts[check.name] for check in checks}
    advice = advise(facts["memory"]["usable_bytes"], facts["gpu"]["cards"])
    problems = list({check.name: None for check in checks if check.status == "problem"})
    if settings.json:
        listed = [asdict(check) for check in checks]
        write_result(json.dumps({"ok": not problems, "checks": listed, "recommended": advice}))
    else:
        write_result("\n".join(map(_describe, checks)) + "\n\n" + _describe_advice(advice))
    if problems:
        raise TrainerError(f"Runs would fail here because of: {', '.join(problems)}.")


def advise(memory: int, cards: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The image, presets and largest fully fine-tuned model that suit this RAM and these GPUs."""
    image, gpu_bytes = "cpu-lowmem", None
    if cards:
        gpu_bytes = memory = min(card["memory_bytes"] for card in cards)
        image = "cuda-datacenter" if len(cards) > 1 or memory >= 38 * _GIB else "cuda-consumer"
        memory *= len(cards)
    tunable = max(0, memory - _BYTES_BESIDES_TUNING) // _BYTES_PER_TUNED_PARAMETER
    return {
        "image": image,
        "presets": {
            name: pipeline.preset_for(gpu_bytes)
            for name, pipeline in PIPELINES.items()
            if pipeline.preset_for
        },
        "most_tuned_parameters": int(float(f"{tunable:.2g}")),
    }


def _describe(check: Check) -> str:
    def wrapped(text: str, first: str = " " * 18) -> str:
        return textwrap.fill(
            printable(text),
            100,
            initial_indent=first,
            subsequent_indent=" " * 18,
            break_long_words=False,
            break_on_hyphens=False,
        )

    notes = "\n".join(filter(None, [check.problem, check.remedy])).splitlines()
    return "\n".join(
        [wrapped(check.found, f"{check.status:8}{check.name:10}"), *map(wrapped, notes)]
    )


def _describe_advice(advice: dict[str, Any]) -> str:
    most, presets = advice["most_tuned_parameters"], advice["presets"]
    lines = {"image": f"trainer:{advice['image']}"}
    for name, preset in presets.items():
        lines[name] = "; ".join(filter(None, [f"--preset {preset}", PIPELINES[name].preset_note]))
    lines[", ".join(name for name in PIPELINES if name not in presets)] = (
        f"models of up to about {most / 1e6:,.0f} million parameters"
        if most
        else "only tiny models"
    )
    return f"What suits this machine (--dry-run checks a given run)\n{aligned(lines)}"
