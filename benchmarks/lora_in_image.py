"""`trainer lora` in the image, under a container's memory limit, with no swap and a cold cache.

Useful work is 4 x matrix parameters x tokens, so gradient checkpointing counts as waste. Shared
cores change their speed by the minute, so the container is paused now and then to measure the
float32 matrix rate, and those pauses are not counted. With no --records, each row is full and
trained throughout. With --merge it then merges the adapter under the same limit. Other flags go to
`trainer lora`, or to the --pipeline that is named.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from statistics import harmonic_mean

import torch
from measure import matrix_rate, measure, seconds_in_steps
from random_model import INDEX, write_8b_shape
from transformers import AutoConfig, AutoModelForCausalLM

from trainer.host.devices import best_dtype

ENGINE = Path(__file__).resolve().parent.parent / "docker" / "engine.sh"


def matrix_parameters(model: Path) -> int:
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).modules()
    return sum(module.weight.numel() for module in modules if isinstance(module, torch.nn.Linear))


class RateProbe(threading.Thread):
    """Pauses the container every ten seconds to measure the matrix rate."""

    def __init__(self, engine: str, container: str, run: Path) -> None:
        super().__init__(daemon=True)
        self.rates: list[float] = []
        self.paused_seconds = 0.0
        self._engine, self._container, self._run = engine, container, run

    def run(self) -> None:
        while True:
            time.sleep(10)
            if (self._run / "events.jsonl").exists() and self._tell("pause"):
                started = time.perf_counter()
                self.rates.append(matrix_rate(best_dtype("cpu", width=2048)))
                self.paused_seconds += time.perf_counter() - started
                self._tell("unpause")

    def _tell(self, action: str) -> bool:
        command = [self._engine, action, self._container]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0


def forget_cached(model: Path) -> None:
    """Drop the model's files from the host's page cache.

    Cached pages would be neither read nor charged to the container.
    """
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(arguments: argparse.Namespace, flags: list[str], work: Path) -> None:
    model, memory, records = arguments.model, arguments.memory, arguments.records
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
    options += [
        f"--name={work.name}",
        "--rm",
        "--network=none",
        *(f"--volume={mount}" for mount in mounts),
    ]

    probe = RateProbe(engine, work.name, out)
    forget_cached(model)
    if not records:  # a pause in an evaluation would be taken off the steps
        probe.start()
    ran = measure(
        engine, "run", *options, "trainer:cpu-lowmem", arguments.pipeline, "--model=/model",
        "--log-interval=1", *(() if records else ["--val-fraction=0"]), *flags,
    )  # fmt: skip
    result = json.loads((out / "run.json").read_text())["result"]
    seconds = seconds_in_steps(out) - probe.paused_seconds
    useful = 4 * matrix_parameters(model) * result["tokens"] / seconds
    print(ran.output)
    print(
        f"{result['tokens']:,} tokens in {seconds:.0f} s of steps, {ran.seconds:.0f} s in all: "
        f"{result['tokens'] / seconds:.1f} tokens/s\n"
        f"peak {result['peak_memory_bytes'] / 2**20:,.0f} MiB under --memory {memory}"
    )
    if probe.rates:
        rate = harmonic_mean(probe.rates)
        print(
            f"useful work {useful / 1e9:.0f} GFLOP/s: {useful / rate:.0%} of the matrix rate, "
            f"{rate / 1e9:.0f} (from {min(probe.rates) / 1e9:.0f} to {max(probe.rates) / 1e9:.0f})"
        )
    for kind in arguments.merge:
        forget_cached(model)
        wanted = "--format=hf" if kind == "hf" else f"--quantize={kind}"
        ran = measure(
            engine, "run", *options, "trainer:cpu-lowmem", "export", "/output", "--merge", wanted,
            f"--out=/output/merged/{kind}", "--json",
        )  # fmt: skip
        facts = json.loads(ran.output)
        print(
            f"merged as {kind}: {facts['bytes'] / 1e9:.1f} GB in {ran.seconds:.0f} s, "
            f"peak {facts['peak_memory_bytes'] / 2**20:,.0f} MiB"
        )
        shutil.rmtree(out / "merged")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "model", type=Path, help="a model folder; if empty, the 8B shape goes there"
    )
    parser.add_argument("--memory", default="2g")
    parser.add_argument("--pipeline", choices=["lora", "dpo"], default="lora")
    parser.add_argument("--records", type=Path)
    parser.add_argument("--merge", nargs="*", default=[], metavar="hf|QUANTIZE")
    arguments, flags = parser.parse_known_args()
    if not any((arguments.model / name).exists() for name in (INDEX, "model.safetensors")):
        write_8b_shape(arguments.model)
    with tempfile.TemporaryDirectory() as work:
        main(arguments, flags, Path(work))
