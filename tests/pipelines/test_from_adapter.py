"""Adapters of every kind, in every class's names: trained, trained further, merged and scored."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from adapter_cases import (
    assert_same_logits,
    in_peft,
    logits,
    named_class,
    save_adapter,
    save_with_towers,
)
from helpers import contents, manifest, outcome, thorough
from safetensors.torch import load_file, save_file
from tiny_models import save_chat_model
from transformers import AutoModelForCausalLM

from trainer.errors import InputError
from trainer.export.adapter import AdapterFolder
from trainer.models import hub
from trainer.models.lookup import find_model
from trainer.models.source import ModelSource

WEIGHTS = "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# A step that changes nothing, so that the result is the model that the run started from.
STILL = {"learning_rate": 1e-12, "max_steps": 1, "val_fraction": 0, "grad_accum": 1}
SHORT = {"max_steps": 2, "grad_accum": 1, "learning_rate": 0.02}


@pytest.fixture
def lora(tune):
    return lambda *args, **changes: tune(*args, pipeline="lora", **changes)


@pytest.fixture
def merged(trainer, tmp_path):
    def call(adapter):
        out = tmp_path / "merged"
        trainer("export", adapter, "--merge", "--format", "hf", "--out", out, "--overwrite")
        return named_class(out)

    return call


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


def rename_keys(adapter, renamed):
    tensors = load_file(adapter / WEIGHTS)
    save_file({renamed(key): tensor for key, tensor in tensors.items()}, adapter / WEIGHTS)


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_pickle(adapter):
    torch.save(load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()


def test_keys_fit_the_class_that_the_base_names_and_older_ones_resume(
    lora, after_step, monkeypatch, out, tmp_path
):
    base = save_with_towers(tmp_path / "base", "qwen3_5")
    with monkeypatch.context() as released:
        released.setattr(AdapterFolder, "current_key", lambda _, key: "base_model.model." + key)
        lora(model=base, **SHORT, stop=after_step(1), status=75)
    (checkpoint,) = out.glob(f"checkpoints/*/{WEIGHTS}")
    assert not any("language_model" in key for key in load_file(checkpoint))
    lora(model=base, **SHORT)

    trained = in_peft(out / "model", named_class(base))
    assert not torch.allclose(logits(trained), logits(named_class(base)), atol=0.01)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out / "model"), trained)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(out / "model"), trained)


def test_a_run_with_the_older_keys_is_reproduced(lora, trainer, monkeypatch, out, tmp_path):
    with monkeypatch.context() as released:
        released.setattr(ModelSource, "as_named", property(lambda source: source))
        lora(model=save_with_towers(tmp_path / "base", "qwen3_5"), **STILL)
    assert not any("language_model" in key for key in load_file(out / "model" / WEIGHTS))
    trainer("reproduce", out)


def as_in_transformers_4(key):
    key = key.replace("model.model.language_model", "model.language_model.model")
    return key.replace("model.model.vision_tower", "model.vision_tower.vision_model")


@pytest.mark.parametrize(
    ("family", "targets", "renamed"),
    [("qwen3_5", ["up_proj", "qkv"], str), ("gemma3", ["q_proj"], as_in_transformers_4)],
)
def test_an_adapter_of_the_vision_tower_too_merges_whole(
    family, targets, renamed, merged, trainer, adapter, tmp_path
):
    stock = save_adapter(adapter, named_class(save_with_towers(tmp_path / "base", family)), targets)
    rename_keys(adapter, renamed)
    trainer("sample", adapter, "--prompt", "the", "--max-new-tokens", 1)
    torch.testing.assert_close(merged(adapter).state_dict(), stock.merge_and_unload().state_dict())


def test_a_text_only_adapter_is_trained_further_in_the_names_of_its_base(
    lora, adapter, out, tmp_path
):
    base = save_with_towers(tmp_path / "base", "qwen3_5")
    stock = save_adapter(
        adapter,
        AutoModelForCausalLM.from_pretrained(base),
        r"model\.layers\.1\..*_proj",
        use_dora=True,
        rank_pattern={"model.layers.1.mlp.up_proj": 2},
        modules_to_save=["model.norm"],
    )
    lora(model=adapter, **STILL)
    assert_same_logits(in_peft(out / "model", named_class(base)), stock)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"targets": ["q_proj", *ENDS], "alpha_pattern": {"layers.1.self_attn.q_proj": 3}}, 320),
        ({"targets": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}, 320),
        ({"modules_to_save": ENDS, "init_lora_weights": "pissa"}, 330),
    ],
)
def test_any_adapter_is_trained_further_and_merged_as_peft_has_it(
    options, rows, lora, merged, adapter, out, tmp_path
):
    base = save_chat_model(tmp_path / "base", tie_word_embeddings=True)

    def resized():
        model = named_class(base)
        model.resize_token_embeddings(rows, mean_resizing=False)
        return model

    stock = save_adapter(adapter, resized(), **options)
    lora(model=adapter, **STILL)
    assert_same_logits(in_peft(out / "model", resized()), stock)
    assert_same_logits(merged(adapter), stock)


def test_a_plain_adapter_is_trained_further_on_a_streamed_base(
    lora, trainer, after_step, chat_model, adapter, out, tmp_path
):
    stock = save_adapter(adapter, named_class(chat_model), use_rslora=True, lora_dropout=0.1)
    lora(model=adapter, weights="streamed", **STILL, out=tmp_path / "still")
    assert_same_logits(in_peft(tmp_path / "still/model", named_class(chat_model)), stock)

    lora(model=adapter, **SHORT, stop=after_step(1), status=75)
    shutil.copy(adapter / WEIGHTS, tmp_path / "kept")
    save_file(
        {key: 2 * own for key, own in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS
    )
    assert "the adapter has other content" in lora(model=adapter, **SHORT, status=2).err
    shutil.copy(tmp_path / "kept", adapter / WEIGHTS)
    lora(model=adapter, **SHORT)
    names = ("rank", "alpha", "rslora", "lora_dropout", "target_modules", "base_model")
    expected = [4, 11, True, 0.1, "down_proj,q_proj", str(chat_model)]
    assert [manifest(out)["settings"][name] for name in names] == expected
    config = json.loads((out / "model/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(chat_model)
    trainer("reproduce", out)

    shutil.rmtree(adapter)
    trainer("lora", "--extend", out, "--max-steps", 3, "--out", tmp_path / "longer")
    assert manifest(tmp_path / "longer")["inputs"]["adapter"] == manifest(out)["inputs"]["adapter"]


def test_an_adapter_on_the_hub_keeps_its_own_commit_and_that_of_its_base(
    lora, monkeypatch, chat_model, out, tmp_path
):
    commits = {"org/base": tmp_path / ("b" * 40), "org/adapter": tmp_path / ("a" * 40)}
    shutil.copytree(chat_model, commits["org/base"])
    model = named_class(chat_model)
    model.name_or_path = None
    save_adapter(commits["org/adapter"], model)
    edit_config(commits["org/adapter"], base_model_name_or_path="org/base", revision="unsloth")
    asked = []
    monkeypatch.setattr(hub, "download", lambda *args: asked.append(args[:2]) or commits[args[0]])
    monkeypatch.setattr(
        "trainer.data.tokens.tokenizer.Tokenizer._through_transformers",
        classmethod(lambda cls, name, path, *_, **__: cls.beside(path)),
    )
    for _ in range(2):
        lora(model="org/adapter", **STILL)
    assert asked[:2] == [("org/adapter", None), ("org/base", None)]
    assert asked[2:] == [("org/adapter", "a" * 40), ("org/base", "b" * 40)]
    assert "base_model: org/base\n" in (out / "model/README.md").read_text()


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "whole model"])
def test_on_the_hub_the_weights_tell_an_adapter_from_a_whole_model(
    kind, monkeypatch, chat_model, adapter, tmp_path
):
    save_adapter(adapter, named_class(chat_model))
    shutil.copy(chat_model / "config.json", adapter)
    if kind == "pickle":
        as_pickle(adapter)
    if kind == "whole model":
        shutil.copy(chat_model / "model.safetensors", adapter)
    cached = tmp_path / "cached"
    shutil.copytree(adapter, cached, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))

    def download_files(name, revision, files):
        for path in filter(Path.is_file, (adapter / file for file in files)):
            shutil.copy(path, cached)

    monkeypatch.setattr(hub, "download", lambda *_: cached)
    monkeypatch.setattr(hub, "download_files", download_files)
    found = find_model("org/name")
    assert found.is_adapter == (kind != "whole model")
    assert [path.suffix for path in found.weight_files()] == [
        ".bin" if kind == "pickle" else ".safetensors"
    ]


def test_an_adapter_in_a_pickle_is_read_as_weights_alone(lora, chat_model, adapter, out):
    stock = save_adapter(adapter, named_class(chat_model))
    as_pickle(adapter)
    lora(model=adapter, **STILL)
    assert_same_logits(in_peft(out / "model", named_class(chat_model)), stock)
    torch.save({"code": print}, adapter / "adapter_model.bin")
    assert "could run code" in lora(model=adapter, overwrite=True, status=2).err


@pytest.mark.parametrize("name", [None, "", "models/llama"])
def test_a_base_that_is_not_found_may_be_given(name, trainer, monkeypatch, chat_model, adapter):
    def download(name, *_):
        raise InputError(f"The hub has no {name}.")

    monkeypatch.setattr(hub, "download", download)
    save_adapter(adapter, named_class(chat_model))
    edit_config(adapter, base_model_name_or_path=name)
    sample = ["sample", adapter, "--prompt", "the", "--max-new-tokens", 1]
    assert "--base-model" in trainer(*sample, status=2).err
    trainer(*sample, "--base-model", chat_model)


def test_replicated_layers_are_not_merged(tune, trainer, chat_model, adapter, out):
    save_adapter(adapter, named_class(chat_model), layer_replication=[[0, 2], [1, 2]])
    assert "cannot be merged" in tune(model=adapter, status=2).err
    said = trainer("export", adapter, "--merge", "--format=hf", "--out", out, status=2).err
    assert "cannot be merged" in said
    assert not out.exists()


@pytest.mark.parametrize(
    "given", [{"rank": 8}, {"alpha": 2}, {"dora": True}, {"target_modules": "all-linear"}]
)
def test_a_flag_that_contradicts_the_adapter_is_refused(given, lora, chat_model, adapter, out):
    save_adapter(adapter, named_class(chat_model))
    said = lora(model=adapter, **given, status=2).err
    assert f"--{next(iter(given)).replace('_', '-')} contradicts the adapter" in said
    assert not out.exists()


def test_an_adapter_that_would_load_in_part_is_refused(lora, chat_model, adapter):
    save_adapter(adapter, named_class(chat_model), use_dora=True)
    whole = load_file(adapter / WEIGHTS)
    key = next(key for key in whole if "magnitude" in key)
    save_file({name: whole[name] for name in whole if name != key}, adapter / WEIGHTS)
    assert f"lacks {key}" in lora(model=adapter, status=2).err
    save_file(whole | {"base_model.model.score.weight": torch.ones(2, 32)}, adapter / WEIGHTS)
    assert "adapts score" in lora(model=adapter, status=2).err


def test_all_weights_start_from_the_merged_adapter_on_its_moved_base(
    tune, continual, adapter, out, tmp_path
):
    base = save_chat_model(tmp_path / "base", tie_word_embeddings=True, eos_token_id=0)
    stock = save_adapter(adapter, named_class(base), ["q_proj", "lm_head"])
    shutil.copy(base / "config.json", adapter)  # as some trainers leave it
    moved = base.rename(tmp_path / "moved")
    assert "--base-model" in tune(model=adapter, status=2).err
    tune(model=adapter, base_model=moved, **STILL)
    assert_same_logits(named_class(out / "model"), stock)
    more = tmp_path / "more"
    continual(model=adapter, base_model=moved, learning_rate=1e-12, max_steps=1, out=more)
    assert_same_logits(named_class(more / "model"), stock)
    assert named_class(more / "model").generation_config.eos_token_id == [0, 2]
    assert manifest(more)["inputs"]["adapter"] == manifest(out)["inputs"]["adapter"]


def test_dora_and_whole_modules_resume_exactly_and_merge(
    lora, merged, trainer, after_step, chat_model, out, tmp_path
):
    settings = SHORT | {"dora": True, "train_modules": "lm_head,norm", "lora_dropout": 0.1}
    lora(**settings, out=tmp_path / "straight")
    lora(**settings, stop=after_step(1), status=75)
    lora(**settings, gradient_checkpointing=True)
    assert outcome(out, False) == outcome(tmp_path / "straight", False)
    base = named_class(chat_model)
    head = load_file(out / "model" / WEIGHTS)["base_model.model.lm_head.weight"]
    assert not torch.equal(head, base.lm_head.weight)
    assert_same_logits(merged(out), in_peft(out / "model", base))
    scored = trainer("eval", out, "--json").json["loss"]
    assert scored == pytest.approx(manifest(out)["result"]["val_loss"], abs=1e-5)

    before = contents(out)
    assert "Add --merge" in trainer("export", out, "--out", tmp_path / "a.gguf", status=2).err
    assert contents(out) == before


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"dora": True, "weights": "streamed"}, "Leave out --weights streamed"),
        ({"train_modules": "norm", "quantize_base": "nf4"}, "Leave out --quantize-base"),
        ({"dora": True, "export": "gguf"}, "trainer export RUN --merge"),
        ({"train_modules": "lm_haed"}, "Did you mean lm_head"),
        ({"train_modules": "mlp,self_attn"}, "no layer for LoRA"),
    ],
)
def test_what_peft_cannot_do_is_refused_before_training(given, said, lora, out):
    assert said in lora(**given, status=2).err
    assert not out.exists()


def test_all_linear_adapts_the_experts_as_peft_does(lora, merged, out, tmp_path):
    base = save_chat_model(tmp_path / "base", "qwen3_moe", **EXPERTS)
    assert "Under transformers 4" in lora(model=base, rank=4, **SHORT).err
    save_adapter(tmp_path / "stock", named_class(base), "all-linear")
    ours, stock = (load_file(folder / WEIGHTS) for folder in (out / "model", tmp_path / "stock"))
    assert {key: ours[key].shape for key in ours} == {key: stock[key].shape for key in stock}
    assert all(tensor.any() for tensor in ours.values())
    assert_same_logits(merged(out), in_peft(out / "model", named_class(base)))


@pytest.mark.parametrize("given", [{"defaults_version": 1}, {"lora_dropout": 0.1}])
def test_the_experts_stay_out_of_an_older_run_and_of_one_with_dropout(given, lora, out, tmp_path):
    shared = {"shared_expert_intermediate_size": 16}
    base = save_chat_model(tmp_path / "base", "qwen2_moe", **EXPERTS, **shared)
    said = lora(model=base, **STILL, **given).err
    assert ("experts are not adapted" in said) == ("lora_dropout" in given)
    assert not any(".experts." in key for key in load_file(out / "model" / WEIGHTS))
    in_peft(out / "model", named_class(base))


def test_names_that_peft_refuses_for_the_experts_select_the_linear_layers(lora, out, tmp_path):
    shared = {"shared_expert_intermediate_size": 16}
    base = save_chat_model(tmp_path / "base", "qwen2_moe", **EXPERTS, **shared)
    assert "experts are not adapted" in lora(model=base, **STILL, target_modules="up_proj").err
    assert all(".shared_expert.up_proj." in key for key in load_file(out / "model" / WEIGHTS))
    in_peft(out / "model", named_class(base))


def test_experts_that_train_whole_get_no_lora_and_the_same_flags_train_further(lora, out, tmp_path):
    base = save_chat_model(tmp_path / "base", "qwen3_moe", **EXPERTS)
    given = STILL | {"target_modules": "q_proj,down_proj", "train_modules": "layers.1.mlp"}
    lora(model=base, **given)
    adapted = [key for key in load_file(out / "model" / WEIGHTS) if "experts.lora_" in key]
    assert {key.split(".")[4] for key in adapted} == {"0"}
    in_peft(out / "model", named_class(base))
    lora(model=out, **given, out=tmp_path / "further")


def test_experts_adapted_in_transformers_4_are_trained_further(lora, adapter, out, tmp_path):
    base = save_chat_model(tmp_path / "base", "qwen3_moe", **EXPERTS)
    shapes = {"gate_proj": (16, 32), "up_proj": (16, 32), "down_proj": (32, 16)}
    weights, tensors = load_file(base / "model.safetensors"), {}
    for key in [key for key in weights if ".experts." in key]:
        outputs, inputs = shapes[key.split(".")[-2]]
        down, up = 0.2 * torch.randn(2, inputs), 0.2 * torch.randn(outputs, 2)
        name = "base_model.model." + key.removesuffix("weight")
        tensors |= {name + "lora_A.weight": down, name + "lora_B.weight": up}
        weights[key] = weights[key] + 3 * up @ down
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(shapes))
    config.base_model_name_or_path = str(base)
    config.save_pretrained(adapter)
    save_file(tensors, adapter / WEIGHTS)
    save_file(weights, shutil.copytree(base, tmp_path / "by-hand") / "model.safetensors")
    lora(model=adapter, **STILL)
    assert_same_logits(in_peft(out / "model", named_class(base)), named_class(tmp_path / "by-hand"))


IN_PEFT = {"dora": True, "train_modules": "lm_head,input_layernorm"}


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("given", "parallel"),
    [
        (IN_PEFT, "fsdp"),
        thorough({}, "ddp"),
        thorough({}, "fsdp"),
        thorough(IN_PEFT, "ddp"),
    ],
)
def test_two_processes_train_what_one_does(given, parallel, lora, out, tmp_path):
    base = save_chat_model(tmp_path / "base", "qwen3_moe", **EXPERTS)
    lora(model=base, max_steps=3, **given, out=tmp_path / "one")
    lora(model=base, max_steps=3, **given, processes=2, parallel=parallel)
    one, two = (in_peft(run / "model", named_class(base)) for run in (tmp_path / "one", out))
    torch.testing.assert_close(logits(two), logits(one), atol=1e-3, rtol=1e-3)
