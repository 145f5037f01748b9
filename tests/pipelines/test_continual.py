"""`trainer continual`: segments, a stream that grows, and its inputs."""

import json
import pickle
import random
import shutil

import numpy as np
import pytest
from helpers import (
    TINY,
    checkpoint_steps,
    contents,
    flags,
    lines,
    manifest,
    model_of,
    outcome,
    prose,
    public,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer.data.continual.segments import Segments
from trainer.data.tokens.ranges import TokenFile
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.objectives.loss import ModelLoss
from trainer.pipelines.continual import ContinualSettings
from trainer.settings.layers import resolve
from trainer.storage import hashes

ONCE = {"preset": "single_pass", "epochs": None, "steps_per_epoch": None}


@pytest.fixture
def trained(monkeypatch):
    """The rows that were trained on, each with its targets' last token."""
    rows, summed_loss = [], ModelLoss.summed_loss

    def spy(self, batch, *more):
        if self.model.training:
            rows.extend(np.column_stack([batch.inputs, batch.targets[:, -1]]).tolist())
        return summed_loss(self, batch, *more)

    monkeypatch.setattr(ModelLoss, "summed_loss", spy)
    return rows


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 320, count).astype(np.uint16)


def append(path, content):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


def segments(run):
    return sorted(int(path.name) for path in (run / "segments").iterdir())


def test_the_defaults():
    s = resolve("continual", ContinualSettings, {}).settings
    assert (s.segment_tokens, s.val_segment_tokens) == (20_000_000, 5_000_000)
    assert (s.epochs, s.steps_per_epoch, s.sequences_per_step, s.eval_iters) == (16, 20_000, 1, 25)
    assert (s.optimizer, s.learning_rate, s.beta1, s.beta2) == ("adamw", 2e-5, 0.9, 0.95)
    assert (s.weight_decay, s.lr_decay, s.grad_clip) == (0.01, 0.9, 1.0)
    assert (s.save_interval, s.log_interval, s.restarts, s.restart_delay) == (5000, 1000, 3, 60)


def test_a_gpt_goes_through_the_books_and_then_only_what_is_appended(
    trainer, out, tmp_path, trained
):
    books = shutil.copytree(public("text"), tmp_path / "books", copy_function=shutil.copyfile)
    books.chmod(0o755)
    first = TINY | {"n_embd": 32, "seq_len": 32, "tokenizer": "bytes", "out": tmp_path / "gpt"}
    trainer("gpt", *flags(**first, data=books / "sherlock-holmes.txt"))
    settings = {"segment_tokens": 2_000_000, "epochs": 2, "steps_per_epoch": 10, "batch_size": 4}
    args = flags(
        **settings, threads=1, learning_rate=3e-3, model=tmp_path / "gpt", data=books, out=out
    )
    trainer("continual", *args)
    run, before = manifest(out), contents(out)
    assert (run["settings"]["seq_len"], len(segments(out)) >= 4) == (32, True)
    probes = [line["probe_loss"] for line in lines(out / "metrics.jsonl")]
    assert probes[-1] < probes[0] < run["result"]["initial_probe_loss"]
    assert "finished already" in trainer("continual", *args).err
    assert contents(out) == before

    trained.clear()
    append(books / "middlemarch.txt", "0123456789" * 300)
    trainer("continual", *args)
    assert manifest(out)["step"] == run["step"] + 20
    assert {bytes(row).isdigit() for row in trained} == {True}
    assert manifest(out)["inputs"]["val_data"] == run["inputs"]["val_data"]


def test_each_segment_has_its_epochs_its_rate_and_its_model(continual, trainer, out):
    continual(lr_decay=0.5, val_segment_tokens=100, val_fraction=0.06)
    metrics = lines(out / "metrics.jsonl")
    count = metrics[-1]["segment"]
    assert [(m["segment"], m["epoch"], m["learning_rate"], "probe_loss" in m) for m in metrics] == [
        (segment, epoch, 3e-3 / epoch, step == 2)
        for segment in range(1, count + 1)
        for epoch in (1, 2)
        for step in range(3)
    ]
    assert segments(out) == list(range(1, count + 1)) != [1, 2]
    AutoModelForCausalLM.from_pretrained(out / "segments/2")
    AutoTokenizer.from_pretrained(out / "segments/2")
    last = contents(out / f"segments/{count}")
    assert model_of(out).items() < last.items()
    best = min(metrics[2::3], key=lambda line: line["probe_loss"])
    assert manifest(out)["result"]["best_step"] == best["step"]
    scored = continual("--eval-only", "--json").json
    assert scored["probe_loss"] == pytest.approx(metrics[-1]["probe_loss"], abs=1e-5)
    assert trainer("eval", out, "--json").json["split"] == "val"
    assert trainer("sample", out / "segments/1", "--prompt", "the").out.startswith("the")


def test_max_segments_stops_with_75_and_retention_keeps_the_newest(continual, out):
    continual(out=out.with_name("straight"))
    assert "--max-segments" in continual(max_segments=1, status=75).err
    assert (segments(out), checkpoint_steps(out)[-1]) == ([1], 6)
    continual(max_segments=2, keep_segments=2, status=75)
    assert segments(out) == [2, 3]
    continual(max_segments=len(segments(out.with_name("straight"))) - 3)
    assert outcome(out) == outcome(out.with_name("straight"))
    assert "without --overwrite" in continual(overwrite=True, max_segments=1, status=75).err
    assert segments(out) == [1]


def test_stopped_at_seeded_points_it_ends_as_if_left_alone(continual, stop_at_check, out):
    straight, counter = out.with_name("straight"), stop_at_check()
    continual(out=straight, stop=counter)
    generator = random.Random(0)
    for _ in range(8):
        continual(stop=stop_at_check(generator.randint(10, counter.checks // 8)), status=75)
    continual()
    assert outcome(out) == outcome(straight)
    assert contents(out / "segments") == contents(straight / "segments")


@pytest.mark.parametrize("count", [1000, 1001, 1130, 1160])
def test_single_pass_trains_each_token_once(continual, tmp_path, trained, count):
    tokens = ids(count)
    tokens.tofile(tmp_path / "train.bin")
    continual(data=tmp_path / "train.bin", val_fraction=0, segment_tokens=250, batch_size=3, **ONCE)
    text = tokens.tobytes()
    rows = sorted(trained, key=lambda row: text.index(np.array(row, np.uint16).tobytes()))
    assert [token for row in rows for token in row[1:]] == tokens[1:].tolist()


@given(
    sizes=st.lists(st.integers(10, 500), min_size=1, max_size=4),
    size=st.integers(10, 120),
    epochs=st.integers(1, 3),
    steps=st.none() | st.integers(1, 4),
)
def test_segments_cover_the_stream_and_stay_when_it_grows(sizes, size, epochs, steps):
    plan, grown = (
        Segments(part_sizes, size, epochs, steps, 16) for part_sizes in (sizes, [*sizes, 77])
    )
    places = [plan.at(step) for step in range(1, plan.steps + 1)]
    assert places == [grown.at(step) for step in range(1, plan.steps + 1)]
    distinct = list(dict.fromkeys(places))
    assert [segment.number for segment in distinct] == list(range(1, plan.count + 1))
    for segment in distinct:
        assert places.count(segment) == epochs * segment.steps_per_epoch
        assert segment.end - segment.first >= min(size // 2, sizes[segment.part])
    targets = [
        (segment.part, n) for segment in distinct for n in range(segment.first + 1, segment.end)
    ]
    assert targets == [(part, n) for part, count in enumerate(sizes) for n in range(1, count)]


def test_appended_text_is_tokenised_on_its_own_and_needs_no_cache(
    continual, chat_model, out, tmp_path, trained, monkeypatch
):
    folder = tmp_path / "corpus"
    folder.mkdir()
    (folder / "b.txt").write_text(prose(600) + "th")
    write_jsonl(folder / "c.jsonl", [{"text": prose(300, 1)}])
    continual(data=folder, **ONCE)
    earlier = contents(out / "segments")

    additions = ["e " + prose(20, 2), prose(20, 3), prose(20, 4)]
    append(folder / "b.txt", additions[0])
    append(folder / "c.jsonl", json.dumps({"text": additions[1]}) + "\n")
    (folder / "a.txt").write_text(additions[2])
    moved = folder.rename(tmp_path / "moved")
    (moved / "b.txt").rename(moved / "z.txt")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
    trained.clear()
    continual(data=moved, **ONCE)
    expected = Tokenizer.beside(chat_model).encode("<|im_end|><s>".join(additions))
    assert sorted(token for row in trained for token in row[1:]) == sorted(expected[1:])
    assert earlier.items() < contents(out / "segments").items()
    assert lines(out / "events.jsonl")[-2]["reason"] == "the data has grown"
    assert "finished already" in continual(data=moved, **ONCE).err


def test_growth_gives_the_same_bytes_whether_or_not_the_run_had_finished(continual, text, out):
    continual(out=out.with_name("finished"))
    continual(max_segments=1, status=75)
    append(text, "the")
    assert "wait for more" in continual(out=out.with_name("finished")).err
    append(text, prose(200, 1))
    continual(out=out.with_name("finished"))
    continual()
    assert outcome(out) == outcome(out.with_name("finished"))


def test_text_that_is_prepared_again_keeps_its_validation_out_of_training(
    continual, trainer, chat_model, text, out, tmp_path, trained
):
    folder = tmp_path / "prepared"
    prepare = ("prepare", text, "--out", folder, "--tokenizer", chat_model, "--overwrite")
    trainer(*prepare)
    val = (folder / "val.bin").read_bytes()[:-64]
    continual(data=folder, **ONCE)
    before = manifest(out)
    append(text, prose(1000, 1))
    trainer(*prepare)
    trained.clear()
    continual(data=folder, **ONCE)
    assert manifest(out)["inputs"]["val_data"] == before["inputs"]["val_data"]
    assert trained
    assert not any(np.array(row, np.uint16).tobytes() in val for row in trained if len(row) > 12)

    append(folder / "train.bin", ids(100).tobytes())
    trained.clear()
    continual(data=folder, **ONCE)
    assert sum(len(row) - 1 for row in trained) == 99


def change_the_start(path):
    path.write_bytes(b"\x01\x01" + path.read_bytes()[2:] + b"\x01\x01" * 200)


@pytest.mark.parametrize("name", ["text.txt", "train.bin", "val.bin"])
def test_data_that_changed_is_refused_unless_it_starts_from_the_first_segment(
    continual, text, out, tmp_path, name
):
    (folder := tmp_path / "tokens").mkdir()
    ids(2000).tofile(folder / "train.bin")
    ids(200, 1).tofile(folder / "val.bin")
    path, data = (text, text) if name == "text.txt" else (folder / name, folder)
    continual(data=data)
    before = contents(out)
    change_the_start(path)
    assert "other content" in continual(data=data, status=2).err
    assert "other content" in continual(data=data, resume=out, status=2).err
    assert contents(out) == before
    continual(data=data, resume=out, reset_step=True, max_segments=1, status=75)
    assert (segments(out), (out / "kept").exists()) == ([1], True)
    continual(data=data, resume=out, reset_step=True)
    path.write_bytes(b"\x02\x00" + path.read_bytes()[2:] if data is folder else b"other")
    assert "other content" in continual(data=data, resume=out, reset_step=True, status=2).err


def test_another_rate_resumes_from_the_same_place_but_other_epochs_cannot(continual, out):
    continual(max_segments=1, status=75)
    for change in ({"epochs": 3}, {"val_fraction": 0.2}):
        assert "would move its place" in continual(resume=out, status=2, **change).err
    once = out.with_name("once")
    continual(out=once, max_steps=3, **ONCE)
    assert "seed is 1337" in continual(out=once, resume=once, seed=5, status=2, **ONCE).err
    continual(resume=out, learning_rate=1e-4, max_segments=1, status=75)
    line = lines(out / "metrics.jsonl")[6]
    assert (line["step"], line["segment"], line["learning_rate"]) == (7, 2, 1e-4)


def test_a_stop_in_a_segments_last_evaluation_does_not_lose_its_model(
    continual, stop_at_check, out
):
    counter = stop_at_check()
    continual(out=out.with_name("counted"), stop=counter, max_segments=1, status=75)
    continual(stop=stop_at_check(counter.checks - 2), status=75)
    assert (checkpoint_steps(out)[-1], (out / "segments").exists()) == (6, False)
    continual(resume=out, learning_rate=1e-4, max_segments=1, status=75)
    assert segments(out) == [1]


def test_a_short_addition_is_not_learnt_by_heart():
    def steps_for(addition):
        plan = Segments([20_000_000, addition], 20_000_000, 16, 20_000, 1024)
        return plan.steps - 320_000

    assert [steps_for(n) for n in (2000, 1_000_000, 10_000_000)] == [64, 32_000, 320_000]


def test_a_file_that_is_rewritten_during_the_run_is_noticed(
    continual, stop_at_check, out, tmp_path
):
    path = tmp_path / "train.bin"
    ids(4000).tofile(path)

    class Meddler(stop_at_check):
        def check(self):
            super().check()
            if self.checks == 30:
                append(path, ids(50).tobytes())  # which does no harm
            if (out / "segments/2").exists():
                with path.open("r+b") as file:
                    file.write(ids(10, 5).tobytes())

    assert "changed while" in continual(data=path, stop=Meddler(), status=2).err
    assert segments(out) == [1, 2]


def test_a_pickle_cache_gives_the_result_of_the_same_tokens_in_a_bin(
    continual, trainer, chat_model, out, tmp_path
):
    def write(name, tokens):
        append(tmp_path / f"{name}.bin", tokens.tobytes())
        for chunk in np.array_split(tokens, 7):
            append(tmp_path / f"{name}.pkl", pickle.dumps(chunk.tolist()))

    def train(kind):
        data = {"data": tmp_path / f"train.{kind}", "val_data": tmp_path / f"val.{kind}"}
        continual(**data, tokenizer=chat_model / "tokenizer.json", out=out / kind)
        return outcome(out / kind, same_command=False), manifest(out / kind)["inputs"]

    for seed in (0, 1):  # the second time, both have grown
        write("train", ids(3000, seed))
        write("val", ids(300, seed + 2))
        assert train("pkl") == train("bin")
    assert len(manifest(out / "pkl")["inputs"]["stream"]["parts"]) == 2
    scored = (
        trainer("eval", chat_model, "--data", tmp_path / f"val.{kind}", "--json").json["loss"]
        for kind in ("pkl", "bin")
    )
    assert len(set(scored)) == 1


@pytest.mark.parametrize("kind", ["txt", "bin", "pkl"])
def test_after_the_first_check_only_windows_are_read(continual, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(hashes, "_LEAST_AGE_SECONDS", -1)
    path, tokens = tmp_path / f"corpus.{kind}", ids(9000)
    forms = {"txt": prose(3000), "bin": tokens.tobytes(), "pkl": pickle.dumps(tokens.tolist())}
    append(path, forms[kind])
    continual(data=path, max_segments=1, status=75)

    counts, read = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda *args: counts.append(args[2]) or read(*args))
    for reader in ("readers.corpus.read_text", "tokens.pickled_tokens.read_ids"):
        monkeypatch.setattr(f"trainer.data.{reader}", None)
    continual(data=path, max_segments=1, status=75)
    assert set(counts) == {17}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "no model to train"),
        ({"segment_tokens": 16}, "more than the context"),
        ({"lr_decay": 1.5}, "1 or less"),
        ({"val_fraction": 0.0001}, "tokens for validation"),
        ({"tokenizer": "bytes"}, "not the model's own"),
        ({"init_weights": "weights.pt"}, "--model-factory"),
        ({"data": "large.bin"}, "token 2 is id 320"),
        ({"data": "large.pkl"}, "id 320 at offset"),
        ({"data": "foreign"}, "another tokenizer"),
    ],
)
def test_a_mistake_exits_2_at_once(continual, trainer, text, out, monkeypatch, settings, message):
    monkeypatch.chdir(text.parent)
    large = [1, 2, 320] * 200
    np.array(large, np.uint16).tofile("large.bin")
    append(text.with_name("large.pkl"), pickle.dumps(large))
    trainer("prepare", text, "--out", "foreign", "--tokenizer", "bytes")
    refusal = continual(status=2, **settings).err
    assert (message in refusal, "Restart" in refusal, out.exists()) == (True, False, False)
