"""What an object store costs a run, how evenly ranks share a save, and an upload's memory.

As a script, it runs the `trainer` command that follows and prints the seconds spent on saves and
mirroring; or with `upload FILE URL`, uploads that file.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from contest import Contest, Figures, show
from measure import TRAINER, logged_steps, measure, seconds_in_steps
from random_model import SMALL_MODEL

from trainer.host.limits import usable_cores


@contextmanager
def serving(contest: Contest) -> Iterator[Any]:
    """The tests' S3 server, on this machine."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import stores

    (folder := contest.work / "store").mkdir()
    with stores.seaweedfs(folder) as server, patch.dict(os.environ, server.variables):
        yield server


def tuning(contest: Contest) -> list[str]:
    records = contest.file("qa-gsm8k-train.jsonl")
    return [
        f"--model={SMALL_MODEL}",
        f"--data={records}",
        "--max-examples=36",
        "--val-fraction=0.1",
    ]


def mirroring(contest: Contest) -> None:
    """Measure the share of a run's time that goes into saves and mirroring.

    That is all the time for which they hold the run up, at its start and its end too, and the CPU
    time of their threads, as a share of the cores. A long run is cut to two steps, each with a save
    and an evaluation, and each step then counts for a whole interval.
    """
    short = [*tuning(contest), "--max-steps=2", "--save-interval=1", "--eval-interval=1"]
    commands = {
        "cpu_quick": ["gpt", "--preset=cpu_quick", f"--data={contest.file('tinyshakespeare.txt')}"],
        "sft": ["sft", *short],
        "lora": ["lora", *short],
    }

    def run(server: Any, command: list[str], seed: int) -> Figures:
        from trainer.pipelines.registry import PIPELINES

        url, copy = f"s3://bucket/{command[0]}-{seed}", contest.work / "copy"
        ran = measure(sys.executable, __file__, *command, f"--out={url}")
        waiting, aside = json.loads(ran.output.splitlines()[-1])
        copy.mkdir(exist_ok=True)
        (copy / "metrics.jsonl").write_bytes(server.read(f"{url}/metrics.jsonl"))
        spent, seconds = waiting + aside / usable_cores(), ran.seconds
        if len(logged_steps(copy)) == 2:
            interval = PIPELINES[command[0]].settings.DEFAULTS["save_interval"]
            seconds = interval * seconds_in_steps(copy) + spent
        return {
            "held up": waiting,
            "CPU aside": aside,
            "of seconds": seconds,
            "percent": 100 * spent / seconds,
        }

    with serving(contest) as server:
        runs = {name: partial(run, server, command) for name, command in commands.items()}
        for name, figures in contest.in_turn(runs).items():
            contest.aim(f"{name}, percent", figures["percent"], "<=", 2)


def shards(contest: Contest) -> None:
    """Measure each process's share of a checkpoint's bytes."""
    out = contest.work / "run"
    sharded = ["--processes=3", "--parallel=fsdp", "--max-steps=1", "--grad-accum=3"]
    measure(*TRAINER, "sft", *tuning(contest), *sharded, "--batch-size=1", f"--out={out}")
    files = [out.glob(f"checkpoints/*/*-0000{number}-of-*") for number in (1, 2, 3)]
    sizes = [sum(path.stat().st_size for path in own) for own in files]
    show("MiB", {f"process {rank}": size / 2**20 for rank, size in enumerate(sizes)})
    contest.aim("the largest share", max(sizes) / sum(sizes), "<=", 0.35)


def upload_memory(contest: Contest) -> None:
    """Measure the memory that the upload of one file adds to a process."""
    peaks = {}
    with serving(contest):
        for mebibytes in (256, 4096):
            with (path := contest.work / "file").open("wb") as file:
                file.truncate(mebibytes << 20)
            ran = measure(sys.executable, __file__, "upload", path, "s3://bucket/uploads")
            peaks[f"for {mebibytes} MiB"] = int(ran.output) / 2**20
    show("added MiB", peaks)
    contest.aim(
        "the largest over the smallest", [*peaks.values()][-1] / min(peaks.values()), "<=", 1.2
    )


def upload(path: Path, url: str) -> int:
    from trainer.host.memory import forget_peak, peak_memory, resident_memory
    from trainer.storage.objects.store import Store

    store = Store(url)
    forget_peak()
    before = resident_memory()
    with path.open("rb") as file:
        store.upload(path.name, file, path.stat().st_size)
    print(peak_memory() - before)
    return 0


def main() -> int:
    from trainer.cli.app import run
    from trainer.engine import saver
    from trainer.engine.loop import Loop
    from trainer.host.signals import StopRequest
    from trainer.runs.stored.follower import Follower
    from trainer.runs.stored.mirror import Mirror

    waiting: list[float] = []
    aside: list[float] = []

    def timed(method: Callable[..., Any], clock: Callable[[], float], into: list[float]) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            started = clock()
            try:
                return method(*args, **options)
            finally:
                into.append(clock() - started)

        return call

    class TimedThreads(saver.ThreadPoolExecutor):
        def submit(self, work: Any) -> Any:
            return super().submit(timed(work, time.thread_time, aside))

    saver.ThreadPoolExecutor = TimedThreads
    Follower._follow = timed(Follower._follow, time.thread_time, aside)
    for owner, name in ((Loop, "_save_if_due"), *((Mirror, n) for n in ("open", "wait", "close"))):
        setattr(owner, name, timed(getattr(owner, name), time.perf_counter, waiting))
    status = run(sys.argv[1:], StopRequest())
    time.sleep(0.5)  # for the mirror's thread to end
    for thread in psutil.Process().threads():  # obstore's own
        if Path(f"/proc/self/task/{thread.id}/comm").read_text().startswith("tokio"):
            aside.append(thread.user_time + thread.system_time)
    print(json.dumps([sum(waiting), sum(aside)]))
    return status


if __name__ == "__main__":
    sys.exit(upload(Path(sys.argv[2]), sys.argv[3]) if sys.argv[1] == "upload" else main())
