"""report.html: one file with no script, which asks nothing of the network."""

import functools
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from trainer.reporting.charts import chart
from trainer.reporting.command_line import command_line
from trainer.reporting.history import History
from trainer.reporting.outcome import outcome_of, warning_of
from trainer.reporting.scores import (
    best_in_words,
    change_in_words,
    metrics_so_far,
    scored,
)
from trainer.reporting.summaries import start_lines
from trainer.runs.comparison import environment_of
from trainer.runs.folder import RunFolder
from trainer.runs.journal import timestamp
from trainer.runs.manifest import Manifest
from trainer.settings.declare import Declaration
from trainer.storage.objects.places import as_urls
from trainer.units import format_bytes, format_duration, format_rate

_MAX_EVENTS = 100
_LOSSES = {
    "loss": "training",
    "train_loss": "training, fixed batches",
    "epoch_loss": "training, mean of an epoch",
    "val_loss": "validation",
    "probe_loss": "probe",
}
_OF_PREFERENCES = {
    "Reward accuracy": {"reward_accuracy": "training", "val_reward_accuracy": "validation"},
    "Reward margin": {"reward_margin": "training", "val_reward_margin": "validation"},
    "Log-probability of an answer": {"chosen_log_prob": "chosen", "rejected_log_prob": "rejected"},
}
_OF_REWARDS = {
    "Tokens of an answer": {"completion_tokens": "mean"},
    "Shares": {"flat_groups": "groups with equal rewards", "cut_answers": "cut answers"},
    "Entropy, nats a token": {"entropy": "entropy"},
}
_CHARTS = {
    "Learning rate": {"learning_rate": "learning rate"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "Speed, tokens/s": {"tokens_per_second": "tokens/s"},
    "Memory, MiB": {"memory_bytes": "RAM", "gpu_memory_bytes": "GPU"},
}


def render(
    folder: RunFolder, run: Manifest, history: History, declared: Mapping[str, Declaration]
) -> str:
    events = list(folder.listed_events())
    resumes = sorted({event["step"] for event in events if event["event"] == "resume"})
    charts = [
        chart(
            title,
            {name: (label, history.curves[name]) for name, label in labels.items()},
            run.step,
            resumes,
            unit=1 << 20 if "MiB" in title else 1,
        )
        for title, labels in (_curves_of_rewards if run.has_rewards else _curves_by_chart)(
            history
        ).items()
    ]
    settings: dict[str, dict[str, str]] = {}
    for name, setting in declared.items():
        if name in run.settings:  # the run may be older than the setting
            settings.setdefault(setting.group, {})[setting.shown_name] = _text(run.settings[name])
    machine = environment_of(run)
    inputs = run.hashed_inputs
    inputs["weights"] = (run.result or {}).get("weights_sha256")
    return _template().render(
        name=folder.path.resolve().name,
        run=run,
        written=timestamp(),
        warning=warning_of(outcome_of(run)),
        figures=_figures(folder, run, history),
        charts=charts,
        samples=history.samples[::-1],
        answers=_answers(run, history) + _contrasts(history),
        summary=start_lines(folder, run),
        check=f"trainer reproduce {shlex.quote(as_urls(str(folder.path)))}",
        command=command_line(run, declared),
        events=events[-_MAX_EVENTS:],
        settings=settings,
        inputs={name: _text(value) for name, value in inputs.items() if value is not None},
        machine={name: value for name, value in machine.items() if value is not None},
    )


def _curves_by_chart(history: History) -> dict[str, dict[str, str]]:
    """Each chart's curves with their labels: the loss, each score, and then the rest."""
    of_sources = {
        name: f"validation, {name.partition('/')[2]}"
        for name in history.curves
        if name.startswith("val_loss/")
    }
    own = _OF_PREFERENCES if "reward_accuracy" in history.curves else {}
    others = [name for name in scored(history) if not any(name in chart for chart in own.values())]
    scores = {f"Validation {name[len('val_') :]}": {name: "score"} for name in others}
    return {"Loss": _LOSSES | of_sources, **own, **scores, **_CHARTS}


def _curves_of_rewards(history: History) -> dict[str, dict[str, str]]:
    """The same for reinforcement learning, whose loss stays near 0 and says nothing."""
    parts = [name for name in history.curves if name.startswith("reward/")]
    rewards = {
        name.replace("reward", "Reward", 1).replace("/", ": ", 1): {
            name: "sampled",
            f"val_{name}": "validation, greedy",
        }
        for name in ["reward", *(parts if len(parts) > 1 else [])]
    }
    divergence = {"KL divergence": {"kl": "from the reference"}} if "kl" in history.curves else {}
    return {**rewards, **_OF_REWARDS, **divergence, **_CHARTS}


def _contrasts(history: History) -> list[dict[str, str]]:
    """A high and a low scoring answer at some steps, the newest first."""
    return [
        {
            f"prompt, at step {step:,}": prompt,
            f"highest reward, {high_reward:.3g}": high,
            f"lowest reward, {low_reward:.3g}": low,
        }
        for step, (prompt, high, high_reward, low, low_reward) in reversed(
            history.contrasts.items()
        )
    ]


def _answers(run: Manifest, history: History) -> list[dict[str, str]]:
    """Validation prompts with their references, and the answers before training and now."""
    if not history.answers:
        return []
    step = run.model_step if run.model_step in history.answers else max(history.answers)
    before = {prompt: answer for prompt, _, answer in history.answers.get(0, [])}
    return [
        {
            "prompt": prompt,
            "reference": reference,
            **({"before training": before[prompt]} if prompt in before else {}),
            **({f"at step {step:,}": answer} if step else {}),
        }
        for prompt, reference, answer in history.answers[step]
    ]


def _figures(folder: RunFolder, run: Manifest, history: History) -> dict[str, str]:
    curves, best = history.curves, folder.best_record()
    figures = {"step": f"{run.step:,} of {run.steps:,}"}
    figures["step"] += ", stopped early" if run.has_stopped_early else ""
    metrics = metrics_so_far(run, history, best)
    figures |= {f"validation {name}": change_in_words(metric) for name, metric in metrics.items()}
    for name, label in (("loss", "training"), ("val_loss", "validation"), ("probe_loss", "probe")):
        if (loss := curves[name].last) is not None and not run.has_rewards:
            figures[f"{label} loss"] = f"{loss:.4f}"
    if best:
        chosen_by = best_in_words(best.get("metrics", {}), best["val_loss"])
        label = "best and the result" if run.result and run.settings.get("patience") else "best"
        figures[f"{label}, at step {best['step']:,}"] = chosen_by
    if tokens := history.last_step.get("tokens"):
        figures["tokens"] = f"{tokens:,}"
    if rate := history.last_reading.get("tokens_per_second"):
        figures["speed"] = format_rate(rate)
    if run.result:
        figures["peak memory"] = format_bytes(run.result["peak_memory_bytes"])
    elif run.status != "failed" and (eta := history.last_reading.get("eta_seconds")):
        figures["to go"] = format_duration(eta)
    return figures


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(Path(__file__).with_name("report.jinja").read_text("utf-8"))
