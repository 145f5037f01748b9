"""Batched generation, against transformers' `generate` on one prompt at a time."""

import random
from collections import Counter

import pytest
import torch
from tiny_models import saved_model, tiny_model

from trainer.generation.batched import BatchGenerator, Prompt
from trainer.generation.sampling import Sampling
from trainer.models.lookup import find_model
from trainer.models.streaming.frozen import matrices_of, open_frozen

ENDS = list(range(2, 320, 16))  # many, so that rows end at different steps
GREEDY = Sampling(9, seed=0, temperature=0)


def prompts(count, shared=4):
    chance = random.Random(0)
    start = chance.choices(range(320), k=shared)
    return [
        Prompt(start + chance.choices(range(320), k=chance.randint(1, 12)), seed)
        for seed in range(count)
    ]


def completed(model, asked, sampling=GREEDY, spare=1 << 30, vocab_size=320):
    model.generation_config.eos_token_id, counts = ENDS, []
    done = BatchGenerator(model, sampling, vocab_size, None, spare).generate(asked, counts.append)
    assert sum(counts) == len(asked)
    return [(own.ids, own.has_ended) for own in done]


def expected(model, prompt):
    ids = torch.tensor([prompt.ids])
    options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": ENDS}
    new = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
    has_ended = new[-1].item() in ENDS
    return new.tolist()[: -1 if has_ended else None], has_ended


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6}),
        ("mixtral", {"sliding_window": None}),
        ("bloom", {}),
        ("mamba", {}),
        ("rembert", {}),
    ],
)
def test_greedy_answers_are_those_of_transformers(family, changes, monkeypatch):
    monkeypatch.setattr("trainer.generation.rows.PROMPT_TOKENS_AT_ONCE", 40)
    model, asked, rows = tiny_model(family, **changes).eval(), prompts(8), set()
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.add(len(ids[0])))
    assert completed(model, asked) == [expected(model, prompt) for prompt in asked]
    assert (8 in rows) == (family not in ("bloom", "mamba", "rembert"))


def test_a_shared_prefix_is_read_once_and_no_row_is_computed_after_its_end():
    model, asked, shapes = tiny_model(), prompts(16, shared=30), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    done = completed(model, asked)
    del shapes[:4]  # of the trial
    assert {has_ended for _, has_ended in done} == {True, False}
    assert shapes[:2] == [(1, 30), (16, max(len(prompt.ids) for prompt in asked) - 30)]
    assert sum(rows for rows, _ in shapes[2:]) == sum(len(ids) - (not end) for ids, end in done)


def test_a_streamed_batch_shares_each_read_of_the_model(tmp_path):
    whole, asked, reads = saved_model(tmp_path, "llama"), prompts(8), Counter()
    model = open_frozen(find_model(str(tmp_path)), "streamed", torch.float32, "cpu")
    for spare in (0, 1 << 30):
        for matrix in matrices_of(model):
            matrix.before_tile = lambda spare=spare: reads.update([spare])
        assert completed(model, asked, spare=spare) == completed(whole, asked)
    assert reads[0] > 3 * reads[1 << 30]


def test_a_sample_follows_from_its_own_seed_whatever_its_neighbours():
    model, asked, sampling = tiny_model(), prompts(8), Sampling(9, seed=0, top_p=0.9)
    together = completed(model, asked, sampling)
    assert completed(model, asked, sampling, spare=0) == together
    assert completed(model, asked[::-2], sampling) == together[::-2]
    assert completed(model, [Prompt(asked[0].ids, 99)], sampling) != together[:1]


def test_samples_follow_the_models_distribution_over_the_known_tokens():
    model, count = tiny_model(initializer_range=0.3).eval(), 2000
    sampling = Sampling(1, seed=0, temperature=0.7, top_k=0)
    asked = [Prompt([5, 6], seed) for seed in range(count)]
    drawn = [ids[0] if ids else 2 for ids, _ in completed(model, asked, sampling, vocab_size=8)]
    wanted = (model(torch.tensor([[5, 6]])).logits[0, -1, :8] / 0.7).softmax(-1)
    shares = torch.bincount(torch.tensor(drawn), minlength=8) / count
    torch.testing.assert_close(shares, wanted, atol=0.03, rtol=0)


def test_no_row_goes_beyond_the_context():
    model = tiny_model("gpt2", max_position_embeddings=8)
    done = completed(model, [Prompt([7] * length) for length in (9, 8, 6, 1)], vocab_size=2)
    assert [(len(ids), has_ended) for ids, has_ended in done] == [(n, False) for n in (0, 1, 3, 8)]
