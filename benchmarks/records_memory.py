"""Time and peak memory of `sft --dry-run` on many records, made by numbering a file's own.

That reads, tokenises, splits and hashes them: all that a run does before its weights load.
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from measure import TRAINER, measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help="a JSON array of Alpaca records")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--counts", nargs="+", type=int, default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    rows = json.loads(arguments.records.read_bytes())
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as work:
            os.environ["XDG_CACHE_HOME"] = work
            path = Path(work, "rows.json")
            with path.open("w") as file:  # one array on one line, the hardest form to stream
                for number, row in zip(range(count), itertools.cycle(rows)):
                    numbered = row | {"instruction": f"{number}. {row['instruction']}"}
                    file.write(("," if number else "[") + json.dumps(numbered))
                file.write("]")
            model = ("--model", arguments.model)
            out = Path(work, "run")
            run = measure(*TRAINER, "sft", "--data", path, *model, "--out", out, "--dry-run")
            found = json.loads(measure(*TRAINER, "inspect", path, *model, "--json").output)
        print(
            f"{found['kept']:>9,} records, {found['tokens']:>11,} tokens: "
            f"{run.seconds:6.1f} s, {run.peak_mib:5.0f} MiB",
            flush=True,
        )
