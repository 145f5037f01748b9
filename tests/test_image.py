"""The built image, in real containers."""

import json
import os
import shutil
import subprocess
import uuid

import pytest
from helpers import (
    CONTINUAL,
    ROOT,
    TINY,
    TUNE,
    checkpoint_steps,
    flags,
    logged_steps,
    manifest,
    outcome,
    public,
    wait_for,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import __version__

pytestmark = pytest.mark.image
IMAGE = "trainer:cpu-lowmem"


class Engine:
    def __init__(self):
        self.name = subprocess.check_output(ROOT / "docker/engine.sh", text=True).strip()
        self.container = f"trainer-test-{uuid.uuid4().hex}"
        # podman is kinder than Kubernetes: it adds a passwd entry and a writable /tmp.
        unkind = ["--passwd=false", "--read-only-tmpfs=false"] if self.name == "podman" else []
        self.locked_down = ["--read-only", "--user", "12345", "--cap-drop", "all", *unkind]

    def __call__(self, *args):
        return subprocess.run([self.name, *map(str, args)], capture_output=True, text=True)

    def start(self, options, *args):
        base = [self.name, "run", "--rm", "--network", "none", "--name", self.container]
        line = list(map(str, [*base, *options, IMAGE, *args]))
        return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def run(self, options, *args, status=0):
        process = self.start(options, *args)
        output, _ = process.communicate()
        assert (process.returncode, "Traceback" in output) == (status, False), output
        return output


@pytest.fixture
def engine():
    engine = Engine()
    yield engine
    engine("rm", "--force", engine.container)


def readable(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    for path in (copy, *copy.iterdir()):
        path.chmod(0o755)
    return copy


def volume(folder):
    folder.mkdir()
    folder.chmod(0o777)
    return ["-v", f"{folder}:/output"]


def test_locked_down_and_set_by_variables_it_trains_on_the_books(engine, out):
    settings = {"pipeline": "gpt", **TINY, "n_embd": 64, "seq_len": 64, "max_steps": 40}
    variables = [f"--env=TRAINER_{name.upper()}={value}" for name, value in settings.items()]
    mounts = ["-v", f"{public('text').resolve()}:/data:ro", *volume(out)]
    engine.run([*engine.locked_down, *mounts, *variables])

    assert manifest(out)["environment"]["image"] == "cpu-lowmem"
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    model = AutoModelForCausalLM.from_pretrained(out / "model")
    ids = tokenizer(
        "It was the best of all the things that he had seen.", return_tensors="pt"
    ).input_ids
    assert (len(tokenizer), model(ids, labels=ids).loss < 9) == (16_384, True)
    assert "finished already" in engine.run([*engine.locked_down, *mounts, *variables])
    read_only = [*engine.locked_down, "-v", f"{out}:/output:ro"]
    assert engine.run(read_only, "sample", "/output", "--prompt", "It was").startswith("It was")


@pytest.mark.parametrize("pipeline", ["sft", "instruct", "lora"])
def test_locked_down_it_tunes_a_mounted_model(engine, chat_model, records, out, tmp_path, pipeline):
    model = readable(chat_model, tmp_path)
    mounts = ["-v", f"{records}:/data/rows.jsonl:ro", "-v", f"{model}:/model:ro", *volume(out)]
    engine.run([*engine.locked_down, *mounts], pipeline, *flags(**TUNE, model="/model"))
    result = manifest(out)["result"]
    assert result["val_loss"] < result["initial_val_loss"]
    assert AutoTokenizer.from_pretrained(out / "model").chat_template


@pytest.mark.parametrize("pipeline", ["continual", "instruct"])
def test_locked_down_it_trains_a_module_from_a_mounted_file(engine, text, records, out, pipeline):
    data, settings = (text, CONTINUAL) if pipeline == "continual" else (records, TUNE)
    mounts = ["-v", f"{data}:/data/{data.name}:ro", "-v", f"{ROOT}/configs/examples:/code:ro"]
    options = [*engine.locked_down, *mounts, *volume(out)]
    factory = "--model-factory=/code/own_model.py:build"
    engine.run(options, pipeline, factory, *flags(**settings, tokenizer="bytes"))
    result = manifest(out)["result"]
    assert result["val_loss"] < result["initial_val_loss"]
    engine.run(options, "sample", "/output", factory, "--prompt", "the cat")


def test_the_demo_needs_no_mounts_and_follows_the_containers_limits(engine):
    options = ["--cpus", "1", "--memory", "1g"]
    output = engine.run(options, "gpt", "--preset", "demo", "--max-steps", 30)
    for expected in ("1 thread", "of 1.0 GiB", "goes with the container", "A sample"):
        assert expected in output


def test_a_stopped_and_a_killed_container_end_with_the_same_bytes(engine, data, out, tmp_path):
    args = ["gpt", *flags(**TINY | {"max_steps": 600, "dropout": 0.1, "eval_interval": 100})]
    common = [*engine.locked_down, "-v", f"{data}:/data:ro"]
    engine.run([*common, *volume(tmp_path / "straight")], *args)
    options = [*common, *volume(out)]
    for action, step, status in (("stop", 10, 75), ("kill", 250, 137)):
        process = engine.start(options, *args)
        wait_for(lambda step=step: logged_steps(out) >= step, process)
        engine(action, engine.container)
        process.communicate()
        assert process.returncode == status
    engine.run(options, *args)
    assert outcome(out) == outcome(tmp_path / "straight")


# Another program in the container, which takes all but a little of what is left.
HOG = """
import time
from trainer.host.limits import memory_left
held = []
while True:
    if memory_left() > 20 << 20:
        held.append(bytearray(b"x") * (1 << 20))
    else:
        time.sleep(0.01)
"""


def test_short_of_memory_it_saves_and_exits_1_before_the_kernel_ends_it(
    engine, chat_model, records, out, tmp_path
):
    mounts = [
        "-v",
        f"{records}:/data/rows.jsonl:ro",
        "-v",
        f"{readable(chat_model, tmp_path)}:/m:ro",
    ]
    options = [*mounts, *volume(out), "--memory=700m", "--memory-swap=700m"]
    settings = TUNE | {
        "model": "/m",
        "max_steps": 10**6,
        "save_interval": 10**6,
        "weights": "streamed",
    }
    process = engine.start(options, "lora", *flags(**settings))
    wait_for(lambda: logged_steps(out), process)
    engine("exec", "--detach", engine.container, "python", "-c", HOG)
    output, _ = process.communicate(timeout=120)
    assert (process.returncode, "about to run out" in output) == (1, True), output
    assert checkpoint_steps(out) == [manifest(out)["step"]]
    engine.run(options, "lora", *flags(**settings, max_time="3s"), status=75)
    assert len(checkpoint_steps(out)) == 2


def test_a_stop_right_after_the_start_is_not_lost(engine):
    engine(
        "run",
        "--detach",
        "--network=none",
        "--name",
        engine.container,
        IMAGE,
        "gpt",
        "--preset=demo",
    )
    engine("stop", engine.container)
    assert engine("wait", engine.container).stdout.strip() == "75"


def test_wrong_volumes_get_the_option_to_add(engine, out):
    assert '-v "$PWD/data:/data:ro"' in engine.run([], "gpt", status=2)
    demo = ("gpt", "--preset", "demo")
    assert '-v "$PWD/out:/output"' in engine.run(engine.locked_down, *demo, status=2)
    out.mkdir(mode=0o755)
    if os.getuid() == 0:
        os.chown(out, 1000, 1000)
    assert "--user " in engine.run(["-v", f"{out}:/output"], *demo, status=2)


def test_two_users_can_share_a_cache(engine, text, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    mounts = ["-v", f"{tmp_path / 'cache'}:/cache", "-v", f"{text}:/data/text.txt:ro"]
    for user, tokenizer in ((12345, "char"), (12346, "bytes")):
        engine.run([*mounts, "--user", user], "gpt", *flags(**TINY, tokenizer=tokenizer))
    assert len(list(tmp_path.glob("cache/**/train.bin"))) == 2


def test_a_full_disk_is_a_plain_failure(engine):
    options = ["--tmpfs", "/output:size=3m,mode=1777"]
    output = engine.run(options, "gpt", "--preset", "demo", "--max-steps", 2, status=1)
    assert "disk is full" in output


def test_it_is_labelled_and_not_root(engine):
    config = json.loads(engine("image", "inspect", IMAGE).stdout)[0]["Config"]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    assert config["User"] == "10001:10001"
    assert config["Labels"]["org.opencontainers.image.version"] == __version__
    assert config["Labels"]["org.opencontainers.image.revision"].startswith(commit)
    assert "Usage: trainer" in engine.run([])
