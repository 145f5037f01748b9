"""A run whose folder or lock file has gone writes nothing more to that path."""

import shutil
import time

import pytest
from helpers import contents, weights_of

from trainer.checkpoint.state import State
from trainer.engine.recorder import Recorder
from trainer.errors import LostLockError
from trainer.export.gguf.file import GgufFile
from trainer.runs.folder import RunFolder

SHORT = {"max_steps": 3, "save_interval": 1}


@pytest.fixture
def other_run(gpt, out):
    """Replaces the folder with another run's, and checks afterwards that nothing changed that."""
    seen = []

    def replace():
        shutil.rmtree(out)
        gpt(max_steps=1, seed=5)
        seen.append(contents(out))

    yield replace
    assert [contents(out)] == seen


def test_another_runs_folder_is_left_alone(gpt, meddling, other_run):
    said = gpt(**SHORT, restarts=2, restart_delay=0, stop=meddling(1, other_run), status=1).err
    assert ("lost its lock" in said, "Restart" in said) == (True, False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(State, "save_checkpoint"), (State, "save_result"), (Recorder, "finish"), (GgufFile, "write")],
)
def test_a_write_that_was_under_way_is_not_completed(gpt, other_run, monkeypatch, owner, name):
    method = getattr(owner, name)

    def write_and_pause(*args, **options):
        monkeypatch.setattr(owner, name, method)
        result = method(*args, **options)
        other_run()
        return result

    monkeypatch.setattr(owner, name, write_and_pause)
    assert "lost its lock" in gpt(**SHORT, export="gguf", status=1).err


def test_a_restart_does_not_take_over_another_runs_folder(gpt, meddling, other_run, monkeypatch):
    def fail():
        raise OSError(5, "Input/output error")

    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda wait: other_run() if wait == 77 else sleep(wait))
    failed = gpt(**SHORT, restarts=1, restart_delay=77, stop=meddling(1, fail), status=1)
    assert "lost its lock" in failed.err


def test_a_moved_folder_is_not_made_again_and_resumes_where_it_is(gpt, meddling, out):
    moved = out.with_name("moved")
    assert "--out where" in gpt(**SHORT, stop=meddling(1, lambda: out.rename(moved)), status=1).err
    assert not out.exists()
    assert "from step 1" in gpt(**SHORT, out=moved).out
    gpt(**SHORT)
    assert weights_of(moved) == weights_of(out)


def test_a_run_whose_lock_file_was_deleted_does_not_even_record_its_failure(gpt, meddling, out):
    seen = []

    def unlock():
        (out / ".trainer.lock").unlink()
        seen.append(contents(out))

    gpt(**SHORT, stop=meddling(1, unlock), status=1)
    assert [contents(out)] == seen


def test_a_launcher_loses_the_lock_that_its_rank_0_held(out):
    launcher, rank, other = (RunFolder(out) for _ in range(3))
    with launcher.lock.watching():
        rank.claim()
        launcher.lock.watch()
        rank.lock.release()
        launcher.record_event("restart", 0, "still its own")
        shutil.rmtree(out)
        other.claim()
        other.lock.release()
        for write in (launcher.lock.acquire, lambda: launcher.record_event("restart", 0, "")):
            with pytest.raises(LostLockError):
                write()
    assert list(contents(out)) == [".trainer.lock"]
