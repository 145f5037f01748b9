"""`trainer sft` beside TRL's SFTTrainer: tokens a second and peak memory, on the same rows.

Both train one epoch of 16 rows a step, with float32 weights and the loss on answers. Speed is the
rows' tokens over the time spent in steps. Memory is the peak of the whole process, which for us
includes saving. The cases run in turn, and the medians are shown.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from measure import TRAINER, measure

PEER = (sys.executable, Path(__file__).with_name("trl_sft.py"))
ROWS_PER_STEP = 16


def peer_options(batch: int, *, bf16: bool) -> str:
    return json.dumps(
        {
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": ROWS_PER_STEP // batch,
            "gradient_checkpointing": False,
            "bf16": bf16,
        }
    )


CASES = {
    "trl-float32": peer_options(1, bf16=False),
    "trl-float32-batch-2": peer_options(2, bf16=False),
    "trl-float32-batch-4": peer_options(4, bf16=False),
    "ours-float32": "--dtype float32 --no-gradient-checkpointing",
    "trl-bfloat16": peer_options(1, bf16=True),
    "trl-bfloat16-batch-2": peer_options(2, bf16=True),
    "trl-bfloat16-batch-4": peer_options(4, bf16=True),
    "ours-bfloat16": "--dtype bfloat16 --no-gradient-checkpointing",
    "ours-defaults": "",
}


def run_case(name: str, model: str, rows: Path) -> tuple[float, float, float]:
    """Seconds in steps, peak MiB, and the mean loss of the steps."""
    if name.startswith("trl"):
        ran = measure(*PEER, model, rows, CASES[name])
        result = json.loads(ran.output.splitlines()[-1])
        return result["seconds"], ran.peak_mib, result["loss"]
    with tempfile.TemporaryDirectory() as out:
        recipe = "--epochs 1 --val-fraction 0 --schedule constant --warmup-steps 0 --log-interval 1"
        flags = f"{recipe} {CASES[name]}".split()
        ran = measure(*TRAINER, "sft", "--model", model, "--data", rows, "--out", out, *flags)
        steps = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    before = [0, *(step["tokens"] for step in steps)]
    seconds = sum(
        (step["tokens"] - done) / step["tokens_per_second"]
        for step, done in zip(steps, before, strict=False)
    )
    return seconds, ran.peak_mib, mean(step["loss"] for step in steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help="JSONL of question and answer, such as GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        help="leave out bfloat16 on a CPU without it",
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
                runs.append(run_case(name, arguments.model, rows))
    print(f"{tokens:,} tokens\n{'':22} tokens/s  peak MiB   loss  (each run's tokens/s)")
    for name, runs in results.items():
        seconds, memory, loss = map(median, zip(*runs, strict=True))
        each = " ".join(f"{tokens / run[0]:.0f}" for run in runs)
        print(f"{name:22} {tokens / seconds:8.0f} {memory:9,.0f} {loss:6.3f}  ({each})")
