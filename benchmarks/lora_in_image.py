"""`trainer lora` in the image, under a container's memory limit, with no swap and a cold cache.

Useful work is 4 x matrix parameters x tokens, so recomputing counts as waste. It is set against the
float32 matrix rate, measured before and after. With no --records, each row is full and trained
throughout. Other flags go to `trainer lora`.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import torch
from measure import measure, seconds_in_steps
from random_model import INDEX, write_8b_shape
from transformers import AutoConfig, AutoModelForCausalLM

from trainer.host.devices import cpu_matrix_rate

ENGINE = Path(__file__).resolve().parent.parent / "docker" / "engine.sh"


def matrix_parameters(model: Path) -> int:
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).modules()
    return sum(each.weight.numel() for each in modules if isinstance(each, torch.nn.Linear))


def matrix_rates() -> list[float]:
    return [cpu_matrix_rate(2048, repeats=1) for _ in range(100)]


def forget_cached(model: Path) -> None:
    """Pages that the host has cached would be neither read nor charged to the container."""
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: Path, memory: str, records: Path | None, flags: list[str], work: Path) -> None:
    rows, out = work / f"rows{records.suffix if records else '.jsonl'}", work / "out"
    if records:
        shutil.copy(records, rows)
    else:
        texts = (" ".join(map(str, range(first, first + 600))) for first in range(64))
        rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    out.mkdir()
    # File by file, since in the hub's cache each is a link to elsewhere.
    mounts = [f"{path.resolve()}:/model/{path.name}:ro" for path in model.iterdir()]
    mounts += [f"{rows}:/data/{rows.name}:ro", f"{out}:/output"]
    engine = subprocess.check_output(ENGINE, text=True).strip()
    options = [f"--memory={memory}", f"--memory-swap={memory}", f"--user={os.getuid()}"]
    options += ["--rm", "--network=none", *(f"--volume={mount}" for mount in mounts)]

    rates = matrix_rates()
    forget_cached(model)
    ran = measure(
        engine, "run", *options, "trainer:cpu-lowmem", "lora", "--model=/model",
        "--log-interval=1", *flags,
    )  # fmt: skip
    rates += matrix_rates()
    result = json.loads((out / "run.json").read_text())["result"]
    seconds = seconds_in_steps(out)
    useful = 4 * matrix_parameters(model) * result["tokens"] / seconds
    print(ran.output)
    print(
        f"{result['tokens']:,} tokens in {seconds:.0f} s of steps, {ran.seconds:.0f} s in all: "
        f"{result['tokens'] / seconds:.1f} tokens/s\n"
        f"peak {result['peak_memory_bytes'] / 2**20:,.0f} MiB under --memory {memory}\n"
        f"useful work {useful / 1e9:.0f} GFLOP/s: "
        f"{useful / median(rates):.0%} of the median matrix rate, {median(rates) / 1e9:.0f}, and "
        f"{useful / max(rates):.0%} of the best, {max(rates) / 1e9:.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "model", type=Path, help="a model folder; if empty, the 8B shape goes there"
    )
    parser.add_argument("--memory", default="2g")
    parser.add_argument("--records", type=Path)
    arguments, flags = parser.parse_known_args()
    if not any((arguments.model / name).exists() for name in (INDEX, "model.safetensors")):
        write_8b_shape(arguments.model)
    with tempfile.TemporaryDirectory() as work:
        main(arguments.model, arguments.memory, arguments.records, flags, Path(work))
