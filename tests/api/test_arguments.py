"""Keywords, tables and functions as a command's flags and files."""

import functools
import importlib
import json
import math
import os.path
import re
import sys
import textwrap
from datetime import timedelta
from pathlib import Path
from random import random

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import lines, questions, turns
from hypothesis import given
from hypothesis import strategies as st

from trainer import InputError
from trainer.api.arguments import Arguments
from trainer.api.functions import function_spec
from trainer.models.custom.named_code import NamedCode
from trainer.pipelines.registry import PIPELINES
from trainer.settings.layers import resolve


def settings_of(**keywords):
    schema = PIPELINES["lora"].settings
    pairs = (word[2:].split("=", 1) for word in Arguments(["lora"], schema, keywords).words[1:])
    return resolve("lora", schema, {name.replace("-", "_"): text for name, text in pairs}).settings


def test_values_keep_their_meaning():
    own = settings_of(
        learning_rate=np.float64(1e-4),
        compile=np.False_,
        max_time=timedelta(hours=1),
        add_tokens=["a,b", "[c]"],
        target_modules={"v_proj", "q_proj"},
        metric=["exact", "regex:a,b"],
        data=[Path("a b.csv"), {"path": "c.csv", "weight": 3}],
        seed=None,
    )
    assert (own.learning_rate, own.compile, own.max_time, own.seed) == (1e-4, False, 3600, 1337)
    assert (own.add_tokens, own.target_modules) == (["a,b", "[c]"], "q_proj,v_proj")
    assert own.metric == ["exact", "regex:a,b"]
    assert own.data == ["a b.csv", {"path": "c.csv", "weight": "3"}]


ROWS = [
    {"messages": turns(("user", "é\n\U0001f600"), ("assistant", "b")), "n": 2**60, "note": None},
    {"messages": turns(("user", "c"), ("assistant", "d")), "n": 1, "note": "x"},
]


@pytest.mark.parametrize(
    "table",
    [
        tuple(ROWS),
        pd.DataFrame(ROWS, index=[7, 3]),
        datasets.Dataset.from_list(ROWS).with_format("numpy"),
        datasets.Dataset.from_list(ROWS).to_pandas(),
        datasets.Dataset.from_list(ROWS).data.table,
    ],
    ids=lambda table: type(table).__name__,
)
def test_each_kind_of_table_is_the_same_file(table):
    assert settings_of(data=table).data == settings_of(data=ROWS).data
    assert lines(Path(settings_of(data=table).data)) == ROWS


def test_splits_and_mixes_of_tables():
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS)}
    folder = Path(settings_of(data=datasets.DatasetDict(splits)).data)
    assert sorted(path.name for path in folder.iterdir()) == ["test.jsonl", "train.jsonl"]
    first, second = settings_of(data=[ROWS, {"path": questions(3), "weight": 2}]).data
    assert (lines(Path(first)), lines(Path(second["path"]))) == (ROWS, questions(3))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ([], "has no rows"),
        ({"question": ["a"], "answer": ["b"]}, "which are no splits"),
        ((row for row in ROWS), "has no length"),
        ([ROWS[0], "text"], "row 2, is a str"),
        ([{"image": b"\x89"}], "row 1: a bytes is no text"),
    ],
)
def test_what_is_no_table_is_refused(table, cause):
    with pytest.raises(InputError, match=cause):
        settings_of(data=table)


def passed(function):
    """The function as the run's process gets it."""
    return NamedCode(function_spec(function, "metric"), "--metric")


NUMBER = re.compile(r"\d+", re.ASCII)


def test_a_function_takes_along_what_it_uses():
    def doubling(function):
        @functools.wraps(function)
        def wrapper(*args, **options):
            return 2 * function(*args, **options)

        return wrapper

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    @doubling
    def score(text: Path, scale=math.pi, *, stem=os.path.basename) -> float:
        found = [factorial(int(digits)) for digits in NUMBER.findall(stem(text))]
        return sum(found) * scale + len(textwrap.dedent("""
            x""")) + len(json.dumps(questions(1)))  # fmt: skip

    for function in (score, functools.partial(score, scale=2)):
        assert passed(function).function("a9/b3-4") == function("a9/b3-4")
        assert passed(function).spec.endswith(":score")


def test_lambdas_on_one_line_are_told_apart():
    both = [lambda x: x + 1, lambda x: [(lambda y: y * x)(3)], (lambda z: lambda x: x - z)(5)]
    assert [passed(function).function(2) for function in both] == [3, [6], -3]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_the_hash_follows_the_values_that_a_function_uses(first, second):
    one, again, other = (passed((lambda v: lambda: v)(value)) for value in (first, first, second))
    assert (repr(one.function()), one.sha256) == (repr(first), again.sha256)
    assert (one.sha256 == other.sha256) == (repr(first) == repr(second))


def test_a_function_that_can_be_imported_is_named_where_it_is():
    assert function_spec(questions, "metric") == f"{questions.__code__.co_filename}:questions"
    assert function_spec(json.dumps, "metric") == "json:dumps"


def test_what_cannot_be_passed_is_named():
    frame = pd.DataFrame()

    def counts():
        global CALLS  # noqa: PLW0603
        CALLS = 1

    for function, cause in [
        (lambda: frame, "metric uses frame, which is a DataFrame"),
        (counts, "sets the outer variable CALLS"),
        (eval("lambda: 1"), "source of <lambda> cannot be found"),
    ]:
        with pytest.raises(InputError, match=cause):
            passed(function)


def test_functions_that_share_a_container_still_share_it():
    seen, half = {}, np.float64(0.5)

    def note(text):
        seen[text] = half + 0 * random()

    def score(text):
        note(text)
        return seen.get(text)

    assert passed(score).function("a") == 0.5


def test_what_another_import_or_reading_would_change_is_refused(tmp_path, monkeypatch):
    source = (
        "LIMIT = 1\ndef limit():\n    return LIMIT\ndef make():\n    return lambda: 1 + LIMIT\n"
    )
    (file := tmp_path / "own_limits.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_limits")
    monkeypatch.setitem(sys.modules, "own_limits", module)
    module.LIMIT = 7
    for function in (module.limit, lambda: module.LIMIT):
        with pytest.raises(InputError, match=r"own_limits\.LIMIT is not what"):
            passed(function)
    assert passed(module.make()).function() == 8
    file.write_text(source.replace("1 + LIMIT", "1 - LIMIT") + "\n")
    with pytest.raises(InputError, match="has changed since"):
        passed(module.make())


def test_an_error_in_a_function_quotes_its_line():
    arguments = Arguments(["lora"], PIPELINES["lora"].settings, {"metric": lambda: 1 / 0})
    code = NamedCode(json.loads(arguments.words[1].partition("=")[2])[0], "--metric")
    with pytest.raises(InputError) as caught, code.running("It", InputError):
        code.function()
    said = arguments.in_callers_words(str(caught.value))
    assert said.startswith("metric: It failed at `_function = lambda: 1 / 0`")


def test_the_keywords_of_trls_trainers_work_or_say_what_to_give():
    own = settings_of(train_dataset=ROWS, eval_dataset=questions(2))
    assert (lines(Path(own.data)), lines(Path(own.val_data))) == (ROWS, questions(2))
    with pytest.raises(InputError, match="Give on_step"):
        settings_of(callbacks=[object()])
