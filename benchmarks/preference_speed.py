"""`trainer dpo` beside TRL's DPOTrainer: one epoch of LoRA of rank 8 on the same pairs.

The time is that of the reference and the steps, without loading or tokenising. Memory is the peak
of the whole process. Ours is given half of what TRL's fastest setting has needed.
"""

import json
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from contest import Contest, Figures
from measure import TRAINER, flags, logged_steps, measure
from random_model import SMALL_MODEL

from trainer.host.devices import is_native

PEER = (sys.executable, Path(__file__).with_name("trl_dpo.py"))
SEQ_LEN, RATE = 1024, 5e-4
# The two shuffle differently, and TRL also trains the newline after each end token.
LOSS_ALLOWANCE = 1.05
RECIPE = "--val-fraction 0 --schedule constant --warmup-steps 0 --log-interval 1 --export none"

Texts = tuple[list[dict[str, str]], str, str]  # a prompt's turns, and the two answers


def short_pairs(contest: Contest) -> None:
    def texts(row: dict[str, Any]) -> Texts:
        prompt = "\n\n".join(filter(None, (row["instruction"], row["input"])))
        return [{"role": "user", "content": prompt}], row["chosen"], row["rejected"]

    pairs = _write_pairs(contest, "pairs-alpaca-rasbt.json", texts, count=64)
    _race(contest, pairs, batch_size=16, peers_pairs=(2, 4, 8))


def long_pairs(contest: Contest) -> None:
    def texts(row: dict[str, Any]) -> Texts:
        roles = {"system": "system", "human": "user", "gpt": "assistant"}
        prompt = [{"role": roles[m["from"]], "content": m["value"]} for m in row["conversations"]]
        return prompt, row["chosen"]["value"], row["rejected"]["value"]

    pairs = _write_pairs(contest, "pairs-sharegpt.json", texts, count=8)
    _race(contest, pairs, batch_size=4, peers_pairs=(1,))


def _write_pairs(
    contest: Contest, name: str, texts: Callable[[dict[str, Any]], Texts], count: int
) -> Path:
    path = contest.work / "pairs.jsonl"
    with path.open("w") as file:
        for prompt, *answers in map(texts, json.loads(contest.file(name).read_bytes())[:count]):
            chosen, rejected = ([{"role": "assistant", "content": text}] for text in answers)
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)
    return path


def _race(contest: Contest, pairs: Path, batch_size: int, peers_pairs: tuple[int, ...]) -> None:
    dtype = "bfloat16" if is_native("cpu", "bfloat16") else "float32"
    of_peer: list[Figures] = []

    def peer(at_once: int, _: int, *, precomputes: bool) -> Figures:
        settings = {
            "per_device_train_batch_size": at_once,
            "gradient_accumulation_steps": batch_size // at_once,
            "precompute_ref_log_probs": precomputes,
            "gradient_checkpointing": False,
            "bf16": dtype == "bfloat16",
            "learning_rate": RATE,
            "max_length": SEQ_LEN,
        }
        ran = measure(*PEER, SMALL_MODEL, pairs, json.dumps(settings))
        of_peer.append(json.loads(ran.output.splitlines()[-1]) | {"MiB": ran.peak_mib})
        return of_peer[-1]

    def ours(_: int, *, is_limited: bool) -> Figures:
        out = contest.work / "run"
        settings = {"model": SMALL_MODEL, "data": pairs, "out": out, "dtype": dtype, "epochs": 1}
        settings |= {"grad_accum": batch_size, "learning_rate": RATE, "seq_len": SEQ_LEN}
        if is_limited:
            settings["memory_limit"] = f"{_fastest(of_peer)['MiB'] / 2:.0f}MiB"
        words = *flags(settings), *RECIPE.split(), "--device=cpu", "--overwrite"
        ran = measure(*TRAINER, "dpo", *words, "--log-format=json")
        # The start is shown just before the reference is computed. Times are in whole seconds.
        events = [json.loads(line) for line in ran.output.splitlines()]
        first, *_, last = (
            datetime.fromisoformat(event["time"])
            for event in events
            if event["event"] in ("start", "step")
        )
        loss = mean(step["loss"] for step in logged_steps(out))
        return {"seconds": (last - first).total_seconds(), "loss": loss, "MiB": ran.peak_mib}

    peers = {
        f"TRL, micro-batch of {count}": partial(peer, count, precomputes=False)
        for count in peers_pairs
    }
    middle = peers_pairs[len(peers_pairs) // 2]
    peers[f"TRL, precomputed, micro-batch of {middle}"] = partial(peer, middle, precomputes=True)
    own = {"ours": True, "ours, with no limit": False}
    found = contest.in_turn(
        peers | {name: partial(ours, is_limited=limited) for name, limited in own.items()}, dtype
    )
    best, limited = _fastest([found[name] for name in peers]), found["ours"]
    contest.require_loss("loss", limited["loss"], LOSS_ALLOWANCE * best["loss"])
    contest.aim("times as fast", best["seconds"] / limited["seconds"], ">=", 2)
    contest.aim("share of the memory", limited["MiB"] / best["MiB"], "<=", 0.5)


def _fastest(runs: list[Figures]) -> Figures:
    return min(runs, key=lambda figures: figures["seconds"])
