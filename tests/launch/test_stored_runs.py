"""Runs whose --out, data or model is in a real object store."""

import json
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
import stores
from helpers import (
    checkpoint_steps,
    contents,
    lines,
    manifest,
    outcome,
    questions,
    thorough,
    weights_of,
    write_jsonl,
)

from trainer.runs.checkpoints import verify
from trainer.storage.objects import places

SHORT = {"max_steps": 4, "save_interval": 2, "eval_interval": 2}


@pytest.fixture
def url(store):
    return f"{store.url}/runs/book"


@pytest.fixture
def stored(store, url, tmp_path_factory):
    """A plain copy of a URL, as `aws s3 sync` would make it."""
    return lambda own=url: store.download(own, tmp_path_factory.mktemp("copy"))


def without_lease(objects):
    return {name: etag for name, etag in objects.items() if name != ".trainer.lease"}


def test_each_pipeline_goes_on_from_the_store_on_a_new_machine(
    train, out, url, stored, new_machine, after_step, store
):
    train()
    said = train(out=url, stop=after_step(5), status=75)
    assert (f"in {url}" in said.out, manifest(stored())["checkpoint_step"]) == (True, 5)
    new_machine()
    said = train(out=url)
    assert ("from step 5" in said.out, f"{url}/model" in said.out) == (True, True)
    copy = stored()
    assert outcome(copy) == outcome(out)
    assert contents(copy / "segments") == contents(out / "segments")
    assert [verify(path) for path in copy.glob("checkpoints/*")]
    assert len(checkpoint_steps(copy)) == manifest(out)["settings"]["keep_checkpoints"]
    assert not list(places.working_folder(url).rglob("*.safetensors"))
    everything = said.out + said.err + "".join(map(str, map(bytes, _files(copy))))
    assert (stores.SECRET in everything, stores.KEY in everything) == (False, False)
    assert str(places.root()) not in everything


def _files(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def test_a_copy_is_an_ordinary_run_folder_and_the_other_way_round(
    gpt, out, url, store, stored, after_step, tmp_path
):
    gpt(out=tmp_path / "straight")
    gpt(stop=after_step(3), status=75)
    store.upload(out, url)
    gpt(out=url, stop=after_step(7), status=75)
    assert "from step 7" in gpt(out=(copy := stored())).out
    assert outcome(copy) == outcome(tmp_path / "straight")


def test_a_finished_run_and_bad_input_leave_the_store_as_it_is(gpt, url, store, new_machine):
    gpt(out=url, data="missing.txt", status=2)
    assert store.objects(url) == {}
    gpt(out=url, **SHORT)
    before = without_lease(store.objects(url))
    new_machine()
    assert "finished already" in gpt(out=url, **SHORT).err
    assert f"{url} holds a run of another recipe" in gpt(out=url, **SHORT, seed=1, status=2).err
    assert without_lease(store.objects(url)) == before


@pytest.mark.parametrize("name", ["model/weights.bin", "best/notes.txt", "metrics.jsonl"])
def test_a_folder_of_someone_elses_is_refused(gpt, url, store, name):
    store.write(f"{url}/{name}", b"mine")
    assert "which no run of trainer wrote" in gpt(out=url, overwrite=True, status=2).err
    assert list(store.objects(url)) == [name]


def test_overwriting_keeps_what_no_run_wrote(gpt, url, store, stored, out, new_machine):
    gpt(out=url, export="gguf")
    for name in ("notes.txt", "model/notes.txt", "other/run.json", "checkpoints/step-00000004/x"):
        store.write(f"{url}/{name}", b"mine")
    new_machine()
    gpt(out=url, **SHORT, seed=1, overwrite=True)
    gpt(**SHORT, seed=1)
    assert (outcome(copy := stored()), checkpoint_steps(copy)) == (outcome(out), [2, 4])
    assert (_files(copy).count(b"mine"), list(copy.glob("*.gguf"))) == (4, [])


@pytest.mark.parametrize("part", ["", "/checkpoints/step-00000008"])
def test_extending_in_place_is_as_on_a_disk(gpt, trainer, out, url, stored, new_machine, part):
    for place in (out, url):
        gpt(out=place)
        new_machine()
        steps = 10 if part else 16
        trainer("gpt", "--extend", f"{place}{part}", "--out", place, "--max-steps", steps)
    assert (outcome(copy := stored()), checkpoint_steps(copy)) == (
        outcome(out),
        checkpoint_steps(out),
    )
    assert contents(copy / "kept").keys() == contents(out / "kept").keys()
    assert [verify(path) for path in copy.rglob("step-*")]
    assert not (copy / ".next").exists()


def test_a_run_starts_from_a_stored_one_and_is_reproduced(
    gpt, trainer, url, store, stored, after_step, new_machine, out, tmp_path
):
    second, more = f"{store.url}/second", {"max_steps": 8, "reset_optimizer": True}
    gpt(out=url, **SHORT)
    gpt(out=second, resume=url, **more, stop=after_step(6), status=75)
    new_machine()
    assert f"started from {url}; add --resume" in gpt(out=second, max_steps=8, status=2).err
    gpt(out=second, resume=url, **more)
    gpt(resume=stored(), **more)
    assert weights_of(stored(second)) == weights_of(out)
    new_machine()
    assert f"Reproduced {second}:" in trainer("reproduce", second).out


def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    gpt, url, store, stored, out, after_step, new_machine
):
    gpt(out=url, stop=after_step(9), status=75)
    store.write(f"{url}/checkpoints/step-00000009/optimizer.safetensors", b"rot")
    said = gpt(out=url)
    assert ("from step 8" in said.out, f"{url}/checkpoints/step-00000009" in said.err) == (
        True,
    ) * 2
    gpt()
    copy = stored()
    assert outcome(copy) == outcome(out)
    assert b"rot" in _files(copy / "kept")


def test_inputs_are_cached_and_compared_by_content(
    tune, trainer, store, chat_model, records, out, after_step, tmp_path, new_machine
):
    held_out = write_jsonl(tmp_path / "held.jsonl", questions(4, 100))
    inputs = {
        "data": store.upload(records, f"{store.url}/data/a b#?.jsonl").rpartition("/")[0] + "/",
        "val_data": store.upload(held_out, f"{store.url}/data/held.jsonl"),
        "model": store.upload(chat_model, f"{store.url}/base"),
    }
    store.write(f"{store.url}/base/pytorch_model.bin", b"never read")
    tune(pipeline="lora", out=tmp_path / "local", val_data=held_out)
    tune(pipeline="lora", **inputs, stop=after_step(2), status=75)
    store.proxy.requests.clear()
    tune(pipeline="lora", **inputs)
    assert {request[0] for request in store.proxy.requests if "list-type" not in request[1]} == {
        "HEAD"
    }
    assert weights_of(out) == weights_of(tmp_path / "local")
    assert not list(places.root().rglob("*.bin"))
    assert str(places.root()) not in "".join(map(str, [*_files(out / "model"), manifest(out)]))
    assert store.url not in (out / "model/README.md").read_text()

    new_machine()
    scored = trainer("eval", out, "--json").json
    assert scored["loss"] == pytest.approx(manifest(out)["result"]["val_loss"], rel=1e-4)
    store.write(f"{store.url}/data/more.jsonl", json.dumps(questions(1, 50)[0]).encode())
    assert "training data has other content" in tune(pipeline="lora", **inputs, status=2).err
    store.delete(f"{store.url}/data/more.jsonl")
    assert "finished already" in tune(pipeline="lora", **inputs).err


def test_the_commands_that_read_a_run_take_its_url(gpt, trainer, url, store, out, new_machine):
    gpt(out=url, **SHORT)
    gpt(**SHORT)
    before = store.objects(url)
    new_machine()
    status = trainer("status", url, "--json").json
    assert (status["state"], status["model"], status["checkpoint"]) == (
        *("finished", f"{url}/model"),
        f"{url}/checkpoints/step-00000004",
    )
    assert [run["path"] for run in trainer("status", store.url, "--json").json["runs"]] == [url]
    assert not list(places.root().rglob("*.safetensors"))
    assert "holds no run" in trainer("status", f"{store.url}/typo", status=2).err
    for part in ("", "/best", "/checkpoints/step-00000002", "/model/"):
        texts = [trainer("sample", f"{run}{part}", "--max-new-tokens=9").out for run in (url, out)]
        assert texts[0] == texts[1]
    assert "They record the same weights" in trainer("diff", url, out).out
    assert gpt(out=url, eval_only=True, json=True).json["model"] == f"{url}/model"
    assert gpt(out=url, **SHORT, dry_run=True, json=True).json["plan"]["steps_done"] == 4
    assert store.objects(url) == before


def test_prepare_export_and_sweep_write_to_a_store(
    trainer, gpt, text, data, store, stored, out, tmp_path, new_machine
):
    prepare = ("prepare", text, "--tokenizer=char", "--out", f"{store.url}/tokens")
    assert trainer(*prepare, "--json").json["out"] == f"{store.url}/tokens"
    assert contents(stored(f"{store.url}/tokens")) == contents(data)
    new_machine()
    assert "--overwrite" in trainer(*prepare, "--val-fraction=0.3", status=2).err
    gpt(data=f"{store.url}/tokens", **SHORT)
    for place in (f"{store.url}/exports/", f"{tmp_path}/exports/"):
        assert f"Wrote {place}out-f16.gguf" in trainer("export", out, "--out", place).out
    assert contents(stored(f"{store.url}/exports")) == contents(tmp_path / "exports")
    taken = ("export", out, "--quantize=f32", "--out", f"{store.url}/exports/out-f16.gguf")
    assert "exists, with other content" in trainer(*taken, status=2).err
    for own in ("model", "run"):
        store.upload(out / "model" if own == "model" else out, source := f"{store.url}/{own}")
        over = ("--format=hf", "--overwrite", "--out", source + "/model" * (own == "run"))
        assert "belongs to a run" in trainer("export", source, *over, status=2).err
    tiny = ("--n-layer=1", "--n-head=1", "--n-embd=8", "--seq-len=8", "--max-steps=1")
    sweep = ("sweep", "gpt", "--vary=seed=1,2", "--data", data, *tiny, "--eval-iters=1")
    assert trainer(*sweep, "--out", f"{store.url}/sweep").out.count(f"{store.url}/sweep/") >= 4


@pytest.mark.parametrize(
    ("variables", "bucket", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, stores.BUCKET, "refuses access"),
        ({"AWS_ACCESS_KEY_ID": "wrong-key"}, stores.BUCKET, "refuses access"),
        ({}, "no-such-bucket", "There is no bucket s3://no-such-bucket"),
    ],
)
@pytest.mark.parametrize("flag", ["out", "data"])
def test_wrong_keys_and_a_missing_bucket_are_refused_at_once(
    gpt, store, monkeypatch, variables, bucket, cause, flag
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    said = gpt(**{flag: f"s3://{bucket}/x"}, status=2)
    assert (cause in said.err, "wrong-" in said.err, said.out) == (True, False, "")


@pytest.mark.parametrize(
    "words",
    [
        ("gpt", "--out", "https://example.com/run"),
        ("gpt", "--out", "S3://bucket/run"),
        ("gpt", "--out", "s3://key:hunter2@bucket/run"),
        ("gpt", "--out", "s3://bucket/../run"),
        ("gpt", "--out", "s3://"),
        ("gpt", "--config", "s3://bucket/config.yaml"),
        ("eval", "run", "--predictions", "s3://bucket/answers.jsonl"),
        ("status", "s3://key:hunter2@bucket/run"),
    ],
)
def test_a_url_never_becomes_a_local_folder(trainer, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = trainer(*words, status=2).err
    assert ("must be a" in said, "hunter2" in said, list(tmp_path.iterdir())) == (True, False, [])


def test_a_store_that_ignores_conditional_writes_is_refused(gpt, trainer, tmp_path, monkeypatch):
    (folder := tmp_path / "rclone").mkdir()
    with stores.rclone(folder) as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        url = f"s3://{stores.BUCKET}/run"
        assert "ignores or rejects conditional writes" in gpt(out=url, status=2).err
        assert server.objects(url) == {}
        tokens = server.upload(tmp_path / "data", f"s3://{stores.BUCKET}/tokens")
        gpt(data=tokens, **SHORT)  # which needs none


def test_an_outage_does_not_stop_training(gpt, url, store, stored, out, meddling, monkeypatch):
    monkeypatch.setattr("trainer.runs.stored.writer._SECONDS_BEFORE_WARNING", 0)
    working, kept = places.working_folder(url), []

    def end_when_finished():
        while manifest(working)["status"] != "finished":
            time.sleep(0.01)
        kept.extend(checkpoint_steps(working))
        time.sleep(2)
        store.proxy.fault = lambda *_: None

    def begin():
        store.proxy.fault = lambda *_: "fail"
        threading.Thread(target=end_when_finished).start()

    often = {"save_interval": 1, "keep_checkpoints": 2}
    said = gpt(out=url, **often, stop=meddling(2, begin)).err
    assert ("keeps trying" in said, "can be written again" in said, kept) == (True, True, [11, 12])
    gpt(**often)
    assert (outcome(copy := stored()), checkpoint_steps(copy)) == (outcome(out), [11, 12])


@pytest.mark.parametrize("ending", ["finish", thorough("stop")])
def test_work_that_cannot_be_stored_is_exit_1_and_is_stored_later(
    gpt, url, store, stored, out, meddling, monkeypatch, ending
):
    stop = meddling(2, lambda: setattr(store.proxy, "fault", lambda *_: "fail"))
    limits = {"store_timeout": 1, "lease_timeout": 600}
    if ending == "stop":
        stop.has_mismatch = lambda: stop.step >= 3
    said = gpt(out=url, **SHORT, **limits, stop=stop, status=1).err
    folder = re.search(r"It is in (\S+), which", said)[1]
    assert verify(Path(folder, "checkpoints/step-00000002")).progress.step == 2
    store.proxy.fault = lambda method, path: "fail" if "uploads" in path else None
    with monkeypatch.context() as hasty:  # a try that fails after it has taken the lease
        hasty.setattr("trainer.runs.stored.mirror.PATIENCE", 0)
        gpt(out=url, **SHORT, **limits, status=1)
    store.proxy.fault = lambda *_: None
    said = gpt(out=url, **SHORT, **limits)  # with no wait for its own lease
    assert "finished already" in said.err if ending == "finish" else "from step 3" in said.out
    gpt(**SHORT)
    assert outcome(stored()) == outcome(out)


@pytest.fixture
def failed(gpt, url, meddling):
    """A run that has stored step 4, and left its working folder as a kill would."""

    def fail():
        raise OSError(5, "Input/output error")

    gpt(out=url, stop=meddling(5, fail), status=1)
    return places.working_folder(url)


def test_freeing_the_local_disk_deletes_nothing_in_the_store(gpt, url, failed):
    for name in ("checkpoints", "best"):
        shutil.rmtree(failed / name)
    (failed / "run.json").touch()
    assert "from step 4" in gpt(out=url).out


def test_unstored_work_is_set_aside_if_the_store_has_changed(gpt, url, store, failed):
    shutil.copytree(failed / "checkpoints/step-00000004", failed / "checkpoints/step-00000005")
    for name in store.objects(url):
        store.delete(f"{url}/{name}")
    said = gpt(out=url, **SHORT)
    aside = re.search(r"never stored is now in (\S+)\.\n", said.err)[1]
    assert (checkpoint_steps(Path(aside)), "from step" in said.out) == ([4, 5], False)


def test_what_is_left_of_a_run_is_not_deleted(gpt, trainer, url, store):
    gpt(out=url, **SHORT)
    for name in store.objects(url):
        if not name.startswith(("best/", ".")):
            store.delete(f"{url}/{name}")
    assert "no readable run.json" in gpt(out=url, **SHORT, status=2).err
    trainer("sample", f"{url}/best", "--max-new-tokens=1")


def test_a_run_inside_its_data_and_a_catalogue_go_on_anywhere(
    tune, trainer, store, records, after_step, new_machine
):
    data = store.upload(records, f"{store.url}/chat.jsonl").rpartition("/")[0]
    store.write(f"{data}/held/v.jsonl", json.dumps(questions(1, 50)[0]).encode())
    store.write(f"{data}/adapters.yaml", b"chat:\n  val_data: held/v.jsonl\n")
    tune("chat", pipeline="lora", data=data, out=f"{data}/runs", max_steps=1)
    new_machine()
    assert trainer("eval", f"{data}/runs/chat", "--json").json["loss"] > 0
    store.delete(f"{data}/adapters.yaml")
    tune(data=data, out=f"{data}/run", stop=after_step(1), status=75, max_steps=2)
    new_machine()
    assert "from step 1" in tune(data=data, out=f"{data}/run", max_steps=2).out


def test_a_restart_goes_on_in_the_store_and_overwrites_once(gpt, url, stored, out, meddling):
    def fail():
        raise OSError(5, "Input/output error")

    gpt(out=url, **SHORT, seed=1)
    gpt(out=url, overwrite=True, restarts=1, restart_delay=0, stop=meddling(6, fail))
    gpt()
    copy = stored()
    assert outcome(copy) == outcome(out)
    events = [(event["event"], event["step"]) for event in lines(copy / "events.jsonl")]
    assert (events[0], events[2:4]) == (("start", 0), [("restart", 4), ("resume", 4)])


def test_a_dry_run_warns_of_a_save_that_outlasts_the_grace_period(gpt, url, store):
    assert "--grace-period" not in gpt(out=url, dry_run=True).err
    store.proxy.fault = lambda method, path: time.sleep(0.1 * (method == "HEAD"))
    said = gpt(out=url, dry_run=True, grace_period=1, json=True)
    assert ("--grace-period is 1 s" in said.err, said.json["plan"]["save_seconds"] > 1) == (
        True,
    ) * 2
    assert store.objects(url) == {}
