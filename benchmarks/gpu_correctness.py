"""The checks of gpu_check.py: tiny models on the GPU, against float32 on the CPU."""

import importlib.util
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakSet

import numpy as np
import torch
from gpu_job import Place
from measure import logged_steps, run_here
from random_model import LLAMA_8B, write_chat_model, write_records
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from transformers import AutoConfig

from trainer.engine.learner import Learner
from trainer.errors import Stopped
from trainer.host import devices
from trainer.host.signals import StopRequest

TINY = {"n_layer": 2, "n_head": 2, "n_embd": 128, "seq_len": 64, "batch_size": 4, "grad_accum": 2}
GROUPED_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TINY_BASE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, **GROUPED_HEADS}
MOST_GRAPHS = 10

Facts = dict[str, Any]


class StopAfter(StopRequest):
    def __init__(self, step: int) -> None:
        super().__init__()
        self._last = step

    def check(self) -> None:
        if self.step >= self._last:
            raise Stopped("SIGTERM")


class Runs:
    """Tiny runs of one pipeline. Fine-tuning uses a bfloat16 base and rows with a shared prefix."""

    def __init__(self, place: Place, pipeline: str, family: str = "llama", **settings: Any) -> None:
        self._place, self._pipeline = place, pipeline
        work = place.work / f"{pipeline}-{family}"
        work.mkdir(exist_ok=True)
        words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "a", "mat."], (4000, 9))
        (work / "text.txt").write_text("\n".join(map(" ".join, words)))
        own: Facts = {"data": work / "text.txt", "eval_iters": 2}
        if pipeline == "gpt":
            own |= TINY | {"tokenizer": "bytes"}  # 257 tokens, so the head is padded
        else:
            config = AutoConfig.for_model(family, vocab_size=320, **TINY_BASE)
            own |= {"model": write_chat_model(work / "base", config), "export": "none"}
        if pipeline == "continual":
            own |= {"seq_len": 64, "batch_size": 4, "steps_per_epoch": 8}
        elif pipeline != "gpt":
            del own["eval_iters"]
            own |= {"data": write_records(work / "rows.jsonl", 64, 200, system="Be brief.")}
            own |= {"batch_size": 2, "grad_accum": 4, "micro_batch_tokens": 640}
        if pipeline == "dpo":
            _make_pairs(own["data"])
        common = {"max_steps": 8, "log_interval": 1, "learning_rate": 2e-3, "warmup_steps": 1}
        self._settings = common | own | {"device": place.device} | settings

    def train(self, *, out: Path | None = None, stop_at: int = 0, **changes: Any) -> Path:
        out = out or self._place.work / f"run-{len(list(self._place.work.glob('run-*')))}"
        stop, status = (StopAfter(stop_at), 75) if stop_at else (StopRequest(), 0)
        settings = self._settings | {"out": out} | changes
        self.said = run_here(self._pipeline, settings, stop, status)
        return out

    def require_like_the_cpu(self, run: Path, share: float = 0.03, **changes: Any) -> str:
        exact = self.train(device="cpu", dtype="float32", **changes)
        steps = logged_steps(run), logged_steps(exact)
        losses, norms = (
            np.array([[step[name] for step in logged] for logged in steps], float)
            for name in ("loss", "grad_norm")
        )
        np.testing.assert_allclose(*losses, rtol=share)
        np.testing.assert_allclose(*norms, rtol=5 * share)
        assert losses[0, -1] < losses[0, 0], "nothing was learnt"
        return f"losses within {abs(losses[0] / losses[1] - 1).max():.2%} of the CPU's"

    def check_compiled(self, *, cold_resume: bool = False, **changes: Any) -> Facts:
        """Check a compiled run against the CPU, and that it resumes exactly.

        A rehearsal on a CPU compiles only gpt.
        """
        compiles = self._place.is_gpu or (self._pipeline == "gpt" and not changes)
        settings = {"compile": compiles, **changes}
        counters.clear()
        straight = self.train(**settings)
        graphs = counters["stats"]["unique_graphs"]
        assert compiles == (graphs > 0) and graphs <= MOST_GRAPHS, f"{graphs} graphs"
        resumed = self.train(stop_at=3, **settings)
        # As on another machine: rows of varying length are where new kernels could differ.
        with fresh_cache() if cold_resume else nullcontext():
            self.train(out=resumed, **settings)
        assert weights_of(resumed) == weights_of(straight), "a resumed run has other weights"
        return {"note": f"{self.require_like_the_cpu(straight)}, {graphs} graphs, resumes exactly"}


def _make_pairs(path: Path) -> None:
    """Give each chat a rejected answer, which starts like its own and goes on in capitals."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    with path.open("w") as file:
        for row in rows:
            answer = row["messages"][-1]["content"]
            print(json.dumps(row | {"rejected": answer[:4] + answer[4:].upper()}), file=file)


def weights_of(run: Path) -> str:
    return json.loads((run / "run.json").read_text())["result"]["weights_sha256"]


def gpt(place: Place) -> Facts:
    backward, compiled = Learner._backward, WeakSet()

    def never_waiting(self: Learner, *args: Any) -> torch.Tensor:
        torch.cuda.set_sync_debug_mode("error" if self in compiled else "default")
        compiled.add(self)
        try:
            return backward(self, *args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(Learner, "_backward", never_waiting if place.is_gpu else backward):
        return Runs(place, "gpt").check_compiled()


def sft(place: Place) -> Facts:
    return Runs(place, "sft", "qwen3").check_compiled(cold_resume=True)


def granite(place: Place) -> Facts:
    """Check a model whose layers multiply by Python floats, and are not of a kind that we fuse."""
    return Runs(place, "sft", "granite").check_compiled()


def lora(place: Place) -> Facts:
    return Runs(place, "lora").check_compiled()


def dpo(place: Place) -> Facts:
    """Check rows that each share another prefix. A low rate keeps the loss well above 0."""
    return Runs(place, "dpo", learning_rate=1e-4).check_compiled()


def grpo(place: Place) -> Facts:
    """Check sampling against the CPU's, and an exact resume between two steps on one batch.

    Rounding changes the samples, so only the entropy of the first step is compared.
    """
    own = {"reward": "regex:[aet]", "generations": 4, "max_new_tokens": 12, "max_steps": 4}
    runs = Runs(place, "grpo", **own, iterations=2, beta=0.1, top_p=0.95, val_fraction=0.05)
    straight, resumed = (runs.train(compile=place.is_gpu, stop_at=step) for step in (0, 3))
    runs.train(out=resumed, compile=place.is_gpu)
    assert weights_of(resumed) == weights_of(straight), "a resumed run has other weights"
    first, exact = (
        logged_steps(run)[0]
        for run in (straight, runs.train(device="cpu", dtype="float32", max_steps=1))
    )
    assert first["grad_norm"] > 0, "no group had a signal"
    np.testing.assert_allclose(first["entropy"], exact["entropy"], rtol=0.03)
    share = abs(first["entropy"] / exact["entropy"] - 1)
    return {"note": f"entropy within {share:.2%} of the CPU's, resumes exactly"}


def float16(place: Place) -> Facts:
    """Check what a Turing card gets: a loss scale, and a bfloat16 base converted as it is used."""
    notes = (Runs(place, name).check_compiled(dtype="float16")["note"] for name in ("gpt", "lora"))
    return {"note": "; ".join(notes)}


def streaming(place: Place) -> Facts:
    return Runs(place, "lora").check_compiled(weights="streamed", recomputed_layers=2)


def nf4(place: Place) -> Facts:
    return (
        _skip_without("bitsandbytes") or Runs(place, "lora", quantize_base="nf4").check_compiled()
    )


def eager(place: Place) -> Facts:
    """Check uncompiled runs, and the commands that read them."""
    runs = Runs(place, "gpt")
    runs.require_like_the_cpu(runs.train(deterministic=False))
    classic = {"arch": "gpt2", "dropout": 0.1, "optimizer": "sgd"}
    checkpointed = runs.train(gradient_checkpointing=True, **classic)
    plain = runs.train(**classic)
    assert weights_of(checkpointed) == weights_of(plain), "gradient checkpointing changes bits"
    for pipeline, family in (
        ("continual", "qwen3"),
        ("instruct", "gemma3_text"),
        ("lora", "llama"),
    ):
        runs = Runs(place, pipeline, family)
        runs.require_like_the_cpu(run := runs.train())
        run_here(["sample", run], {"device": place.device, "prompt": "the", "max_new_tokens": 8})
        run_here(["eval", run], {"device": place.device})
        run_here(["reproduce", run], {})
    return {}


def two_gpus(place: Place) -> Facts:
    if not place.is_gpu or devices.count_gpus() < 2:
        return {"outcome": "skipped: needs two GPUs"}
    if skipped := _skip_without("psutil"):
        return skipped
    runs = Runs(place, "gpt")
    for parallel in ("ddp", "fsdp"):
        runs.require_like_the_cpu(runs.train(processes=2, parallel=parallel))
    return {}


def out_of_memory(place: Place) -> Facts:
    """Check that a run finishes if another program takes most of the card after step 1."""
    if not place.is_gpu:
        return {"outcome": "skipped: needs a GPU"}
    backward, taken = Learner._backward, []

    def crowded(self: Learner, step: int, *args: Any) -> torch.Tensor:
        if step == 2 and not taken:
            torch.cuda.empty_cache()
            size = torch.cuda.mem_get_info()[0] - (1 << 30)
            taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        return backward(self, step, *args)

    runs = Runs(place, "gpt", n_layer=8, batch_size=1024, grad_accum=1, max_steps=2, eval_iters=1)
    with mock.patch.object(Learner, "_backward", crowded):
        runs.train()
    assert "with smaller micro-batches" in runs.said
    return {}


def nf4_8b(place: Place) -> Facts:
    """Train Llama-3.1-8B's shape in what an 8 GB card has free. It writes 16 GB to disk."""
    if skipped := _skip_without("bitsandbytes"):
        return skipped
    model = write_chat_model(place.work / "8b", AutoConfig.for_model(**LLAMA_8B), place.device)
    settings = {"model": model, "data": write_records(place.work / "rows.jsonl", 40, 480)}
    settings |= {"quantize_base": "nf4", "memory_limit": "7.4GiB", "max_steps": 3, "export": "none"}
    settings |= {"hardware": "cuda-consumer", "out": (out := place.work / "run")}
    said = run_here("lora", settings)
    assert "Going on" not in said, said
    plan = json.loads((out / "run.json").read_text())["summary"]["memory"]
    return {"note": f"{plan}; peak {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB reserved"}


def _skip_without(package: str) -> Facts:
    found = importlib.util.find_spec(package)
    is_installed = found and found.submodule_search_locations
    return {} if is_installed else {"outcome": f"skipped: {package} is not installed"}
