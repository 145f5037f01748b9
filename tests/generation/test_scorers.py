import random
import statistics

import pytest
from tiny_models import tiny_model

from trainer.data.records.question import Question
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.generation.answer import Answer, Completion
from trainer.generation.answering import Answerer
from trainer.generation.batched import Prompt
from trainer.generation.intervals import Mean
from trainer.generation.sampling import Sampling
from trainer.generation.scorers import scorers_of
from trainer.models.lookup import find_model


@pytest.mark.parametrize(
    ("metric", "prediction", "reference", "score"),
    [
        ("exact", " yes\n", "yes ", 1),
        ("exact", "Yes", "yes", 0),
        ("exact", "yes", None, None),
        ("contains", "It is Paris.", "Paris", 1),
        ("contains", "Paris", "It is Paris.", 0),
        ("f1", "The cat, the hat", "the CAT sat", 4 / 7),
        ("f1", "", "cat", 0),
        ("number", "3 and 4 make 1,200.50.", "So 2 more.\n#### 1200.5", 1),
        ("number", r"\boxed{-\frac{1}{2}}, as in step 3", "-0.5", 1),
        ("number", r"\boxed{\$1{,}000} in 2 days", "#### 1,000", 1),
        ("number", "#### 7 apples for 2", "7", 1),
        ("number", "pages 3-5", "5", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "-$5", "5", 0),
        ("number", "1/0", "0", 0),
        ("number", "9" * 5000, "9", 0),
        ("number", "none", "4", 0),
        ("number", "4", "four", None),
        ("json", '```json\n{"b": [1.0], "a": "\\u00e9"}\n```', '{"a":"é","b":[1]}', 1),
        ("json", '{"a": 1}', '{"a": true}', 0),
        ("json", "[" * 9999, "null", 0),
        ("json", "{}", "{", None),
        (r"regex:^\d{1,2}$", " 12\n", None, 1),
        (r"regex:^\d{1,2}$", "123", "123", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_metrics(metric, prediction, reference, score):
    question = Question("", [], [], reference, {})
    answer = Answer(question, Completion(), prediction, "", prediction, reference)
    assert scorers_of([metric])[0].score([answer]) == [pytest.approx(score)]


def estimate(values, **kind):
    mean = Mean(**kind)
    for value in values:
        mean.add(value)
    return [mean.estimate()[key] for key in ("value", "low", "high")]


def test_intervals_have_their_textbook_values():
    assert estimate([1] * 8 + [0] * 2) == pytest.approx([0.8, 0.4902, 0.9433], abs=1e-4)
    assert estimate([1] * 40) == pytest.approx([1, 0.9124, 1], abs=1e-4)
    values = [0.1, 0.5, 0.2, 0.9, 0.3]
    reach = 2.776 * statistics.stdev(values) / 5**0.5
    assert estimate(values) == pytest.approx([0.4, 0.4 - reach, 0.4 + reach], abs=1e-3)
    assert (estimate([0.5]), estimate([])) == ([0.5, None, None], [None] * 3)


@pytest.mark.parametrize(
    ("values", "weights", "is_difference"),
    [((0, 1), (1, 9), False), ((-1, 0, 1), (1, 15, 4), True), ((0.2, 0.5, 1), (1, 1, 1), False)],
)
def test_intervals_hold_the_true_mean_95_times_in_100(values, weights, is_difference):
    chance, true = random.Random(0), statistics.fmean(values, weights)
    found = [
        estimate(chance.choices(values, weights, k=40), is_difference=is_difference)
        for _ in range(1000)
    ]
    assert 930 <= sum(low <= true <= high for _, low, high in found) <= 980


@pytest.mark.parametrize(
    ("prompt", "written", "reply", "has_format"),
    [
        ("", "<think>1</think> 2", "2", True),
        ("<think>\n", "1</think>2", "2", True),
        ("", "1</think>2", "2", False),
        ("", "<think></think>2", "2", False),
        ("", "<think>1</think>", "", False),
        ("", "<think>1<think>1</think>2", "2", False),
        ("", "<think>it is 2", "", False),
        ("<think>", "it is 2", "", False),
        ("", "2", "2", False),
    ],
)
def test_a_reward_sees_the_reply_after_finished_reasoning(
    chat_model, prompt, written, reply, has_format
):
    tokenizer = Tokenizer.of_model(find_model(str(chat_model)))
    answerer = Answerer(tiny_model(), tokenizer, Sampling(9, 0), 0, for_rewards=True)
    before, ids = (tokenizer.encode(text).tolist() for text in (f"Hi{prompt}", written))
    answer = answerer._read(Question("", [], [], "2", {}), Prompt(before), Completion(ids, 2, 40))
    specs = ["think_format", "number", "regex:^<think>", "length_penalty"]
    assert answer.reply == reply
    assert [scorer.score([answer])[0] for scorer in scorers_of(specs)] == [
        has_format,
        bool(reply),
        (prompt + written).startswith("<think>"),
        -len(ids) / 40,
    ]
