"""Damaged and hostile files are read or refused, within a cap on time and memory.

FUZZ_ROUNDS=20 makes each campaign twenty times as long.
"""

import copy
import csv
import gzip
import io
import json
import os
import pickle
import random
import resource
import shutil
import signal
from contextlib import contextmanager

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import RunsCode, contents, manifest, questions, turns, write_jsonl

from trainer.data.records.reader import RecordReader
from trainer.data.records.tokenising import read_examples
from trainer.data.tokens.prepared import open_prepared
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.errors import InputError
from trainer.models.streaming.stored import stored_tensors
from trainer.progress import Display
from trainer.settings.layers import resolve
from trainer.settings.records import InspectSettings

JUNK = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    0.5,
    "",
    "x",
    "../../x",
    "\0",
    "\ud800",
    [],
    [[]],
    {},
    {"a": 1},
]


class TooSlow(BaseException):
    pass


@contextmanager
def capped(seconds=60, more_bytes=2 << 30):
    """Limit memory and CPU time.

    A busy machine adds no CPU time, so this catches endless loops, not slowness.
    """

    def give_up(*_):
        raise TooSlow

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, give_up)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more_bytes, limits[1])
    )
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_the_caps_hold():
    with pytest.raises(MemoryError), capped():
        bytearray(3 << 30)
    with pytest.raises(TooSlow), capped(seconds=0.01):
        while True:
            pass


def rounds(count):
    return (random.Random(seed) for seed in range(count * int(os.environ.get("FUZZ_ROUNDS", "1"))))


def with_other_bytes(content, chance):
    at = chance.randrange(len(content))
    new = chance.choice(
        [
            bytes([content[at] ^ 1 << chance.randrange(8)]),
            chance.randbytes(chance.randint(0, 9)),
            chance.choice([b"[", b'{"a":', b'"', b"\0", b"\xff", b"9", b"\n"])
            * chance.choice([1, 8, 5000]),
        ]
    )
    return content[:at] + (b"" if chance.random() < 0.15 else new + content[at + 1 :])


def with_other_value(value, chance):
    """One node, at any depth, is gone or junk."""
    value, places = copy.deepcopy(value), []

    def walk(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                walk(node[key])

    walk(value)
    node, key = chance.choice(places)
    if chance.random() < 0.2:
        del node[key]
    else:
        node[key] = chance.choice(JUNK)
    return value


@contextmanager
def damaged(path, chance):
    whole = path.read_bytes()
    if path.suffix == ".json" and chance.random() < 0.8:
        path.write_text(json.dumps(with_other_value(json.loads(whole), chance)))
    else:
        path.write_bytes(with_other_bytes(whole, chance))
    with capped():
        yield
    path.write_bytes(whole)


def outcome_of(read, *args):
    try:
        return read(*args)
    except InputError:
        return "refused"


@pytest.fixture
def examples(chat_model, tmp_path):
    tokenizer, settings = (
        Tokenizer.beside(chat_model),
        resolve("inspect", InspectSettings, {}).settings,
    )

    def read(path):
        found = read_examples(
            RecordReader(str(path), settings, Display()), tokenizer, 256, tmp_path / "cache"
        )
        return [row.tobytes() for index in range(len(found)) for row in found.rows(index)]

    return read


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_records(examples, tmp_path, name):
    path, rows, table = tmp_path / name, questions(4), io.StringIO()
    call = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}
    chat = turns(("system", "a"), ("user", "b"), ("assistant", "c"))
    chats = [
        {"messages": [*chat[:2], chat[2] | call], "tools": [{"name": "f"}]},
        {"messages": chat},
    ]
    csv.writer(table).writerows([rows[0].keys(), *(row.values() for row in rows)])
    write = {
        "a.json": lambda: path.write_text(json.dumps(chats)),
        "a.jsonl": lambda: write_jsonl(path, chats),
        "a.jsonl.gz": lambda: path.write_bytes(gzip.compress(json.dumps(rows[0]).encode())),
        "a.csv": lambda: path.write_text(table.getvalue()),
        "a.parquet": lambda: pq.write_table(pa.Table.from_pylist(rows), path),
    }
    write[name]()
    assert examples(path)
    refusals = 0
    for chance in rounds(60):
        with damaged(path, chance):
            refusals += outcome_of(examples, path) == "refused"
    assert refusals


def test_the_cache_of_records_is_mended(examples, records, tmp_path):
    expected = examples(records)
    for chance in rounds(40):
        with damaged(chance.choice(sorted(tmp_path.glob("cache/prepared/*/examples/*"))), chance):
            assert examples(records) == expected


def test_prepared_tokens_are_the_same_or_refused(data):
    def read():
        found = open_prepared(data)
        return found.train.tokens[0 : len(found.train.tokens)].tobytes()

    expected, found = read(), set()
    for chance in rounds(200):
        with damaged(chance.choice(sorted(data.iterdir())), chance):
            found.add(outcome_of(read))
    assert found == {expected, "refused"}


def with_other_header(content, chance):
    end = 8 + int.from_bytes(content[:8], "little")
    if chance.random() < 0.3:
        return with_other_bytes(content[: chance.choice([8, end])], chance) + content[end:]
    header = json.dumps(with_other_value(json.loads(content[8:end]), chance)).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


def test_safetensors_headers(chat_model, tune, trainer, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    path = model / "model.safetensors"
    whole = path.read_bytes()

    def read():
        return sum(tensor.read().numel() for tensor in stored_tensors([path]).values())

    found = {read()}
    for chance in rounds(300):
        path.write_bytes(with_other_header(whole, chance))
        with capped():
            found.add(outcome_of(read))
    assert len(found) == 2
    for chance in rounds(3):
        path.write_bytes(with_other_header(whole, chance))
        with capped():
            for pipeline in ("sft", "lora"):
                tune(
                    pipeline=pipeline,
                    model=model,
                    max_steps=1,
                    out=tmp_path / pipeline,
                    overwrite=True,
                    status=(0, 2),
                )
            trainer("export", model, "--out", tmp_path / "a.gguf", "--overwrite", status=(0, 2))


@pytest.mark.parametrize("is_finished", [False, True])
def test_the_files_of_a_run(train, trainer, after_step, out, tmp_path, is_finished):
    recipe = {"max_steps": 5, "eval_interval": 2, "restarts": 0}
    train(**recipe | {"max_steps": 2})
    train(**recipe, resume=out, stop=None if is_finished else after_step(4), status=(0, 75))
    whole = out.rename(tmp_path / "whole")
    outside = contents(tmp_path)
    for chance in rounds(1):
        chance.seed(f"{chance.random()} {train.pipeline} {is_finished}")
        shutil.copytree(whole, out)
        others = sorted(
            {
                *out.glob("*.jsonl"),
                *out.glob("best/best.json"),
                *out.glob("checkpoints/*/checkpoint.json"),
            }
        )
        path = out / "run.json" if chance.random() < 0.75 else chance.choice(others)
        with damaged(path, chance):
            said = [
                trainer("diff", out, whole, status=(0, 2)),
                trainer("status", out, status=(0, 2)),
                trainer("reproduce", out, status=(0, 1, 2)),
                trainer("sample", out, "--max-new-tokens", 1, "--prompt", "the", status=(0, 1, 2)),
                trainer("eval", out, status=(0, 1, 2)),
                train(**recipe, status=(0, 1, 2)),
            ]
            assert not [result.err for result in said if "Memory ran out" in result.err]
            path.parent.mkdir(exist_ok=True)  # pruned, perhaps
        shutil.rmtree(out)
        assert contents(tmp_path) == outside


@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        ".run.json.partial",
        ".readings.jsonl",
        ".report.html.partial",
        ".trainer.lock",
        "best",
        "checkpoints",
        "checkpoints/step-00000004",
        "kept",
        ".cache/hashes",
    ],
)
def test_a_link_in_a_run_folder_leads_no_write_outside(gpt, after_step, out, tmp_path, name):
    gpt(stop=after_step(5), status=75)
    link, target = out / name, tmp_path / "outside"
    link.rename(target) if link.exists() else link.parent.mkdir(exist_ok=True)
    link.symlink_to(target)
    before = contents(tmp_path)
    assert f"{link} is a link" in gpt(overwrite=True, status=2).err
    assert contents(tmp_path) == before


def test_a_finished_run_whose_checkpoints_were_moved_away_does_nothing(gpt, out, tmp_path):
    gpt()
    (out / "checkpoints").symlink_to((out / "checkpoints").rename(tmp_path / "elsewhere"))
    assert "finished already" in gpt().err


def test_nothing_in_a_model_or_run_folder_runs_code(tune, trainer, chat_model, out, tmp_path):
    model, sign = shutil.copytree(chat_model, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(f"import os; os.mkdir({str(sign)!r})")
    (model / "custom_generate").mkdir()
    shutil.copy(model / "own.py", model / "custom_generate/generate.py")
    (model / "pytorch_model.bin").write_bytes(pickle.dumps(RunsCode(sign)))
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    for name, more in {
        "config.json": {"auto_map": classes, "trust_remote_code": True},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}},
    }.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | more))
    tune(model=model, max_steps=1)
    run = manifest(out)
    run["settings"]["trust_remote_code"] = True
    (out / "run.json").write_text(json.dumps(run))
    for command in ("reproduce", "sample --prompt=the --max-new-tokens=2", "eval"):
        trainer(*command.split(), out)

    escape = "{{ cycler.__init__.__globals__.os.mkdir(" + repr(str(sign)) + ") }}"
    (model / "chat_template.jinja").write_text(escape + (model / "chat_template.jinja").read_text())
    tune(model=model, overwrite=True, status=2)
    shutil.copy(chat_model / "chat_template.jinja", model)
    (model / "model.safetensors").unlink()
    assert "Only safetensors" in tune(model=model, overwrite=True, status=2).err
    assert not sign.exists()
