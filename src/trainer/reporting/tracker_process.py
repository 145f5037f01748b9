"""The process that sends a run's metrics to one tracker: NAME RUN LAST_STEP GRACE.

LAST_STEP is the last one logged before the run's present process. The end of standard input asks it
to finish, within GRACE seconds: a run that was killed is not there to insist.
"""

import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainer.reporting.history import is_measure
from trainer.reporting.mlflow_run import MlflowRun, without_credentials
from trainer.runs.folder import EVENT_FILE_SUFFIX, SENT, RunFolder, is_step
from trainer.runs.manifest import Manifest, read_if_valid
from trainer.runs.schemas import TrackerBookmark
from trainer.storage import files

_POLL_SECONDS = 1.0


class Bookmark:
    """How far a tracker has got, so that the next process neither repeats nor skips a step."""

    def __init__(self, folder: Path, run: Manifest) -> None:
        self._path = folder / SENT
        noted = read_if_valid(self._path, TrackerBookmark)
        self.curve, self.step = noted.get("curve", ""), noted.get("step", 0)
        self._origins = len(run.origins)
        since = run.origins[noted.get("origins", 0) :]
        # --resume PATH may have undone steps, which then come again with other values.
        has_gone_back = any(origin["reset_step"] or origin["step"] < self.step for origin in since)
        if has_gone_back or not self.curve.startswith(run.run_id):
            self.curve, self.step = f"{run.run_id}-{len(run.origins)}", 0

    def move_to(self, step: int) -> None:
        self.step = step
        files.write_json(self._path, {"curve": self.curve, "step": step, "origins": self._origins})


class TensorBoard:
    def __init__(self, folder: Path, run: Manifest, last_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._bookmark = Bookmark(folder, run)
        self.step = min(self._bookmark.step, last_step)
        self._bookmark.move_to(self.step)
        # Files are read in the order of their names, which begin with the time in seconds.
        if any(time.time() - file.stat().st_mtime < 1 for file in folder.glob("events.*")):
            time.sleep(1)
        self._writer = EventFileWriter(str(folder), filename_suffix=EVENT_FILE_SUFFIX)
        # This makes TensorBoard forget what earlier files hold from that step on.
        self._add(self.step + 1, session_log=SessionLog(status=SessionLog.START))

    def send(self, step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(step, summary={"value": scalars})
        self.step = step

    def flush(self) -> None:
        if self.step != self._bookmark.step:
            self._writer.flush()
            self._bookmark.move_to(self.step)

    def close(self, run: Manifest | None) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))


class Wandb:
    def __init__(self, folder: Path, run: Manifest, last_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._bookmark = Bookmark(folder, run)
        self._run = wandb.init(
            dir=folder.parent,
            id=self._bookmark.curve,
            project=os.environ.get("WANDB_PROJECT", "trainer"),
            name=os.environ.get("WANDB_NAME", _name_of(folder, run)),
            job_type=run.pipeline,
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            # This process's output, arguments and folder say nothing about the run.
            settings=wandb.Settings(console="off", symlink=False, x_disable_meta=True),
        )
        # wandb takes each step once. A server knows which it has; offline, only the bookmark does.
        self.step = self._bookmark.step if self._run.offline else max(0, self._run.step - 1)
        self._bookmark.move_to(self.step)

    def send(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)
        self.step = step

    def flush(self) -> None:
        """Do nothing: wandb cannot be flushed, and only `close` makes sure that steps are sent."""

    def close(self, run: Manifest | None) -> None:
        self._run.finish(exit_code=0 if run and run.status in ("finished", "stopped") else 1)
        self._bookmark.move_to(self.step)


class Mlflow:
    def __init__(self, folder: Path, run: Manifest, last_step: int) -> None:
        self._bookmark = Bookmark(folder, run)
        name = os.environ.get("MLFLOW_RUN_NAME") or _name_of(folder, run)
        self._run = MlflowRun(self._bookmark.curve, name, run)
        self._bookmark.move_to(self.step)

    @property
    def step(self) -> int:
        """The last step sent. MLflow would take one twice, so the server is asked at the start."""
        return self._run.step

    def send(self, step: int, values: dict[str, float]) -> None:
        self._run.add(step, values)

    def flush(self) -> None:
        if self.step != self._bookmark.step:
            self._bookmark.move_to(self.step)  # first: if these steps are undone, it must know
            self._run.flush()

    def close(self, run: Manifest | None) -> None:
        self._run.end(run.status if run else None)


_KINDS: dict[str, type[TensorBoard | Wandb | Mlflow]] = {
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "mlflow": Mlflow,
}


def _name_of(folder: Path, run: Manifest) -> str:
    """A run's name in a tracker: that of its folder, unless that is an image's /output."""
    return run.pipeline if folder.parent.name == "output" else folder.parent.name


def follow(name: str, folder: RunFolder, last_step: int, ended: threading.Event) -> None:
    """Send each new line of metrics.jsonl to the named tracker, until `ended` is set."""
    own = folder.path / name
    own.mkdir(exist_ok=True)
    folder.metrics.path.touch()
    with folder.metrics.path.open("rb") as metrics:
        with suppress(OSError):  # a killed run's tracker may still be sending
            fcntl.flock(os.open(own, os.O_RDONLY), fcntl.LOCK_EX)
        run = folder.read_manifest()
        assert run
        tracker, has_ended = _KINDS[name](own, run, last_step), False
        while not has_ended:
            has_ended = ended.wait(_POLL_SECONDS)
            folder.lock.require()
            for line in _new_steps(metrics):
                if (step := line.pop("step")) > tracker.step:
                    tracker.send(
                        step, {key: value for key, value in line.items() if is_measure(value)}
                    )
            tracker.flush()
        tracker.close(folder.read_manifest())


def _new_steps(metrics: BinaryIO) -> Iterator[dict[str, Any]]:
    while (text := metrics.readline()).endswith(b"\n"):
        with suppress(ValueError):
            if is_step(line := json.loads(text)):
                yield line
    metrics.seek(-len(text), os.SEEK_CUR)  # the rest of it is still to come


def main(name: str, run: str, last_step: str, grace: str) -> None:
    ended = threading.Event()

    def end_with_the_run() -> None:
        os.read(sys.stdin.fileno(), 1)
        ended.set()
        time.sleep(float(grace))
        os._exit(1)

    threading.Thread(target=end_with_the_run, daemon=True).start()
    try:
        folder = RunFolder(Path(run))
        with folder.lock.watching():
            follow(name, folder, int(last_step), ended)
    except Exception as error:  # the run shows our last line, so nothing may follow it
        cause = without_credentials(str(error) or repr(error))
        print(" ".join(cause.split()), file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
