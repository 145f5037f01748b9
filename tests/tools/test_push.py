"""`trainer push`, through the real huggingface_hub and only ever to a mock on loopback."""

import json
import os
import shutil

import gguf
import pytest
import writable_hub
from helpers import flip_a_byte, free_port, manifest, run_snippet
from huggingface_hub import ModelCard, constants
from writable_hub import READ_ONLY_TOKEN, TOKEN, Repository

NAME = "ada/tiny"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with writable_hub.serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


@pytest.fixture
def push(trainer, out):
    return lambda *args, run=out, status=0: trainer("push", run, NAME, *args, status=status)


@pytest.fixture
def folder(chat_model, tmp_path):
    return shutil.copytree(chat_model, tmp_path / "folder")


def writes(hub):
    return [path for method, path, _ in hub.received if method != "GET"]


def downloaded(hub, folder):
    for name, content in hub.repositories[NAME].files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_run_goes_in_one_private_commit_with_no_path_and_replaces_the_model_before(
    tune, gpt, push, hub, out, chat_model, records, tmp_path
):
    tune(pipeline="lora", epochs=1)
    (out / "model/notes.txt").write_text("mine")
    listed = push("--dry-run", "--json").json
    assert not writes(hub)
    result = push("--json")
    assert "notes.txt" in result.err and "--base-model" in result.err
    repository = hub.repositories[NAME]
    files = repository.files
    assert (repository.private, repository.commits) == (True, 1)
    assert result.json["url"] == f"{hub.url}/{NAME}" and result.json["commit"] == repository.sha
    assert listed["files"] == {name: len(own) for name, own in files.items() if name[0] != "."}
    assert {*listed["files"]} == {
        *manifest(out)["result"]["files"],
        "README.md",
        "out-lora-f16.gguf",
    }
    assert (
        files["adapter_model.safetensors"] == (out / "model/adapter_model.safetensors").read_bytes()
    )
    card = files["README.md"].decode()
    assert "\n# tiny\n" in card and f'name = "{NAME}"' in card and "out-lora-f16.gguf" in card
    assert json.loads(records.read_text().splitlines()[0])["question"] not in card
    push()
    assert repository.commits == 1

    assert "--base-model" not in push("--base-model=org/base", "--with-records").err
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "org/base"
    assert ModelCard(files["README.md"].decode()).data.base_model == "org/base"
    assert json.loads(files["training/run.json"])["settings"]["data"] == "records.jsonl"
    assert files["training/metrics.jsonl"] == (out / "metrics.jsonl").read_bytes()
    for private in (tmp_path.parent, chat_model, TOKEN):
        assert not any(os.fsencode(private) in content for content in files.values())

    files["LICENSE"] = b"added by hand"
    gpt("--overwrite")
    assert "delete  adapter_model.safetensors\n" in push("--dry-run").out
    push()
    assert {*files} == {*manifest(out)["result"]["files"], "README.md", "LICENSE", ".gitattributes"}
    run_snippet(files["README.md"].decode(), downloaded(hub, tmp_path / "download"))


def test_a_relative_path_is_cut_too_and_an_edited_card_is_kept(
    gpt, push, hub, text, out, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/")
    (tmp_path / "clients/acme").mkdir(parents=True)
    gpt(data=text.rename("clients/acme/text.txt"), max_steps=1)
    push("--with-records")
    files = hub.repositories[NAME].files
    assert not any(b"acme" in content for content in files.values())
    (out / "model/README.md").write_text(notes := "My notes: https://example.invalid/data")
    push()
    assert files["README.md"] == notes.encode() and "training/run.json" not in files


def test_nothing_is_published_unasked(push, hub, folder, trainer):
    hub.repositories[NAME] = Repository(private=False)
    for extra in ([], ["--dry-run"]):
        assert "--public" in push(*extra, run=folder, status=2).err
    assert not writes(hub)
    assert "which is public" in push("--public", run=folder).out
    hub.repositories[NAME].private = True
    assert "stays private" in push("--public", run=folder).err
    trainer("push", folder, "ada/new", "--public")
    assert not hub.repositories["ada/new"].private


def test_only_whole_and_unchanged_results_go(gpt, push, hub, out, after_step, trainer, tmp_path):
    gpt(export="gguf", stop=after_step(6), status=75)
    assert f"push {out}/best" in push(status=2).err
    checkpoint = next(out.glob("checkpoints/step-*"))
    assert "--format hf" in push(run=checkpoint, status=2).err
    assert "best.json" not in push("--json", run=out / "best").json["files"]
    assert b"the first 4 steps" in hub.repositories[NAME].files["README.md"]
    gpt(export="gguf")
    trainer("export", out, "--quantize=q8_0", "--out", extra := out / "extra.gguf")
    assert "--gguf adds it" in push().err
    assert {"extra.gguf", "out-f16.gguf"} < {*push("--json", "--gguf", extra).json["files"]}

    hub.received.clear()
    flip_a_byte(out / "out-f16.gguf")
    assert "is not the file" in push(status=2).err
    flip_a_byte(out / "model/model.safetensors")
    assert "other weights" in push(status=2).err
    for run, said in ((tmp_path / "absent", "not a folder"), (tmp_path / "data", "no model")):
        assert said in push(run=run, status=2).err
    assert "OWNER/NAME" in trainer("push", out, "tiny", status=2).err
    assert not hub.received


def test_paths_and_tokens_are_taken_out_of_configs_and_refused_elsewhere(
    push, hub, folder, monkeypatch
):
    edit(folder / "config.json", _name_or_path="/home/ada/secret-project/base")
    edit(folder / "tokenizer_config.json", vocab_file="s3://private/vocab.json", token=TOKEN)
    (folder / "optimizer.pt").write_text("state")
    push(run=folder)
    files = hub.repositories[NAME].files
    assert "optimizer.pt" not in files
    for private in (b"secret-project", b"s3://", TOKEN.encode()):
        assert not any(private in content for content in files.values())

    hub.received.clear()
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789abcdef")
    for text in (TOKEN, key, "s3://private/data", f"{folder}/x", "https://ada:pw@example.invalid"):
        (folder / "README.md").write_text(f"See {text}.")
        said = push(run=folder, status=2).err
        assert "README.md holds" in said and TOKEN not in said and key not in said
    (folder / "README.md").unlink()
    writer = gguf.GGUFWriter(folder / "own.gguf", "llama")
    writer.add_string("quantize.imatrix.file", "/srv/ada/imatrix.dat")
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    assert "quantize.imatrix.file in own.gguf" in push(run=folder, status=2).err
    assert not hub.received


def test_each_failure_of_the_hub_is_named_and_commits_nothing(push, hub, folder, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "no token" in push(run=folder, status=2).err
    assert "model.safetensors" in push("--dry-run", run=folder).out
    assert not hub.received
    for token, said in (
        ("dummy-unknown", "refuses your token"),
        (READ_ONLY_TOKEN, "may not write"),
    ):
        monkeypatch.setenv("HF_TOKEN", token)
        assert said in (shown := push(run=folder, status=2).err) and token not in shown
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.on_upload = lambda: os.utime(folder / "model.safetensors", (1, 1))
    assert "changed while" in push(run=folder, status=1).err
    hub.on_upload = lambda: setattr(hub.repositories[NAME], "commits", 7)
    assert "changed meanwhile" in push(run=folder, status=1).err
    (folder / "README.md").write_text("---\nlicense: no-such-licence\n---\n")
    assert '"license" must be' in push(run=folder, status=2).err
    assert [*hub.repositories[NAME].files] == [".gitattributes"]
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert "unreachable" in push(run=folder, status=1).err


@pytest.mark.cluster
def test_a_stored_run_goes_without_its_bucket(tune, push, hub, store, chat_model, new_machine):
    tune(out=f"{store.url}/base", epochs=1)
    tune(pipeline="lora", model=f"{store.url}/base", out=f"{store.url}/run", epochs=1)
    new_machine()
    assert "run-lora-f16.gguf" in push("--with-records", run=f"{store.url}/run").out
    for content in hub.repositories[NAME].files.values():
        assert store.url.partition("://")[2].encode() not in content
    new_machine()
    assert "adapter_model.safetensors" in push(run=f"{store.url}/run/best").out
