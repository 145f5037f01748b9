"""`trainer sft` or `lora` beside TRL's SFTTrainer: speed and peak memory on the same rows.

Both train one epoch of 16 rows a step, with the loss on answers; adapters are of rank 8 on all
linear layers. Speed is the rows' tokens over the time spent in steps. Memory is the peak of the
whole process, which for us includes saving. The cases run in turn, and the medians are shown.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from measure import TRAINER, logged_steps, measure, seconds_in_steps

PEER = (sys.executable, Path(__file__).with_name("trl_sft.py"))
ROWS_PER_STEP = 16


def peer(batch: int, *, bf16: bool = False, **others: str) -> str:
    return json.dumps(
        {
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": ROWS_PER_STEP // batch,
            "gradient_checkpointing": False,
            "bf16": bf16,
            **others,
        }
    )


CASES = {
    "trl-float32": peer(1),
    "trl-float32-batch-2": peer(2),
    "trl-float32-batch-4": peer(4),
    "ours-half-memory": "--dtype float32 --memory-limit {half}MiB",
    "ours-float32": "--dtype float32 --no-gradient-checkpointing",
    "trl-bfloat16": peer(1, bf16=True),
    "trl-bfloat16-batch-2": peer(2, bf16=True),
    "trl-bfloat16-batch-4": peer(4, bf16=True),
    "trl-bfloat16-weights": peer(1, weights="bfloat16"),
    "ours-bfloat16": "--dtype bfloat16 --no-gradient-checkpointing",
    "ours-defaults": "",
}


def run_case(
    pipeline: str, name: str, model: str, rows: Path, peer_mib: float
) -> tuple[float, float, float]:
    """Seconds in steps, peak MiB, and the mean loss of the steps."""
    if name.startswith("trl"):
        ran = measure(*PEER, pipeline, model, rows, CASES[name])
        result = json.loads(ran.output.splitlines()[-1])
        return result["seconds"], ran.peak_mib, result["loss"]
    with tempfile.TemporaryDirectory() as out:
        recipe = "--epochs 1 --val-fraction 0 --schedule constant --warmup-steps 0 --log-interval 1"
        flags = f"{recipe} {CASES[name].format(half=int(peer_mib / 2))}".split()
        ran = measure(*TRAINER, pipeline, "--model", model, "--data", rows, "--out", out, *flags)
        loss = mean(step["loss"] for step in logged_steps(Path(out)))
        return seconds_in_steps(Path(out)), ran.peak_mib, loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", choices=["sft", "lora"])
    parser.add_argument("records", type=Path, help="JSONL of question and answer, such as GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        required=True,
        help="ours-half-memory is limited to half the least peak of the trl cases before it",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        rows = Path(work, "rows.jsonl")
        lines = arguments.records.read_bytes().splitlines(keepends=True)
        rows.write_bytes(b"".join(lines[: arguments.steps * ROWS_PER_STEP]))
        inspected = measure(*TRAINER, "inspect", rows, "--model", arguments.model, "--json")
        tokens = json.loads(inspected.output)["tokens"]
        results: dict[str, list[tuple[float, float, float]]] = {
            name: [] for name in arguments.cases
        }
        for _ in range(arguments.repeats):
            for name, runs in results.items():
                peaks = [run[1] for case in results if "trl" in case for run in results[case]]
                least = min(peaks, default=0)
                runs.append(run_case(arguments.pipeline, name, arguments.model, rows, least))
    print(f"{tokens:,} tokens\n{'':22} tokens/s  peak MiB   loss  (each run's tokens/s)")
    for name, runs in results.items():
        seconds, memory, loss = map(median, zip(*runs, strict=True))
        each = " ".join(f"{tokens / run[0]:.0f}" for run in runs)
        print(f"{name:22} {tokens / seconds:8.0f} {memory:9,.0f} {loss:6.3f}  ({each})")
