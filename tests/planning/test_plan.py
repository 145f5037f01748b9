"""--dry-run. How near its memory and time come is for benchmarks/plan_accuracy.py."""

import itertools
import shutil
from types import SimpleNamespace

import pytest
from helpers import contents, manifest, thorough
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from tiny_models import save_chat_model
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.engine.learner import Learner
from trainer.engine.pace import count_evaluations_and_saves
from trainer.planning import disk, probe


def tensor_bytes(folder):
    total = 0
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "np") as file:
            total += sum(file.get_tensor(name).nbytes for name in file.offset_keys())
    return total


def test_the_plan_is_what_the_run_then_does(train, out):
    said = train("--dry-run", "--json", keep_checkpoints=0, export="none")
    plan = said.json["plan"]
    assert not out.exists()
    assert "probe failed" not in said.err
    train(keep_checkpoints=0, export="none")
    run = manifest(out)
    unused = plan["tokens"] - run["result"]["tokens"]  # an answer may end before its limit
    assert plan["steps"] == run["step"]
    assert 0 <= unused <= (plan["tokens"] / 10 if train.pipeline == "grpo" else 0)
    assert 4 * plan["trained_parameters"] == tensor_bytes(out / "model")
    assert plan["parameters"] >= plan["trained_parameters"]
    assert plan["disk_bytes"] == pytest.approx(tensor_bytes(out), rel=0.01)
    assert plan["seconds"] > 0 < plan["peak_memory_bytes"] <= plan["allowed_memory_bytes"]
    assert said.json["settings"] | {"dry_run": False, "json": False} == run["settings"]


@pytest.mark.parametrize(("weights", "answers"), [("resident", 2 * 3), ("streamed", 0)])
def test_the_time_includes_sample_answers_if_there_will_be_any(tune, monkeypatch, weights, answers):
    monkeypatch.setattr(probe, "_rate", lambda *_: 1000)
    monkeypatch.setattr("trainer.engine.validation_answers._MOST_TOKENS_TO_SHOW", 3)
    with_them, without = (
        tune("--dry-run", "--json", flag, pipeline="lora", weights=weights).json["plan"]["seconds"]
        for flag in ("--report-samples", "--no-report-samples")
    )
    assert round((with_them - without) / 1000) == answers


def test_in_words_it_gives_each_source_and_ends_with_the_plan(gpt, monkeypatch):
    monkeypatch.setenv("TRAINER_SEED", "5")
    settings, plan = gpt("--dry-run").out.split("The plan\n")
    assert "5  (environment)" in settings
    assert [line.split()[0] for line in plan.splitlines()] == (
        ["model", "data", "length", "memory", "tokens", "disk", "save", "time"]
    )


def test_of_a_run_that_has_begun_it_plans_the_rest_and_changes_nothing(gpt, out, after_step):
    gpt(stop=after_step(5), status=75)
    before = contents(out)
    assert gpt("--dry-run", "--json").json["plan"]["steps_done"] == 5
    assert gpt("--dry-run", "--json", "--overwrite").json["plan"]["steps_done"] == 0
    assert contents(out) == before
    gpt()
    assert "this run has finished" in gpt("--dry-run").out


@pytest.mark.parametrize("pipeline", ["sft", "instruct", "lora"])
def test_it_reads_no_weights(tune, chat_model, tmp_path, pipeline):
    bare = shutil.copytree(chat_model, tmp_path / "bare")
    (bare / "model.safetensors").write_bytes(b"no tensors")
    assert tune("--dry-run", "--json", pipeline=pipeline, model=bare).json["plan"]["seconds"] > 0


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline": "sft", "optimizer": "muon"},
        {"pipeline": "lora", "weights": "streamed", "recomputed_layers": 1},
        {"pipeline": "lora", "processes": 2},
    ],
)
def test_a_stand_in_with_fewer_layers_and_tokens_can_be_timed(
    tune, tmp_path, monkeypatch, family, settings
):
    monkeypatch.setattr(probe, "_MOST_HEAD_VALUES", 32 * 100)
    model = save_chat_model(tmp_path / "model", family, num_hidden_layers=4)
    assert tune("--dry-run", "--json", model=model, **settings).json["plan"]["seconds"] > 0


def test_it_warns_of_what_would_show_only_later(gpt):
    assert "lacks a part of --sample-prompt" in gpt("--dry-run", sample_prompt="€").err
    gpt()
    assert "would delete the run" in gpt("--dry-run", "--overwrite").err


def test_a_probe_that_fails_costs_only_the_time(gpt, monkeypatch):
    monkeypatch.setattr(probe.Probe, "timings", lambda _: 1 / 0)
    said = gpt("--dry-run", "--json")
    assert (said.json["plan"]["seconds"], said.json["plan"]["steps"]) == (None, 12)
    assert "probe failed" in said.err


def test_it_refuses_what_the_run_would(gpt, out, monkeypatch):
    for args in ([], ["--dry-run"]):
        said = gpt(*args, n_embd=8192, n_layer=1000, status=2).err
        assert "needs at least" in said and "smaller model" in said
    monkeypatch.setattr(disk, "free_bytes", lambda _: 1000)
    assert gpt("--dry-run", status=1).err == gpt(status=1).err
    assert not out.exists()


@pytest.mark.parametrize("checkpointed_layers", [thorough(0), 2, thorough(6)])
@pytest.mark.parametrize("pipeline", ["sft", "lora"])
def test_scaled_up_the_stand_in_does_the_work_of_the_whole_model(
    tune, tmp_path, monkeypatch, pipeline, checkpointed_layers
):
    """Multiplications are counted in place of time, so any machine gives the same result."""
    model = save_chat_model(tmp_path / "model", num_hidden_layers=6, vocab_size=2000)
    settings = {"pipeline": pipeline, "model": model, "recomputed_layers": checkpointed_layers}
    found, timings, step, in_steps = [], probe.Probe.timings, Learner.step, []

    def counted_step(*args):
        in_steps.append(-counter.operations)
        after = step(*args)
        in_steps.append(counter.operations)
        return after

    monkeypatch.setattr(probe, "_MOST_HEAD_VALUES", 32 * 500)
    monkeypatch.setattr(probe.Probe, "_now", lambda _: counter.operations)
    monkeypatch.setattr(probe.Probe, "timings", lambda own: found.append(timings(own)) or found[0])
    monkeypatch.setattr(Learner, "step", counted_step)
    with Products() as counter:
        tokens = tune("--dry-run", "--json", **settings).json["plan"]["tokens"]
        tune(**settings)
    assert found[0].trained_token * tokens == pytest.approx(sum(in_steps), rel=0.15)


class Products(TorchDispatchMode):
    operations = 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.partition(".")[0] in ("mm", "addmm", "addmm_"):
            self.operations += args[-2].numel() * args[-1].shape[1]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("changes", [{"always_save_checkpoint": True}, {"resume": True}])
def test_the_disk_follows_the_saves_that_are_to_come(gpt, out, tmp_path, changes):
    settings = {"save_interval": 5, "keep_checkpoints": 0, "max_steps": 23} | changes
    if "resume" in changes:
        gpt(out=tmp_path / "first")
        settings["resume"] = tmp_path / "first"
    planned = gpt("--dry-run", "--json", **settings).json["plan"]["disk_bytes"]
    gpt(**settings)
    assert planned == pytest.approx(tensor_bytes(out), rel=0.01)


@given(st.integers(1, 60), *[st.integers(1, 20)] * 3, *[st.booleans()] * 3, st.data())
def test_evaluations_and_saves_are_counted_once_each(
    steps, every, saving, epoch, each_epoch, always, in_segments, data
):
    settings = SimpleNamespace(eval_interval=every, steps_between_saves=saving)
    settings.save_each_epoch, settings.always_save_checkpoint = each_epoch, always
    task = SimpleNamespace(
        settings=settings,
        steps=steps,
        steps_per_epoch=epoch,
        steps_per_segment=2 * epoch if in_segments else None,
    )
    first = data.draw(st.integers(1, steps))

    def count(*intervals):
        due = itertools.product(range(first, steps + 1), (*intervals, steps))
        return len({step for step, interval in due if step % interval == 0})

    also = [epoch] if each_epoch else []
    also += [2 * epoch] if in_segments else []
    also += [every, epoch] if always else []
    assert count_evaluations_and_saves(first, task) == (count(every, epoch), count(saving, *also))
