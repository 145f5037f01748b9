"""An input that changes, between two launches or under a live run, never changes the result."""

import json
import os
import shutil
from functools import partial

import psutil
import pytest
from helpers import flip_a_byte, outcome, weights_of
from tiny_models import TEMPLATE, save_chat_model

from trainer.data.records.writer import Writer
from trainer.data.tokens.prepare import Preparation
from trainer.launch.session import Session
from trainer.models.lookup import find_model

COMMENT = "{# the same ids #}"


@pytest.fixture
def base(chat_model, tmp_path):
    return shutil.copytree(chat_model, tmp_path / "base")


def overwrite(path):
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))


def truncate(path):
    os.truncate(path, 0)


def with_key(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def before(monkeypatch, owner, name, meddle):
    """Meddle once, just before that method runs."""
    method = getattr(owner, name)

    def call(*args):
        monkeypatch.setattr(owner, name, method)
        meddle()
        return method(*args)

    monkeypatch.setattr(owner, name, call)


def test_each_file_of_a_base_that_reaches_the_result_is_an_input(
    tune, trainer, base, out, after_step, tmp_path
):
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/other.jinja").write_text(TEMPLATE)
    (base / "code.py").write_text("")
    run = partial(tune, model=base, max_steps=2, trust_remote_code=True)
    run(stop=after_step(1), status=75)
    edits = {
        "chat_template.jinja": lambda path: path.write_text(TEMPLATE + COMMENT),
        "additional_chat_templates/other.jinja": lambda path: path.unlink(),
        "generation_config.json": partial(with_key, max_new_tokens=7),
        "tokenizer_config.json": partial(with_key, padding_side="left"),
        "tokenizer.json": partial(with_key, decoder=None),
        "code.py": lambda path: path.write_text("pass"),
    }
    saved = shutil.copytree(base, tmp_path / "saved")
    for name, edit in edits.items():
        edit(base / name)
    said = run(status=2).err
    assert [name for name in edits if f"model/{name}: the file has other" not in said] == []
    assert "model/tokenizer.json" in trainer("reproduce", out, "--trust-remote-code", status=1).err
    assert f"Put those files back, or pass --extend {out}, which goes on without" in said
    copy = shutil.copytree(out, tmp_path / "copy")
    run(out=copy, extend=copy)
    assert "max_new_tokens" not in (copy / "model/generation_config.json").read_text()

    for name in ("README.md", "chat_template.jinja.bak"):
        (saved / name).write_text("no input")
    # As transformers leaves them when it saves a model again.
    with_key(saved / "tokenizer_config.json", is_local=True, local_files_only=False)
    with_key(saved / "generation_config.json", transformers_version="5.0.0")
    assert "from step 1" in run(model=saved).out


def test_a_template_file_is_an_input_by_its_text(tune, trainer, out, after_step, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    run = partial(tune, chat_template=template, max_steps=2)
    run(stop=after_step(1), status=75)
    template.write_text(TEMPLATE + COMMENT)
    assert "chat_template: the file has other content" in run(status=2).err
    assert "none now" in run(chat_template=None, status=2).err
    shutil.copytree(out, tmp_path / "earlier")
    run(resume=out)
    assert (out / "model/chat_template.jinja").read_text() == TEMPLATE + COMMENT
    assert list(trainer("diff", out, tmp_path / "earlier", "--json").json["inputs"]) == [
        "resume",
        "chat_template",
    ]


def test_the_tokenizer_beside_prepared_tokens_is_an_input(gpt, data, after_step):
    gpt(stop=after_step(1), status=75)
    with_key(data / "tokenizer_config.json", eos_token="a")
    assert "tokenizer/tokenizer_config.json" in gpt(status=2).err


@pytest.fixture
def survives(meddling, out):
    """Checks a run under which a file is damaged, and then written again with its own content."""

    def call(run, find, damage=overwrite, status=1):
        run(out=out.with_name("straight"))
        path = find()
        content = path.read_bytes()
        said = run(stop=meddling(1, partial(damage, path)), status=status).err
        assert (f"{path} " in said, "while it was in use" in said) == (True, True)
        path.write_bytes(content)
        run(stop=meddling(2, partial(path.write_bytes, content)))
        assert weights_of(out) == weights_of(out.with_name("straight"))
        assert outcome(out)[1:] == outcome(out.with_name("straight"))[1:]

    return call


SHORT = {"max_steps": 3, "save_interval": 1, "restarts": 0}


@pytest.mark.parametrize(("name", "damage"), [("train.bin", truncate), ("val.bin", overwrite)])
def test_prepared_tokens_that_change_under_a_run(survives, gpt, data, name, damage):
    survives(partial(gpt, **SHORT, eval_interval=2), lambda: data / name, damage)


def test_a_token_cache_that_changes_under_a_run(survives, tune, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    survives(partial(tune, **SHORT), lambda: next(tmp_path.rglob("tokens.bin")))


def test_a_stream_that_changes_within_a_segment(survives, continual, tmp_path):
    (path := tmp_path / "train.bin").write_bytes(b"\x07\0\x09\0\x05\0" * 300)
    survives(partial(continual, **SHORT, data=path), lambda: path, status=2)


def test_streamed_weights_that_change_under_a_run(survives, tune, base):
    run = partial(tune, **SHORT, pipeline="lora", model=base, weights="streamed")
    survives(run, lambda: base / "model.safetensors")


def test_a_run_goes_on_with_a_file_that_was_replaced_and_says_so(gpt, data, out, meddling):
    def replace():
        (data / "other").write_bytes(bytes(4000))
        (data / "other").replace(data / "train.bin")

    gpt(**SHORT, out=out.with_name("straight"))
    assert "train.bin was replaced or deleted" in gpt(**SHORT, stop=meddling(1, replace)).err
    assert weights_of(out) == weights_of(out.with_name("straight"))


def test_an_adapter_is_saved_after_its_streamed_base_was_deleted(tune, base, meddling):
    stop = meddling(1, partial(shutil.rmtree, base))
    said = tune(pipeline="lora", model=base, weights="streamed", max_steps=2, stop=stop).err
    assert "model.safetensors was replaced or deleted" in said


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_byte),
        ("model.safetensors", truncate),
        ("generation_config.json", os.unlink),
    ],
)
def test_a_base_that_changes_between_hashing_and_loading(
    tune, base, out, monkeypatch, name, damage
):
    before(monkeypatch, Session, "_new_learner", partial(damage, base / name))
    assert f"{base / name} changed while" in tune(model=base, status=1).err
    assert not out.exists()


def test_a_checkpoint_that_changes_between_its_check_and_loading(gpt, out, after_step, monkeypatch):
    gpt(stop=after_step(1), status=75)
    path = out / "checkpoints/step-00000001/optimizer.safetensors"
    before(monkeypatch, Session, "_new_learner", partial(flip_a_byte, path))
    assert f"{path} changed while" in gpt(status=1).err


def test_a_loaded_model_keeps_no_file_mapped(tmp_path):
    base = save_chat_model(tmp_path / "base")
    model = find_model(str(base)).load()
    assert [own.path for own in psutil.Process().memory_maps() if str(base) in own.path] == []
    assert model.num_parameters() > 0


@pytest.mark.parametrize("kind", ["text", "growing text", "records"])
def test_tokens_of_changed_text_are_not_cached_as_those_of_the_old(
    gpt, continual, tune, text, records, monkeypatch, tmp_path, kind
):
    run, path, step = {
        "text": (partial(gpt, data=text), text, (Preparation, "_write_tokens")),
        "growing text": (continual, text, (Preparation, "_write_tokens")),
        "records": (tune, records, (Writer, "write_all")),
    }[kind]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before(monkeypatch, *step, lambda: path.write_text(path.read_text().replace("cat", "dog")))
    assert f"{path} " in run(status=(1, 2), restarts=0).err
    assert list((tmp_path / "cache").rglob("*.bin")) == []
