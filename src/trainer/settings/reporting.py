"""The settings for what a run logs, samples and exports."""

from dataclasses import dataclass

from trainer.settings import values as v
from trainer.settings.declare import Kind, Settings, When, setting, when_set_to

FLOAT_TYPES = ("f32", "f16", "bf16")
# Those of llama-quantize that need no importance matrix, with their usual bits for a weight.
LLAMA_CPP_TYPES = {
    "q6_k": 6.6,
    "q5_k_m": 5.7,
    "q5_k_s": 5.6,
    "q5_1": 6.0,
    "q5_0": 5.6,
    "q4_k_m": 4.9,
    "q4_k_s": 4.7,
    "q4_1": 5.1,
    "iq4_nl": 4.7,
    "iq4_xs": 4.5,
    "q3_k_l": 4.3,
    "q3_k_m": 4.0,
    "q3_k_s": 3.7,
    "q2_k": 3.2,
}
WEIGHT_TYPES = (*FLOAT_TYPES, "q8_0", "q4_0", *LLAMA_CPP_TYPES)
ADAPTER_TYPES = ("f16", "f32")
QUANTIZE = v.Parser("TYPE", v.choice(*WEIGHT_TYPES).parse, options=WEIGHT_TYPES)
QUANTIZE_TYPES = (
    "f32, f16, bf16, q8_0 or q4_0; with llama-quantize also q4_k_m, q5_k_m, q6_k and more."
)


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
