"""Tests the CUDA paths on this machine's GPU, then measures speed and sweeps the learning rate.

It runs from a checkout with only torch and transformers, and makes its own data and models.
--device cpu rehearses it at a small size.
"""

import argparse
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# Functions of gpu_correctness.py, the slowest first. Each has a process to itself.
CHECKS = (
    "sft",
    "lora",
    "dpo",
    "grpo",
    "float16",
    "nf4",
    "streaming",
    "granite",
    "gpt",
    "eager",
    "two_gpus",
)
ALONE = ("out_of_memory",)
ON_REQUEST = ("nf4_8b",)
# Functions of gpu_speed.py. Ours are compared with the best of their peers.
RACES = {
    "gpt_speed": ("nanogpt", "nanogpt_large_batch", "trainer_gpt", "trainer_gpt_nondeterministic"),
    "lora_speed": ("transformers_lora", "trainer_lora"),
    "sft_speed": ("transformers_sft", "trainer_sft"),
}
PARTS = (*CHECKS, *ALONE, *RACES, "rates")
# The libraries of a run that torch and transformers do not bring. Each stand-in has a folder of its
# own, so that none hides a library that is installed.
STAND_INS = ("msgspec", "psutil", "xopen")

Facts = dict[str, Any]


class Job:
    """A function in a process of its own, so that a crash or a hang ends nothing else."""

    def __init__(self, function: str, device: str, work: Path, deadline: float) -> None:
        self._started, self._is_late = time.monotonic(), False
        self._errors = work / f"{function}.log"
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, HERE / "gpu_job.py", function, device, work],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self._timer = threading.Timer(deadline - self._started, self._end_late)
        self._timer.daemon = True
        self._timer.start()

    def receive(self) -> Facts:
        """Wait for the job's next message. The last one has `outcome`."""
        assert self._process.stdout
        line = self._process.stdout.readline()
        message = json.loads(line) if line else {"outcome": "FAILED"}
        if "outcome" in message:
            self._timer.cancel()
            self._process.communicate()
            message["seconds"] = time.monotonic() - self._started
        if not line and self._is_late:
            message["outcome"] = "unfinished: --seconds ran out"
        elif not line:
            message["outcome"] += "\n" + self._errors.read_text()[-3000:]
        return message

    def proceed(self) -> None:
        """Tell a job that waits for its turn to start."""
        with suppress(BrokenPipeError):
            print(file=self._process.stdin, flush=True)

    def _end_late(self) -> None:
        self._is_late = True
        self._process.kill()


class Session:
    """One run of the chosen parts, under one deadline."""

    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self._arguments, self._work = arguments, work
        self._deadline = time.monotonic() + arguments.seconds
        self.outcomes: list[str] = []

    def run(self) -> None:
        machine = self._start("gpu_speed.machine").receive()
        if machine["outcome"] != "ok":
            sys.exit(machine["outcome"])
        peak = 1e12 * (self._arguments.peak_tflops or 0) or machine["matrix_rate"]
        print(f"{machine['description']}\nMFU is of {peak / 1e12:.3g} TFLOP/s.\n", flush=True)
        with ThreadPoolExecutor(machine["checks_at_once"]) as pool:
            list(pool.map(self._check, self._chosen(*ON_REQUEST, *CHECKS)))
        for name in self._chosen(*ALONE):
            self._check(name)
        self._race(machine["races_at_once"], peak)
        if self._chosen("rates"):
            job = self._start("gpu_speed.rates")
            while "outcome" not in (message := job.receive()):
                print(message["line"], flush=True)
            self._show("rates", message)

    def _check(self, name: str) -> None:
        self._show(name, self._start(f"gpu_correctness.{name}").receive())

    def _race(self, at_once: int, peak: float) -> None:
        rates = {}
        names = [name for race in self._chosen(*RACES) for name in RACES[race]]
        for name, facts in self._timed(names, at_once):
            if "rate" in facts:
                rates[name] = facts["rate"]
                share = facts["rate"] * facts["flops"] / peak
                facts["note"] = f"{facts['rate']:,.0f} tokens/s, MFU {share:.0%}, {facts['note']}"
            self._show(name, facts)
            (race,) = (entrants for entrants in RACES.values() if name in entrants)
            peers = [
                rates[peer] for peer in race if peer in rates and not peer.startswith("trainer")
            ]
            if name.startswith("trainer") and name in rates and peers:
                print(f"  {rates[name] / max(peers):.2f} times its best peer", flush=True)

    def _timed(self, names: list[str], at_once: int) -> Iterator[tuple[str, Facts]]:
        """Yield each job's result. Several compile and warm up together; each is timed alone."""
        for first in range(0, len(names), at_once):
            jobs = {name: self._start(f"gpu_speed.{name}") for name in names[first:][:at_once]}
            messages = {name: job.receive() for name, job in jobs.items()}
            for name, job in jobs.items():
                if "outcome" not in messages[name]:
                    job.proceed()
                    messages[name] = job.receive()
                yield name, messages[name]

    def _chosen(self, *names: str) -> list[str]:
        return [name for name in names if name in self._arguments.only]

    def _start(self, function: str) -> Job:
        return Job(function, self._arguments.device, self._work, self._deadline)

    def _show(self, name: str, facts: Facts) -> None:
        self.outcomes.append(facts["outcome"].split()[0].rstrip(":"))
        note = f"; {facts['note']}" if facts.get("note") else ""
        print(f"{name} ({facts['seconds']:.0f} s): {facts['outcome']}{note}\n", end="", flush=True)


def set_environment(device: str, work: Path) -> None:
    """Set the environment as the CUDA images have it, with an empty cache of kernels."""
    paths = [HERE.parent / "src", *filter(None, [os.environ.get("PYTHONPATH")])]
    paths += [HERE / "stand_ins" / name for name in STAND_INS if not importlib.util.find_spec(name)]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["XDG_CACHE_HOME"] = str(work / "cache")
    if device == "cuda":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(work / "kernels")
        os.environ["CXX"] = "there-is-no-g++"
        if "microsoft" not in platform.release().lower() and "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def main(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as work:
        set_environment(arguments.device, Path(work))
        session = Session(arguments, Path(work))
        session.run()
    counts = (f"{count} {outcome}" for outcome, count in Counter(session.outcomes).items())
    print(f"\n{', '.join(counts)}, in {time.monotonic() - started:.0f} s.")
    return 1 if "FAILED" in session.outcomes else 75 if "unfinished" in session.outcomes else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS + ON_REQUEST, default=PARTS)
    parser.add_argument(
        "--seconds", type=float, default=480, help="give up on the rest after this; exits 75"
    )
    parser.add_argument("--peak-tflops", type=float, help="the card's rated peak, for MFU")
    sys.exit(main(parser.parse_args()))
