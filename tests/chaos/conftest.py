import fcntl
import json
import random
import shutil
import statistics
import time
from collections import Counter, defaultdict
from contextlib import closing
from types import SimpleNamespace

import pytest
from helpers import flip_a_byte, lines, pairs, prompts, prose, questions, write_jsonl
from rig import IMAGE, RECIPES, Rig, engine_says


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="of the fault campaign")


def pytest_terminal_summary(terminalreporter, config):
    """Print counts of the signals and faults that the passing tests injected."""
    facts = [
        fact
        for report in terminalreporter.stats.get("passed", [])
        for fact in report.user_properties
    ]
    if not facts:
        return
    terminalreporter.section(f"fault campaign, seed {config.getoption('--seed')}")
    moments = [fact for kind, fact in facts if kind == "moment"]
    for key in ("phase", "signal", "pipeline", "place"):
        counts = Counter(moment[key] for moment in moments)
        listed = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
        terminalreporter.line(f"{len(moments)} signals by {key}: {listed}")
    stops = [moment["seconds"] for moment in moments if moment["signal"] == "SIGTERM"]
    terminalreporter.line(f"the slowest stop: {max(stops, default=0):.1f} s")
    for name, count in Counter(fact for kind, fact in facts if kind == "fault").items():
        terminalreporter.line(f"{count} x {name}")


@pytest.fixture
def chance(request):
    return random.Random(f"{request.config.getoption('--seed')} {request.node.name}")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Build shared folders once: the first worker to need one fills it for all."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def call(name, fill):
        with (base / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (base / name / "whole").exists():
                shutil.rmtree(base / name, ignore_errors=True)
                (base / name).mkdir()
                fill(base / name)
                (base / name / "whole").touch()
        return base / name

    return call


@pytest.fixture(scope="session")
def inputs(made_once):
    def fill(folder):
        from tiny_models import save_chat_model

        for place in (folder, folder / "changed"):
            for family in ("gpt2", "llama"):
                save_chat_model(place / family, family)
            (place / "text.txt").write_text(prose(6000), encoding="utf-8")
            write_jsonl(place / "rows.jsonl", questions(42))
            write_jsonl(place / "pairs.jsonl", pairs(42))
            write_jsonl(place / "prompts.jsonl", prompts(42))
        for path in (place / "text.txt", *place.glob("*.jsonl")):
            path.write_text(path.read_text("utf-8").replace("cat", "cow", 1), "utf-8")
        for path in place.glob("*/model.safetensors"):
            flip_a_byte(path)

    return made_once("inputs", fill)


@pytest.fixture(params=RECIPES)
def pipeline(request):
    return request.param


@pytest.fixture
def place():
    return "image"


@pytest.fixture
def rig(pipeline, place, inputs, tmp_path):
    if place == "image" and not engine_says("images", "--quiet", IMAGE):
        pytest.fail(f"needs {IMAGE}: ./just image cpu-lowmem")
    with closing(Rig(pipeline, place, inputs, tmp_path)) as rig:
        yield rig


@pytest.fixture
def straight(rig, made_once):
    """The uninterrupted run, with the length of each of its phases."""

    def fill(folder):
        with closing(Rig(rig.pipeline, rig.place, rig.inputs, folder)) as alone:
            launch = alone.start("measure")
            launch.wait_until("started")
            times = [time.monotonic()]
            launch.wait_until("../output/events.jsonl")
            times.append(time.monotonic())
            launch.end(0)
        seconds = {"start-up": times[1] - times[0], "training": time.monotonic() - times[1]}
        (folder / "seconds").write_text(json.dumps(seconds))

    folder, counts = made_once(f"{rig.pipeline}-{rig.place}", fill), defaultdict(list)
    for phase, count in lines(folder / "launch-0/events"):
        counts[phase].append(count)
    return SimpleNamespace(
        out=folder / "output",
        events={phase: statistics.median_low(samples) for phase, samples in counts.items()},
        seconds=json.loads((folder / "seconds").read_text()),
    )


@pytest.fixture
def half_done(rig, made_once):
    """Puts a run that was stopped after step 18 in the rig. It has saved steps 16 and 18."""

    def fill(folder):
        with closing(Rig(rig.pipeline, rig.place, rig.inputs, folder)) as first:
            first.stop_after(18)

    rig.take_over(made_once(f"{rig.pipeline}-{rig.place}-stopped", fill) / "output")
