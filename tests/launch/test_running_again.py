import errno
import fcntl
import os
import random
import shutil

import pytest
from helpers import (
    checkpoint_steps,
    contents,
    flip_a_byte,
    lines,
    manifest,
    model_of,
    outcome,
    prose,
    weights_of,
)

from trainer.checkpoint import state
from trainer.planning import arithmetic
from trainer.runs.folder import RunFolder
from trainer.runs.lock import RunLock


def newest(run):
    return run / f"checkpoints/step-{checkpoint_steps(run)[-1]:08d}"


@pytest.mark.parametrize(
    "recipe", [{}, {"arch": "gpt2", "optimizer": "adamw"}, {"dtype": "float16", "arch": "gpt2"}]
)
def test_stops_in_any_phase_end_with_the_same_bytes(gpt, out, tmp_path, stop_at_check, recipe):
    counter, generator = stop_at_check(), random.Random(0)
    gpt(out=tmp_path / "straight", dropout=0.1, stop=counter, **recipe)
    for _ in range(10):
        nth = generator.randint(1, counter.checks // 8)
        gpt(dropout=0.1, stop=stop_at_check(nth), status=75, **recipe)
        assert (manifest(out)["status"], (out / "model").exists()) == ("stopped", False)
    assert manifest(out)["step"] > 0
    gpt(dropout=0.1, **recipe)
    assert outcome(out) == outcome(tmp_path / "straight")


def test_a_stop_in_the_last_evaluation_still_logs_that_step_once(gpt, out, tmp_path, stop_at_check):
    counter = stop_at_check()
    gpt(out=tmp_path / "straight", stop=counter)
    gpt(stop=stop_at_check(counter.checks), status=75)
    assert (checkpoint_steps(out)[-1], lines(out / "metrics.jsonl")[-1]["step"]) == (12, 11)
    gpt()
    assert outcome(out) == outcome(tmp_path / "straight")


def as_if_killed(monkeypatch, out, action):
    """Copies of `out` as a kill would leave it, before each rename and removal in `action`."""
    copies, seen = [], []

    def watching(real):
        def call(*args, **options):
            if out.exists() and (names := sorted(map(str, out.rglob("*")))) not in seen[-1:]:
                seen.append(names)
                copies.append(shutil.copytree(out, out.with_name(f"killed-{len(copies)}")))
            return real(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "rmdir"):
            patch.setattr(os, name, watching(getattr(os, name)))
        action()
    assert len(copies) > 10
    return copies


def test_a_kill_at_any_write_ends_with_the_same_bytes(gpt, out, monkeypatch):
    settings = {"max_steps": 4, "save_interval": 2, "eval_interval": 2, "keep_checkpoints": 1}
    for copy in as_if_killed(monkeypatch, out, lambda: gpt(dropout=0.1, **settings)):
        gpt(out=copy, dropout=0.1, **settings)
        assert outcome(copy) == outcome(out), copy
        hidden = {path.name for path in copy.rglob(".*")}
        assert hidden == {".readings.jsonl", ".trainer.lock"}, copy
        assert ">finished<" in (copy / "report.html").read_text(), copy


@pytest.mark.parametrize("reset", ["--no-reset-step", "--reset-step", "--reset-optimizer"])
def test_a_kill_at_any_write_of_an_extension_ends_with_the_same_bytes(gpt, out, monkeypatch, reset):
    gpt(max_steps=2)
    for copy in as_if_killed(monkeypatch, out, lambda: gpt(reset, resume=out, max_steps=3)):
        gpt(reset, out=copy, resume=copy, max_steps=3)
        assert outcome(copy) == outcome(out), copy


def test_a_finished_run_does_nothing_even_moved_with_its_data(gpt, data, out, tmp_path):
    gpt()
    out.rename(tmp_path / "moved")
    data.rename(tmp_path / "moved-data")
    before = contents(tmp_path / "moved")
    assert "finished already" in gpt(out=tmp_path / "moved", data=tmp_path / "moved-data").err
    assert contents(tmp_path / "moved") == before


@pytest.mark.parametrize(
    "spoil", [shutil.rmtree, lambda model: flip_a_byte(model / "model.safetensors")]
)
def test_a_finished_run_whose_model_is_gone_or_damaged_writes_it_again(gpt, out, spoil):
    gpt()
    before = outcome(out)
    spoil(out / "model")
    gpt()
    assert outcome(out) == before


def test_another_recipe_is_refused_by_name(gpt, stopped, out, text, trainer, tmp_path):
    text.write_text(prose(3000, seed=1), encoding="utf-8")
    trainer("prepare", text, "--out", tmp_path / "other", "--tokenizer", "char")
    changes = {
        "learning_rate: 0.003 there, 0.001 now": {"learning_rate": 1e-3},
        "max_steps: 12 there, 13 now": {"max_steps": 13},
        "batch_size x grad_accum: 4 there, 6 now": {"grad_accum": 3},
        "the training data has other content": {"data": tmp_path / "other"},
    }
    for run in (out, stopped):
        before = contents(run)
        for message, change in changes.items():
            assert message in gpt(out=run, status=2, **change).err
        assert contents(run) == before


def test_arithmetic_is_reused_on_another_machine(gpt, stopped, out, monkeypatch):
    monkeypatch.setattr(arithmetic, "usable_cores", lambda: 7)
    gpt(threads=None, device=None)
    assert [entry["threads"] for entry in manifest(out)["arithmetic"]] == [1]
    assert outcome(out) == outcome(stopped)


def test_a_change_of_arithmetic_continues_and_is_logged(gpt, stopped, out):
    step = manifest(out)["step"]
    gpt(batch_size=4, grad_accum=1)
    history = [
        (entry["from_step"], entry["tokens_per_pass"]) for entry in manifest(out)["arithmetic"]
    ]
    assert history == [(0, 32), (step, 64)]
    assert "tokens_per_pass 32 to 64" in [event["reason"] for event in lines(out / "events.jsonl")]


def test_a_live_run_blocks_a_second_even_with_overwrite(gpt, stopped, out):
    before, lock = contents(out), RunLock(out)
    lock.acquire()
    assert "Another run is live" in gpt(overwrite=True, status=1).err
    assert contents(out) == before
    lock.release()
    gpt()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "state.json", "checkpoint.json"]
)
@pytest.mark.parametrize("spoil", [flip_a_byte, os.unlink, lambda path: os.truncate(path, 40)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(gpt, stopped, out, name, spoil):
    spoil(newest(out) / name)
    assert name in gpt().err
    assert outcome(out) == outcome(stopped)


def test_with_no_intact_checkpoint_it_never_restarts_silently(gpt, stopped, out):
    for path in out.glob("checkpoints/*/model.safetensors"):
        flip_a_byte(path)
    before = contents(out)
    assert "no intact checkpoint" in gpt(status=1).err
    assert contents(out) == before


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "events.jsonl"])
def test_a_torn_manifest_or_log_is_mended(gpt, stopped, out, name):
    whole = (out / name).read_text()
    (out / name).write_text(whole[:50] if name == "run.json" else whole + '{"step": 1')
    gpt()
    assert outcome(out) == outcome(stopped)
    assert [event["event"] for event in lines(out / "events.jsonl")][-2:] == ["resume", "finish"]


def test_overwrite_deletes_only_what_a_run_wrote(gpt, out, tmp_path):
    gpt(max_steps=20)
    mine = ["notes.txt", "checkpoints/notes.md", "model/mine.gguf", "best/card.md"]
    mine += ["checkpoints/step-00000020/mine.gguf"]
    for name in mine:
        (out / name).write_text("mine")
    gpt(overwrite=True)
    gpt(out=tmp_path / "fresh")
    assert outcome(out) == outcome(tmp_path / "fresh")
    assert checkpoint_steps(out) == [4, 8, 12]
    assert sum(path.is_file() and path.read_bytes() == b"mine" for path in out.rglob("*")) == len(
        mine
    )


def test_a_folder_of_another_program_is_left_alone(gpt, out):
    (out / "model").mkdir(parents=True)
    (out / "model/precious.bin").write_text("weights")
    before = contents(out)
    assert "no run of trainer wrote" in gpt(overwrite=True, status=2).err
    assert contents(out) == before


def test_bare_resume_insists_on_a_run(gpt, stopped, out, tmp_path):
    assert "no run to continue" in gpt("--resume", out=tmp_path / "empty", status=2).err
    gpt("--resume")
    assert outcome(out) == outcome(stopped)


STEADY = {"schedule": "constant", "warmup_steps": 0, "dropout": 0.1}
NO_SHAPE = {"n_layer": None, "n_head": None, "n_embd": None, "seq_len": None}


@pytest.mark.parametrize("inside", [True, False])
def test_resume_path_continues_exactly_with_the_shape_from_the_path(gpt, out, tmp_path, inside):
    gpt(out=tmp_path / "straight", **STEADY)
    parent = out if inside else tmp_path / "parent"
    gpt(out=parent, max_steps=8, **STEADY)
    for _ in range(2):
        gpt(resume=parent / "checkpoints/step-00000004", keep_checkpoints=1, **STEADY, **NO_SHAPE)
        assert model_of(out) == model_of(tmp_path / "straight")
    assert lines(out / "metrics.jsonl")[0]["step"] == (1 if inside else 5)
    assert [origin["step"] for origin in manifest(out)["origins"]] == [4]


def test_resume_path_is_applied_once_and_not_needed_again(gpt, out, tmp_path, stop_at_check):
    parent, counter = tmp_path / "parent", stop_at_check()
    gpt(out=parent)
    settings = {"resume": parent, "reset_step": True, "reset_optimizer": True, **NO_SHAPE}
    gpt(out=tmp_path / "straight", stop=counter, **settings)
    gpt(stop=stop_at_check(counter.checks // 2), status=75, **settings)
    assert "started from" in gpt(status=2).err
    assert "did not start from" in gpt(resume=tmp_path / "straight", status=2).err
    shutil.rmtree(parent / "checkpoints")
    gpt(**settings)
    shutil.rmtree(parent)
    assert "finished already" in gpt(**settings).err
    assert outcome(out) == outcome(tmp_path / "straight")


def test_each_reset_has_its_own_effect(gpt, out, tmp_path):
    gpt(out=tmp_path / "parent")
    results = []
    for args in (["--seed=1337"], ["--reset_optimizer"], ["--reset_step"], ["--optimizer=adamw"]):
        gpt(*args, resume=tmp_path / "parent", max_steps=16, overwrite=True)
        results.append(weights_of(out))
        assert lines(out / "metrics.jsonl")[0]["step"] == (1 if args == ["--reset_step"] else 13)
    assert len(set(results)) == 4
    assert (
        "--reset-step" in gpt(resume=tmp_path / "parent", max_steps=5, overwrite=True, status=2).err
    )


def test_resume_path_reads_new_text_with_the_models_tokenizer(gpt, text, out, tmp_path):
    gpt(out=tmp_path / "parent", data=text, tokenizer="bpe:280")
    text.write_text("quite other words, and more of them. " * 200)
    gpt(resume=tmp_path / "parent", data=text, max_steps=14)
    assert (
        manifest(out)["inputs"]["tokenizer"] == manifest(tmp_path / "parent")["inputs"]["tokenizer"]
    )
    refusal = gpt(resume=tmp_path / "parent", max_steps=14, overwrite=True, status=2)
    assert "another tokenizer" in refusal.err


def test_max_time_stops_with_work_saved(gpt, out):
    assert "--max-time" in gpt(max_steps=10**6, max_time="1s", status=75).err
    assert checkpoint_steps(out)[-1] == manifest(out)["step"] > 0


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def test_a_full_disk_fails_and_spares_saved_work(gpt, stopped, out, monkeypatch):
    before = contents(out / "checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(state, "write_all", failing(errno.ENOSPC))
        assert "disk is full" in gpt(status=1).err
    assert (manifest(out)["status"], contents(out / "checkpoints")) == ("failed", before)
    gpt()
    assert outcome(out) == outcome(stopped)


@pytest.mark.parametrize(
    ("module", "call", "message"),
    [(fcntl, "flock", "no file locks"), (os, "rename", "cannot rename")],
)
def test_an_unsafe_volume_is_refused_before_step_1(gpt, out, monkeypatch, module, call, message):
    def lacking(first, second):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS), first, None, second)

    monkeypatch.setattr(module, call, lacking)
    assert message in gpt(status=2).err
    assert not (out / "metrics.jsonl").exists()


def test_going_back_a_step_keeps_what_came_after_and_says_what_changes(gpt, out):
    gpt(always_save_checkpoint=True)
    last, best = contents(out / "checkpoints/step-00000012"), contents(out / "best")
    shown = gpt("--reset-step", resume=out, learning_rate=1e30, status=1).err
    assert "learning_rate: 0.003 there, 1e+30 now" in shown
    assert "learning_rate" in lines(out / "events.jsonl")[-2]["reason"]
    assert [contents(path) for path in out.glob("kept/*/checkpoints/step-00000012")] == [last]
    assert [contents(path) for path in out.glob("kept/*/best")] == [best]


def test_a_best_that_was_scored_on_other_batches_is_kept(gpt, stopped, out):
    best = contents(out / "best")
    gpt(eval_iters=1)
    assert contents(out / "kept/1/best") == best


def test_a_resume_spares_files_put_where_the_model_will_go(gpt, stopped, out):
    (out / "model").mkdir()
    (out / "model/notes.txt").write_text("mine")
    gpt()
    assert (out / "kept/1/model/notes.txt").read_text() == "mine"


def test_an_extended_run_still_refuses_another_shape_or_tokenizer(gpt, text, out):
    gpt(data=text, max_steps=4)
    gpt(data=text, resume=out)
    assert "n_layer: 2 there, 3 now" in gpt(data=text, n_layer=3, status=2).err
    assert "tokenizer" in gpt(data=text, tokenizer="bytes", status=2).err
    assert "finished already" in gpt(data=text).err


def test_a_model_with_no_tokenizer_is_not_given_a_new_one(gpt, data, text, tmp_path):
    for path in data.glob("tokenizer*"):
        path.unlink()
    gpt(out=tmp_path / "parent")
    refusal = gpt(resume=tmp_path / "parent", data=text, tokenizer="char", max_steps=14, status=2)
    assert "has no tokenizer" in refusal.err


def test_another_processor_is_logged_as_a_change(gpt, stopped, out, monkeypatch):
    monkeypatch.setattr("trainer.host.environment.cpu_name", lambda: "Another CPU")
    assert "to Another CPU" in gpt().err
    assert [entry["cpu"] == "Another CPU" for entry in manifest(out)["arithmetic"]] == [False, True]


def test_a_run_that_cannot_fit_on_the_disk_is_refused_before_step_1(train, out, monkeypatch):
    def with_free(size):
        monkeypatch.setattr("trainer.planning.disk.free_bytes", lambda _: size)

    recipe = {"max_steps": 8, "save_interval": 2, "keep_checkpoints": 0, "restarts": 0}
    train(**recipe, out=out.with_name("all"))
    size = sum(path.stat().st_size for path in out.with_name("all").rglob("*.safetensors"))
    with_free(size // 10)
    assert "The disk is full, or would be" in train(**recipe, status=1).err
    assert not out.exists()
    with_free(size * 2 // 3)
    assert "By its end this run needs" in train(**recipe).err
    with_free(size)
    assert "needs" not in train(**recipe, out=out.with_name("fits")).err


def test_resume_path_reports_no_validation_loss_of_other_data(gpt, text, out, tmp_path):
    gpt(out=tmp_path / "first")
    gpt(resume=tmp_path / "first", data=text, val_fraction=0, max_steps=13)
    assert manifest(out)["result"]["val_loss"] is None


def test_a_launch_reads_the_manifest_once_and_under_the_lock(train, out, after_step, monkeypatch):
    train(stop=after_step(2), status=75)
    read, readings = RunFolder.read_manifest, []

    def reading(folder, *args):
        readings.append(folder.lock.is_held)
        return read(folder, *args)

    monkeypatch.setattr(RunFolder, "read_manifest", reading)
    train(stop=after_step(4), status=75)
    assert readings == [True]


@pytest.mark.parametrize(("is_live", "said"), [(True, "is live"), (False, "Another run wrote")])
def test_a_run_that_takes_a_new_folder_after_it_was_read_is_left_alone(
    gpt, out, monkeypatch, is_live, said
):
    gpt(out=(other := out.with_name("other")))
    lock = RunFolder(out).lock

    def count_processes(*_):
        shutil.copytree(other, out)
        if is_live:
            lock.acquire()
        return 1

    monkeypatch.setattr("trainer.launch.start.count_processes", count_processes)
    assert said in gpt(status=1).err
    lock.release()
    assert contents(out) == contents(other)
