"""`gpt --preset cpu_quick` beside nanoGPT's CPU recipe: whole-process time, and the loss reached.

The two run in turn for each seed. Scoring, over the whole validation split, is timed for neither.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import TRAINER, measure

PEER = (sys.executable, Path(__file__).with_name("nanogpt_cpu.py"))


def compare(text: Path, seeds: list[int], work: Path) -> None:
    data, weights = work / "data", work / "peer.pt"
    measure(*TRAINER, "prepare", text, "--out", data, "--tokenizer", "char", "--val-fraction", 0.1)
    print(
        f"{text.name}\n{'seed':>6} {'peer s':>8} {'loss':>7} {'ours s':>8} {'loss':>7} {'ratio':>6}"
    )
    rows = []
    for seed in seeds:
        run = work / f"run-{seed}"
        peer = measure(*PEER, "train", data, weights, seed)
        ours = measure(
            *TRAINER, "gpt", "--preset", "cpu_quick", "--data", data, "--out", run, "--seed", seed
        )
        peer_loss = json.loads(measure(*PEER, "score", data, weights).output)["loss"]
        our_loss = json.loads(measure(*TRAINER, "eval", run, "--json").output)["loss"]
        rows.append((peer.seconds, peer_loss, ours.seconds, our_loss, peer.seconds / ours.seconds))
        show(seed, *rows[-1])
    show("median", *map(median, zip(*rows, strict=True)))


def show(label: object, *row: float) -> None:
    print("{:>6} {:8.1f} {:7.3f} {:8.1f} {:7.3f} {:6.1f}".format(label, *row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="such as tinyshakespeare.txt")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments = parser.parse_args()
    for text in arguments.texts:
        with tempfile.TemporaryDirectory() as work:
            compare(text, arguments.seeds, Path(work))
