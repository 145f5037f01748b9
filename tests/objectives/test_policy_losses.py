"""GRPO's losses and their gradients, against TRL's own trainer on the same answers and rewards."""

import runpy
import warnings

import pytest
import torch
import transformers
from helpers import lines, prompts, thorough, turns, write_jsonl
from safetensors.torch import load_file
from tiny_models import chat_tokenizer, save_chat_model, saved_adapter, stock_model

PROMPTS, GENERATIONS, TOKENS = 4, 5, 6
# The second reward does not apply to some answers, nor does the first to one prompt. The answers to
# another prompt all earn the same.
REWARDS = """
import json, os

def first(completion_ids, number, **_):
    return [[None, 1][n] if n < 2 else sum(ids) % 7 for ids, n in zip(completion_ids, number)]

def second(completion_ids, number, prompts, **_):
    with open(os.environ["SAMPLED"], "a") as file:
        print(json.dumps([number[0], completion_ids]), file=file)
    pairs = zip(completion_ids, number)
    return [None if ids[0] % 3 == 0 or n == 1 else len(ids) + ids[0] % 2 for ids, n in pairs]
"""
WEIGHTS = {
    "all weights": {"tune": "full", "learning_rate": 1e-3},
    "adapter": {"weights": "resident", "learning_rate": 1e-2},
    "streamed": {"weights": "streamed", "learning_rate": 1e-2, "micro_batch_tokens": 1},
}
# With beta1 at 0, AdamW's first moment is the gradient.
STEPS = {"beta1": 0, "grad_clip": 0, "val_fraction": 0, "save_interval": 1, "export": "none"}
STEPS |= {"batch_size": PROMPTS, "grad_accum": 1, "epochs": 2, "keep_checkpoints": 0}
STEPS |= {"generations": GENERATIONS, "max_new_tokens": TOKENS, "reward_weights": "1,0.5"}
ENDS = list(range(2, 300, 8))  # many, so that answers differ in length


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """With no ids beyond its tokenizer's, which we never sample and TRL's entropy would count."""
    size = len(chat_tokenizer())
    folder = save_chat_model(tmp_path_factory.mktemp("chat-model"), vocab_size=size)
    transformers.GenerationConfig(eos_token_id=ENDS).save_pretrained(folder)
    return folder


def loss_in_trl(model, sampler, reference, folder, rows, sampled, rewards, options):
    """TRL's loss and metrics for `model`, if `sampler` has given those answers."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer.utils import add_fused_lm_head

    chats = [
        {"prompt": turns(("user", row["question"])), "number": row["number"]}
        for row in rows
        for _ in range(GENERATIONS)
    ]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    sizes = {"num_generations": GENERATIONS, "max_completion_length": TOKENS}
    sizes |= {"per_device_train_batch_size": len(chats), "reward_weights": [1, 0.5]}
    trainer = GRPOTrainer(
        sampler,
        rewards,
        GRPOConfig(folder / "trl", **plain, **sizes, **options | {"beta": 0}),
        Dataset.from_list(chats),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    for other in (model, reference):  # as the trainer has done to the model that it was given
        whole = other.get_base_model() if hasattr(other, "peft_config") else other
        add_fused_lm_head(whole, temperature=trainer.temperature, outputs=("log_probs", "entropy"))
    trainer.beta, trainer.ref_model = options["beta"], reference
    trainer.eos_token_ids, trainer.current_gradient_accumulation_steps = ENDS, 1
    answers = [ids for row in rows for ids in sampled[row["number"]]]
    trainer._generate_single_turn = lambda *_, **__: (answers, None, None)
    sampler.train()
    loss = trainer._compute_loss(model.train(), trainer._generate_and_score_completions(chats))
    return loss, {name: values[-1] for name, values in trainer._metrics["train"].items()}


@pytest.fixture
def compare(grpo, chat_model, out, tmp_path, monkeypatch):
    """Trains on two batches, and holds the last step to TRL. Returns its line of metrics."""

    def call(settings, options=None, adapter=None):
        rows = [row | {"number": number} for number, row in enumerate(prompts(PROMPTS))]
        (code := tmp_path / "rewards.py").write_text(REWARDS)
        monkeypatch.setenv("SAMPLED", str(tmp_path / "sampled.jsonl"))
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        given = f"--reward={code}:first", f"--reward={code}:second"
        grpo(*given, reward=None, data=data, model=adapter or chat_model, **STEPS, **settings)
        ours, sampled = lines(out / "metrics.jsonl")[-1], dict(lines(tmp_path / "sampled.jsonl"))
        steps = ours["step"] - 1, ours["step"] // 2, ours["step"]
        before, at_sampling, after = (out / f"checkpoints/step-{step:08d}" for step in steps)

        model, weights = stock_model(before, chat_model)
        reference = stock_model(adapter or chat_model, chat_model)[0]
        reference = reference.merge_and_unload() if adapter else reference
        options = {"beta": settings.get("beta", 0), **(options or {})}
        options["loss_type"] = settings.get("loss", "dapo")
        rewards = [runpy.run_path(code)[name] for name in ("first", "second")]
        sampler = stock_model(at_sampling, chat_model)[0]
        with warnings.catch_warnings(action="ignore"):
            loss, metrics = loss_in_trl(
                model, sampler, reference, chat_model, rows, sampled, rewards, options
            )
        theirs = dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))
        state = load_file(after / "optimizer.safetensors")
        assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-2
        gradients = {name: state[f"{name}/exp_avg"] for name in theirs}
        torch.testing.assert_close(gradients, theirs, atol=1e-5, rtol=1e-4)
        assert 0 < ours["flat_groups"] < 1
        assert 0 < ours["cut_answers"] < 1
        return ours, metrics

    return call


def cases():
    quick = {("dapo", "adapter", 0), ("grpo", "all weights", 0.5), ("dr_grpo", "streamed", 0.5)}
    every = [
        (loss, weights, beta)
        for loss in ("dapo", "grpo", "dr_grpo")
        for weights in WEIGHTS
        for beta in (0, 0.5)
    ]
    return [case if case in quick else thorough(*case) for case in every]


@pytest.mark.parametrize(("loss", "weights", "beta"), cases())
def test_a_loss_its_gradients_and_its_metrics_are_trls(compare, loss, weights, beta):
    ours, theirs = compare({"loss": loss, "beta": beta, **WEIGHTS[weights]})
    names = {
        **{name: name for name in ("reward", "reward_std", "entropy", *(["kl"] if beta else []))},
        "reward/first": "rewards/first/mean",
        "reward/second": "rewards/second/mean",
        "completion_tokens": "completions/mean_length",
        "cut_answers": "completions/clipped_ratio",
    }
    for name, in_trl in names.items():
        assert ours[name] == pytest.approx(theirs[in_trl], abs=1e-4), name
    assert not beta or ours["kl"] > 1e-3


def test_later_steps_on_one_batch_are_clipped_as_in_trl(compare):
    shared = {"epsilon": 0.05, "epsilon_high": 0.1, "temperature": 0.7, "scale_rewards": "batch"}
    ours, theirs = compare(
        {"iterations": 2, "mask_truncated": True, "beta": 0.1, **shared, **WEIGHTS["all weights"]},
        {"num_iterations": 2, "mask_truncated_completions": True, **shared},
    )
    assert ours["clip_ratio"] == pytest.approx(theirs["clip_ratio/region_mean"])
    assert 0.05 < ours["clip_ratio"] < 0.95


@pytest.mark.thorough
def test_the_reference_of_an_adapter_that_is_trained_further_is_that_adapter(
    compare, chat_model, tmp_path
):
    saved_adapter(tmp_path / "adapter", chat_model)
    shared = {"scale_rewards": "none", "temperature": 1.5}
    compare({"beta": 0.5, "learning_rate": 1e-2, **shared}, shared, tmp_path / "adapter")
