"""`trainer continual` over corpora of different sizes: time and memory to train one segment.

The corpus is random ids, as a .bin file or as pickled lists. The first start checks it, and
converts a pickle. The run is then taken on, and the start that trains its last segment but one is
measured.
"""

import argparse
import os
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import TRAINER, measure

SEGMENT_TOKENS = 20_000_000
MODEL = "--n-layer 2 --n-head 2 --n-embd 64 --seq-len 128 --max-steps 1 --tokenizer bpe:4096"


def write_corpus(path: Path, tokens: int) -> None:
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(tokens // 1_000_000):
            ids = generator.integers(0, 2048, 1_000_000, np.uint16)
            file.write(pickle.dumps(ids.tolist()) if path.suffix == ".pkl" else ids.tobytes())
    time.sleep(3)  # a file that has only just changed is not remembered


def run_case(work: Path, kind: str, tokens: int) -> str:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        write_corpus(corpus := Path(folder, f"train.{kind}"), tokens)
        command = (*TRAINER, "continual", "--model", work / "gpt", "--data", corpus)
        command += ("--out", Path(folder, "out"), "--epochs", 1, "--steps-per-epoch", 20)
        first = measure(*command, "--max-segments", 1, status=75)
        measure(*command, "--max-segments", tokens // SEGMENT_TOKENS - 3, status=75)
        late = measure(*command, "--max-segments", 1, status=75)
    return "".join(f"{ran.seconds:8.1f} s {ran.peak_mib:5.0f} MiB" for ran in (first, late))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[100, 1000])
    sizes = parser.parse_args().millions
    with tempfile.TemporaryDirectory() as work:
        measure(*TRAINER, "gpt", "--preset", "demo", *MODEL.split(), "--out", Path(work, "gpt"))
        print(f"{'':12}{'first start':>20}{'a late segment':>20}")
        for kind in ("bin", "pkl"):
            for millions in sizes:
                print(f"{kind} {millions:6,}M {run_case(Path(work), kind, millions * 10**6)}")
