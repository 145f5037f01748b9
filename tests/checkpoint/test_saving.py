"""Saves in the background, by the clock, and in shards."""

import errno
import io
import json
import threading
import time

import pytest
import torch
import transformers
from helpers import (
    TINY,
    checkpoint_steps,
    contents,
    flags,
    lines,
    manifest,
    outcome,
    spawn,
    thorough,
    wait_for,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from trainer.checkpoint import state
from trainer.checkpoint.sharded import divide
from trainer.checkpoint.writing import _TYPE_NAMES, write_all
from trainer.runs.checkpoints import verify


@pytest.fixture
def background(monkeypatch):
    """Lets a tiny state be saved in the background. `before_write` runs there, before each file."""
    monkeypatch.setattr(state, "_LEAST_DEFERRED_BYTES", 0)

    class Background:
        writes = 0
        before_write = staticmethod(lambda: None)

    def write(*args):
        if threading.current_thread() is not threading.main_thread():
            Background.writes += 1
            Background.before_write()
        return write_all(*args)

    monkeypatch.setattr(state, "write_all", write)
    return Background


def tensors_of(run):
    return {name: own for name, own in contents(run / "checkpoints").items() if "tensors" in name}


@pytest.mark.parametrize("pipeline", ["sft", "lora"])
def test_steps_that_are_taken_during_a_save_do_not_show_in_it(
    tune, background, out, tmp_path, pipeline
):
    settings = {"pipeline": pipeline, "max_steps": 6, "keep_checkpoints": 0}
    tune(**settings, out=tmp_path / "waiting", async_save=False)
    assert background.writes == 0

    def wait_for_later_steps():
        while len(lines(out / "metrics.jsonl")) < 5:
            time.sleep(0.01)

    background.before_write = wait_for_later_steps
    tune(**settings)
    assert (background.writes, checkpoint_steps(out)) == (2, [3, 6])
    assert tensors_of(out) == tensors_of(tmp_path / "waiting")
    assert verify(out / "checkpoints/step-00000003").progress.step == 3


def test_a_stop_waits_for_the_save_that_is_under_way(gpt, background, after_step, out):
    background.before_write = lambda: time.sleep(0.2)
    gpt(stop=after_step(4), status=75)
    assert (background.writes, checkpoint_steps(out), manifest(out)["checkpoint_step"]) == (
        2,
        [4],
        4,
    )
    gpt(stop=after_step(9), status=75)
    assert (checkpoint_steps(out), manifest(out)["checkpoint_step"]) == ([4, 8, 9], 9)


def test_a_save_that_fails_in_the_background_fails_the_run(gpt, background, out, tmp_path):
    def fill_the_disk():
        if background.writes > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    background.before_write = fill_the_disk
    assert "The disk is full" in gpt(status=1).err
    assert (manifest(out)["status"], manifest(out)["checkpoint_step"]) == ("failed", 4)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-00000004"]
    gpt(async_save=False)
    gpt(async_save=False, out=tmp_path / "straight")
    assert outcome(out) == outcome(tmp_path / "straight")


def test_with_little_memory_a_save_makes_no_copy(gpt, background, monkeypatch):
    monkeypatch.setattr("trainer.host.memory.spare_memory", lambda *_: 100 << 20)
    gpt()
    assert background.writes == 0


def test_save_every_goes_by_the_clock_and_not_by_steps(gpt, meddling, monkeypatch, out):
    clock, later = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(later))
    said = gpt(save_every="15m", keep_checkpoints=0, stop=meddling(5, lambda: later.append(900)))
    assert (checkpoint_steps(out), "--save-interval is ignored" in said.err) == ([6, 12], True)


@given(st.dictionaries(st.text("abc.", min_size=1), st.sampled_from(list(_TYPE_NAMES))), st.data())
def test_safetensors_reads_what_is_written(tmp_path, types, data):
    shapes = st.lists(st.integers(0, 3), max_size=3)
    tensors = {key: torch.rand(data.draw(shapes)).mul(9).to(own) for key, own in types.items()}
    tensors = {key: own.mT if own.ndim > 1 else own for key, own in tensors.items()}
    write_all(file := io.BytesIO(), tensors)
    (tmp_path / "file").write_bytes(file.getvalue())
    assert save(load_file(tmp_path / "file")) == save(
        {key: own.contiguous() for key, own in tensors.items()}
    )


@given(st.dictionaries(st.text(), st.integers(0, 1000)), st.integers(1, 9))
def test_shares_differ_by_at_most_the_largest_tensor(sizes, writers):
    shares = divide(sizes, loads := [0] * writers)
    assert sorted(key for share in shares for key in share) == sorted(sizes)
    assert loads == [sum(map(sizes.get, share)) for share in shares]
    assert max(loads) - min(loads) <= max(sizes.values(), default=0)


@pytest.mark.cluster
@pytest.mark.parametrize("others", [1, thorough(2)])
def test_three_processes_each_write_a_third_which_resumes_at_another_number(
    gpt, trainer, out, tmp_path, others
):
    # Large enough to be saved in the background.
    settings = {"n_embd": 128, "n_layer": 3, "batch_size": 3, "max_steps": 6, "parallel": "fsdp"}
    gpt(**settings, processes=3)
    saved = out / "checkpoints/step-00000004"
    assert json.loads((saved / "checkpoint.json").read_text())["format"] == 2
    shards = [list(saved.glob(f"*-0000{number}-of-00003.*")) for number in (1, 2, 3)]
    sizes = [sum(path.stat().st_size for path in own) for own in shards]
    assert [size / sum(sizes) for size in sizes] == pytest.approx([1 / 3] * 3, abs=0.02)
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors"}

    last = transformers.AutoModelForCausalLM.from_pretrained(out / "checkpoints/step-00000006")
    result = load_file(out / "model/model.safetensors")
    torch.testing.assert_close(
        {key: last.state_dict()[key] for key in result}, result, atol=0, rtol=0
    )
    trainer("sample", saved, "--max-new-tokens=2")
    gpt(**settings, processes=others, resume=saved, out=tmp_path / "other")
    losses = [lines(run / "metrics.jsonl")[-1]["val_loss"] for run in (out, tmp_path / "other")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.thorough
def test_kills_during_saves_in_the_background_lose_nothing(gpt, data, out, tmp_path):
    # Large enough to be saved in the background.
    settings = {"n_embd": 512, "max_steps": 24, "save_interval": 2, "dropout": 0.1}
    for _ in range(5):
        saved = max(checkpoint_steps(out), default=0)
        process = spawn("gpt", *flags(**TINY | settings, data=data, out=out))
        unfinished = out / f"checkpoints/.step-{saved + 4:08d}.partial/model.safetensors"
        wait_for(unfinished.exists, process)
        process.kill()
        process.communicate()
        assert [verify(path) for path in out.glob("checkpoints/step-*")]
    gpt(**settings)
    gpt(**settings, async_save=False, out=tmp_path / "straight")
    assert outcome(out) == outcome(tmp_path / "straight")
