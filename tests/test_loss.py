"""Packed rows and the chunked head, against each model's own forward pass and against TRL."""

import copy

import numpy as np
import pytest
import torch
from helpers import lines, questions, turns, write_jsonl
from safetensors.torch import load_file
from tiny_models import tiny_model

from trainer.data.batch import IGNORED, Batch
from trainer.engine import head
from trainer.engine.loss import Scorer

FAMILIES = {
    "llama": ({}, True),
    "qwen3": ({"tie_word_embeddings": True}, True),
    "gpt2": ({}, True),
    "granite": ({"logits_scaling": 4.0}, True),
    "mistral": ({"sliding_window": 16}, False),
    "gemma2": ({"final_logit_softcapping": 1.0, "attn_logit_softcapping": 1.0}, False),
    "phi": ({}, True),  # its head has a bias
    "bloom": ({}, False),  # its positions are a bias over the whole pass
}


def rows_of(*trained_counts):
    generator = np.random.default_rng(0)
    rows = [generator.integers(0, 320, count + 6) for count in trained_counts]
    return [(row[:-1], np.where(np.arange(len(row) - 1) < 5, IGNORED, row[1:])) for row in rows]


def packed(rows):
    inputs, targets = (np.concatenate(part)[None] for part in zip(*rows, strict=True))
    return Batch(inputs, targets, tuple(len(row) for row, _ in rows))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("split", [[4], [1, 3], [1, 1, 1, 1]], ids=str)
def test_rows_of_1_3_20_and_60_give_the_models_own_loss_and_gradient(family, split, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 320 * 7)
    changes, packs = FAMILIES[family]
    rows, model = rows_of(1, 3, 20, 60), tiny_model(family, **changes).eval()
    reference = copy.deepcopy(model)
    expected = sum(
        torch.nn.functional.cross_entropy(
            reference(torch.tensor(x[None])).logits[0], torch.tensor(y), reduction="sum"
        )
        for x, y in rows
    )
    (expected / 84).backward()

    scorer, total = Scorer(model, torch.float32, longest_row=80), 0
    for end, count in zip(np.cumsum(split), split, strict=True):
        loss = scorer.summed_loss(packed(rows[end - count : end]))
        (loss / 84).backward()
        total += loss.item()
    assert (scorer.packs, scorer.head is not None) == (packs, family != "phi")
    assert total == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


def test_a_head_that_we_would_get_wrong_is_left_to_the_model():
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    assert Scorer(model, torch.float32, longest_row=80).head is None


@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_loss_and_gradients_match_trl_however_the_step_is_split(
    tune, chat_model, out, tmp_path, train_on
):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    pairs = [turns(("user", row["question"]), ("assistant", row["answer"])) for row in questions(8)]
    rows = [
        {"messages": messages}
        for messages in (*pairs[:4], pairs[4] + pairs[5], pairs[6] + pairs[7])
    ]
    config = SFTConfig(
        tmp_path / "trl",
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        assistant_only_loss=train_on == "answers",
        max_steps=1,
        max_grad_norm=0,
        optim="sgd",
        learning_rate=1,
        lr_scheduler_type="constant",
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    reference = SFTTrainer(str(chat_model), config, train_dataset=Dataset.from_list(rows))
    loss = reference.train().training_loss
    # One step of plain SGD at rate 1 takes away exactly the gradient.
    before = load_file(chat_model / "model.safetensors")
    gradients = {
        name: before[name] - weight.detach() for name, weight in reference.model.named_parameters()
    }

    # With beta1 at 0, AdamW's first moment is the gradient.
    settings = {"max_steps": 1, "beta1": 0, "grad_clip": 0, "val_fraction": 0, "overwrite": True}
    for split in (
        {"tokens_per_pass": 1},
        {"tokens_per_pass": 150},
        {"gradient_checkpointing": False},
    ):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        tune(data=data, train_on=train_on, batch_size=6, grad_accum=1, **settings, **split)
        state = load_file(out / "checkpoints/step-00000001/optimizer.safetensors")
        assert lines(out / "metrics.jsonl")[0]["loss"] == pytest.approx(loss, abs=1e-5)
        ours = {name: state[f"{name}/exp_avg"] for name in gradients}
        torch.testing.assert_close(ours, gradients, atol=1e-5, rtol=0)
