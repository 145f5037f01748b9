"""Ours and its peers in turn, on a CPU: medians, ratios and targets.

It exits 1 where a loss was not reached. A missed speed is only reported, since machines differ.
"""

import argparse
import ctypes.util
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import preference_speed
import pretraining_speed
import reward_speed
import store_cost
import tuning_speed
from contest import Contest, MissingFileError
from growth import growth
from int8_speed import int8
from overhead import saving_and_logging
from scoring_speed import scoring

from trainer.host import environment
from trainer.host.limits import usable_cores

CASES = {
    "time-to-loss": pretraining_speed.time_to_loss,
    "another-text": partial(pretraining_speed.time_to_loss, text="sherlock-holmes.txt"),
    "tokens-a-second": pretraining_speed.tokens_a_second,
    "first-release": pretraining_speed.first_release,
    "tokens-to-loss": pretraining_speed.tokens_to_loss,
    "lora": tuning_speed.lora,
    "sft": tuning_speed.sft,
    "dpo": preference_speed.short_pairs,
    "dpo-long": preference_speed.long_pairs,
    "grpo": reward_speed.short_answers,
    "grpo-long": reward_speed.long_answers,
    "int8": partial(int8, size="1.7B", steps=8, batch_size=4, speed=1.3),
    "int8-small": partial(int8, size="135M", steps=30, batch_size=8, speed=1),
    "scoring": scoring,
    "launch": tuning_speed.launch,
    "overhead": saving_and_logging,
    "store": store_cost.mirroring,
    "shards": store_cost.shards,
    "upload-memory": store_cost.upload_memory,
    "growth": growth,
}


def main(arguments: argparse.Namespace) -> int:
    allocator = ctypes.util.find_library("tcmalloc_minimal")
    if allocator:  # the image's, for both sides
        os.environ.setdefault("LD_PRELOAD", allocator)
    print(f"{usable_cores()} cores of {environment.cpu_name()}; {environment.packages()}")
    print(f"Allocator: {os.environ.get('LD_PRELOAD') or 'that of the system'}")
    cases, has_wrong_loss = CASES | {"growth": partial(growth, scale=arguments.scale)}, False
    for name in arguments.cases:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as work:
            contest = Contest(arguments.data, Path(work), arguments.repeats)
            try:
                cases[name](contest)
            except MissingFileError as missing:
                print(f"skipped: {missing}")
            has_wrong_loss |= contest.has_wrong_loss
    return int(has_wrong_loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files in docs/performance.md")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the sizes of growth")
    sys.exit(main(parser.parse_args()))
