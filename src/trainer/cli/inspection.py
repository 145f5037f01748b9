"""The result of `trainer inspect`, for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.cli.display import Green, aligned

_BAR_WIDTH = 40
_MAX_SPAN_CHARS = 600


def describe(facts: Mapping[str, Any]) -> list[str]:
    """The parts of the result, for `write_result`."""
    counts = _counts(facts, f"as `trainer {facts['pipeline']}` lays it out for {facts['model']}")
    if added := facts["added_tokens"]:
        counts["added tokens"] = ", ".join(f"{text!r} is {index}" for text, index in added.items())
    if len(facts["sources"]) + len(facts["val_sources"]) > 1:
        for number, source in enumerate(facts["sources"], start=1):
            counts[f"source {number}"] = f"{_kept(source)}; {source['share']:.1%} share"
        for number, source in enumerate(facts["val_sources"], start=1):
            counts[f"validation {number}"] = _kept(source)
    lines = [
        aligned(counts),
        "",
        f"Tokens in a record, before any cut (at most {facts['longest']:,}):",
    ]
    for bound, count in facts["histogram"].items():
        bar = "#" * max(1, _BAR_WIDTH * count // max(facts["histogram"].values()))
        lines.append(f"  up to {int(bound):>7,}  {count:>9,}  {bar}")
    parts = ["\n".join(lines)]
    parts += _rows(facts["examples"], [""] * len(facts["examples"]))
    return parts + (_as_preferences(facts["preferences"]) if "preferences" in facts else [])


def _as_preferences(preferences: Mapping[str, Any]) -> list[str]:
    is_paired = preferences["form"] == "pairs"
    command = "trainer dpo" if is_paired else "trainer dpo --loss kto"
    counts = _counts(preferences, f"as `{command}` lays it out")
    if pairs := preferences["preference_pairs"]:
        counts["chosen is longer"] = f"in {preferences['chosen_longer']:,} of {pairs:,} pairs"
    if not is_paired:
        counts["labelled bad"] = f"{preferences['bad_answers']:,}"
    sides = (" (chosen)", " (rejected)") if is_paired else (" (good)", " (bad)")
    return [
        f"\n\n{aligned(counts)}",
        *_rows(preferences["examples"], [sides[is_bad] for is_bad in preferences["are_rejected"]]),
    ]


def _counts(facts: Mapping[str, Any], layout: str) -> dict[str, str]:
    reasons = [
        f"{count:,} {why.replace('_', ' ')}" for why, count in facts["dropped_for"].items() if count
    ]
    return {
        "shape": facts["shape"] or "none",
        "not used": ", ".join(facts["unused_fields"]) or "nothing",
        "format": layout,
        "records": f"{facts['records']:,}",
        "kept": f"{facts['kept']:,}",
        "dropped": f"{facts['dropped']:,}" + (f" ({', '.join(reasons)})" if reasons else ""),
        "truncated": f"{facts['truncated']:,} at {facts['seq_len']} tokens",
        "duplicates": f"{facts['duplicates']:,} (kept)",
        "tokens": f"{facts['tokens']:,}, of which {facts['trained_tokens']:,} are trained",
        "sha256": facts["sha256"],
    }


def _rows(rows: Sequence[Sequence[Mapping[str, Any]]], labels: Sequence[str]) -> list[str]:
    parts = []
    for number, (spans, label) in enumerate(zip(rows, labels, strict=True), start=1):
        parts.append(f"\n\nRow {number}{label}, with the trained tokens in [[ ]]:\n")
        parts += [_marked(span["text"], span["trained"]) for span in spans]
    return parts


def _kept(source: Mapping[str, Any]) -> str:
    return (
        f"{source['name']}: {source['kept']:,} of {source['records']:,} kept, as {source['shape']}"
    )


def _marked(text: str, is_trained: bool) -> str:
    if (hidden := len(text) - _MAX_SPAN_CHARS) > 100:
        half = _MAX_SPAN_CHARS // 2
        text = f"{text[:half]} ... ({hidden:,} characters not shown) ... {text[-half:]}"
    return Green(f"[[{text}]]") if is_trained else text
