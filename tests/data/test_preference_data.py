"""Pairs and labelled answers as people have them, seen through `trainer inspect` and `dpo`."""

import csv
import io

import pytest
from helpers import labelled, lines, manifest, marked, pairs, public, turns, write_jsonl
from tiny_models import published_templates

ASKED = turns(("user", "the cat"), ("assistant", "sat"), ("user", "a dog"))
GOOD, BAD = turns(("assistant", "ran")), turns(("assistant", "mat"))
TRANSCRIPT = "\n\nHuman: the cat\n\nAssistant: sat\n\nHuman: a dog\n\nAssistant:"
OPENING = (
    "<s><|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\nsat<|im_end|>\n"
    "<|im_start|>user\na dog<|im_end|>\n<|im_start|>assistant\n"
)
BOTH = [f"{OPENING}[ran<|im_end|>]", f"{OPENING}[mat<|im_end|>]"]


def sharegpt(chat):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[turn["role"]], "value": turn["content"]} for turn in chat]


SHAPES = {
    "turns": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "turns and texts": {"prompt": ASKED, "chosen": "ran", "rejected": "mat"},
    "end tokens": {"prompt": ASKED, "chosen": "ran<|im_end|>", "rejected": "mat<|endoftext|>"},
    "whole chats": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "ultrafeedback": {
        "prompt": "a dog",
        "chosen": ASKED + GOOD,
        "rejected": ASKED + BAD,
        "messages": ASKED + GOOD,
    },
    "transcripts": {"chosen": f"{TRANSCRIPT} ran", "rejected": f"{TRANSCRIPT} mat"},
    "trimmed transcripts": {"chosen": f"{TRANSCRIPT[2:]} ran", "rejected": f"{TRANSCRIPT[2:]} mat"},
    "a transcript as the prompt": {"prompt": TRANSCRIPT, "chosen": " ran", "rejected": " mat"},
    "transcripts everywhere": {
        "prompt": TRANSCRIPT,
        "chosen": f"{TRANSCRIPT} ran",
        "rejected": f"{TRANSCRIPT} mat",
    },
    "ms-swift": {"messages": ASKED + GOOD, "rejected_response": "mat"},
    "alpaca": {
        "instruction": "a dog",
        "input": "",
        "history": [["the cat", "sat"]],
        "output": "mat",
        "chosen": "ran",
        "rejected": "mat",
    },
    "sharegpt": {
        "conversations": sharegpt(ASKED),
        "chosen": sharegpt(GOOD)[0],
        "rejected": sharegpt(BAD)[0],
    },
    "openai": {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "an answer and a rejected one": {"question": ASKED, "answer": "ran", "rejected": "mat"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_two_rows(inspect, shape):
    facts = inspect([SHAPES[shape]])["preferences"]
    assert (marked(facts), facts["are_rejected"]) == (BOTH, [False, True])


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"q": ASKED, "good": "ran", "bad": "mat"}, ("good", "bad")),
        ({"q": ASKED, "good": GOOD, "bad": BAD}, ("2", "3")),
        ({"q": ASKED, "chosen": "mat", "rejected": "ran"}, ("rejected", "chosen")),
        ({"win": ASKED + GOOD, "lose": ASKED + BAD, "chosen": "x"}, ("win", "lose")),
    ],
)
def test_flags_name_other_fields(inspect, record, fields):
    facts = inspect([record], chosen_field=fields[0], rejected_field=fields[1])
    assert marked(facts["preferences"]) == BOTH


def test_a_table_gives_the_tokens_of_json(inspect):
    table = io.StringIO()
    csv.writer(table).writerows([["Prompt", "Chosen", "Rejected"], *map(dict.values, pairs(9))])
    in_table = inspect(table.getvalue().encode("utf-8-sig"), name="pairs.csv")
    assert in_table["preferences"]["sha256"] == inspect(pairs(9))["preferences"]["sha256"]


@pytest.mark.parametrize(
    ("good", "bad", "field"),
    [
        (
            {"prompt": TRANSCRIPT, "completion": " ran", "label": 1},
            {"completion": " mat", "label": -1},
            None,
        ),
        (
            {"prompt": ASKED, "answer": "ran", "label": "TRUE"},
            {"answer": "mat", "label": "FALSE"},
            None,
        ),
        (
            {"prompt": ASKED, "completion": "ran", "label": True},
            {"completion": "mat", "label": 0},
            None,
        ),
        (
            {"messages": ASKED + GOOD, "label": True},
            {"messages": ASKED + BAD, "label": False},
            None,
        ),
        ({"messages": ASKED + GOOD, "up": "yes"}, {"messages": ASKED + BAD, "up": "no"}, "up"),
    ],
)
def test_a_label_is_of_the_last_answer(inspect, good, bad, field):
    facts = inspect([good, good | bad], label_field=field)["preferences"]
    assert (facts["form"], marked(facts), facts["are_rejected"]) == (
        "labelled",
        BOTH,
        [False, True],
    )


def test_pairs_with_nothing_to_compare_are_dropped_and_counted(inspect):
    long = "the cat sat " * 40
    answers = [("a", "b"), ("a", "a"), ("a", "a<|im_end|>"), (f"{long}a", f"{long}b"), ("a", None)]
    rows = [
        {"chosen": turns(("user", "cat"), ("assistant", chosen))}
        | {"rejected": rejected and turns(("user", "cat"), ("assistant", rejected))}
        for chosen, rejected in answers
    ]
    rows += [{"chosen": ASKED + GOOD, "rejected": ASKED[2:] + BAD}]
    rows += [{side: turns(("user", long), ("assistant", side)) for side in ("chosen", "rejected")}]
    facts = inspect(rows, seq_len=48)["preferences"]
    dropped = {reason: count for reason, count in facts["dropped_for"].items() if count}
    assert dropped == {
        "equal": 2,
        "equal_once_cut": 1,
        "empty": 1,
        "other_prompt": 1,
        "no_answer": 1,
    }
    assert (facts["records"], facts["kept"]) == (7, 1)


@pytest.mark.parametrize(("longer", "warns"), [(30, True), (18, False)])
def test_a_chosen_answer_that_is_nearly_always_longer_is_named(inspect, longer, warns):
    rows = [
        row | {"chosen": "cat " * (9 if n < longer else 1), "rejected": "dog " * 4}
        for n, row in enumerate(pairs(32))
    ]
    facts = inspect(rows)
    assert facts["preferences"]["chosen_longer"] == longer
    assert any("is the longer" in warning for warning in facts["warnings"]) == warns


def test_a_pair_whose_prompts_the_template_makes_differ_is_dropped(inspect):
    reasoned = [GOOD[0] | {"reasoning_content": "the mat"}]
    rows = [
        {"prompt": "cat", "chosen": reasoned, "rejected": other}
        for other in (BAD, [reasoned[0] | BAD[0]])
    ]
    facts = inspect(rows, chat_template=published_templates()["qwen3_5_nothink"])["preferences"]
    assert (facts["kept"], facts["dropped_for"]["other_prompt"]) == (1, 1)


def test_a_mistyped_field_is_named(inspect, trainer, chat_model, tmp_path):
    assert "--rejected-field" in inspect(pairs(3), rejected_field="rejcted", status=2)
    words = "eval", chat_model, "--data", tmp_path / "rows.jsonl", "--label-field=up"
    assert "no field 'up'" in trainer(*words, status=2).err


def test_inspect_shows_both_sides(trainer, chat_model, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [SHAPES["turns"]])
    shown = trainer("inspect", path, "--model", chat_model).out
    assert shown.index("(chosen)") < shown.index("(rejected)") < shown.index("[[mat<|im_end|>]]")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("pairs-alpaca-rasbt", "pairs"),
        ("pairs-sharegpt", "pairs"),
        ("labelled-messages", "labelled"),
    ],
)
def test_public_files_are_read_as_they_are(inspect, name, form):
    facts = inspect(public(f"preferences/{name}.json"), seq_len=8192, max_examples=20)[
        "preferences"
    ]
    assert (facts["form"], facts["records"], facts["kept"]) == (form, 20, 20)


@pytest.mark.parametrize(
    ("rows", "loss", "advice"),
    [
        (labelled(5), "sigmoid", "Pass --loss kto"),
        ([{"question": "a", "answer": "b"}], "sigmoid", "--chosen-field and --rejected-field"),
        ([{"question": "a", "answer": "b"}], "kto", "--label-field"),
        ([*labelled(2), labelled(1)[0] | {"label": 3}], "kto", "line 3: its label 'label' is '3'"),
        ([{"prompt": "a", "chosen": "b", "rejected": "b"}], "sigmoid", "with equal answers"),
    ],
)
def test_data_of_the_wrong_kind_is_refused(dpo, out, tmp_path, rows, loss, advice):
    assert advice in dpo(data=write_jsonl(tmp_path / "rows.jsonl", rows), loss=loss, status=2).err
    assert not out.exists()


@pytest.mark.parametrize("rows", [pairs(5), labelled(5), [SHAPES["alpaca"] | {"output": "own"}]])
def test_supervised_pipelines_point_to_dpo(tune, tmp_path, rows):
    assert "`trainer dpo" in tune(data=write_jsonl(tmp_path / "rows.jsonl", rows), max_steps=1).err


def test_kto_mixes_pairs_and_labels_and_holds_out_whole_prompts(dpo, out, tmp_path):
    own = [{"q": row["prompt"], "a": row["completion"], "up": row["label"]} for row in labelled(10)]
    first, second = (
        write_jsonl(tmp_path / "a.jsonl", pairs(10)),
        write_jsonl(tmp_path / "b.jsonl", own),
    )
    data = f"[{first}, {{path: {second}, label_field: up}}]"
    dpo(data=data, loss="kto", val_fraction=0.2, data_weights="1,3", max_steps=3)
    # Each of the two prompts that are held out has a pair and a labelled answer.
    assert manifest(out)["summary"]["data"].startswith("24 to train and 6 to validate")
    assert {"val_loss/a", "val_loss/b"} <= lines(out / "metrics.jsonl")[-1].keys()
