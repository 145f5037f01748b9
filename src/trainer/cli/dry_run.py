"""The output of --dry-run."""

import json
from dataclasses import asdict

from trainer.cli.display import aligned, shown_value, write_result
from trainer.launch.dry_run import DryRun
from trainer.settings.urls import is_url
from trainer.units import format_bytes, format_duration


def show_dry_run(dry_run: DryRun, as_json: bool) -> None:
    resolved, plan = dry_run.resolved, dry_run.forecast
    settings, values = resolved.settings, resolved.settings.as_dict()
    if as_json:
        facts = {"pipeline": resolved.command, "settings": values, "sources": resolved.sources}
        write_result(json.dumps(facts | {"plan": asdict(plan)}))
        return
    sources = {**resolved.sources, **dict.fromkeys(dry_run.chosen, "chosen here")}
    # What the user set comes last, where it stays on the screen.
    names = sorted(values, key=lambda name: (resolved.is_given(name), sources[name] != "default"))
    declared = settings.declarations()
    sourced = {
        declared[name].shown_name: f"{shown_value(values[name])}  ({sources[name]})"
        for name in names
    }
    free = plan.free_disk_bytes
    where = f"{settings.out} and in the cache" if is_url(settings.out) else settings.out
    lines = {
        **dry_run.summary,
        "tokens": f"{plan.tokens:,} in all",
        "disk": f"about {format_bytes(plan.disk_bytes)} in {where}"
        + ("" if free is None else f", where {format_bytes(free)} is free"),
        "save": f"about {format_duration(max(1, plan.save_seconds))} for a checkpoint",
        "time": _time(dry_run),
    }
    write_result("\n\nThe plan\n".join(map(aligned, (sourced, lines))))


def _time(dry_run: DryRun) -> str:
    settings, plan = dry_run.resolved.settings, dry_run.forecast
    if plan.seconds is None:
        return "unknown"
    if not plan.seconds:
        return "none: this run has finished"
    where = f"{'GPU' if settings.device == 'cuda' else 'CPU'} in {settings.dtype}"
    notes = {
        f", from step {plan.steps_done:,}": plan.steps_done,
        ", timed while other programs took its cores": plan.cores_were_busy,
        ", timed without compiling": settings.compile and dry_run.timed_a_stand_in,
        ", and what the processes spend on exchanging gradients": dry_run.processes > 1,
        "; --max-time will stop it before that": plan.seconds > (settings.max_time or plan.seconds),
    }
    applying = "".join(note for note, applies in notes.items() if applies)
    return f"about {format_duration(plan.seconds)} on this {where}{applying}"
