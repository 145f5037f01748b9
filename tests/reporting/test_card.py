"""The model card, as the model's user meets it."""

import os
import shutil
import subprocess

import hub_stand_in
import pytest
from helpers import TUNE, command, flags, manifest, run_snippet, thorough
from huggingface_hub import ModelCard

from trainer.models.license import license_of
from trainer.models.source import ModelSource
from trainer.reporting.short_paths import short_path

TERMS = "license: other\nlicense_name: own-terms\nlicense_link: https://example.invalid/terms\n"


def card_in(folder):
    return (folder / "README.md").read_text()


def test_each_pipelines_card_begins_with_a_snippet_that_runs(train, out, monkeypatch):
    train(max_steps=2)
    card = card_in(out / "model")
    data = ModelCard(card).data
    assert (data.pipeline_tag, data.license) == ("text-generation", None)
    headings = ["## Use", "## Base model and licence", "## SHA-256", "## Settings"]
    assert sorted(headings, key=card.index) == headings
    monkeypatch.chdir(out / "model")
    variables = run_snippet(card)
    assert variables["output"].shape[1] > variables["inputs"]["input_ids"].shape[1]
    assert ("messages" in variables) == (train.pipeline not in ("gpt", "continual"))
    assert hasattr(variables["model"], "peft_config") == (data.library_name == "peft")


@pytest.mark.parametrize("pipeline", ["lora", thorough("sft")])
def test_the_bases_licence_is_that_of_the_first_start_and_passes_on(
    tune, trainer, chat_model, out, tmp_path, after_step, pipeline
):
    base = shutil.copytree(chat_model, tmp_path / "base")
    (base / "README.md").write_text(f"---\n{TERMS}---\n# Base")
    settings = {"pipeline": pipeline, "model": base, "max_steps": 4, "export": "none"}
    tune(**settings, out=tmp_path / "straight")
    tune(**settings, stop=after_step(2), status=75)
    (base / "README.md").unlink()
    tune(**settings)
    assert card_in(out / "model") == card_in(tmp_path / "straight/model")
    merge = ["--merge"] if pipeline == "lora" else []
    trainer("export", out, *merge, "--format=hf", "--out", merged := tmp_path / "merged")
    assert "peft" not in card_in(merged).lower()
    run_snippet(card_in(merged), merged)
    tune(model=merged, out=tmp_path / "further", max_steps=1)
    for folder in (out / "model", merged, tmp_path / "further/model"):
        assert TERMS.splitlines()[0] in card_in(folder)
        assert ModelCard(card_in(folder)).data.license_name == "own-terms"
    if merge:
        assert f"eos_token_id={manifest(out)['card']['end_token_id']})" in card_in(out / "model")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\r\nlicense: [mit]\r\nlicense_link: LICENSE\r\n---\r\n", {"license": "mit"}),
        ("# Under the MIT licence\n---\nlicense: mit\n---", {}),
        ("---\nlicense: [mit\n---", {}),
        ("---\nlicense: {a: b}\nlicense_name: x\n---", {}),
    ],
)
def test_a_licence_is_only_ever_what_the_metadata_states(tmp_path, card, expected):
    (tmp_path / "README.md").write_bytes(card.encode())
    assert license_of(ModelSource(tmp_path)) == expected


@pytest.mark.cluster
def test_a_base_on_the_hub_is_linked_with_its_licence(chat_model, records, out, tmp_path):
    base = shutil.copytree(chat_model, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    settings = flags(**TUNE, model="org/base", data=records, out=out, max_steps=1)
    with hub_stand_in.serving(base) as hub:
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        subprocess.run(command("lora", *settings), env=os.environ | own, check=True)
    data = ModelCard(card_in(out / "model")).data
    assert (data.base_model, data.license) == ("org/base", "apache-2.0")


def test_no_folder_or_bucket_is_named():
    names = {
        "s3://bucket/model": "model",
        "gs://bucket": "data",
        "../../home/ada/a.txt": "a.txt",
        "clients/acme/runs/chat/best": "chat/best",
        "org/name": "org/name",
        "hf:org/name@refs/convert/parquet": "hf:org/name@refs/convert/parquet",
    }
    assert {name: short_path(name) for name in names} == names
