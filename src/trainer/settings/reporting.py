"""The settings for what a run logs, samples and exports."""

from dataclasses import dataclass

from trainer.settings import values as v
from trainer.settings.declare import Kind, Settings, When, setting, when_set_to
from trainer.settings.weight_types import QUANTIZE, QUANTIZE_TYPES


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    GROUP = "Checkpoints and logging"

    log_interval: int = setting(20, v.integer(), Kind.FREE, "Steps between logged metrics.")
    eval_interval: int | None = setting(
        500,
        v.integer(),
        Kind.FREE,
        "Steps between evaluations of the validation loss. best/ keeps the best model so far.",
    )
    export: str = setting(
        "none",
        v.choice("auto", "gguf", "none"),
        Kind.FREE,
        "Also export the result as GGUF, for llama.cpp; auto does so if the model's family allows.",
    )
    quantize: str = setting(
        "f16",
        QUANTIZE,
        Kind.FREE,
        f"Quantization of the exported GGUF file, not of training: {QUANTIZE_TYPES}",
        applies=when_set_to("export", "gguf", "auto"),
    )
    sample_tokens: int = setting(
        0, v.integer(0), Kind.FREE, "Print a sample of this many tokens from the finished model."
    )
    sample_prompt: str = setting(
        "",
        v.text("TEXT"),
        Kind.FREE,
        "The prompt for all samples; for a chat, Hello.",
        applies=When(
            lambda s: s["sample_tokens"] or s["report_samples"],
            "with --sample-tokens or --report-samples",
        ),
    )
    report_samples: bool = setting(True, v.SWITCH, Kind.FREE, "Write samples for report.html.")
    report_to: str = setting(
        "none",
        v.TRACKERS,
        Kind.FREE,
        "Also log metrics to TensorBoard, Weights & Biases or MLflow; several with commas.",
    )
    log_format: str = setting(
        "auto",
        v.choice("auto", "plain", "json"),
        Kind.FREE,
        "auto draws a progress bar on a terminal and prints plain lines elsewhere.",
    )
    json: bool = setting(
        False, v.SWITCH, Kind.FREE, "With --dry-run or --eval-only: print one JSON object."
    )
