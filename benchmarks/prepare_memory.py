"""Time and peak memory of `trainer prepare` on one large file, made from smaller texts.

Each copy of the texts has its letters permuted, so the number of distinct words keeps growing,
which is what fills a tokenizer's memory.
"""

import argparse
import random
import string
import tempfile
from pathlib import Path

from measure import TRAINER, measure


def write_corpus(texts: list[Path], size: int, path: Path) -> None:
    letters = string.ascii_lowercase.encode()
    generator = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < size:
            table = bytes.maketrans(letters, bytes(generator.sample(letters, len(letters))))
            for text in texts:
                file.write(text.read_bytes().translate(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--tokenizers", nargs="+", default=["bpe:16384", "char", "bytes"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        corpus, out = Path(work, "corpus.txt"), Path(work, "tokens")
        write_corpus(arguments.texts, arguments.megabytes * 10**6, corpus)
        print(f"{corpus.stat().st_size / 1e6:,.0f} MB")
        for spec in arguments.tokenizers:
            run = measure(
                *TRAINER, "prepare", corpus, "--out", out, "--tokenizer", spec, "--overwrite"
            )
            print(f"{spec:>10}: {run.seconds:6.1f} s, {run.peak_mib:5.0f} MiB", flush=True)
