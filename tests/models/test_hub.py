"""Names on the hub: the real one where it is reachable, and a local stand-in for its refusals."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import command, lines, manifest, thorough, turns
from hub_stand_in import COMMIT, serving
from transformers import AutoTokenizer


@pytest.fixture
def hub():
    with serving() as server:
        yield server


@pytest.mark.parametrize(
    ("name", "offline", "status", "message"),
    [
        ("a/gated", "0", 2, "is gated"),
        ("a/b", "0", 2, "no such name"),
        ("a/b", "1", 1, "unreachable"),
        ("a/silent", "0", 1, "unreachable"),
    ],
)
@pytest.mark.parametrize("start", [thorough("prepare {} --tokenizer"), "sft --data {} --model"])
def test_a_name_that_cannot_be_had_says_why(start, hub, text, out, name, offline, status, message):
    ran = subprocess.run(
        command(*(word.format(text) for word in start.split()), name, "--out", out),
        env=os.environ
        | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": offline, "HF_HOME": str(out) + "-hf"}
        | {"HF_HUB_DOWNLOAD_TIMEOUT": "2"},
        timeout=120,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, message in ran.stderr, "Traceback" in ran.stderr) == (
        status,
        True,
        False,
    )


@pytest.mark.parametrize("start", ["prepare {text} --tokenizer", "sft --data {records} --model"])
def test_in_an_outage_a_cached_name_works_after_one_request(
    start, hub, chat_model, text, records, tmp_path, out
):
    cached, commit = tmp_path / "hf/hub/models--a--outage", "0123456789" * 4
    shutil.copytree(chat_model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    words = [word.format(text=text, records=records) for word in start.split()]
    subprocess.run(
        command(*words, "a/outage", "--out", out),
        env=os.environ
        | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")},
        check=True,
    )
    assert len([path for path in hub.asked if "outage" in path]) == 1


def test_weights_are_fetched_when_the_hub_cannot_list_them(hub, chat_model, tmp_path):
    cached = tmp_path / "hf/hub/models--a--b"
    without_weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(chat_model, cached / "snapshots" / COMMIT, ignore=without_weights)
    hub.folder, hub.fault = chat_model, "no listing"
    subprocess.run(
        command("export", "a/b", "--out", tmp_path / "model.gguf"),
        env=os.environ
        | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")},
        check=True,
    )
    assert (cached / "snapshots" / COMMIT / "model.safetensors").exists()


def test_a_hub_tokenizer_stands_in_for_a_missing_meta_file(gpt, text, tmp_path, out):
    try:
        reference = AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("needs the hub, for GPT-2's tokenizer")
    ids = np.array(reference(text.read_text(encoding="utf-8"))["input_ids"], np.uint16)
    (tmp_path / "bare").mkdir()
    ids.tofile(tmp_path / "bare/train.bin")
    ids[:100].tofile(tmp_path / "bare/val.bin")
    gpt(data=tmp_path / "bare", tokenizer="openai-community/gpt2", max_steps=1)
    assert manifest(out)["inputs"]["vocab_size"] == 50_257
    saved = AutoTokenizer.from_pretrained(out / "model")
    assert saved("It's 1234  o'clock")["input_ids"] == reference("It's 1234  o'clock")["input_ids"]


def test_a_hub_model_is_recorded_by_commit_and_its_format_is_kept(trainer, records, out):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        reference = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"needs the hub, for {name}")
    planned = trainer(
        "sft", "--model", name, "--data", records, "--out", out, "--dry-run", "--json"
    )
    assert re.fullmatch("[0-9a-f]{40}", planned.json["settings"]["revision"])
    first = lines(records)[0]
    chat = turns(("user", first["question"]), ("assistant", first["answer"]))
    (spans,) = trainer("inspect", records, "--model", name, "--json", "--examples", 1).json[
        "examples"
    ]
    assert "".join(span["text"] for span in spans) + "\n" == reference.apply_chat_template(
        chat, tokenize=False
    )
