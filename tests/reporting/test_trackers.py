"""--report-to, tested against the trackers' own readers."""

import fcntl
import json
import os
import socket
import subprocess
import sys

import pytest
from helpers import TINY, flags, lines, logged_steps, manifest, spawn, wait_for

from trainer.reporting import trackers


@pytest.fixture(autouse=True)
def local_wandb(monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")


def in_tensorboard(run, name="loss"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scalars = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload().Scalars(name)
    return [(scalar.step, pytest.approx(scalar.value)) for scalar in scalars]


def in_wandb(run):
    """The losses of each W&B run. A file is blocks of 32 KiB, and records may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    curves = {}
    for path in sorted(run.glob("wandb/*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        content, place, record = path.read_bytes(), 7, b""
        while place + 7 <= len(content):
            size, kind = (
                int.from_bytes(content[place + 4 : place + 6], "little"),
                content[place + 6],
            )
            record += content[place + 7 : place + 7 + size]
            place += 7 + size
            if (left := -place % 32768) < 7:  # too little for a header, so it is padding
                place += left
            if kind in (1, 4):  # whole, or the last part
                items = Record.FromString(record).history.item
                line = {
                    item.key or item.nested_key[0]: json.loads(item.value_json) for item in items
                }
                curves.setdefault(path.stem, []).extend(
                    [(line["_step"], line["loss"])] if line else []
                )
                record = b""
    return list(curves.values())


def logged(run, name="loss"):
    steps = lines(run / "metrics.jsonl")
    return [(line["step"], line[name]) for line in steps if line[name] is not None]


def test_one_curve_across_a_start_without_them_a_stop_and_a_kill(gpt, data, out, after_step):
    settings = {"max_steps": 400, "save_interval": 300, "report_to": "tensorboard,wandb"}
    gpt(**settings | {"report_to": None}, stop=after_step(3), status=75)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trackers, "_SECONDS_TO_STOP", 100)
        gpt(**settings, stop=after_step(9), status=75)
    with spawn("gpt", *flags(**TINY | settings, data=data, out=out)) as process:
        try:
            wait_for(lambda: logged_steps(out) > 20, process)
        finally:
            process.kill()
    assert manifest(out)["status"] == "running"
    assert "Reporting" not in gpt(**settings).err
    assert in_tensorboard(out) == logged(out)
    assert in_tensorboard(out, "val_loss") == logged(out, "val_loss")
    assert in_wandb(out) == [logged(out)]


def test_steps_that_come_again_with_other_values_replace_the_old(gpt, out):
    both = {"report_to": "wandb,tensorboard"}
    gpt(**both)
    first = logged(out)
    gpt(**both, resume=out / "checkpoints/step-00000004", learning_rate=0.1, max_steps=10)
    assert in_tensorboard(out) == logged(out) != first[:10]
    assert in_wandb(out) == [first, logged(out)]
    gpt("--overwrite", report_to="tensorboard", max_steps=3)
    assert in_tensorboard(out) == logged(out)
    assert len(list(out.glob("tensorboard/events.*"))) == 1


def test_a_tracker_that_fails_or_stalls_stops_no_run(gpt, out, monkeypatch):
    out.mkdir()
    (out / "tensorboard").write_text("a file in its way")
    assert "Reporting to tensorboard has ended: [Errno 17]" in gpt(report_to="tensorboard").err
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 3)
        assert "did not finish in time" in gpt("--overwrite", report_to="wandb").err
    assert manifest(out)["status"] == "finished"
    assert "0" * 40 not in (out / "report.html").read_text()


def test_a_stuck_tracker_does_not_outlive_a_killed_run_for_long(gpt, out):
    gpt()
    (out / "wandb").mkdir()
    fcntl.flock(held := os.open(out / "wandb", os.O_RDONLY), fcntl.LOCK_EX)
    tracker = [sys.executable, "-m", "trainer.reporting.tracker_process", "wandb", out, "0", "0.1"]
    assert subprocess.run(tracker, stdin=subprocess.DEVNULL, timeout=100).returncode == 1
    os.close(held)


def test_a_missing_library_or_a_link_out_of_the_run_is_a_warning(gpt, out, tmp_path, monkeypatch):
    out.mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (out / "tensorboard").symlink_to(elsewhere)
    assert "is a link" in gpt(report_to="tensorboard").err
    assert list(elsewhere.iterdir()) == []
    assert trackers.installed(["no_such_tracker", "wandb"]) == ["wandb"]
    assert "tensorboard, wandb, mlflow" in gpt(report_to="comet", status=2).err
