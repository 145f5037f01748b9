"""Every pipeline on several sources."""

import json
import shutil
from functools import partial

import pytest
import yaml
from helpers import (
    lines,
    manifest,
    outcome,
    pairs,
    prompts,
    prose,
    questions,
    shell_words,
    weights_of,
    write_jsonl,
)

from trainer.engine.learner import Learner


@pytest.fixture
def two(train, tmp_path):
    """Flags for two sources of the kind that the pipeline reads."""
    if train.pipeline in ("gpt", "continual"):
        paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
        paths[0].write_text(prose(900))
        paths[1].write_text("42 " * 300)
        more = ["--tokenizer=char"] if train.pipeline == "gpt" else ["--max-steps=12"]
    else:
        rows = {"dpo": pairs, "grpo": prompts}.get(train.pipeline, questions)
        paths = [
            write_jsonl(tmp_path / "a.jsonl", rows(14)),
            write_jsonl(tmp_path / "b.jsonl", rows(6, seed=100)),
        ]
        more = ["--val-fraction=0.2"]
    return [f"--data={path}" for path in paths] + more


@pytest.fixture
def seen(monkeypatch):
    """The rows of each training step of `gpt` or `continual`."""
    rows = []
    original = Learner.__init__

    def watching(self, task, *args, **keywords):
        batches = task.batches

        def spy(*place):
            rows.extend(row for batch in batches(*place) for row in batch.inputs.tolist())
            return batches(*place)

        task.batches = spy
        original(self, task, *args, **keywords)

    monkeypatch.setattr(Learner, "__init__", watching)
    return rows


def test_a_mix_resumes_to_the_same_bytes_and_is_scored_by_source(
    train, two, trainer, after_step, out, tmp_path
):
    said = train(*two, data=None, data_weights="1,3", out=tmp_path / "straight")
    assert "a: 25.0% share" in said.out + said.err
    assert "val_loss/b" in said.out + said.err
    train(*two, data=None, data_weights="1,3", stop=after_step(5), status=75)
    assert "data_weights: 1,3 there, none now" in train(*two, data=None, status=2).err
    train(*two, data=None, data_weights="1,3")
    assert outcome(out) == outcome(tmp_path / "straight")
    last = lines(out / "metrics.jsonl")[-1]
    low, high = sorted(last[f"val_loss/{name}"] for name in "ab")
    assert low < last["val_loss"] < high or low == last["val_reward"] == high
    again = trainer(train.pipeline, "--out", out, "--eval-only", "--json").json
    assert again["val_loss/b"] == pytest.approx(last["val_loss/b"], abs=1e-5)
    scored = trainer("eval", out, "--json", *["--metric=exact"] * ("reward" in last)).json
    assert scored["split"] == "val"
    if "reward" not in last and "warmup_ratio" in manifest(out)["settings"]:
        assert scored["loss"] == pytest.approx(
            last.get("val_chosen_loss", last["val_loss"]), abs=1e-5
        )


def test_a_mix_is_reproduced_from_its_card_and_from_moved_files(
    tune, trainer, out, tmp_path, monkeypatch
):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", questions(8))
    (folder / "b.csv").write_bytes("x,y\nthe café,a mat\n".encode("cp1252"))
    own = {"path": str(folder / "b.csv"), "encoding": "cp1252", "weight": 2}
    tune(
        "--data",
        json.dumps(own | {"prompt_field": "x", "response_field": "y"}),
        data=folder / "a.jsonl",
        max_steps=2,
    )
    moved = folder.rename(tmp_path / "moved")
    trainer("reproduce", out, "--data", moved / "a.jsonl", "--data", moved / "b.csv")
    card = (out / "model" / "README.md").read_text()
    assert str(tmp_path) not in card
    model = manifest(out)["settings"]["model"]
    shutil.copytree(model, moved / model.rpartition("/")[2])
    monkeypatch.chdir(moved)
    trainer(*shell_words(card.split("```sh\n")[1].split("```")[0]))
    assert weights_of(moved / "reproduced") == weights_of(out)


@pytest.mark.parametrize("pipeline", ["gpt", "continual"])
def test_weights_are_shares_of_the_tokens(pipeline, gpt, continual, seen, text, tmp_path):
    (other := tmp_path / "other.txt").write_text("4" * 900)
    train = partial(gpt, tokenizer="char") if pipeline == "gpt" else continual
    train("--data", other, data=text, data_weights="1,3", batch_size=2, grad_accum=2, max_steps=8)
    assert sum(len(set(row)) <= 2 for row in seen[-32:]) == 24


def test_a_mixed_stream_takes_what_one_source_adds_and_is_reproduced(
    continual, trainer, text, out, tmp_path
):
    (other := tmp_path / "other.txt").write_text(prose(400, seed=3))
    text.write_text(prose(400))
    settings = {"data_weights": "1,1", "epochs": 1}
    continual("--data", other, **settings)
    steps = manifest(out)["step"]
    other.write_text(other.read_text() + prose(300, seed=4))
    continual("--data", other, **settings)
    assert manifest(out)["inputs"]["stream"]["rounds"] == [[0, 1], [1]]
    assert manifest(out)["step"] > steps
    trainer("reproduce", out)
    assert "another number of sources" in continual(epochs=1, status=2).err


def test_one_epoch_of_an_unweighted_stream_reads_all_of_each_source(
    continual, seen, text, out, tmp_path
):
    (other := tmp_path / "other.txt").write_text(prose(400, seed=3))
    text.write_text(prose(900))
    continual("--data", other, epochs=1, steps_per_epoch="auto", segment_tokens=400, batch_size=8)
    stream = manifest(out)["inputs"]["stream"]
    tokens = sum(own["parts"][0]["tokens"] for own in (stream, *stream["others"]))
    assert sum(map(len, seen)) == tokens - 1


def test_each_source_of_validation_data_gets_its_own_loss(train, two, out, tmp_path):
    first, second = (flag.partition("=")[2] for flag in two[:2])
    copy = shutil.copy(second, second.replace("b.", "c."))
    more = [flag for flag in two[2:] if "tokenizer" in flag]
    train("--val-data", second, "--val-data", copy, *more, data=first, max_steps=2)
    last = lines(out / "metrics.jsonl")[-1]
    assert last["val_loss/b"] == pytest.approx(last["val_loss/c"]) == last["val_loss"]


def test_what_one_source_holds_out_no_other_trains_on(tune, records, out, tmp_path):
    # Too few for a validation split of their own, and among them what the other holds out.
    tune(out=tmp_path / "alone", max_steps=1)
    copies = [write_jsonl(tmp_path / f"{n}.jsonl", questions(22)[n::3]) for n in range(3)]
    said = tune(*(f"--data={copy}" for copy in copies), max_steps=1).err
    assert manifest(tmp_path / "alone")["summary"]["data"].startswith("21 to train and 1 to")
    assert manifest(out)["summary"]["data"].startswith("42 to train and 1 to")
    assert "that other sources hold out" in said


def test_prepared_tokens_mix_with_raw_text_in_their_tokenizer(gpt, data, trainer, out, tmp_path):
    (other := tmp_path / "other.txt").write_text(prose(400, seed=3))
    gpt("--data", other, max_steps=1)
    assert (
        manifest(out)["inputs"]["vocab_size"]
        == json.loads((data / "meta.json").read_text())["vocab_size"]
    )
    trainer("prepare", other, "--out", tmp_path / "bytes", "--tokenizer", "bytes")
    said = gpt("--data", tmp_path / "bytes", out=tmp_path / "refused", status=2).err
    assert "another tokenizer" in said


def test_a_run_that_read_only_the_last_of_repeated_flags_goes_on_so(
    tune, records, after_step, out, tmp_path
):
    first = write_jsonl(tmp_path / "first.jsonl", questions(5, seed=100))
    tune(defaults_version=2, out=tmp_path / "straight")
    tune(defaults_version=2, stop=after_step(2), status=75)
    assert "goes on so" in tune("--data", first, "--data", records).err
    assert weights_of(out) == weights_of(tmp_path / "straight")
    further = {"resume": out, "out": tmp_path / "further", "max_steps": 2}
    tune("--reset-step", stop=after_step(1), status=75, **further)
    assert "goes on so" in tune("--reset-step", "--data", records, data=first, **further).err
    tune("--reset-step", "--data", records, data=first, **further | {"out": tmp_path / "both"})
    assert len(manifest(tmp_path / "both")["sources"]) == 2


def test_a_corrected_reader_is_named_as_the_cause_and_resume_goes_on(
    tune, records, after_step, out, tmp_path
):
    tune(stop=after_step(2), status=75)
    run = manifest(out)
    del run["sources"], run["val_sources"]  # as a release wrote it
    run["inputs"]["data"] = "0" * 64
    (out / "run.json").write_text(json.dumps(run))
    said = tune(status=2).err
    assert "corrected reader" in said
    assert f"--resume {out}" in said
    tune(resume=out)


def test_a_job_gets_every_source_and_its_volume(trainer, tmp_path):
    (tmp_path / "mix.yaml").write_text("data:\n- hf:a/b\n- {path: /data/b.csv, weight: 2}\n")
    job = ("k8s", "sft", "--image", "trainer:cpu-lowmem")
    pod = yaml.safe_load(trainer(*job, "--config", tmp_path / "mix.yaml").out)["spec"]["template"]
    assert "data" in [volume["name"] for volume in pod["spec"]["volumes"]]
    arguments = pod["spec"]["containers"][0]["args"]
    assert trainer(*job, *arguments[1:]).out == trainer(*job, "--config", tmp_path / "mix.yaml").out
    assert (
        "b.csv is not a path in the pod"
        in trainer(*job, "--data=/data/a", "--data=b.csv", status=2).err
    )
