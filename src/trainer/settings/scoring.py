"""The settings for generating answers and scoring them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from trainer.settings import values as v
from trainer.settings.declare import Kind, Settings, When, setting

BUILT_IN_METRICS = ("exact", "contains", "f1", "number", "json", "think_format", "length_penalty")
REGEX = "regex:"
METRIC_KINDS = f"{', '.join(BUILT_IN_METRICS)}, regex:PATTERN or FILE.py:NAME"


def names_code(spec: str) -> bool:
    """Whether a metric is the user's own function."""
    return spec not in BUILT_IN_METRICS and not spec.startswith(REGEX)


def _metric(text: str) -> str:
    if text.startswith(REGEX):
        try:
            re.compile(text.removeprefix(REGEX))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"a regular expression after {REGEX} ({error})") from None
    elif text not in BUILT_IN_METRICS and not re.fullmatch(r".+:\w+(\.\w+)*", text):
        raise ValueError(METRIC_KINDS)
    return text


def _metrics(text: str) -> list[str]:
    """A list, or one metric. Commas divide only plain names, since a pattern may hold them."""
    items = [text] if ":" in text else [name.strip() for name in text.split(",")]
    if text.startswith("["):
        try:
            items = json.loads(text) if text.startswith('["') else yaml.load(text, yaml.BaseLoader)
        except (ValueError, yaml.YAMLError, RecursionError):
            raise ValueError(METRIC_KINDS) from None
    return [_metric(item) for item in dict.fromkeys(map(str, items))]


METRICS = v.Parser("NAME", _metrics, nests="tree")
_WHEN_ANSWERING = When(lambda s: s["metric"] or s["predictions"], "with --metric or --predictions")


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(Settings):
    GROUP = "Generated answers"

    metric: list[str] | None = setting(
        None,
        METRICS,
        Kind.FREE,
        f"Generate an answer to each record and score it: {METRIC_KINDS}. It may repeat.",
    )
    predictions: str | None = setting(
        None, v.PATH, Kind.FREE, "Write each prompt, its answer and its scores to this JSONL file."
    )
    compare: str | None = setting(
        None,
        v.PATH,
        Kind.FREE,
        "Also score this model on the same records; for pairs, it is the reference. base is the "
        "model that the run began from.",
    )
    max_new_tokens: int = setting(
        256, v.integer(), Kind.FREE, "The most tokens of an answer.", applies=_WHEN_ANSWERING
    )
    temperature: float = setting(
        0.0,
        v.number(),
        Kind.FREE,
        "Sampling temperature; 0 is greedy decoding.",
        applies=_WHEN_ANSWERING,
    )
    seed: int = setting(
        1337,
        v.integer(0),
        Kind.FREE,
        "Random seed; the same seed gives the same answers.",
        applies=When(lambda s: s["temperature"] > 0, "with a --temperature above 0"),
    )

    @property
    def generates(self) -> bool:
        return bool(self.metric or self.predictions)


@dataclass(frozen=True, kw_only=True)
class MetricSettings(Settings):
    GROUP = "Generated answers"

    metric: list[str] | None = setting(
        None,
        METRICS,
        Kind.FREE,
        f"At each evaluation, answer the validation records and score them: {METRIC_KINDS}. It may "
        "repeat, and the first chooses best/.",
    )
    max_new_tokens: int | None = setting(
        None,
        v.or_auto(v.integer()),
        Kind.FREE,
        "The most tokens of an answer; by default twice those of the longest reference.",
        applies=When(
            lambda s: s["metric"] or s["report_samples"], "with --metric or --report-samples"
        ),
    )


@dataclass(frozen=True, kw_only=True)
class PatienceSettings(Settings):
    GROUP = "Length and batches"

    patience: int | None = setting(
        None,
        v.or_auto(v.integer()),
        Kind.RECIPE,
        "Early stopping: end after this many evaluations with no gain, and make the best model "
        "the result.",
        aliases=("early_stopping_patience",),
    )


def deciding_early_stop(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are free without --patience, and with it decide the weights."""
    if not settings.get("patience"):
        return {}
    deciding = {"eval_interval": settings["eval_interval"]}
    if settings.get("eval_iters"):  # so many batches of that size are the validation data
        deciding |= {name: settings[name] for name in ("eval_iters", "batch_size")}
    if "metric" in settings:
        deciding["metric"] = None
    if metrics := settings.get("metric"):
        deciding |= {"metric": metrics[0], "max_new_tokens": settings["max_new_tokens"]}
    return deciding
