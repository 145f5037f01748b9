"""`trainer grpo` beside TRL's GRPOTrainer: a step of 4 prompts with 8 answers each, with LoRA.

The time is the mean of the steps after the first. Memory is the peak of the whole process. The
reward is arbitrary and the rate is tiny, so both sample from the same model and skip no group.
"""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import mean

from contest import Contest, Figures
from measure import TRAINER, flags, logged_steps, measure
from random_model import SMALL_MODEL
from reward_tasks import rows_of

from trainer.host.devices import is_native

HERE = Path(__file__).parent
PROMPTS, GENERATIONS, RATE = 4, 8, 1e-7
RECIPE = "--val-fraction 0 --schedule constant --warmup-steps 0 --export none --device cpu"


def short_answers(contest: Contest) -> None:
    questions = [row["question"] for row in rows_of("larger", PROMPTS)]
    _race(contest, questions, tokens=16, steps=4, peers_rows=(8, 32))


def long_answers(contest: Contest) -> None:
    rows = contest.file("qa-gsm8k-train.jsonl").read_text().splitlines()[:PROMPTS]
    _race(contest, [json.loads(row)["question"] for row in rows], 128, steps=2, peers_rows=(8,))


def _race(
    contest: Contest, questions: list[str], tokens: int, steps: int, peers_rows: tuple[int, ...]
) -> None:
    """Every step has the same prompts, so that the order of the data does not count."""
    data = contest.work / "prompts.jsonl"
    chats = ({"prompt": [{"role": "user", "content": text}]} for text in questions)
    data.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    dtype = "bfloat16" if is_native("cpu", "bfloat16") else "float32"

    def peer(at_once: int, weights: str, _: int) -> Figures:
        settings = {
            "per_device_train_batch_size": at_once,
            "gradient_accumulation_steps": PROMPTS * GENERATIONS // at_once,
            "num_generations": GENERATIONS,
            "max_completion_length": tokens,
            "max_steps": steps,
            "gradient_checkpointing": False,
            "bf16": weights == "bfloat16",
            "dtype": weights,
            "learning_rate": RATE,
        }
        ran = measure(sys.executable, HERE / "trl_grpo.py", SMALL_MODEL, data, json.dumps(settings))
        return json.loads(ran.output.splitlines()[-1]) | {"MiB": ran.peak_mib}

    def ours(_: int) -> Figures:
        out = contest.work / "run"
        settings = {"model": SMALL_MODEL, "data": data, "out": out, "max_steps": steps}
        settings |= {"grad_accum": PROMPTS, "learning_rate": RATE, "max_new_tokens": tokens}
        settings["reward"] = f"{HERE / 'reward_tasks.py'}:arbitrary"
        ran = measure(*TRAINER, "grpo", *flags(settings), *RECIPE.split(), "--overwrite")
        first, *later = logged_steps(out)
        seconds = (
            (step["tokens"] - before["tokens"]) / step["tokens_per_second"]
            for before, step in zip([first, *later], later, strict=False)
        )
        lengths = mean(step["completion_tokens"] for step in later)
        return {"seconds": mean(seconds), "answer tokens": lengths, "MiB": ran.peak_mib}

    peers = {
        f"TRL, {weights}, micro-batch of {rows}": partial(peer, rows, weights)
        for weights in dict.fromkeys((dtype, "float32"))
        for rows in peers_rows
    }
    found = contest.in_turn(peers | {"ours": ours}, dtype)
    best = min((found[name] for name in peers), key=lambda figures: figures["seconds"])
    contest.aim("times as fast", best["seconds"] / found["ours"]["seconds"], ">=", 3)
    contest.aim("share of the memory", found["ours"]["MiB"] / best["MiB"], "<=", 1)
