"""The peer: nanoGPT's recipe for a CPU, restated in plain PyTorch.

A GPT-2 block without biases, 4 layers, 4 heads, width 128, context 64, batch 12; 2,000 steps of
AdamW from 1e-3 to 1e-4 by cosine after 100 warm-up steps. It is spared the evaluations and saves
that nanoGPT does on the way, so its time is a lower bound.

    python nanogpt_cpu.py train DATA WEIGHTS SEED
    python nanogpt_cpu.py score DATA WEIGHTS
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from nanogpt import Model, adamw
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARMUP, PEAK_RATE, LAST_RATE = 2000, 100, 1e-3, 1e-4


def rate_at(step: int) -> float:
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / (WARMUP + 1)
    fallen = (1 - math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
    return PEAK_RATE - (PEAK_RATE - LAST_RATE) * fallen


def train(model: Model, tokens: Tensor) -> None:
    optimizer = adamw(model, betas=(0.9, 0.99))
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step)
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1))
        (model(tokens[starts + torch.arange(CONTEXT + 1)]) / (BATCH * CONTEXT)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def score(model: Model, tokens: Tensor) -> float:
    """Over the whole split, in the same windows as `trainer eval`."""
    starts = range(0, len(tokens) - 1, CONTEXT)
    total = sum(model(tokens[None, start : start + CONTEXT + 1]).item() for start in starts)
    return total / (len(tokens) - 1)


def main(action: str, data: str, weights: str, seed: str = "0") -> None:
    meta = json.loads(Path(data, "meta.json").read_text())
    split = Path(data, "train.bin" if action == "train" else "val.bin")
    tokens = torch.from_numpy(np.fromfile(split, meta["dtype"]).astype(np.int64))
    torch.manual_seed(int(seed))
    model = Model(meta["vocab_size"], LAYERS, HEADS, WIDTH, CONTEXT)
    if action == "train":
        train(model, tokens)
        torch.save(model.state_dict(), weights)
    else:
        model.load_state_dict(torch.load(weights))
        print(json.dumps({"loss": score(model, tokens)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
