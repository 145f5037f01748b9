"""Tests the CUDA paths on this machine's GPU, then measures it beside a compiled nanoGPT.

It makes its own data and models, and needs no network. --device cpu rehearses it at a small size.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from measure import TRAINER, flags, logged_steps, measure
from nanogpt import Model, adamw
from torch._inductor.utils import fresh_cache

from trainer.cli.app import run
from trainer.host import devices
from trainer.host.signals import StopRequest
from trainer.models.footprint import gpt_footprint
from trainer.settings.errors import Stopped
from trainer.settings.gpt import GptSettings
from trainer.settings.layers import resolve

VOCABULARY = 16_384  # of the default tokenizer
WARM_STEPS, TIMED_STEPS = 3, 10
TINY = {"n_layer": 2, "n_head": 2, "n_embd": 128, "seq_len": 64, "batch_size": 4, "grad_accum": 2}
AIM = 1.2
LARGER = "nanoGPT, 4 batches a pass"

Settings = dict[str, Any]


class SkippedError(Exception):
    pass


class StopAfter(StopRequest):
    """Stops once the run has logged that many steps."""

    def __init__(self, out: Path, steps: int) -> None:
        super().__init__()
        self._metrics, self._steps = out / "metrics.jsonl", steps

    def check(self) -> None:
        if self._metrics.exists() and self._metrics.read_text().count("\n") >= self._steps:
            raise Stopped("SIGTERM")


def result_of(out: Path) -> Settings:
    return json.loads((out / "run.json").read_text())["result"]


def weights_of(out: Path) -> str:
    return result_of(out)["weights_sha256"]


def require_close(out: Path, other: Path, share: float) -> None:
    steps = logged_steps(out), logged_steps(other)
    for name, allowed in (("loss", share), ("grad_norm", 5 * share)):
        np.testing.assert_allclose(*([step[name] for step in each] for each in steps), rtol=allowed)
    result = result_of(out)
    assert result["val_loss"] < (result["initial_val_loss"] or steps[0][0]["loss"]), (
        "nothing learnt"
    )


class Checks:
    """Each method whose name starts with check_ is one."""

    def __init__(self, device: str, work: Path) -> None:
        self.device, self.work, self.is_gpu = device, work, device == "cuda"
        self._runs = 0
        words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "a", "mat."], (4000, 9))
        (work / "text.txt").write_text("\n".join(map(" ".join, words)))
        rows = [
            {"prompt": " ".join(row[:3]), "completion": " ".join(row[3 : 4 + index % 6])}
            for index, row in enumerate(words[:64])
        ]
        (work / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        common = {"max_steps": 8, "log_interval": 1, "learning_rate": 2e-3, "warmup_steps": 1}
        self._gpt = (
            TINY | common | {"data": work / "text.txt", "tokenizer": "bytes", "eval_iters": 2}
        )
        self.base = self.train("gpt", device="cpu", dtype="float32")
        trained = self.train("gpt", device="cpu", dtype="float32", max_steps=60)
        self._tuning = common | {"data": work / "rows.jsonl", "model": trained, "export": "none"}
        self._tuning |= {"batch_size": 4, "grad_accum": 2, "tokens_per_pass": 96}

    def train(
        self, pipeline: str, *, out: Path | None = None, stop_at: int = 0, **changes: Any
    ) -> Path:
        self._runs += 1
        out = out or self.work / f"run-{self._runs}"
        own = self._gpt if pipeline == "gpt" else self._tuning
        arguments = [pipeline, *flags(own | {"device": self.device, "out": out} | changes)]
        said = io.StringIO()
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            status = run(arguments, StopAfter(out, stop_at) if stop_at else StopRequest())
        self.said = said.getvalue()
        assert status == (75 if stop_at else 0), self.said
        return out

    def _compiled_and_resumed(self, pipeline: str) -> None:
        exact = self.train(pipeline, device="cpu", dtype="float32")
        # On a CPU the rehearsal compiles only gpt: each takes most of a minute there.
        settings = {"compile": self.is_gpu or pipeline == "gpt"}
        straight = self.train(pipeline, **settings)
        require_close(straight, exact, 0.03)
        resumed = self.train(pipeline, stop_at=3, **settings)
        # As on another machine: rows of varying length are where new kernels could differ.
        with fresh_cache() if pipeline == "instruct" else contextlib.nullcontext():
            self.train(pipeline, out=resumed, **settings)
        assert weights_of(resumed) == weights_of(straight)

    def check_gpt_matches_the_cpu_and_resumes_exactly(self) -> None:
        self._compiled_and_resumed("gpt")

    def check_full_tuning_matches_the_cpu_and_resumes_exactly(self) -> None:
        self._compiled_and_resumed("instruct")

    def check_lora_matches_the_cpu_and_resumes_exactly(self) -> None:
        self._compiled_and_resumed("lora")

    def check_float16_with_its_scaler(self) -> None:
        require_close(self.train("gpt", dtype="float16"), self.base, 0.03)

    def check_dropout_recomputing_and_sgd_repeat(self) -> None:
        settings = {"arch": "gpt2", "dropout": 0.1, "optimizer": "sgd"}
        recomputed = self.train("gpt", gradient_checkpointing=True, **settings)
        assert weights_of(recomputed) == weights_of(self.train("gpt", **settings))

    def check_kernels_that_are_not_deterministic(self) -> None:
        require_close(self.train("gpt", deterministic=False), self.base, 0.03)

    def check_streamed_weights(self) -> None:
        streamed = self.train("lora", weights="streamed")
        require_close(streamed, self.train("lora", weights="resident"), 0.01)

    def check_nf4(self) -> None:
        if importlib.util.find_spec("bitsandbytes") is None:
            raise SkippedError("bitsandbytes is not installed")
        require_close(self.train("lora", quantize_base="nf4"), self.train("lora"), 0.1)

    def check_no_pass_waits_for_the_gpu(self) -> None:
        self._require_gpus(1)
        from trainer.engine.learner import Learner

        backward = Learner._backward

        def strictly(*args: Any) -> torch.Tensor:
            torch.cuda.set_sync_debug_mode("error")
            try:
                return backward(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        with mock.patch.object(Learner, "_backward", strictly):
            self.train("gpt", compile=True)

    def check_a_step_that_does_not_fit_is_shrunk(self) -> None:
        """Most of the card is taken, which the plan does not know."""
        self._require_gpus(1)
        torch.cuda.empty_cache()
        taken = torch.empty(
            torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda"
        )
        self.train("gpt", n_layer=8, batch_size=1024, grad_accum=1, max_steps=2, eval_iters=1)
        del taken
        assert "Going on with smaller passes" in self.said

    def check_two_gpus(self) -> None:
        self._require_gpus(2)
        for parallel in ("ddp", "fsdp"):
            require_close(self.train("gpt", processes=2, parallel=parallel), self.base, 0.03)

    def _require_gpus(self, count: int) -> None:
        if not self.is_gpu or devices.count_gpus() < count:
            raise SkippedError(f"needs {count} GPU{'s' * (count > 1)}")


def passes(name: str, check: Callable[[], None]) -> bool:
    started, outcome = time.perf_counter(), "ok"
    try:
        check()
    except SkippedError as skipped:
        outcome = f"skipped: {skipped}"
    except Exception:
        outcome = f"FAILED\n{traceback.format_exc()}"
    label = name.removeprefix("check_").replace("_", " ")
    print(f"{label} ({time.perf_counter() - started:.0f} s): {outcome}", flush=True)
    return not outcome.startswith("FAILED")


def speed_settings(device: str) -> Settings:
    small = TINY | {"compile": False} if device == "cpu" else {"compile": True}
    return {"preset": "rtx3090_8h", "device": device, **small}


def shape_of(device: str) -> GptSettings:
    given = {name: str(value) for name, value in speed_settings(device).items()}
    return resolve("gpt", GptSettings, given).settings


def peak_bytes(device: str) -> int | None:
    return torch.cuda.max_memory_reserved() if device == "cuda" else None


def time_ours(device: str, work: Path, *, deterministic: bool) -> Settings:
    data, out = work / "tokens", work / f"timed-{deterministic}"
    data.mkdir(exist_ok=True)
    np.random.default_rng(0).integers(VOCABULARY, size=1 << 21).astype("<u2").tofile(
        data / "train.bin"
    )
    (data / "meta.json").write_text(json.dumps({"vocab_size": VOCABULARY}))
    settings = speed_settings(device) | {"data": data, "out": out, "deterministic": deterministic}
    settings |= {"max_steps": WARM_STEPS + TIMED_STEPS, "log_interval": 1, "eval_iters": 1}
    with contextlib.redirect_stdout(io.StringIO()):
        assert run(["gpt", *flags(settings), "--val-fraction=0"], StopRequest()) == 0
    rates = [step["tokens_per_second"] for step in logged_steps(out)[WARM_STEPS:]]
    shape = shape_of(device)
    return {
        "rate": float(np.median(rates)),
        "flops": gpt_footprint(shape, shape.seq_len, VOCABULARY).flops_per_token,
        "peak": peak_bytes(device),
    }


def time_nanogpt(device: str, joined: int) -> Settings:
    """As its train.py: one compiled model, autocast, TF32, fused AdamW and pinned batches.

    That many of the preset's batches make a pass, as they may in ours.
    """
    shape, is_gpu = shape_of(device), device == "cuda"
    torch.set_float32_matmul_precision("high" if is_gpu else "highest")
    dtype = getattr(torch, devices.best_dtype(device, shape.n_embd))
    model = Model(VOCABULARY, shape.n_layer, shape.n_head, shape.n_embd, shape.seq_len).to(device)
    optimizer, loss_of = adamw(model, fused=True), torch.compile(model, disable=not shape.compile)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    tokens, seconds = shape.sequences_per_step * shape.seq_len, []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        started = time.perf_counter()
        for _ in range(shape.grad_accum // joined):
            rows = torch.randint(
                VOCABULARY, (joined * shape.batch_size, shape.seq_len + 1), pin_memory=is_gpu
            )
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                loss = loss_of(rows.to(device, non_blocking=True)) / tokens
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()  # waits for the step
        seconds.append(time.perf_counter() - started)
    matrices = sum(each.numel() for each in model.parameters()) - model.positions.weight.numel()
    return {
        "rate": tokens / float(np.median(seconds[WARM_STEPS:])),
        "flops": 6 * (matrices + shape.n_layer * shape.n_embd * shape.seq_len),
        "peak": peak_bytes(device),
    }


def matrix_rate(device: str) -> float:
    if device == "cpu":
        return devices.cpu_matrix_rate(2048)
    size, seconds = 8192, []
    matrix = torch.randn(size, size, device=device).to(
        getattr(torch, devices.best_dtype(device, size))
    )
    for _ in range(12):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


CASES: dict[str, Callable[[str, Path], Settings]] = {
    "nanoGPT": lambda device, _: time_nanogpt(device, 1),
    "trainer": lambda device, work: time_ours(device, work, deterministic=True),
    LARGER: lambda device, _: time_nanogpt(device, 4),
    "trainer --no-deterministic": lambda device, work: time_ours(device, work, deterministic=False),
}


def compare_speed(device: str, peak_tflops: float | None) -> None:
    """Each in a process of its own, for its peak memory and its own settings of torch."""
    names = list(CASES) if device == "cuda" else list(CASES)[:2]
    if device == "cuda" and devices.memory_of(device, None) < 20 << 30:
        names.remove(LARGER)
    command = [TRAINER[0], __file__, f"--device={device}"]
    found = {name: json.loads(measure(*command, f"--time={name}").output) for name in names}
    peak = peak_tflops * 1e12 if peak_tflops else matrix_rate(device)
    machine = devices.gpu_name(device) or "a CPU, at a small shape: a rehearsal"
    source = "given" if peak_tflops else "measured"
    print(f"\nrtx3090_8h on {machine}; MFU of {peak / 1e12:.3g} TFLOP/s, as {source}")
    baseline = max(facts["rate"] for name, facts in found.items() if name.startswith("nanoGPT"))
    for name, facts in found.items():
        memory = f", peak {facts['peak'] / 2**30:.1f} GiB" if facts["peak"] else ""
        rate, ratio = facts["rate"], facts["rate"] / baseline
        share = rate * facts["flops"] / peak
        print(f"{name}: {rate:,.0f} tokens/s, MFU {share:.0%}{memory}, ratio {ratio:.2f}")
    print(f"Ratios are to nanoGPT at its best. The aim on a GPU is {AIM}.")


def main(arguments: argparse.Namespace, work: Path) -> int:
    if arguments.time:
        print(json.dumps(CASES[arguments.time](arguments.device, work)))
        return 0
    if arguments.device == "cuda" and not devices.has_gpu():
        sys.exit("There is no GPU here. --device cpu rehearses without one.")
    started = time.perf_counter()
    compare_speed(arguments.device, arguments.peak_tflops)  # first, while the card is empty
    print()
    checks = Checks(arguments.device, work)
    names = [name for name in vars(Checks) if name.startswith("check_")]
    failures = sum(not passes(name, getattr(checks, name)) for name in names)
    print(f"\n{failures} of {len(names)} checks failed, in {time.perf_counter() - started:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--peak-tflops", type=float, help="the card's rated peak, for MFU")
    parser.add_argument("--time", choices=CASES, help=argparse.SUPPRESS)
    # cuBLAS reads this once, and the first to use it here is not a deterministic run.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parser.parse_args(), Path(folder)))
