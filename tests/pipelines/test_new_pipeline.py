"""A new pipeline is one file and one line of the registry. `worst_rows.py` is such a file."""

import dataclasses
import os
import shutil
import subprocess
from functools import partial

import pytest
import torch
import transformers
import worst_rows
from helpers import (
    CONTINUAL,
    ROOT,
    TUNE,
    command,
    flags,
    lines,
    outcome,
    questions,
    turns,
    write_jsonl,
)
from safetensors.torch import load_file
from tiny_models import stock_model

from trainer.pipelines.registry import PIPELINES
from trainer.settings.adapter import AdapterSettings
from trainer.settings.stream import StreamSettings

WEIGHTS = {"full": {"tune": "full"}, "streamed adapter": {"tune": "lora", "weights": "streamed"}}


@pytest.fixture(params=WEIGHTS)
def train(request, tune, monkeypatch):
    monkeypatch.setitem(PIPELINES, "worst-rows", worst_rows.PIPELINE)
    return partial(tune, pipeline="worst-rows", **WEIGHTS[request.param])


@pytest.mark.parametrize("micro_batch_tokens", [1, 150, 4096])
def test_its_gradients_are_those_of_autograd_on_whole_logits(
    train, chat_model, out, tmp_path, monkeypatch, micro_batch_tokens
):
    monkeypatch.setattr("trainer.objectives.head.LOGITS_PER_CHUNK", 320 * 7)
    monkeypatch.setattr("trainer.models.streaming.matrices.MOST_TILE_ROWS", 48)
    chats = [turns(("user", row["question"]), ("assistant", row["answer"])) for row in questions(6)]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    # With beta1 at 0, AdamW's first moment is the gradient. At step 2, LoRA's B is no longer zero.
    settings = {"beta1": 0, "grad_clip": 0, "val_fraction": 0, "save_interval": 1, "lr": 3e-3}
    train(data=data, batch_size=6, grad_accum=1, micro_batch_tokens=micro_batch_tokens, **settings)

    model, weights = stock_model(out / "checkpoints/step-00000001", chat_model)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(chat_model), []
    for chat in chats:
        row = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
        ids, is_trained = torch.tensor(row["input_ids"]), torch.tensor(row["assistant_masks"]) > 0
        logits = model(ids[None, :-1]).logits[0]
        mean = torch.nn.functional.cross_entropy(logits[is_trained[1:]], ids[1:][is_trained[1:]])
        losses.append(mean**2)
    loss = torch.stack(losses).mean()
    expected = dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))

    state = load_file(out / "checkpoints/step-00000002/optimizer.safetensors")
    assert lines(out / "metrics.jsonl")[1]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert min(gradient.abs().max() for gradient in expected.values()) > 1e-3
    ours = {name: state[f"{name}/exp_avg"] for name in expected}
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)


def test_it_resumes_to_the_same_bytes(train, out, stop_at_check):
    counter, straight = stop_at_check(), out.with_name("straight")
    train(out=straight, stop=counter)
    for _ in range(2):
        train(stop=stop_at_check(counter.checks * 2 // 5), status=75)
    assert 0 < len(lines(out / "metrics.jsonl")) < len(lines(straight / "metrics.jsonl"))
    train()
    assert outcome(out) == outcome(straight)


def test_it_gets_the_other_commands(train, trainer, out, chat_model):
    assert train("--dry-run", "--json").json["plan"]["seconds"] > 0
    train()
    val_loss = lines(out / "metrics.jsonl")[-1]["val_loss"]
    assert train("--eval-only", "--json").json["val_loss"] == pytest.approx(val_loss, rel=1e-5)
    assert trainer("status", out, "--json").json["pipeline"] == "worst-rows"
    assert trainer("reproduce", out, "--json").json["reproduced"]
    assert trainer("sample", out, "--prompt=the", "--max-new-tokens=2", "--json").json["prompt"]
    assert trainer("export", out, "--out", out.with_name("a.gguf"), "--json").json["bytes"]
    assert "worst-rows" in trainer("k8s", "worst-rows", "--image=trainer:cpu-lowmem").out
    card = (out / "model/README.md").read_text()
    assert ("library_name: peft" in card) == (train.keywords["tune"] == "lora")


def test_an_adapter_also_trains_on_a_token_stream(
    trainer, chat_model, text, out, monkeypatch, after_step
):
    from trainer.pipelines.tasks.stream import StreamTask
    from trainer.pipelines.weights.adapter import AdapterWeights

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Settings(AdapterSettings, StreamSettings):
        DEFAULTS = PIPELINES["continual"].settings.DEFAULTS

    task = partial(StreamTask, objective=worst_rows.PowerOfRowLoss(2), weights=AdapterWeights)
    pipeline = dataclasses.replace(PIPELINES["continual"], settings=Settings, task=task)
    monkeypatch.setitem(PIPELINES, "continual", pipeline)
    train = partial(trainer, "continual", *flags(**CONTINUAL, model=chat_model, data=text))
    train("--out", straight := out.with_name("straight"), "--weights=streamed", "--max-steps=9")
    train("--out", out, "--weights=streamed", "--max-steps=9", stop=after_step(5), status=75)
    train("--out", out, "--weights=streamed", "--max-steps=9")
    assert outcome(out) == outcome(straight)
    assert (out / "model/adapter_model.safetensors").exists()


@pytest.mark.cluster
@pytest.mark.thorough
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_copy_of_the_package_with_that_file_and_line_trains_in_two_processes(
    tune, chat_model, records, out, tmp_path, monkeypatch, parallel
):
    package = shutil.copytree(ROOT / "src/trainer", tmp_path / "src/trainer")
    shutil.copy(worst_rows.__file__, package / "pipelines")
    registry, line = package / "pipelines/registry.py", '    "trainer.pipelines.worst_rows",\n'
    registry.write_text(registry.read_text().replace("_MODULES = (\n", f"_MODULES = (\n{line}"))
    # 21 records in steps of 4 leave one rank idle in the last step of an epoch.
    settings = flags(**TUNE, model=chat_model, data=records, tune="full", parallel=parallel)
    two = command("worst-rows", *settings, "--processes=2", "--out", tmp_path / "two")
    subprocess.run(two, env=os.environ | {"PYTHONPATH": str(package.parent)}, check=True)

    monkeypatch.setitem(PIPELINES, "worst-rows", worst_rows.PIPELINE)
    tune("--tune=full", pipeline="worst-rows")
    for name in ("loss", "grad_norm", "val_loss"):
        ours, alone = (
            [line[name] or 0 for line in lines(run / "metrics.jsonl")]
            for run in (tmp_path / "two", out)
        )
        assert ours == pytest.approx(alone, rel=1e-3)
