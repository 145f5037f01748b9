"""The summaries that are printed at the start and at the end of a run."""

import logging

from trainer.host.memory import resident_memory
from trainer.progress import Display
from trainer.reporting.outcome import outcome_of, warning_of
from trainer.reporting.scores import change_in_words, format_score
from trainer.runs.folder import RunFolder
from trainer.runs.manifest import RECORD_LIMIT, Manifest
from trainer.storage.objects.places import as_urls
from trainer.units import counted, format_bytes, format_duration

log = logging.getLogger(__name__)


def show_start(display: Display, folder: RunFolder, manifest: Manifest) -> None:
    lines = start_lines(folder, manifest)
    lines["run"] += f", from step {manifest.step:,}" if manifest.step else ""
    facts = {"step": manifest.step, "out": str(folder.path), "settings": manifest.settings}
    display.summary("start", lines, facts | {"memory_bytes": resident_memory()})


def start_lines(folder: RunFolder, manifest: Manifest) -> dict[str, str]:
    settings, machine = manifest.settings, manifest.environment
    preset = f" with preset {settings['preset']}" if settings["preset"] else ""
    return {
        "run": f"{manifest.pipeline}{preset} in {as_urls(str(folder.path))}",
        **manifest.summary,
        "optimizer": f"{settings['optimizer']} at {settings['learning_rate']:g}, "
        f"{settings['schedule']} schedule, {counted(settings['warmup_steps'], 'warmup step')}"
        + (f", after step {start:,}" if (start := settings.get("schedule_start")) else ""),
        "machine": f"{machine['gpu'] or machine['cpu']}, {settings['dtype']}, "
        f"{counted(settings['threads'], 'thread')}"
        + (", compiled" if settings["compile"] else "")
        + ("" if settings["deterministic"] else ", not deterministic"),
    }


def show_end(display: Display, folder: RunFolder, manifest: Manifest, seconds: float) -> None:
    facts = {"step": manifest.step, "seconds": round(seconds, 1), "result": manifest.result}
    if (result := manifest.result) is None:
        saved = "nothing to save yet" if manifest.checkpoint_step is None else "saved"
        lines = {"stopped": f"at step {manifest.step:,} after {format_duration(seconds)}; {saved}"}
        display.summary("stop", lines, facts)
        return
    lines = {
        "finished": f"step {manifest.step:,}, {result['tokens']:,} tokens, "
        f"{format_duration(seconds)}, peak memory {format_bytes(result['peak_memory_bytes'])}"
    }
    if manifest.has_stopped_early:
        lines["stopped early"] = (
            f"no gain in {counted(manifest.settings['patience'], 'evaluation')}"
        )
    metrics = result.get("metrics", {})
    lines |= {f"val {name}": change_in_words(metric) for name, metric in metrics.items()}
    if result["val_loss"] is not None:
        kind = "probe" if "probe_loss" in result else "val"
        initial = result[f"initial_{kind}_loss"]
        change = "" if initial is None else f", from {initial:.4f}"
        if not manifest.has_rewards:
            lines[f"{kind} loss"] = f"{result[f'{kind}_loss']:.4f}{change}"
        judge = next(iter(metrics), None)  # what chose best/
        best = (
            f"{result['best_val_loss']:.4f}"
            if judge is None
            else format_score(metrics[judge]["best"])
        )
        lines[f"{kind} loss" if judge is None else f"val {judge}"] += (
            f"; the best, {best} at step {result['best_step']:,}, is in {folder.best}"
        )
    lines["model"] = f"{folder.model} (weights {result['weights_sha256'][:12]})"
    if manifest.model_step != manifest.step:
        lines["model"] += f", of step {manifest.model_step:,}"
    if folder.report.exists():
        lines["report"] = str(folder.report)
    display.summary("finish", lines, facts)
    if limit := manifest.summary.get(RECORD_LIMIT):
        log.warning("%s", limit)
    warn_of_a_bad_outcome(manifest)


def warn_of_a_bad_outcome(manifest: Manifest) -> None:
    if warning := warning_of(outcome_of(manifest)):
        log.warning("%s", warning)
