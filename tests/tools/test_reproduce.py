"""`trainer reproduce` and `trainer diff`."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import (
    ROOT,
    contents,
    flip_a_byte,
    lines,
    manifest,
    model_of,
    pairs,
    prompts,
    prose,
    questions,
    weights_of,
    write_jsonl,
)


def bare(run, folder):
    folder.mkdir()
    for name in ("run.json", "metrics.jsonl"):
        shutil.copy(run / name, folder)
    return folder


def edit(run, change):
    content = manifest(run)
    change(content)
    (run / "run.json").write_text(json.dumps(content))


def edit_step(run, step, **changes):
    logged = lines(run / "metrics.jsonl")
    write_jsonl(run / "metrics.jsonl", [x | changes if x["step"] == step else x for x in logged])


def test_an_interrupted_run_is_reproduced_until_a_record_or_a_setting_changes(
    train, trainer, after_step, text, records, out, tmp_path
):
    data = text if train.pipeline in ("gpt", "continual") else records
    if rows := {"dpo": pairs, "grpo": prompts}.get(train.pipeline):
        data = write_jsonl(records, rows(22))
    recipe = {"data": data, "max_steps": 10, "seq_len": 64, "beta1": 0.9}
    recipe |= {"tokenizer": "bytes", "dropout": 0.1} if train.pipeline == "gpt" else {}
    train(**recipe, stop=after_step(2), status=75)
    train(**recipe, stop=after_step(5), status=75, threads=2, tokens_per_pass=64, log_interval=2)
    train(**recipe, stop=after_step(7), status=75, threads=None, log_interval=7)
    train(**recipe, log_interval=3)
    assert len(manifest(out)["arithmetic"]) == 3
    run = bare(out, tmp_path / "gate")
    before = contents(run)

    said = trainer("reproduce", run, "--out", tmp_path / "again").out
    assert weights_of(out) in said
    assert (model_of(tmp_path / "again"), contents(run)) == (model_of(out), before)

    changed = tmp_path / f"changed{data.suffix}"
    changed.write_text(data.read_text().replace("cat", "cow", 1))
    assert "data: " in trainer("reproduce", run, "--data", changed, status=1).err

    edit(run, lambda content: content["settings"].update(beta1=0.8))
    failed = trainer("reproduce", run / "run.json", "--json", status=1)
    assert (failed.json["edited_settings"], failed.json["last_equal_step"]) == (["beta1"], 2)
    following = lines(run / "metrics.jsonl")[2]["step"]
    assert f"first step that differs is {following}" in failed.err
    assert "not trained with this beta1, 0.8" in failed.err


def test_nothing_but_the_manifest_decides(gpt, trainer, out, monkeypatch, tmp_path):
    gpt(preset="cpu_quick")
    edit(out, lambda run: run["settings"].update(preset="gone", config="gone", out="elsewhere"))
    monkeypatch.chdir(tmp_path)
    for name, value in {"SEED": "5", "THREADS": "2", "CONFIG": "x", "MAX_TIME": "1"}.items():
        monkeypatch.setenv(f"TRAINER_{name}", value)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    before = contents(tmp_path)
    assert trainer("reproduce", out, "--json").json["steps_compared"] == 12
    assert contents(tmp_path) == before


def test_steps_checks_only_the_first_logged_ones(gpt, trainer, out, tmp_path):
    gpt(log_interval=3, eval_interval=100)
    edit_step(out, 9, loss=1.0)
    again = tmp_path / "again"
    assert "to step 6: 2 logged" in trainer("reproduce", out, "--steps", 2, "--out", again).out
    assert manifest(again)["step"] == 6
    failed = trainer("reproduce", out, "--steps", 3, "--json", status=1).json
    assert (failed["first_differing_step"], list(failed["metrics"])) == (9, ["loss"])


def test_a_replay_ends_soon_after_it_differs(gpt, trainer, after_step, out, tmp_path):
    gpt(max_steps=10**6, stop=after_step(3), status=75)
    edit_step(out, 2, grad_norm=1.0)
    with (out / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(lines(out / "metrics.jsonl")[0] | {"step": 10**6}) + "\n")
    assert "differs is 2" in trainer("reproduce", out, status=1).err


def test_an_unfinished_run_is_checked_as_far_as_it_came(gpt, trainer, after_step, out):
    gpt(stop=after_step(5), status=75)
    assert "to step 5" in trainer("reproduce", out).out


def test_a_tolerance_compares_losses_and_another_machine_is_named(gpt, trainer, out):
    gpt()
    edit_step(out, 5, loss=lines(out / "metrics.jsonl")[4]["loss"] + 0.004)
    edit(out, lambda run: run["arithmetic"][0].update(cpu="Another CPU"))
    assert "cpu: Another CPU recorded" in trainer("reproduce", out, status=1).err
    assert "at most 0.004 apart" in trainer("reproduce", out, "--tolerance").out
    assert "differs is 5" in trainer("reproduce", out, "--tolerance", "1e-3", status=1).err


def test_a_gpus_run_needs_a_gpu_or_a_tolerance(gpt, trainer, out):
    gpt()
    on_gpu = {"device": "cuda", "dtype": "bfloat16", "compile": True}
    edit(
        out,
        lambda run: [section.update(on_gpu) for section in (run["settings"], *run["arithmetic"])],
    )
    assert "GPU" in trainer("reproduce", out, status=2).err
    facts = trainer("reproduce", out, "--tolerance", "--json").json
    assert facts["environment"]["device"] == {"recorded": "cuda", "replayed": "cpu"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda run: run["result"].update(weights_sha256="0" * 64), "weights_sha256: 000"),
        (lambda run: run["result"].update(val_loss=0.5), "val_loss: 0.5 recorded"),
        (lambda run: run["settings"].update(tokens_per_pass=16), "this tokens_per_pass, 16"),
        (lambda run: run["settings"].update(grad_accum=3), "this batch_size x grad_accum"),
        (lambda run: run["settings"].update(learning_rate=1e9), "this learning_rate"),
        (lambda run: run["settings"].update(max_steps=8), "this max_steps, 8"),
        (lambda run: run["settings"].update(max_steps=10**6), "this max_steps"),
        (lambda run: run["result"].update(loss=0.5), "loss: 0.5 recorded"),
        (lambda run: run["result"].update(tokens=5), "tokens: 5 recorded"),
        (lambda run: run.update(step=20), "step: 20 recorded, 12 now"),
        (lambda run: run.update(step=8), "step: 8 recorded, 12 now"),
    ],
)
def test_a_false_claim_fails(gpt, trainer, out, tmp_path, change, cause):
    gpt()
    edit(run := bare(out, tmp_path / "gate"), change)
    assert cause in trainer("reproduce", run, status=1).err


def test_an_edit_fails_even_where_it_does_not_show(gpt, trainer, out):
    gpt()
    edit(out, lambda run: run["settings"].update(weight_decay=0.9))
    assert "this weight_decay" in trainer("reproduce", out, "--steps", 1, status=1).err
    edit(out, lambda run: run["settings"].update(threads=0))
    assert "settings.threads" in trainer("reproduce", out, status=2).err


def test_false_lines_of_metrics_do_not_pass_unseen(gpt, trainer, out):
    gpt()
    edit_step(out, 4, val_loss=0.01)
    assert "val_loss at step 4" in trainer("reproduce", out).err
    edit_step(out, 5, loss="0.01")
    assert "Skipping 1 line" in trainer("diff", out, out).err
    assert "a line of metrics.jsonl" in trainer("reproduce", out, status=1).err


def test_a_model_that_was_changed_fails(gpt, trainer, out):
    gpt()
    (out / "model/config.json").write_text("{}")
    assert "config.json: " in trainer("reproduce", out, status=1).err
    flip_a_byte(out / "model/model.safetensors")
    assert "other weights" in trainer("reproduce", out, status=1).err
    (out / "model/model.safetensors").unlink()
    assert "lacks model.safetensors" in trainer("reproduce", out, status=1).err


def test_a_base_model_is_found_by_content(tune, trainer, chat_model, out, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "base")
    tune(pipeline="lora", model=model)
    moved = model.rename(tmp_path / "moved")
    trainer("reproduce", out, status=2)
    trainer("reproduce", out, "--model", moved, "--steps", 1)
    flip_a_byte(moved / "model.safetensors")
    assert "model: the model" in trainer("reproduce", out, "--model", moved, status=1).err


def test_a_run_that_was_extended_is_replayed_through_each_recipe(gpt, trainer, out, tmp_path):
    gpt(max_steps=8, keep_checkpoints=0)
    gpt(max_steps=16, resume=out, keep_checkpoints=0)
    back = out / "checkpoints/step-00000012"
    gpt("--reset-optimizer", max_steps=12, resume=back, learning_rate=1, threads=2)
    gpt(max_steps=20, resume=out, learning_rate=1e-3, threads=2)
    assert len(manifest(out)["origins"]) == 3
    assert trainer("reproduce", bare(out, tmp_path / "gate"), "--json").json["steps_compared"] == 20
    assert "to step 10" in trainer("reproduce", out, "--steps", 10).out
    edit(out, lambda run: run.update(recipe_checks={}, settings=run["settings"] | {"n_layer": 60}))
    assert "n_layer: 60 recorded, 2 now" in trainer("reproduce", out, status=1).err


def test_data_that_moved_before_an_extension_is_followed(gpt, trainer, data, out, tmp_path):
    gpt(max_steps=4)
    moved = data.rename(tmp_path / "moved")
    gpt(max_steps=8, resume=out, data=moved)
    trainer("reproduce", out)
    trainer("reproduce", out, "--data", moved.rename(tmp_path / "again"))


def test_a_run_that_took_no_step_of_its_own_proves_nothing(gpt, trainer, out, tmp_path):
    gpt(out=tmp_path / "first")
    gpt(resume=tmp_path / "first")
    assert "no step to replay" in trainer("reproduce", out, status=2).err


@pytest.mark.parametrize("reset", [[], ["--reset-step"]])
def test_a_checkpoint_of_another_run_is_an_input(tune, trainer, out, tmp_path, reset):
    tune(out=tmp_path / "first")
    other = write_jsonl(tmp_path / "other.jsonl", questions(9, 50))
    tune(*reset, resume=tmp_path / "first", data=other, max_steps=15)
    run = bare(out, tmp_path / "gate")
    assert ("checkpoint at step 12" in trainer("reproduce", run).out) == (not reset)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert "--checkpoint" in trainer("reproduce", run, status=2).err
    trainer("reproduce", run, "--checkpoint", moved)


def test_a_stream_is_replayed_as_it_grew_and_no_further(continual, trainer, text, out):
    for seed in (1, 2):
        continual(segment_tokens=4000)
        text.write_text(text.read_text() + prose(300, seed))
    assert len(manifest(out)["inputs"]["stream"]["parts"]) == 2
    assert "and the weights" in trainer("reproduce", out).out


def test_code_runs_only_if_it_is_named_now(trainer, records, out, tmp_path):
    code = shutil.copy(ROOT / "configs/examples/own_model.py", tmp_path / "own.py")
    factory = f"--model-factory={code}:build"
    tiny = ["--tokenizer=bytes", "--max-steps=2", "--threads=1"]
    trainer("instruct", factory, *tiny, "--data", records, "--out", out)
    trainer("reproduce", out, factory)
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n" + code.read_text())
    assert "--model-factory" in trainer("reproduce", out, status=2).err
    assert not (tmp_path / "ran").exists()
    assert "model_factory: " in trainer("reproduce", out, factory, status=1).err


def test_a_stopped_replay_resumes_and_a_judged_one_starts_afresh(
    gpt, trainer, after_step, out, tmp_path
):
    gpt(stop=after_step(3), status=75)
    gpt(threads=2)
    again = tmp_path / "again"
    trainer("reproduce", out, "--out", again, stop=after_step(7), status=75)
    assert "step 7/" not in trainer("reproduce", out, "--out", again).err
    assert "step 1/" in trainer("reproduce", out, "--out", again).err


def test_a_resumed_replay_checks_its_inputs_again(gpt, trainer, after_step, text, out, tmp_path):
    gpt(data=text, tokenizer="bytes")
    replay = ("reproduce", out, "--out", tmp_path / "again", "--steps", 5)
    trainer(*replay, stop=after_step(5), status=75)
    text.write_text(prose(3000, seed=1))
    assert "other content" in trainer(*replay, status=1).err


def test_a_replay_writes_over_no_run(gpt, trainer, out, tmp_path):
    gpt()
    other = shutil.copytree(out, tmp_path / "other")
    once_a_replay = tmp_path / "again"
    trainer("reproduce", out, "--out", once_a_replay)
    gpt(out=once_a_replay, overwrite=True, seed=9)
    for folder in (out, out / "model", other, once_a_replay):
        before = contents(folder)
        trainer("reproduce", out, "--out", folder, status=2)
        assert contents(folder) == before


def test_the_two_files_may_have_been_through_git_on_windows(gpt, trainer, out, tmp_path):
    gpt()
    for path in (run := bare(out, tmp_path / "gate")).iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert trainer("reproduce", run, "--json").json["steps_compared"] == 12


def test_intervals_never_change_the_weights(train, out, tmp_path):
    extra = {"gpt": {"dropout": 0.1}, "lora": {"lora_dropout": 0.1}}.get(train.pipeline, {})
    train(max_steps=9, log_interval=1, eval_interval=1, save_interval=1, **extra)
    rare = dict.fromkeys(("log_interval", "eval_interval", "save_interval"), 100)
    train(max_steps=9, out=tmp_path / "rare", **rare, **extra)
    assert model_of(out) == model_of(tmp_path / "rare")


def test_diff_names_what_differs_and_where_the_runs_part(gpt, trainer, after_step, out, tmp_path):
    gpt(log_interval=2)
    other = tmp_path / "other"
    gpt(out=other, stop=after_step(5), status=75)
    facts = trainer("diff", out, other, "--json").json
    assert (facts["first_differing_step"], facts["steps_compared"]) == (None, 2)
    assert facts["same_weights"] is None

    gpt(out=other, resume=other, learning_rate=0.01)
    facts = trainer("diff", out, other, "--json").json
    assert (facts["last_equal_step"], facts["first_differing_step"]) == (4, 6)
    assert facts["settings"]["learning_rate"] == {"a": 0.003, "b": 0.01, "kind": "recipe"}
    assert (facts["settings"]["log_interval"]["kind"], facts["same_weights"]) == ("free", False)
    edit(other, lambda run: run["environment"]["packages"].update(numpy="1"))
    edit(other, lambda run: run["inputs"].update(data="f" * 64))
    said = trainer("diff", out, other).out
    for expected in ("0.003 in A, 0.01 in B", "numpy: ", "ffffffffffff in B", "after step 5"):
        assert expected in said
    assert "They record the same weights." in trainer("diff", out, out / "run.json").out
    assert "is not a run" in trainer("diff", out, tmp_path, status=2).err


def test_diff_loads_no_torch(gpt, out):
    gpt()
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainer", "diff", out, out],
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, " torch\n" in ran.stderr) == (0, False)


def test_diff_takes_another_effective_batch_size_for_recipe(trainer, tmp_path):
    first = ROOT / "tests/fixtures/format-1/gpt-finished"
    second = shutil.copytree(first, tmp_path / "second")
    edit(second, lambda run: run["settings"].update(batch_size=1, grad_accum=2))
    listed = trainer("diff", first, second, "--json").json["settings"]
    assert {name: pair["kind"] for name, pair in listed.items()} == dict.fromkeys(
        ("batch_size", "grad_accum"), "arithmetic"
    )
    edit(second, lambda run: run["settings"].update(batch_size=4))
    assert "Recipe:\n  batch_size: 2 in A, 4 in B" in trainer("diff", first, second).out
