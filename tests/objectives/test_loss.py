"""Packed rows and the chunked head, against each model's own forward pass and against TRL."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import lines, questions, turns, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import packed, rows_of, tiny_model

from trainer.data.batch import IGNORED
from trainer.engine.set_up import set_up_embedding
from trainer.objectives import head
from trainer.objectives.loss import ModelLoss

FAMILIES = {
    "llama": ({}, True),
    "qwen3": ({"tie_word_embeddings": True}, True),
    "gpt2": ({}, True),
    "granite": ({"logits_scaling": 4.0}, True),
    "mistral": ({"sliding_window": 16}, False),
    "gemma2": ({"final_logit_softcapping": 1.0, "attn_logit_softcapping": 1.0}, False),
    "phi": ({}, True),  # its head has a bias
    "bloom": ({}, False),  # its positions are a bias over the whole micro-batch
}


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

    model_loss, total = ModelLoss(model, torch.float32, longest_row=80), 0
    for end, count in zip(np.cumsum(split), split, strict=True):
        loss = model_loss.summed_loss(packed(rows[end - count : end]))
        (loss / 84).backward()
        total += loss.item()
    assert (model_loss.packs, model_loss.head is not None) == (packs, family != "phi")
    assert total == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_and_their_gradients_are_the_models_own(family, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 320 * 7)
    rows, model = rows_of(1, 3, 20, 60), tiny_model(family, **FAMILIES[family][0]).eval()
    reference, batch = copy.deepcopy(model), packed(rows)
    logits = torch.cat([reference(torch.tensor(inputs[None])).logits[0] for inputs, _ in rows])
    targets = torch.tensor(batch.targets[0])
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets >= 0]
    ours = ModelLoss(model, torch.float32, longest_row=80).log_probs(batch)
    assert batch.trained_per_row == [1, 3, 20, 60]
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)

    for log_probs in (ours, expected):
        sum(row.mean().sin() for row in log_probs.split(batch.trained_per_row)).backward()
    for weight, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, theirs.grad, atol=1e-5, rtol=1e-4)


def test_log_probabilities_keep_no_logits_for_the_backward_pass():
    model, batch = tiny_model(), packed(rows_of(20, 60))
    model_loss, saved = ModelLoss(model, torch.float32, longest_row=80), []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept.shape), id):
        model_loss.log_probs(batch)
    assert [shape for shape in saved if 320 in shape] == [model.lm_head.weight.shape]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_tied", [True, False])
def test_one_process_gets_the_same_gradients_with_none_made_of_the_whole_vocabulary(is_tied, dtype):
    rows = rows_of(1, 3, 20, 60)

    def gradients(processes, factor):
        torch.manual_seed(0)
        model, whole = tiny_model("llama", tie_word_embeddings=is_tied), []
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.weight.register_hook(
                lambda made: whole.append(made is not None and not made.is_sparse)
            )
        set_up_embedding(model, SimpleNamespace(device="cpu", compile=False), processes)
        model_loss = ModelLoss(model, dtype, longest_row=80)
        for part in (rows[:3], rows[3:]):
            (model_loss.summed_loss(packed(part), factor) / 84).backward()
        return [weight.grad for weight in model.parameters()], whole

    (usual, made_usually), (ours, made) = gradients(2, None), gradients(1, 1 / 84)
    assert all(made_usually)
    assert not any(made)
    torch.testing.assert_close(ours, usual, atol=1e-6, rtol=1e-5)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.sampled_from([IGNORED] * 3 + [7])), min_size=1),
        min_size=1,
        max_size=4,
    )
)
def test_rows_share_all_of_their_untrained_prefix_and_nothing_else(pairs):
    rows = [tuple(np.array(row).T) for row in pairs]
    batch = packed(rows)
    layout = batch.shared_rows()
    for whole in (batch.inputs[0], batch.targets[0], batch.positions[0]):
        assert whole[layout.held][layout.places].tolist() == whole.tolist()
    shared = layout.prefixes[-1][1] if len(rows) > 1 else len(pairs[0]) - 1
    assert len(layout.held) == sum(layout.lengths) == batch.tokens - shared * (len(rows) - 1)
    assert np.count_nonzero(batch.targets[0, layout.held] != IGNORED) == batch.trained_tokens
    assert min(layout.lengths) > 0
    following = {row[shared] for row in pairs}
    could_share_more = len(following) == 1 and following.pop()[1] == IGNORED
    assert not could_share_more or shared == min(map(len, pairs)) - 1


def test_a_system_prompt_goes_through_the_layers_once_per_micro_batch():
    model, seen = tiny_model(), []
    model_loss, batch = (
        ModelLoss(model, torch.float32, longest_row=80),
        packed(rows_of(2, 9, 4, prefix=5)),
    )
    model.model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    model_loss.summed_loss(batch)
    assert seen == [batch.tokens - 2 * 5]


def test_a_head_that_we_would_get_wrong_is_left_to_the_model():
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    assert ModelLoss(model, torch.float32, longest_row=80).head is None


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
        {"gradient_checkpointing": True},
    ):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        tune(data=data, train_on=train_on, batch_size=6, grad_accum=1, **settings, **split)
        state = load_file(out / "checkpoints/step-00000001/optimizer.safetensors")
        assert lines(out / "metrics.jsonl")[0]["loss"] == pytest.approx(loss, abs=1e-5)
        ours = {name: state[f"{name}/exp_avg"] for name in gradients}
        torch.testing.assert_close(ours, gradients, atol=1e-5, rtol=0)
