"""What is trained of a record: its shape, marks and labels, templates and system prompt."""

import csv
import datetime
import io
import json
import random
import re
import shlex
from collections import Counter

import numpy as np
import pytest
from helpers import marked, public, turns, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import published_templates

from trainer.data.readers.fields import Fields, as_text
from trainer.data.readers.sources import Source
from trainer.data.records import tokenising
from trainer.data.records.cells import structure
from trainer.data.records.examples import ID_BITS, TRAINED
from trainer.data.records.preferences import read_pair
from trainer.data.records.reader import Findings, RecordReader
from trainer.data.records.shapes import find_shape
from trainer.data.records.supervised import read_before_answer
from trainer.data.records.tokenising import read_examples
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.errors import InputError
from trainer.progress import Display
from trainer.settings.layers import resolve
from trainer.settings.records import InspectSettings


def settings_of(**flags):
    return resolve("inspect", InspectSettings, {k: str(v) for k, v in flags.items()}).settings


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return Tokenizer.beside(chat_model)


@pytest.fixture
def read(tokenizer, tmp_path):
    """The examples of a list of records, or of the text of a CSV file."""

    def call(content, **flags):
        if isinstance(content, str):
            (path := tmp_path / "rows.csv").write_text(content)
        else:
            path = write_jsonl(tmp_path / "rows.jsonl", content)
        reader = RecordReader(str(path), settings_of(**flags), Display())
        return read_examples(reader, tokenizer, 4096, tmp_path / "cache")

    return call


@pytest.fixture
def shown(tokenizer):
    """Each example in short, such as `user:Q|assistant:[A]`, with trained answers in brackets."""

    def turn(tokens):
        text = tokenizer.backend.decode((tokens & ID_BITS).tolist(), skip_special_tokens=True)
        role, _, content = text.lstrip("\n").partition("\n")
        return f"{role}:[{content}]" if (tokens & TRAINED).any() else f"{role}:{content}"

    def call(examples):
        rows = [row for index in range(len(examples)) for row in examples.rows(index)]
        ends = [np.flatnonzero(row & ID_BITS == tokenizer.end_id)[:-1] + 1 for row in rows]
        return ["|".join(map(turn, np.split(*pair))) for pair in zip(rows, ends, strict=True)]

    return call


def warnings_of(examples):
    return "\n".join(examples.report.warnings)


def chat(*texts):
    """Turns of the user and the assistant, in turn."""
    return turns(*((("user", "assistant")[n % 2], text) for n, text in enumerate(texts)))


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[turn["role"]], "value": turn["content"]} for turn in messages]


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


QA, QCA = "user:Q|assistant:[A]", "user:Q\n\nC|assistant:[A]"
BOTH, LAST = (
    "user:P|assistant:[H]|user:Q|assistant:[A]",
    "user:P|assistant:H|user:Q|assistant:[A]",
)
CHOSEN = {"response_field": "chosen"}
ASKED, GOOD, BAD = chat("P", "H", "Q"), chat("P", "H", "Q", "A"), chat("P", "H", "Q", "WRONG")

PAIRS = {
    "text": ({"prompt": "Q", "chosen": "A", "rejected": "WRONG"}, QA),
    "orca": ({"system": "", "question": "Q", "chosen": "A", "rejected": "WRONG"}, QA),
    "alpaca": ({"instruction": "Q", "input": "C", "chosen": "A", "rejected": "WRONG"}, QCA),
    "history": ({"query": "Q", "history": [["P", "H"]], "chosen": "A", "rejected": "WRONG"}, LAST),
    "sharegpt": (
        {
            "conversations": sharegpt(ASKED),
            "chosen": sharegpt(GOOD)[-1],
            "rejected": sharegpt(BAD)[-1],
        },
        LAST,
    ),
    "chat and text": ({"messages": ASKED, "chosen": "A", "rejected": "WRONG"}, LAST),
    "other key": ({"context": ASKED, "chosen": "A", "rejected": "WRONG"}, LAST),
    "explicit": ({"prompt": ASKED, "chosen": GOOD[-1:], "rejected": BAD[-1:]}, LAST),
    "implicit": ({"chosen": GOOD, "rejected": BAD}, LAST),
    "repeats the chat": ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, LAST),
    "repeats the last prompt": ({"prompt": "Q ", "chosen": GOOD, "rejected": BAD}, LAST),
    "repeats the first prompt": ({"prompt": "P", "chosen": GOOD, "rejected": BAD}, LAST),
    "another prompt": ({"prompt": "Other", "chosen": GOOD, "rejected": BAD}, LAST),
    "parts early": ({"chosen": GOOD, "rejected": chat("P", "WRONG", "Q", "WRONG")}, BOTH),
    "a tie": ({"chosen": GOOD, "rejected": GOOD}, LAST),
    "ultrafeedback": (
        {"prompt": "Q", "chosen": GOOD[2:], "rejected": BAD[2:], "messages": GOOD[2:]},
        QA,
    ),
    "own is chosen": ({"instruction": "Q", "output": "A", "chosen": "A", "rejected": "WRONG"}, QA),
    "own is rejected": (
        {"instruction": "Q", "output": "WRONG", "chosen": "A", "rejected": "WRONG"},
        QA,
    ),
    "chat is rejected": ({"messages": BAD, "chosen": "A", "rejected": "WRONG"}, LAST),
    "hh-rlhf": (
        {
            name: f"\n\nHuman: P\n\nAssistant: H\n\nHuman: Q\n\nAssistant: {text}"
            for name, text in (("chosen", "A"), ("rejected", "WRONG"))
        },
        LAST,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_preference_pair_trains_its_chosen_answer_and_says_so(read, shown, name):
    record, expected = PAIRS[name]
    cells = [value if isinstance(value, str) else repr(value) for value in record.values()]
    for examples in (read([record]), read([record], **CHOSEN), read(table(record, cells))):
        assert shown(examples) == [expected]
        assert "the chosen answer is trained" in warnings_of(examples)
        assert examples.report.preference_pairs == 1


def test_both_answers_of_a_pair_are_read_with_the_same_prompt():
    fields = Fields(PAIRS["sharegpt"][0])
    prompt = read_before_answer(fields, find_shape(fields, settings_of()))
    pair = read_pair(fields, "chosen", prompt)
    assert (pair.chosen.messages, pair.rejected.messages) == (GOOD, BAD)
    assert pair.chosen.answers() == pair.rejected.answers() == [3]


def test_an_answer_beside_a_pair_is_trained_and_the_advice_trains_the_chosen(read, shown):
    record = {"instruction": "Q", "input": "C", "output": "Own", "chosen": "A"}
    assert shown(read([record])) == [QCA.replace("[A]", "[Own]")]
    assert "--response-field chosen" in warnings_of(read([record]))
    assert shown(read([record], **CHOSEN)) == [QCA]
    asked_for = read([PAIRS["own is rejected"][0]], response_field="output")
    assert ("[WRONG]" in shown(asked_for)[0], "rejected" in warnings_of(asked_for)) == (True, True)


SHAPES = {
    "context": ({"context": "C", "question": "Q", "answer": "A"}, QCA),
    "input": ({"query": "Q", "input": "C", "response": "A"}, QCA),
    "passages": (
        {"question": "Q", "context": ["C", "D"], "answer": "A"},
        "user:Q\n\nC\n\nD|assistant:[A]",
    ),
    "context that the prompt has": ({"prompt": "Q\n\nC", "context": "C", "completion": "A"}, QCA),
    "context inside a word": (
        {"prompt": "QC", "context": "C", "completion": "A"},
        "user:QC\n\nC|assistant:[A]",
    ),
    "context after turns": ({"prompt": chat("Q"), "context": "C", "completion": "A"}, QCA),
    "context of turns": ({"context": chat("P", "H"), "prompt": "Q", "response": "A"}, LAST),
    "context up to the prompt": ({"context": ASKED, "prompt": "Q", "response": "A"}, LAST),
    "history that the prompt has": ({"history": ASKED[:2], "prompt": ASKED, "response": "A"}, LAST),
    "history of turns": ({"question": "Q", "answer": "A", "chat_history": chat("P", "H")}, BOTH),
    "a chat and its answer": ({"messages": ASKED, "response": "A"}, LAST),
    "a completion that repeats its prompt": ({"prompt": "Q", "completion": chat("Q", "A")}, QA),
    "openai's pair": (
        {
            "input": {"messages": ASKED, "tools": []},
            "preferred_output": GOOD[-1:],
            "non_preferred_output": BAD[-1:],
        },
        LAST,
    ),
    "swift's pair": ({"messages": chat("Q", "A"), "rejected_response": "WRONG"}, QA),
    "parts as an answer": ({"prompt": "Q", "response": [{"type": "text", "text": "A"}]}, QA),
    "problem and solution": ({"problem": "Q", "solution": "A"}, QA),
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_part_of_a_prompt_is_in_it_once(read, shown, name):
    record, expected = SHAPES[name]
    assert shown(read([record])) == [expected]


@pytest.mark.parametrize(
    "value",
    [
        {"port": "Brést", "n": [1, 2.5, None]},
        {},
        ["a", "b"],
        [{"type": "PER", "text": "Ann"}],
        [{"role": "pilot", "content": "x"}],
    ],
)
def test_an_answer_that_is_an_object_or_a_list_is_trained_as_json(read, shown, value):
    examples = read([{"instruction": "Q", "output": value}])
    assert shown(examples) == [f"user:Q|assistant:[{json.dumps(value, ensure_ascii=False)}]"]
    assert "trained as JSON" in warnings_of(examples)


def test_a_string_is_turns_only_in_a_table(read, shown):
    text = json.dumps([answer("A")])
    typed = [f"user:Q|assistant:[{text}]"]
    assert shown(read([{"prompt": "Q", "completion": text}])) == typed
    saved = table(("prompt", "completion"), ("Q", text))
    assert shown(read(saved)) == [QA]
    assert shown(read(saved, response_template="{completion}")) == typed
    for text in ('[{"role": "admin", "id": 1}]', '{"a": {"role": "user"}} and so on', "[1, 2]"):
        saved = table(("prompt", "completion"), ("Q", text))
        assert shown(read(saved)) == [f"user:Q|assistant:[{text}]"]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "reasoning", "text": "Hmm"},
        {"type": "thinking", "thinking": "Hmm"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]},
        {"text": "Hmm", "thought": True},
    ],
)
def test_a_reasoning_part_is_read_as_reasoning_content(read, part):
    parts, field = (
        read([{"messages": [*chat("Q"), turn]}])
        for turn in (
            answer([part, {"type": "text", "text": "A"}]),
            answer("A", reasoning_content="Hmm"),
        )
    )
    assert (parts.keys.tolist(), parts.report.sha256) == (field.keys.tolist(), field.report.sha256)


@pytest.mark.parametrize(
    "header", ["Questions,Answers", "Q,A", "user,assistant", "Human,AI", "id,q,a", "Inputs;Targets"]
)
def test_usual_headers_need_no_flags(read, shown, header):
    row = "7,Q,A" if header.startswith("id") else "Q;A" if ";" in header else "Q,A"
    examples = read(f"{header}\n{row.replace('Q', 'Why')}\n")
    assert (shown(examples), examples.report.warnings) == (["user:Why|assistant:[A]"], [])


def test_a_record_of_q_and_a_is_no_header(read):
    saved = "Frage,Antwort\nWer?,Ich\nQ,A\nuser,assistant\n"
    assert len(read(saved, prompt_field=1, response_field=2, header="yes")) == 3


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Q", "answers": {"text": ["A"], "answer_start": [0]}},
        {"question": "Q", "A": "this", "B": "that"},
        {"problem": "Q", "solution": "long", "answer": "short"},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    ],
)
def test_an_answer_that_could_be_several_is_not_guessed(read, record):
    with pytest.raises(InputError, match="cannot tell the prompt and the answer"):
        read([record])


@pytest.mark.parametrize("names", [("chat", "draft"), ("messages", "conversations")])
def test_of_two_chats_the_advice_picks_one(read, shown, names):
    record = dict(zip(names, (GOOD, BAD), strict=True))
    with pytest.raises(InputError, match="Name the chat with --response-field"):
        read([record])
    assert shown(read([record], response_field=names[0])) == [BOTH]


@pytest.mark.parametrize("label", ["label", "category", "Topic name"])
def test_beside_a_label_a_warning_gives_the_flags_that_train_it(inspect, label):
    records = [{"id": 1, "text": "Q", label: "A"}]
    facts = inspect(records)
    assert marked(facts) == ["<s>[Q<|im_end|>]"]
    flags = shlex.split(facts["warnings"][0].partition(" pass ")[2])
    assert (
        inspect(records, *flags)["sha256"] == inspect([{"prompt": "Q", "response": "A"}])["sha256"]
    )


def test_a_document_with_only_metadata_gets_no_warning(read):
    report = read([{"text": "T", "id": 1, "url": "u", "user": "ann", "score": 2}]).report
    assert (report.shape, report.warnings) == ("text", [])


def test_a_history_that_holds_no_turns_is_named_and_the_advice_uses_it(read, shown):
    records = [{"question": "Q", "answer": "A", "history": "C"}]
    assert "{history} in --prompt-template" in warnings_of(read(records))
    assert shown(read(records, prompt_template="{question}\n\n{history}")) == [QCA]


# Marks and labels

NO_LOSS = [
    *({key: value} for key in ("loss", "train", "training", "label") for value in (False, "False")),
    *({key: value} for key in ("weight", "loss_weight", "loss_mask") for value in (0, 0.0, "0")),
    *({"masked": True}, {"masked": 1}, {"mask": True}, {"Loss-Scale": 0}, {"loss_mask": [1, 0]}),
    {"train": True, "weight": 0},
    {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
]
NO_MARK = [
    *({}, {"loss": True}, {"weight": 1}, {"weight": None}, {"masked": False}, {"weight": 0.5}),
    *({"loss_mask": 1}, {"train": "true"}, {"rating": 0}, {"label": 0}),
]


@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_no_marked_answer_is_trained_and_every_other_is(read, tokenizer, train_on):
    generator, records, expected, counts = random.Random(0), [], [], Counter()
    for number in range(200):
        messages, good = [], []
        for place in range(size := generator.randint(1, 4)):
            is_bad = generator.random() < 0.4
            text = f"{'WRONG' if is_bad else 'GOOD'}{number}x{place}"
            keys = generator.choice(NO_LOSS if is_bad else NO_MARK)
            part = {"type": "text", "text": text, **keys}
            messages += [*chat("Q"), generator.choice([answer(text, **keys), answer([part])])]
            good += [] if is_bad else [text]
        label = generator.random() < 0.8
        records.append({"messages": messages, "label": label})
        outcome = "labelled_false" if not label else "kept" if good else "no_loss"
        counts[outcome] += 1
        if outcome == "kept":
            expected += good
            counts["marked"] += size - len(good)
    examples = read(records, train_on=train_on)
    tokens = np.concatenate([row for n in range(len(examples)) for row in examples.rows(n)])
    trained = tokenizer.backend.decode((tokens[tokens >= TRAINED] & ID_BITS).tolist())
    assert re.findall(r"(?:GOOD|WRONG)\d+x\d", trained) == expected
    report = examples.report
    assert counts == {
        "kept": report.kept,
        "marked": report.no_loss_answers,
        **{reason: report.dropped_for[reason] for reason in ("labelled_false", "no_loss")},
    }
    assert (report.records, min(counts.values()) > 0) == (200, True)


def test_train_on_all_trains_all_but_the_marked_answers(inspect):
    records = [{"messages": [*chat("P"), answer("WRONG", loss=False), *chat("Q", "A")]}]
    (spans,) = inspect(records, train_on="all")["examples"]
    assert [span["text"] for span in spans if not span["trained"]] == ["<s>", "WRONG<|im_end|>"]
    rewriting = inspect(records, train_on="all", chat_template=published_templates()["qwen3"])
    trained = "".join(s["text"] for row in rewriting["examples"] for s in row if s["trained"])
    assert ("A<|im_end|>" in trained, "WRONG" in trained) == (True, False)


@pytest.mark.parametrize(
    ("turn", "warning"),
    [
        (answer("A", rating=2, empty=None), "not used: 'messages[].rating'."),
        (answer("A", weight="heavy"), "'messages[].weight'"),
        (answer([{"type": "text", "text": "A", "lang": "en"}]), "'messages[].content[].lang'"),
        (answer("A", weight=0.5), "weight other than 0 or 1"),
        (answer("A", loss_mask=[0, 1]), "only a part is marked"),
        ({"role": "user", "content": "R", "train": True}, "mark a prompt to be trained"),
    ],
)
def test_a_key_of_a_turn_that_is_not_followed_is_named(read, turn, warning):
    assert warning in warnings_of(read([{"messages": [*chat("Q", "A", "Q"), turn]}]))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", 1, 0),
        ("label", 1.0, -1.0),
        ("label", "good", "bad"),
        ("kto_tag", True, False),
        ("chosen", True, False),
        ("weight", 1, 0),
    ],
)
def test_an_answer_labelled_as_bad_is_left_out_and_counted(read, shown, name, good, bad):
    rows = [("Q", "WRONG", bad), ("Q", "A", good), ("Q", "A", None)]
    names = ("prompt", "completion", name)
    for content in ([dict(zip(names, row, strict=True)) for row in rows], table(names, *rows)):
        examples = read(content)
        assert (shown(examples), examples.report.dropped_for["labelled_false"]) == ([QA, QA], 1)
        assert f"by its field '{name.lower()}'" in warnings_of(examples)


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([("x", 0), ("y", 1), ("z", 2)], {}),
        ([("No.", False), ("Yes.", True)], {}),
        ([("ham", 0), ("spam", 1)], {"response_field": "kind"}),
        ([("x", False), ("y", True)], {"response_field": "label"}),
        ([("x", False), ("y", True)], {"response_template": "{label}: {answer}"}),
    ],
)
def test_a_label_that_is_a_class_drops_nothing(read, rows, flags):
    name = "kind" if flags.get("response_field") == "kind" else "answer"
    records = [{"question": "Q", name: text, "label": label} for text, label in rows]
    assert len(read(records, **flags)) == len(rows)


# The same chat in every shape

TEXTS = ["a", "it's", '"so"', "\\n", "\n", "é", "😀", "}, {", "] [", "'role': 'user'", "\t", "nan"]


def in_every_shape(system, texts):
    """Records, and rows of tables, that all hold this chat."""
    talk, (*earlier, prompt, response) = chat(*texts), texts
    messages = turns(("system", system)) + talk
    history = [earlier[n : n + 2] for n in range(0, len(earlier), 2)]
    exchanges = [{"human": q, "assistant": a} for q, a in [*history, (prompt, response)]]

    def parts(make):
        return [turn | {"content": [make(turn["content"])]} for turn in messages]

    records = [
        {"messages": messages},
        {"messages": json.dumps(messages)},
        {"messages": parts(lambda text: {"type": "text", "text": text})},
        {"messages": parts(lambda text: {"type": "text", "value": text})},
        {"conversations": sharegpt(messages)},
        {"system": system, "conversation": exchanges},
        {"system": system, "dialogue": talk},
        {
            "turns": [
                {"speaker": turn["role"].title(), "text": turn["content"]} for turn in messages
            ]
        },
        {
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": [{"role": t["role"], "parts": [{"text": t["content"]}]} for t in talk],
        },
        {"system": system, "history": history, "instruction": prompt, "output": response},
        {"system": system, "history": history, "query": prompt, "response": response},
        {"system_prompt": system, "history": talk[:-2], "user": prompt, "assistant": response},
    ]
    for write in (json.dumps, repr, as_numpy):
        records += [
            (("messages",), (write(messages),)),
            (("id", "chat"), (1, write([dict(reversed(turn.items())) for turn in messages]))),
            (
                ("system", "history", "prompt", "response"),
                (system, write(history), prompt, response),
            ),
        ]
    return records


def as_numpy(values):
    """A list as it is printed after pandas has read it from Parquet."""
    array = np.empty(len(values), object)
    array[:] = [np.array(v, object) if isinstance(v, list) else v for v in values]
    return str(array)


def test_the_same_chat_in_every_shape_is_the_same_example(read):
    generator = random.Random(1)

    def text():
        return "x" + "".join(generator.choices(TEXTS, k=generator.randint(0, 6)))

    chats = [(text(), [text() for _ in range(2 * generator.randint(1, 3))]) for _ in range(15)]
    results = []
    for same in zip(*(in_every_shape(*each) for each in chats), strict=True):
        is_table = isinstance(same[0], tuple)
        examples = read(table(same[0][0], *(row for _, row in same)) if is_table else list(same))
        results.append((examples.report.sha256, examples.keys.tolist()))
    assert results == [results[0]] * 21
    assert len(results[0][1]) == 15


def test_a_row_that_is_a_list_of_turns_is_a_chat(read, shown, monkeypatch):
    monkeypatch.setattr("trainer.data.records.reader.read_rows", lambda *_: [("line 1", GOOD)])
    assert shown(read([])) == [BOTH]


def test_the_key_of_a_record_stays_as_released(read):
    """It decides the validation split of runs that have begun."""
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    messages = [*chat("Q"), answer("A", thinking="T", name="n", tool_calls=[call], weight=1)]
    assert read([{"messages": messages, "tools": [{"name": "f"}]}]).keys.tolist() == [
        17281697712724873257
    ]


CHARACTERS = "ab '\"\\\n\r\0\x7fé😀\u2028,:[]{}()."
LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(CHARACTERS),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(CHARACTERS), inner),
    max_leaves=5,
)


@given(st.lists(LITERALS))
def test_any_repr_comes_back(value):
    assert structure(repr(value), "cell") == value


def test_what_pandas_writes_to_csv_gives_the_same_examples(read):
    import pyarrow as pa

    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [*chat("Q"), answer("", tool_calls=[call, call]), *chat("R"), answer("B", weight=0)]
    records = [
        {"messages": messages},
        {"messages": [t | {"tool_calls": None, "weight": 1} for t in GOOD]},
    ]
    saved = pa.Table.from_pylist(records).to_pandas().to_csv(index=False)
    assert "array(" in saved
    assert read(saved).report.sha256 == read(records).report.sha256


@pytest.mark.parametrize(
    "cell",
    [
        "[{'role': 'user', 'content': open('ran', 'w').name}]",
        "[{'role': 'user', 'content': 'a' * 9}]",
        "[{'role': 'user', 'content': f'{1}'}]",
        "[{'role': 'user', 'content': '\\N{no such}'}]",
        "[{'role': 'user', 'content': 'cut",
        "[{'role': 'user', 'content': 'Q'} ... {'role': 'user', 'content': 'Q'}]",
        "[{'role': 'user', 'content': " + "[" * 10_000,
    ],
    ids=range(7),
)
def test_a_cell_of_turns_that_is_no_literal_is_refused(read, cell):
    with pytest.raises(InputError, match="line 2: the field 'prompt' is "):
        read(table(("prompt", "completion"), (cell, "A")))


# Templates and --system

TICKET = {"Text": "Late {label}", "label": "post", "Due date": 3, "tags": ["a"], "context": "C"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            {"prompt_template": "Classify: {text}", "response_field": "label"},
            "user:Classify: Late {label}|assistant:[post]",
        ),
        (
            {
                "prompt_template": "{ due_date }{tags} {{text}}",
                "response_template": '{{"a": {{"b": "{label}"}}}}',
            },
            'user:3["a"] {text}|assistant:[{"a": {"b": "post"}}]',
        ),
        (
            {"prompt_field": "label", "response_template": "{{{due date}}}"},
            "user:post\n\nC|assistant:[{3}]",
        ),
    ],
)
def test_a_template_puts_in_fields_by_name(read, shown, flags, expected):
    assert shown(read([TICKET], **flags)) == [expected]


def test_a_template_finds_a_tables_header_and_the_other_side(read, shown):
    examples = read("A title\nword,answer\nQ,A\n,B\n", prompt_template="Say {word}")
    assert shown(examples) == ["user:Say Q|assistant:[A]"]
    assert examples.report.dropped_for["empty"] == 1


@pytest.mark.parametrize(
    "template", ["{text[0]}", "{text!r}", "{text:>9}", "{}", "{text", "a}", '{"a": "{text}"}', " "]
)
def test_a_template_with_more_than_names_is_refused_before_any_work(tune, out, template):
    error = tune(response_template=template, model="nowhere", status=2).err
    assert ("--response-template" in error, "Double a brace" in error) == (True, True)
    assert not out.exists()


@pytest.mark.parametrize("name", ["txet", "text.__class__", "0"])
def test_an_unknown_field_of_a_template_is_named_with_those_that_exist(read, name):
    with pytest.raises(InputError, match=rf"(?s)no field '{name}'.*1 'Text'.*--prompt-template"):
        read([TICKET], prompt_template=f"{{{name}}}", response_field="label")


@pytest.mark.parametrize("side", ["prompt", "response"])
def test_a_template_and_a_field_for_one_side_clash(side):
    with pytest.raises(InputError, match=f"--{side}-template and --{side}-field"):
        settings_of(**{f"{side}_template": "{a}", f"{side}_field": "a"})


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"prompt_template": "Write.", "response_field": "text"}, "names no field"),
        ({"prompt_template": "{text}\\n", "response_field": "label"}, "backslash"),
        ({"prompt_field": 1, "response_field": 2, "text_field": "label"}, "--text-field is not"),
        ({"system": "S"}, "--system is not used"),
    ],
)
def test_a_flag_that_may_not_do_what_was_meant_is_named(read, flags, warning):
    assert warning in warnings_of(read([TICKET], **flags))


def test_system_is_given_to_records_that_have_none(read, shown):
    own, blank = turns(("system", "Own")), turns(("system", " "))
    records = [
        {"messages": chat("Q", "A")},
        {"messages": blank + chat("Q", "A")},
        {"messages": [*chat("P"), answer("H", loss=False), *chat("Q", "A")], "system": None},
        {"messages": [answer("Hello"), *chat("Q", "A")]},
        {"messages": own + chat("Q", "A")},
        {"messages": chat("Q", "A"), "system": "Own"},
    ]
    examples = read(records, system="S")
    assert shown(examples) == [
        *(f"system:S|{rest}" for rest in (QA, QA, LAST, f"assistant:Hello|{QA}")),
        *[f"system:Own|{QA}"] * 2,
    ]
    assert "2 of 6 records have a system prompt of their own" in warnings_of(examples)


def test_the_cache_serves_nothing_made_under_other_settings_or_code(
    tokenizer, shown, tmp_path, monkeypatch
):
    path = write_jsonl(tmp_path / "r.jsonl", [{"prompt": "Q", "response": "A"}])

    def read(options=(), **flags):
        reader = RecordReader(str(path), settings_of(**flags), Display())
        reader.sources = [Source(str(path), options)]
        return shown(read_examples(reader, tokenizer, 64, tmp_path / "cache"))

    assert read() == [QA]
    assert read(system="S") == [f"system:S|{QA}"]
    assert read((("system", "T"),), system="S") == [f"system:T|{QA}"]
    assert read((("prompt_template", "{prompt}?"),)) == ["user:Q?|assistant:[A]"]
    monkeypatch.setattr(tokenising, "_code_sha256", lambda: "a later reader")
    assert (read(), len(list(tmp_path.rglob("tokens.bin")))) == ([QA], 5)


# Public files, against what the standard library reads of them


def trained_in(name, **flags):
    reader = RecordReader(str(public(name)), settings_of(**flags), Display())
    records = [record for _, record in reader.read(lambda record: record, Findings())]
    return [
        [
            (record.messages[n - 1]["content"], record.messages[n]["content"])
            for n in record.answers()
        ]
        for record in records
        if not record.false_label
    ]


def loaded(name):
    text = public(name).read_text(encoding="utf-8")
    return json.loads(text.replace("\\r\\n", "\\n"))


def test_of_public_labelled_chats_only_the_good_are_trained():
    name = "preferences/labelled-messages.json"
    good = [[t["content"] for t in row["messages"]] for row in loaded(name) if row["label"]]
    assert len(good) == 150
    assert trained_in(name) == [list(zip(t[::2], t[1::2], strict=True)) for t in good]


@pytest.mark.parametrize("flags", [{}, CHOSEN])
def test_of_public_pairs_only_the_chosen_are_trained(flags):
    name = "preferences/pairs-sharegpt.json"
    assert trained_in(name, **flags) == [
        [(row["conversations"][-1]["value"], row["chosen"]["value"])] for row in loaded(name)
    ]
    name = "preferences/pairs-alpaca-rasbt.json"
    assert trained_in(name, **flags) == [
        [("\n\n".join(filter(None, (row["instruction"], row["input"]))), row["chosen"])]
        for row in loaded(name)
    ]


@pytest.mark.parametrize("name", ["records/banking77-train.csv", "records/banking77-test.csv"])
def test_public_intents_train_through_a_template(name):
    with public(name).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert trained_in(name, prompt_template="Classify: {text}", response_field="category") == [
        [(f"Classify: {row['text']}", row["category"])] for row in rows
    ]


SYSTEM_TURN = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    "record",
    [
        {"system": "S", "messages": [SYSTEM_TURN, *chat("Q", "A")]},
        {"system": "S", "prompt": [SYSTEM_TURN, *chat("Q")], "completion": "A"},
        {"system": "S", "system_prompt": "S", "prompt": "Q", "completion": "A"},
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {"role": "model", "parts": [{"text": "A"}]},
            ],
        },
        {"system": "S", "conversations": ["Q", "A"]},
        {"system": "S", "conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
    ],
)
def test_a_chat_has_its_system_prompt_once_however_it_is_written(read, shown, record):
    assert shown(read([record])) == ["system:S|user:Q|assistant:[A]"]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("loss_mask", 1, 0),
        ("masked", False, True),
        ("ignore", "no", "yes"),
        ("is_correct", "Yes", "No"),
        ("correct", True, False),
    ],
)
def test_a_turn_s_mark_works_on_a_whole_record_too(read, shown, name, good, bad):
    rows = [("Q", "A", good), ("Q", "WRONG", bad), ("R", "B", None)]
    examples = read([dict(zip(("prompt", "completion", name), row, strict=True)) for row in rows])
    assert shown(examples) == ["user:Q|assistant:[A]", "user:R|assistant:[B]"]
    assert not examples.report.unused_fields


@pytest.mark.parametrize("field", [{"label": "no"}, {"correct": 0}, {"loss_mask": [0, 0]}])
def test_a_mark_that_may_mean_something_else_drops_nothing_and_is_named(read, field):
    examples = read([{"messages": chat("Q", "A"), **field}])
    assert len(examples) == 1
    assert repr(*field) in warnings_of(examples)


def test_reasoning_beside_an_answer_is_named_and_the_advice_trains_it(read, shown):
    rows = [{"Question": "Q", "Complex_CoT": "so", "Response": "A"}]
    template = re.search(r"--response-template '(.*)'", warnings_of(read(rows)))[1]
    examples = read(rows, response_template=template)
    assert shown(examples) == ["user:Q|assistant:[<think>so</think>A]"]
    assert not warnings_of(examples)


def test_advice_on_a_template_names_only_flags_that_help(read, shown):
    rows = [{"text": "T", "kind": "K"}]
    with pytest.raises(InputError, match="Did you mean text") as caught:
        read(rows, prompt_template="{txet}", response_field="kind")
    assert "--skip-bad-records" not in str(caught.value)
    with pytest.raises(InputError, match="--response-field") as caught:
        read(rows, prompt_template="{text}")
    assert "--prompt-field" not in str(caught.value)


def test_a_name_finds_the_header_though_the_other_side_is_a_number(read, shown):
    saved = table(("Is it ok?", "What to say."), ("Q", "A"))
    examples = read(saved, prompt_template="{Is it ok?}", response_field=2)
    assert shown(examples) == ["user:Q|assistant:[A]"]


def test_parquet_s_dates_and_binary_strings_are_text():
    values = [datetime.date(2024, 5, 1), datetime.datetime(2024, 5, 1, 12), "café".encode()]
    assert [as_text(value, "f") for value in values] == [
        "2024-05-01",
        "2024-05-01 12:00:00",
        "café",
    ]
    with pytest.raises(InputError, match="not UTF-8"):
        as_text(b"\x89PNG", "image")
