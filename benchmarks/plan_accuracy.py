"""What --dry-run foresees beside what the same command then takes, across the pipelines.

Time is the whole process, and memory its peak resident size. Models must be downloaded already,
since a plan counts no download.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import TRAINER, measure

SMALL, MEDIUM, LARGE = (
    f"--model HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
TEXT, RECORDS = (
    "--data {text}",
    "--data {records} --epochs 1 --val-fraction 0.1 --defaults-version 3",
)
FEW_RECORDS = f"{RECORDS} --max-examples 9 --grad-accum 4"
CASES = {
    "gpt-cpu_quick": f"gpt {TEXT} --preset cpu_quick",
    "gpt-demo": "gpt --preset demo",
    "gpt-quick_test": f"gpt {TEXT} --preset quick_test --max-steps 4 --eval-iters 4",
    "gpt-classic": f"gpt {TEXT} --arch gpt2 --optimizer adamw --layers 4 --heads 4 --width 256 "
    "--seq-len 256 --batch-size 16 --grad-accum 1 --tokenizer bpe:4096 --max-steps 30 "
    "--eval-iters 4",
    "gpt-gpu_16gb": f"gpt {TEXT} --grad-accum 2 --max-steps 4 --eval-iters 2",
    "continual-demo": "continual --preset demo",
    "sft-demo": "sft --preset demo",
    "sft": f"sft {SMALL} {RECORDS} --max-examples 54 --gradient-checkpointing",
    "sft-float32": f"sft {SMALL} {RECORDS} --max-examples 36 --dtype float32",
    "instruct-gpt2": f"instruct {RECORDS}",
    "lora-demo": "lora --preset demo",
    "lora": f"lora {SMALL} {RECORDS} --max-examples 54",
    "lora-900MiB": f"lora {SMALL} {RECORDS} --max-examples 36 --memory-limit 900MiB",
    "lora-1.7B-2GiB": f"lora {LARGE} {RECORDS} --max-examples 10 --grad-accum 4 --memory-limit 2g",
    # The planner's constants were not fitted to these.
    "gpt-wide": f"gpt {TEXT} --layers 2 --heads 10 --width 640 --seq-len 384 --batch-size 6 "
    "--grad-accum 1 --tokenizer bpe:8192 --max-steps 4 --eval-iters 2",
    "sft-360M": f"sft {MEDIUM} {FEW_RECORDS}",
    "lora-360M": f"lora {MEDIUM} {FEW_RECORDS} --rank 32",
    "lora-360M-800MiB": f"lora {MEDIUM} {FEW_RECORDS} --memory-limit 800MiB",
    "lora-360M-int8": f"lora {MEDIUM} {FEW_RECORDS} --quantize-base int8",
    "lora-1.7B-int8-1GiB": f"lora {LARGE} {FEW_RECORDS} --quantize-base int8 --memory-limit 1g",
}


def compare(name: str, text: Path, records: Path) -> None:
    words = [word.format(text=text, records=records) for word in CASES[name].split()]
    with tempfile.TemporaryDirectory() as out:
        command = [*TRAINER, *words, "--out", out, "--no-async-save"]  # whose copy is optional
        plan = json.loads(measure(*command, "--dry-run", "--json").output)["plan"]
        ran = measure(*command)
        written = sum(path.stat().st_size for path in Path(out).rglob("*") if path.is_file())
    cells = [
        *_beside(plan["peak_memory_bytes"] / 2**20, ran.peak_mib),
        *_beside(plan["seconds"], ran.seconds),
        f"{plan['disk_bytes'] / 2**20:,.0f}",
        f"{written / 2**20:,.0f}",
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _beside(planned: float, measured: float) -> list[str]:
    return [f"{planned:,.0f}", f"{measured:,.0f}", f"{planned / measured - 1:+.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as war-and-peace.txt")
    parser.add_argument("records", type=Path, help="such as qa-gsm8k-train.jsonl")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print(
        "| Case | MiB: plan | run | error | Seconds: plan | run | error | Disk MiB: plan | left |"
    )
    for name in arguments.cases:
        compare(name, arguments.text, arguments.records)
