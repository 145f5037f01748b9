"""A mixture of experts' load-balancing loss, against transformers' on one whole, padded batch."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import lines, outcome, questions, thorough, write_jsonl
from tiny_models import save_chat_model

from trainer.data.batch import IGNORED
from trainer.engine.learner import Learner
from trainer.objectives.loss import ModelLoss

ROUTER = {"output_router_logits": True, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4, "sliding_window": 8},  # whose rows are not packed
    "phimoe": {"num_local_experts": 4, "lm_head_bias": True},  # whose head is not fused
}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    def saved(family="qwen3_moe", **changes):
        options = ROUTER | FAMILIES.get(family, {}) | changes
        return save_chat_model(tmp_path_factory.mktemp(family), family, **options)

    return saved


def padded(batches):
    """The rows of some micro-batches, as the one batch that transformers would be given."""
    rows = []
    for batch in batches:
        ends = np.cumsum(batch.row_lengths)[:-1] if batch.row_lengths else None
        parts = (batch.inputs, batch.targets)
        rows += zip(*(x if ends is None else np.split(x[0], ends) for x in parts), strict=True)

    def stacked(each, padding):
        tensors = [torch.tensor(row) for row in each]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding)

    targets = stacked((targets for _, targets in rows), IGNORED)
    return {
        "input_ids": stacked((inputs for inputs, _ in rows), 0),
        "attention_mask": stacked((np.ones_like(inputs) for inputs, _ in rows), 0),
        "labels": targets,
        "shift_labels": targets,
    }


@pytest.fixture
def first_step(monkeypatch):
    """Records the micro-batches and the gradients of a run's first step."""
    backward, found = Learner._backward, {}

    def watched(self, step, batches, *args):
        loss = backward(self, step, batches, *args)
        if step == 1:
            trained = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
            found["gradients"] = {name: weight.grad.clone() for name, weight in trained.items()}
            found["batches"] = batches
            found["weights"] = {name: weight.detach().clone() for name, weight in trained.items()}
        return loss

    monkeypatch.setattr(Learner, "_backward", watched)
    return found


def own_output(base, batches):
    model = transformers.AutoModelForCausalLM.from_pretrained(base).train()
    output = model(**padded(batches))
    output.loss.backward()
    return model, output


@pytest.mark.parametrize(
    ("pipeline", "family", "settings"),
    [
        ("sft", "qwen3_moe", {"micro_batch_tokens": 4096, "system": "the cat sat on the mat"}),
        ("sft", "qwen3_moe", {"micro_batch_tokens": 100, "gradient_checkpointing_layers": 2}),
        ("sft", "mixtral", {"micro_batch_tokens": 100}),
        ("instruct", "jetmoe", {"micro_batch_tokens": 100}),
        ("continual", "qwen3_moe", {"micro_batch_tokens": 16, "batch_size": 3}),
    ],
)
def test_a_step_has_the_loss_and_gradient_of_transformers_however_it_is_split(
    pipeline, family, settings, moe, tune, continual, first_step, out
):
    base = moe(family, **({"aux_loss_coef": 0.5, "kv_channels": 8} if family == "jetmoe" else {}))
    if pipeline == "continual":
        continual(model=base, epochs=1, steps_per_epoch=1, restarts=0, **settings)
    else:
        tune(pipeline=pipeline, model=base, max_steps=1, batch_size=3, **settings)
    batches = first_step["batches"]
    assert (len(batches) == 1) == (settings["micro_batch_tokens"] == 4096)
    if "system" in settings:
        assert batches[0].shared_rows().prefixes[1][1] > 5
    model, output = own_output(base, batches)
    assert lines(out / "metrics.jsonl")[0]["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(first_step["gradients"][name], weight.grad, atol=1e-5, rtol=1e-4)


def test_an_adapter_gets_the_gradient_of_the_routers_loss(moe, tune, first_step, out):
    base = moe()
    adapter = {"target_modules": "v_proj", "rank": 8, "alpha": 16}
    tune(pipeline="lora", model=base, max_steps=1, micro_batch_tokens=100, **adapter)
    model, output = own_output(base, first_step["batches"])
    assert lines(out / "metrics.jsonl")[0]["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    adapted = [name for name, _ in model.named_modules() if name.endswith("v_proj")]
    assert len(adapted) == 2
    for name in adapted:
        down = first_step["weights"][f"{name}.lora_A.weight"]
        expected = 16 / 8 * model.get_submodule(name).weight.grad @ down.T
        torch.testing.assert_close(first_step["gradients"][f"{name}.lora_B.weight"], expected)


def test_a_streamed_base_with_small_experts_gives_the_losses_of_transformers(
    moe, tune, first_step, out
):
    base = moe("granitemoe", num_local_experts=2, intermediate_size=8, vocab_size=2000)
    tune(pipeline="lora", model=base, max_steps=1, weights="streamed", target_modules="v_proj")
    expected = own_output(base, first_step["batches"])[1].loss.item()
    assert lines(out / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_streaming_large_experts_is_refused(moe, tune):
    said = tune(pipeline="lora", model=moe(), weights="streamed", status=2).err
    assert "cannot be streamed" in said


def test_a_stopped_run_ends_as_a_straight_one_and_its_choices_were_counted_right(
    moe, tune, after_step, out, monkeypatch
):
    counted, trained = [], []
    count, train = ModelLoss.expert_choices, ModelLoss.loss_and_routing

    def counting(self, batch, router):
        counted.append((batch, count(self, batch, router)))
        return counted[-1][1]

    def training(self, batch, *args):
        loss, routing = train(self, batch, *args)
        trained.extend((choices, routing.choices) for seen, choices in counted if seen is batch)
        return loss, routing

    monkeypatch.setattr(ModelLoss, "expert_choices", counting)
    monkeypatch.setattr(ModelLoss, "loss_and_routing", training)
    base = moe("mixtral", router_jitter_noise=0.5, attention_dropout=0.3)
    settings = {"model": base, "max_steps": 3, "micro_batch_tokens": 100}
    tune(**settings, out=out.with_name("straight"))
    assert trained and all(torch.equal(*pair) for pair in trained)
    tune(**settings, stop=after_step(2), status=75)
    tune(**settings)
    assert outcome(out, False) == outcome(out.with_name("straight"), False)


@pytest.mark.parametrize("family", ["qwen3_moe", "phimoe"])
def test_validation_eval_and_sample_leave_the_routers_loss_out(family, moe, tune, trainer, out):
    held_out = write_jsonl(out.with_name("val.jsonl"), questions(3, seed=50))
    tune(model=moe(family), max_steps=1, val_data=held_out)
    sample = ("sample", out, "--prompt", "the cat", "--max-new-tokens", 4)
    scored, text = trainer("eval", out, "--json").json["loss"], trainer(*sample).out

    config = json.loads((out / "model/config.json").read_text())
    assert config["output_router_logits"] is True
    (out / "model/config.json").write_text(json.dumps(config | {"output_router_logits": False}))
    assert trainer(*sample).out == text
    without = trainer("eval", out, "--json").json["loss"]
    assert scored == without == pytest.approx(lines(out / "metrics.jsonl")[-1]["val_loss"])


def test_a_warning_names_the_flag_where_transformers_adds_no_loss(moe, tune):
    base = moe("glm4_moe", n_routed_experts=4, moe_intermediate_size=16)
    assert "output_router_logits has no effect" in tune(model=base, max_steps=1).err


def test_another_kind_of_router_loss_is_refused_with_advice_that_works(moe, tune, out):
    base = moe("doge", is_moe=True, num_experts=16)
    for args in (["--dry-run"], []):
        assert '"output_router_logits": false' in tune(*args, model=base, status=2).err
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"output_router_logits": False}))
    tune(model=base, max_steps=1)


def test_the_stand_in_gpu_gives_the_same_losses(moe, tune, gpu, out):
    settings = {"model": moe(), "max_steps": 2, "micro_batch_tokens": 100}
    tune(**settings, out=out.with_name("cpu"))
    with gpu():
        tune(**settings, device="cuda", dtype="float32", compile=False)
    on_gpu, on_cpu = (lines(run / "metrics.jsonl") for run in (out, out.with_name("cpu")))
    assert [x["loss"] for x in on_gpu] == pytest.approx([x["loss"] for x in on_cpu], rel=1e-4)


@pytest.mark.cluster
@pytest.mark.parametrize("parallel", [thorough("ddp"), "fsdp"])
def test_several_processes_give_the_losses_of_one(parallel, moe, tune, out):
    # Of 21 records, each epoch's last step has one, so that a rank is idle.
    data = write_jsonl(out.with_name("odd.jsonl"), questions(21))
    settings = {"model": moe(), "data": data, "val_fraction": 0, "epochs": 1, "batch_size": 5}
    settings |= {"grad_accum": 1, "micro_batch_tokens": 64, "gradient_checkpointing_layers": 1}
    tune(**settings, out=out.with_name("one"))
    tune(**settings, processes=2, parallel=parallel)
    two, one = (lines(run / "metrics.jsonl") for run in (out, out.with_name("one")))
    for name in ("loss", "grad_norm"):
        assert [x[name] for x in two] == pytest.approx([x[name] for x in one], rel=1e-4)
