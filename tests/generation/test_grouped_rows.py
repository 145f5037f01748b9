"""Sampling several answers to each prompt, against the model's own forward pass."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import thorough
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny_model
from transformers import TopPLogitsWarper

from trainer.generation.batched import BatchGenerator, FixedBatches, Prompt
from trainer.generation.choosing import choose
from trainer.generation.sampling import Sampling
from trainer.models.kernels.fused import fused
from trainer.models.layers import layers_of
from trainer.objectives.loss import ModelLoss

ENDS = list(range(2, 320, 8))


def as_in_training(model):
    ModelLoss(model, torch.float32, 64)
    for layer in layers_of(model):
        layer.forward = fused(layer, is_checkpointed=False)
    return model.eval()


def groups(count, size):
    chance = random.Random(0)
    start = chance.choices(range(320), k=5)
    distinct = [start + chance.choices(range(320), k=chance.randint(1, 12)) for _ in range(count)]
    return [Prompt(distinct[seed // size], seed) for seed in range(count * size)]


def completed(model, asked, sampling, rows=64, vocab_size=320):
    generator = BatchGenerator(model, sampling, vocab_size, None, FixedBatches(rows, 64))
    return generator.generate(asked, lambda _: None)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 6}),  # which needs the cache of transformers
        thorough("qwen3", {}),
        thorough("mixtral", {"sliding_window": None}),
    ],
)
def test_each_token_is_where_its_draw_falls_in_the_models_own_distribution(
    family, changes, monkeypatch
):
    monkeypatch.setattr("trainer.generation.grouped_rows.PROMPT_TOKENS_AT_ONCE", 40)
    plain, model = (tiny_model(family, **changes).eval() for _ in range(2))
    model.generation_config.eos_token_id, asked = ENDS, groups(5, 3)
    done = completed(as_in_training(model), asked, Sampling(9, 0, 0.8, top_k=0))
    assert len({len(own.ids) for own in done}) > 3
    for prompt, own in zip(asked, done, strict=True):
        with torch.no_grad():
            logits = plain(torch.tensor([prompt.ids + own.ids])).logits[0, len(prompt.ids) - 1 :]
        log_probs = (logits[: len(own.with_end)] / 0.8).double().log_softmax(-1)
        draws = np.random.default_rng(prompt.seed).random(len(own.with_end))
        found = torch.searchsorted(log_probs.exp().cumsum(-1), torch.tensor(draws)[:, None])
        assert found.flatten().tolist() == own.with_end
        assert own.entropy == pytest.approx(-(log_probs.exp() * log_probs).sum().item(), abs=1e-3)


def test_whole_answers_are_as_frequent_as_the_model_makes_them_likely():
    plain, model, count = tiny_model().eval(), as_in_training(tiny_model()), 4000
    model.generation_config.eos_token_id = None
    asked = [Prompt([7, 8, 9], seed) for seed in range(count)]
    done = completed(model, asked, Sampling(2, 0, 1.0, top_k=0), rows=1000, vocab_size=4)
    seen = Counter(tuple(own.ids) for own in done)

    def probability(first, second):
        with torch.no_grad():
            probs = plain(torch.tensor([[7, 8, 9, first]])).logits[0, -2:, :4].softmax(-1)
        return (probs[0, first] * probs[1, second]).item()

    expected = {pair: count * probability(*pair) for pair in itertools.product(range(4), repeat=2)}
    chi_squared = sum((seen[pair] - mean) ** 2 / mean for pair, mean in expected.items())
    assert chi_squared < 37.7  # exceeded once in a thousand times, with 15 degrees of freedom
    assert max(expected.values()) > 2 * min(expected.values())


def test_a_prompt_is_read_once_and_no_row_after_its_end():
    model, asked, tokens = as_in_training(tiny_model()), groups(4, 8), []
    model.generation_config.eos_token_id = ENDS
    generator = BatchGenerator(model, Sampling(9, 0, 1.0, 0), 320, None, FixedBatches(32, 64))
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    done = generator.generate(asked, lambda _: None)
    assert tokens[0] == 5 + sum(len(prompt.ids) - 5 for prompt in asked[::8])
    assert sum(tokens[1:]) == sum(len(own.with_end) - 1 for own in done)


@given(
    st.dictionaries(st.integers(0, 599), st.floats(-8, 8), min_size=1, max_size=6),
    st.sampled_from([0.0, 0.3, 0.9, 1 - 2**-53]),
)
def test_a_token_with_no_probability_is_never_chosen(allowed, draw):
    logits = torch.full((1, 600), -torch.inf)
    logits[0, [*allowed]] = torch.tensor([*allowed.values()])
    (token,), (entropy,) = choose(logits, Sampling(1, 0, 1.0, top_k=0), [draw])
    assert token.item() in allowed
    assert 0 <= entropy < 1.8


@pytest.mark.parametrize("sharpness", [0.1, 5])
def test_top_p_keeps_the_tokens_that_transformers_keeps(sharpness):
    logits = sharpness * torch.randn(50, 700, generator=torch.Generator().manual_seed(0))
    draws = torch.linspace(0.001, 0.999, 50).double()
    bounds = TopPLogitsWarper(0.8)(None, logits).double().softmax(-1).cumsum(-1)
    chosen, _ = choose(logits, Sampling(1, 0, 1.0, top_k=0, top_p=0.8), draws.tolist())
    assert torch.equal(chosen, torch.searchsorted(bounds, draws[:, None])[:, 0])
