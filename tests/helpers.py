"""What tests share besides fixtures."""

import ast
import hashlib
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PUBLIC_DATA = Path(os.environ.get("PUBLIC_DATA", ROOT.parent / "shared" / "data"))

IMAGES = ("cpu-lowmem", "cuda-consumer", "cuda-datacenter")
TINY = {
    "n_layer": 2,
    "n_head": 2,
    "n_embd": 16,
    "seq_len": 16,
    "batch_size": 2,
    "grad_accum": 2,
    "max_steps": 12,
    "learning_rate": 3e-3,
    "log_interval": 1,
    "eval_interval": 4,
    "eval_iters": 2,
    "save_interval": 4,
    "threads": 1,
    "device": "cpu",
}
TUNE = {
    "batch_size": 2,
    "grad_accum": 2,
    "epochs": 2,
    "learning_rate": 3e-3,
    "log_interval": 1,
    "save_interval": 3,
    "threads": 1,
    "device": "cpu",
}
GRPO = {"reward": "contains", "generations": 4, "max_new_tokens": 4}
CONTINUAL = {
    "seq_len": 16,
    "segment_tokens": 1000,
    "epochs": 2,
    "steps_per_epoch": 3,
    "learning_rate": 3e-3,
    "log_interval": 1,
    "save_interval": 4,
    "eval_iters": 2,
    "threads": 1,
    "device": "cpu",
}


def missing(reason):
    """Skip a test that lacks a program or a public file. In CI, where none may be lacking, fail."""
    (pytest.fail if os.environ.get("TEST_MISSING") == "fail" else pytest.skip)(reason)


def thorough(*values, **options):
    """A further case of a test, which `./just test` and CI leave out."""
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


def public(name):
    path = PUBLIC_DATA / name
    if not path.exists():
        missing(f"needs the public data {name}: set PUBLIC_DATA to the folder that holds it")
    return path


def program(name):
    folders = os.pathsep.join([os.environ.get("TEST_PROGRAMS", ""), os.environ["PATH"]])
    found = shutil.which(name, path=folders)
    return found or missing(f"needs {name}: put it on PATH, or its folder in TEST_PROGRAMS")


def readme_commands():
    blocks = re.findall("```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return "".join(blocks).replace("\\\n", "").splitlines()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def prose(words, seed=0):
    generator = random.Random(seed)
    known = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "café", "42"]
    endings = [" "] * 8 + [". ", ",\n", ".\n\n"]
    return "".join(generator.choice(known) + generator.choice(endings) for _ in range(words))


def flags(**settings):
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def manifest(run):
    return json.loads((run / "run.json").read_text())


def weights_of(run):
    return manifest(run)["result"]["weights_sha256"]


def container_engine():
    return subprocess.check_output(ROOT / "docker/engine.sh", text=True).strip()


def contents(folder):
    """Every entry below a folder, with its hash."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in folder.rglob("*")
    }


def model_of(run):
    """The hashes of a run's model files, without the model card, which names the command."""
    return {name: digest for name, digest in contents(run / "model").items() if name != "README.md"}


def outcome(run, same_command=True):
    """All that must be the same for a run that was interrupted and one that was not."""
    assert manifest(run)["status"] == "finished"
    metrics = [line | {"tokens_per_second": None} for line in lines(run / "metrics.jsonl")]
    model = contents(run / "model") if same_command else model_of(run)
    return model, contents(run / "best"), metrics


def checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def command(*args):
    return [sys.executable, "-m", "trainer", *map(str, args)]


def shell_words(script):
    """The arguments that `trainer` gets when a real shell runs this script."""
    printing = "trainer() { printf '%s\\0' \"$@\"; }\n"
    return subprocess.check_output(["sh", "-c", printing + script], text=True).split("\0")[:-1]


def spawn(*args):
    return subprocess.Popen(
        command(*args), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, f"ended early with {process.returncode}"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def logged_steps(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def questions(count, seed=0):
    generator = random.Random(seed)
    return [
        {
            "question": prose(generator.randint(2, 9), n).strip(),
            "answer": prose(generator.randint(1, 12), -n - 999).strip(),
        }
        for n in range(seed, seed + count)
    ]


def pairs(count, seed=0):
    """Preference pairs. The answers of every other one start alike."""
    return [
        {
            "prompt": row["question"],
            "chosen": row["answer"],
            "rejected": row["answer"][: 5 * (n % 2)] + prose(2 + n % 7, n + 5000).strip() + "!",
        }
        for n, row in enumerate(questions(count, seed))
    ]


def prompts(count, seed=0):
    """Questions whose answer is a letter, which about half of a random model's answers contain."""
    return [row | {"answer": "aet"[n % 3]} for n, row in enumerate(questions(count, seed))]


def labelled(count, seed=0):
    """Answers of which every third is labelled as bad."""
    return [
        {"prompt": row["question"], "completion": row["answer"], "label": n % 3 > 0}
        for n, row in enumerate(questions(count, seed))
    ]


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def marked(facts):
    """Each row that `inspect` shows, with its trained text in brackets."""
    return [
        "".join(f"[{s['text']}]" if s["trained"] else s["text"] for s in row)
        for row in facts["examples"]
    ]


def stand_in_driver(folder, version, status=100):
    """A library that answers the first two questions put to NVIDIA's."""
    folder.mkdir()
    source = f"""int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}
        int cuInit(unsigned flags) {{ return {status}; }}"""
    build = [program("gcc"), "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    return folder / "libcuda.so.1"


class RunsCode:
    """Unpickling it makes a folder."""

    def __init__(self, sign):
        self.sign = sign

    def __reduce__(self):
        return os.mkdir, (str(self.sign),)


def imports_in(tree):
    """Yield each module that a file imports, anywhere in it, with the names taken from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape these tests"
            yield node.module, [alias.name for alias in node.names]


def run_snippet(card, name=None):
    """Run the Python of a model card, with `name` as the model's, and return its variables."""
    snippet, variables = card.split("```python\n")[1].split("\n```")[0], {}
    if name:
        snippet = re.sub("^name = .*", lambda _: f"name = {str(name)!r}", snippet, flags=re.M)
    exec(snippet, variables)
    return variables
