"""`trainer export` and `--export` as commands, merged folders and model cards."""

import json
import os
import resource
import shutil
import subprocess

import pytest
import tokenizers
import torch
import transformers
import yaml
from helpers import command, contents, manifest, shell_words, thorough, weights_of
from safetensors.torch import load_file, save_file
from tiny_models import chat_tokenizer, save_chat_model, saved_adapter, saved_model

from trainer.export import weights
from trainer.storage.files import sha256_file

IDS = torch.arange(3, 40)[None]


@pytest.fixture
def base(tmp_path):
    saved_model(tmp_path / "base", "llama")
    return tmp_path / "base"


@pytest.fixture
def adapter(base, tmp_path):
    saved_adapter(tmp_path / "adapter", base)
    return tmp_path / "adapter"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "exports" / "model.gguf"


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def exported(run):
    return sorted(path.name for path in run.glob("*gguf*"))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "phi"])
def test_a_merged_folder_of_any_family_is_what_peft_computes(
    family, trainer, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "BLOCK_ELEMENTS", 300)
    model = saved_model(tmp_path / "base", family)
    (tmp_path / "base" / "model.safetensors").unlink()
    model.save_pretrained(tmp_path / "base", max_shard_size="40KB")
    adapted = saved_adapter(tmp_path / "adapter", tmp_path / "base", use_rslora=True)
    trainer("export", tmp_path / "adapter", "--format=hf", "--merge", "--out", tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)
    assert (merged(IDS).logits - model(IDS).logits).abs().max() > 0.1
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template


def test_a_folder_keeps_every_tensor_and_takes_another_type(trainer, base, tmp_path):
    extra = {
        "counts": torch.arange(3, dtype=torch.int8),
        "wide": torch.arange(2),
        "one": torch.ones(()),
    }
    edit_weights(base, lambda tensors: tensors.update(extra))
    trainer("export", base, "--format=hf", "--quantize=bf16", "--out", tmp_path / "narrow")
    before, after = (
        load_file(folder / "model.safetensors") for folder in (base, tmp_path / "narrow")
    )
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in before.items()}
    torch.testing.assert_close(after, expected, atol=0, rtol=0)
    assert json.loads((tmp_path / "narrow" / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(("family", "part"), [("llama", "norm"), ("mixtral", "experts.1.")])
def test_a_folder_is_written_only_of_a_whole_model(family, part, trainer, tmp_path):
    model = saved_model(tmp_path / "base", family)
    export = ["export", tmp_path / "base", "--format=hf", "--out"]
    trainer(*export, tmp_path / "whole")
    copied = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(copied(IDS).logits, model(IDS).logits)
    edit_weights(tmp_path / "base", lambda t: t.pop(min(key for key in t if part in key)))
    assert "lacks weights" in trainer(*export, tmp_path / "torn", status=2).err
    assert not (tmp_path / "torn").exists()


def test_buffers_that_a_released_checkpoint_lacks_come_from_its_base(
    trainer, tune, monkeypatch, out, tmp_path
):
    base, key = save_chat_model(tmp_path / "base", "apertus"), "model.layers.0.mlp.act_fn.beta"
    edit_weights(base, lambda tensors: tensors[key].fill_(0.25))
    with monkeypatch.context() as released:
        released.setattr("trainer.export.folder.ModelFolder.buffers", lambda *_: {})
        tune(model=base, max_steps=1)
    checkpoint = out / "checkpoints/step-00000001"
    assert "trainer export" in trainer("sample", checkpoint, "--prompt", "a", status=2).err
    export = ["export", checkpoint, "--format=hf", "--out"]
    trainer(*export, tmp_path / "whole")
    copied, result = (
        load_file(f / "model.safetensors") for f in (tmp_path / "whole", out / "model")
    )
    torch.testing.assert_close(copied, result, atol=0, rtol=0)
    assert copied[key] == 0.25
    edit_weights(base, lambda tensors: tensors[key].fill_(1))
    assert "Put that model back" in trainer(*export, tmp_path / "other", status=2).err


def test_stored_masks_do_not_make_up_for_a_missing_weight(trainer, tmp_path):
    def as_published_but_torn(tensors):
        tensors["transformer.h.0.attn.bias"] = torch.ones(1, 1, 64, 64)
        del tensors["transformer.ln_f.weight"]

    saved_model(tmp_path / "base", "gpt2")
    edit_weights(tmp_path / "base", as_published_but_torn)
    export = ["export", tmp_path / "base", "--format=hf", "--out", tmp_path / "torn"]
    assert "ln_f.weight" in trainer(*export, status=2).err


def test_an_update_that_rounding_swallows_is_warned_of(trainer, tune, out, tmp_path):
    base = save_chat_model(tmp_path / "base", dtype=torch.bfloat16)
    tune(pipeline="lora", model=base, learning_rate=1e-5)
    merge = ["export", out, "--format=hf", "--merge", "--out"]
    assert "--quantize f32" in trainer(*merge, tmp_path / "narrow").err
    assert "Rounding" not in trainer(*merge, tmp_path / "wide", "--quantize=f32").err
    card = (tmp_path / "wide" / "README.md").read_text()
    assert "library_name: transformers" in card and "merged with its base" in card
    tune(model=tmp_path / "wide", out=tmp_path / "further", max_steps=1)


@pytest.mark.parametrize(
    "args", [thorough([]), ["--merge", "--quantize=q4_0"], thorough(["--merge", "--format=hf"])]
)
def test_the_same_input_gives_the_same_bytes(args, trainer, adapter, base, tmp_path):
    trainer("export", adapter, *args, "--out", f"{tmp_path}/first/result")
    moved = shutil.copytree(base, tmp_path / "moved")
    again = ["export", adapter, *args, "--base-model", moved, "--out", tmp_path / "second/result"]
    other = os.environ | {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "3"}
    subprocess.run(command(*again), env=other, check=True, capture_output=True)
    assert contents(tmp_path / "first") == contents(tmp_path / "second") != {}


def test_an_earlier_export_is_replaced_only_when_asked_or_equal(trainer, adapter, base, file):
    facts = trainer("export", base, "--out", file, "--json").json
    assert (facts["out"], facts["bytes"]) == (str(file), file.stat().st_size)
    before = contents(file.parent)
    trainer("export", base, "--out", file)
    for other in ([base, "--quantize=f32"], [adapter, "--merge"]):  # the second is of equal size
        assert "--overwrite" in trainer("export", *other, "--out", file, status=2).err
    assert contents(file.parent) == before
    trainer("export", adapter, "--merge", "--out", file, "--overwrite")
    assert contents(file.parent).keys() == before.keys() and contents(file.parent) != before


def test_no_export_lands_on_a_run_or_its_own_source(trainer, tune, base, out):
    tune()
    before = contents(out), contents(base)
    for place in (out, out / "model", out / "best", out / "checkpoints" / "new", base):
        trainer("export", base, "--format=hf", "--out", place, "--overwrite", status=2)
    for place in (out / "run.json", base / "model.safetensors", out / "run.json" / "below"):
        trainer("export", base, "--out", place, "--overwrite", status=2)
    assert (contents(out), contents(base)) == before


def test_a_folder_as_out_gets_a_file_named_after_the_run(trainer, tune, out, tmp_path):
    tune()
    trainer("export", out / "best", "--out", f"{tmp_path}/new/", "--quantize=q8_0")
    assert exported(tmp_path / "new") == ["out-q8_0.gguf"]


@pytest.mark.parametrize("args", [["--modelfile"], ["--format=hf"]])
def test_a_stop_or_a_full_disk_leaves_nothing(args, trainer, base, file, stop_at_check):
    export = ["export", base, *args, "--out", file]
    trainer(*export, stop=stop_at_check(5), status=75)
    assert not any(path.is_file() for path in file.parent.rglob("*"))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))  # noqa: E731
    full = subprocess.run(command(*export), preexec_fn=limit, capture_output=True, text=True)
    assert full.returncode == 1 and "disk is full" in full.stderr
    assert not any(path.is_file() for path in file.parent.rglob("*"))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda t: t.update({"model.vision.weight": torch.ones(2)}), "model.vision.weight"),
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), "shape"),
        (lambda t: t["lm_head.weight"][-1].fill_(torch.nan), "not finite"),
        (lambda t: t["lm_head.weight"][-1].fill_(-1e5), "--quantize f32"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"].char()}), "I8"),
    ],
)
def test_weights_that_would_not_arrive_are_refused(change, said, trainer, base, file):
    edit_weights(base, change)
    assert said in trainer("export", base, "--out", file, status=2).err
    assert not file.parent.exists()


@pytest.mark.parametrize(
    ("family", "changes", "said"),
    [
        ("gemma2", {}, "gemma2"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(
    family, changes, said, trainer, tmp_path, file
):
    saved_model(tmp_path / "base", family, **changes)
    refusal = trainer("export", tmp_path / "base", "--out", file, status=2).err
    assert said in refusal and "convert_hf_to_gguf.py" in refusal


def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(trainer, tmp_path, file):
    tokenizer = chat_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    saved_model(tmp_path / "base", "llama", tokenizer)
    assert "Lowercase" in trainer("export", tmp_path / "base", "--out", file, status=2).err


def test_what_ollama_cannot_run_is_warned_of(trainer, gpt, out, tmp_path):
    gpt()
    assert "Ollama" in trainer("export", out, "--modelfile", "--out", f"{tmp_path}/a/").err
    saved_model(tmp_path / "base", "qwen3")
    saved_adapter(tmp_path / "lora", tmp_path / "base")
    said = trainer("export", tmp_path / "lora", "--modelfile", "--out", f"{tmp_path}/b/").err
    assert "add --merge" in said


def test_a_sliding_window_becomes_the_context(trainer, tmp_path, file):
    saved_model(tmp_path / "base", "mistral", sliding_window=1024)
    assert "1,024" in trainer("export", tmp_path / "base", "--out", file).err


@pytest.mark.parametrize(
    "args",
    [["--quantize=q4_0"], ["--format=hf"], ["--format=hf", "--merge", "--quantize=q8_0"]],
)
def test_requests_that_make_no_sense_for_an_adapter(args, trainer, adapter, file):
    trainer("export", adapter, *args, "--out", file, status=2)
    assert not file.parent.exists()


def test_an_adapter_is_not_merged_into_other_weights(trainer, tune, base, out, file):
    tune(pipeline="lora")
    refusal = trainer("export", out, "--merge", "--base-model", base, "--out", file, status=2)
    assert "other weights" in refusal.err


def test_lora_exports_by_default_or_says_why_not(trainer, tune, out, tmp_path, file):
    tune(pipeline="lora")
    trainer("export", out, "--out", file)
    assert (out / "out-lora-f16.gguf").read_bytes() == file.read_bytes()
    other = {"pipeline": "lora", "model": save_chat_model(tmp_path / "phi", "phi"), "max_steps": 1}
    assert "phi model" in tune(**other, out=tmp_path / "a").err
    assert "phi model" in tune(**other, out=tmp_path / "b", export="gguf", status=2).err
    tune(pipeline="lora", out=tmp_path / "c", export="none", max_steps=1)
    assert exported(tmp_path / "a") == exported(tmp_path / "c") == []
    assert not (tmp_path / "b").exists()


def test_an_export_that_cannot_be_is_refused_before_step_one(gpt, tune, base, data, out):
    edit_weights(base, lambda tensors: tensors.update({"value_head.weight": torch.ones(2)}))
    assert "value_head" in tune(model=base, export="gguf", status=2).err
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (data / name).unlink()
    (data / "meta.json").write_text('{"vocab_size": 64}')
    assert "no tokenizer" in gpt(export="gguf", status=2).err
    assert not out.exists()


def test_a_run_finishes_its_export_and_never_keeps_a_stale_one(gpt, out, stop_at_check, tmp_path):
    counter = stop_at_check()
    gpt(export="gguf", out=tmp_path / "straight", stop=counter)
    gpt(export="gguf", stop=stop_at_check(counter.checks - 3), status=75)
    assert manifest(out)["status"] == "finished" and exported(out) == []
    gpt(export="gguf")
    straight = (tmp_path / "straight" / "straight-f16.gguf").read_bytes()
    assert (out / "out-f16.gguf").read_bytes() == straight

    moved = out.rename(tmp_path / "moved")
    before = contents(moved)
    gpt(export="gguf", out=moved)
    assert contents(moved) == before

    (moved / "mine.gguf").write_text("mine")
    (moved / "moved-q8_0.gguf").write_text("mine too")
    gpt(out=moved, resume=moved, max_steps=14, export="gguf", quantize="q8_0")
    assert exported(moved) == ["mine.gguf", "moved-q8_0.gguf"]
    assert (moved / "kept" / "1" / "moved-q8_0.gguf").read_text() == "mine too"


def test_an_export_that_the_run_did_not_write_is_set_aside_with_its_weights(trainer, gpt, out):
    gpt(export="gguf")
    trainer("export", out, "--out", out, "--quantize=f32")
    (out / "out-f16.gguf").write_text("mine")
    gpt(overwrite=True, seed=2)
    assert exported(out) == []
    assert exported(out / "kept" / "1") == ["out-f16.gguf", "out-f32.gguf"]


def test_a_replaced_folder_keeps_nothing_of_the_model_before(trainer, gpt, base, out, tmp_path):
    gpt()
    trainer("export", base, "--format=hf", "--out", tmp_path / "folder")
    trainer("export", out, "--format=hf", "--out", tmp_path / "folder", "--overwrite")
    trainer("export", out, "--format=hf", "--out", tmp_path / "fresh")
    assert contents(tmp_path / "folder") == contents(tmp_path / "fresh")


def test_a_template_that_refuses_a_plain_question_stops_only_a_modelfile(trainer, tmp_path, file):
    saved_model(tmp_path / "base", "llama", chat_tokenizer("{{ raise_exception('no system') }}"))
    trainer("export", tmp_path / "base", "--out", file)
    refusal = trainer("export", tmp_path / "base", "--out", file, "--modelfile", status=2)
    assert "by hand" in refusal.err
    trainer("export", tmp_path / "base", "--out", tmp_path / "folder", "--format=hf")


def test_a_volume_that_reports_no_size_is_not_taken_for_full(trainer, base, file, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, *[0] * 7, 255)))
    trainer("export", base, "--out", file)
    assert file.stat().st_size > 0


def test_a_card_tells_files_apart_and_promises_no_more_than_holds(continual, text, out, tmp_path):
    (val := tmp_path / "held-out" / text.name).parent.mkdir()
    val.write_text(text.read_text()[::-1])
    continual(val_data=val)
    card = (out / "model" / "README.md").read_text()
    assert "--val-data=held-out/text.txt" in card and "reproduces it" in card
    text.write_text(text.read_text() * 2)
    continual(val_data=val)
    assert "reproduces it" not in (out / "model" / "README.md").read_text()


@pytest.mark.parametrize("pipeline", ["gpt", "continual", "sft", "instruct", "lora"])
def test_the_command_on_a_card_gives_the_same_weights(
    pipeline, trainer, gpt, continual, tune, chat_model, text, records, out, tmp_path, monkeypatch
):
    shutil.copytree(chat_model, tmp_path / chat_model.name)
    is_of_text = pipeline in ("gpt", "continual")
    source = text if is_of_text else records
    data = source.rename(source.with_stem("it's `touch x` $(touch x) ```"))
    if is_of_text:
        {"gpt": gpt, "continual": continual}[pipeline](data=data, seed=5)
    else:
        tune(pipeline=pipeline, data=data, seed=5, prompt_field="question")
    card, run = (out / "model" / "README.md").read_text(), manifest(out)
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    assert run["inputs"]["data"] in card and f"{run['result']['val_loss']:.4f}" in card
    assert str(tmp_path) not in card
    script = card.split("````sh\n")[1].split("\n````")[0]
    monkeypatch.chdir(tmp_path)
    trainer(*shell_words(script))
    assert weights_of(tmp_path / "reproduced") in card
    assert not (tmp_path / "x").exists()


def test_a_card_that_was_edited_is_kept(gpt, out):
    gpt()
    gpt(overwrite=True)
    assert not (out / "kept").exists()
    (out / "model" / "README.md").write_text("My notes")
    gpt(overwrite=True)
    assert (out / "kept" / "1" / "model" / "README.md").read_text() == "My notes"


def test_each_model_of_a_run_is_exported_with_a_card_that_has_its_own_hash(
    trainer, tune, out, tmp_path
):
    tune(pipeline="lora", learning_rate=1, epochs=1, eval_interval=2, export="none")
    best = json.loads((out / "best/best.json").read_text())
    cards = {}
    for name in ("model", "best", "checkpoints/step-00000003"):
        target = tmp_path / "merged" / name
        for _ in range(2):  # a retry finds the same card
            trainer("export", out / name, "--format=hf", "--merge", "--out", target)
        card = cards[name] = (target / "README.md").read_text()
        assert f"These weights: `{sha256_file(target / 'model.safetensors')}`" in card
        assert f"The adapter: `{sha256_file(out / name / 'adapter_model.safetensors')}`" in card
    assert f"the first {best['step']} steps" in cards["best"]
    assert f"Validation loss: {best['val_loss']:.4f}" in cards["best"]
    assert "the first 3 steps" in cards["checkpoints/step-00000003"]
