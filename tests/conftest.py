import copy
import gc
import json
import os
import uuid
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata

import pytest
import stores
from helpers import (
    CONTINUAL,
    GRPO,
    TINY,
    TUNE,
    flags,
    pairs,
    prompts,
    prose,
    questions,
    write_jsonl,
)
from hypothesis import HealthCheck, settings

from trainer.cli.app import run
from trainer.errors import Stopped
from trainer.host.libraries import set_up_libraries
from trainer.host.signals import StopRequest
from trainer.pipelines.registry import PIPELINES

set_up_libraries(threads=1)
# The workers share the cores, on which a thread that spins while it waits holds up the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(200_000, 50)  # as `trainer.__main__` does, for the same reason
metadata.version = cache(metadata.version)  # each run asks, and each answer parses a long file
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
_CLOUDS = ("AWS_", "GOOGLE_", "AZURE_")
TRIALS_TESTED_IN = ("models", "planning")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that the libraries' imports have made


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class StopAtCheck(StopRequest):
    """A stop request that arrives the nth time that the program checks for one."""

    def __init__(self, nth=None):
        super().__init__()
        self.nth, self.checks = nth, 0

    def check(self):
        self.checks += 1
        if self.nth and self.checks >= self.nth:
            raise Stopped("SIGTERM")
        super().check()


class StopAfterStep(StopRequest):
    def __init__(self, step):
        super().__init__()
        self.wanted = step

    def check(self):
        if self.step >= self.wanted:
            raise Stopped("SIGTERM")
        super().check()


class MeddleAfterStep(StopRequest):
    """Calls a function once, when the run checks for a stop after that step."""

    def __init__(self, step, meddle):
        super().__init__()
        self.wanted, self.meddle = step, meddle

    def check(self):
        if self.meddle and self.step >= self.wanted:
            meddle, self.meddle = self.meddle, None
            meddle()
        super().check()


@pytest.fixture
def meddling():
    return MeddleAfterStep


@pytest.fixture
def after_step():
    return StopAfterStep


@pytest.fixture(autouse=True)
def own_environment(tmp_path_factory, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("TRAINER_", *_CLOUDS))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    # So that no slip in a test can reach a real store, or a cloud's metadata address.
    for name, value in stores.variables(port=1).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with stores.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def store(seaweedfs, own_environment, monkeypatch):
    """A real S3 server, which commands reach through `store.proxy`. `store.url` is a new folder."""
    server = copy.copy(seaweedfs)
    server.url = f"s3://{stores.BUCKET}/{uuid.uuid4().hex[:8]}"
    with closing(stores.Proxy(server)) as server.proxy:
        for name, value in server.proxy.variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    """Gives later commands an empty cache, and so no working folder and no downloads."""
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def no_timed_samples(monkeypatch, request):
    """Turn off timed samples, or the number of stop checks, which tests count, would depend on the
    machine's speed."""
    monkeypatch.setattr("trainer.engine.samples.SHARE_OF_TIME", 0)
    if "always_sampling" not in request.fixturenames:
        monkeypatch.setattr(
            "trainer.engine.validation_answers.ValidationAnswers.sample", lambda *_, **__: None
        )


@pytest.fixture
def always_sampling(no_timed_samples, monkeypatch):
    monkeypatch.setattr("trainer.engine.samples.SHARE_OF_TIME", 1e6)
    monkeypatch.setattr("trainer.engine.samples._USUAL_TOKENS", 4)
    monkeypatch.setattr("trainer.engine.validation_answers._MOST_TOKENS_TO_SHOW", 4)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Skip fsync, which only a power cut could notice. Tests that start a process still sync."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True)
def no_waiting_for_writers(monkeypatch):
    """A test has ended its change to a file before the run looks at it."""
    monkeypatch.setattr("trainer.storage.unchanged._SECONDS_BETWEEN_LOOKS", 0)


@pytest.fixture(scope="session")
def trials_so_far():
    return {}


@pytest.fixture(autouse=True)
def each_trial_once(request, monkeypatch, trials_so_far):
    """Remember the planner's trials of the tiny chat model, which take half of an adapter's run.

    The tests of models and of planning, which are about those trials, repeat them.
    """
    if "chat_model" not in request.fixturenames or request.path.parent.name in TRIALS_TESTED_IN:
        return
    from trainer.planning import adapter_footprint, streaming_trial

    folder = request.getfixturevalue("chat_model")

    def once(trial, source, *others):
        if source.path != folder:
            return trial(source, *others)
        if (key := (trial, folder, repr(others))) not in trials_so_far:
            trials_so_far[key] = trial(source, *others)
        return trials_so_far[key]

    for module, name in ((streaming_trial, "_compare"), (adapter_footprint, "_count_activations")):
        monkeypatch.setattr(module, name, partial(once, getattr(module, name)))


@pytest.fixture
def trainer(capsys):
    """Runs the real command line in this process, and checks its exit status."""

    def call(*args, status=0, stop=None):
        capsys.readouterr()
        result = Result(run(list(map(str, args)), stop or StopRequest()), *capsys.readouterr())
        assert result.status in (status if isinstance(status, tuple) else [status]), result.err
        return result

    return call


@pytest.fixture
def gpu():
    """`with gpu():` gives this process a stand-in card. Keywords describe it."""
    from stand_in_gpu import StandInGpu  # only after set_up_libraries

    return StandInGpu


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(prose(3000), encoding="utf-8")
    return path


@pytest.fixture
def data(trainer, text, tmp_path):
    trainer("prepare", text, "--out", tmp_path / "data", "--tokenizer", "char")
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def gpt(trainer, data, out):
    """Trains a tiny model. Keywords are settings."""

    def call(*args, status=0, stop=None, **changes):
        settings = {**TINY, "data": data, "out": out, **changes}
        return trainer("gpt", *flags(**settings), *args, status=status, stop=stop)

    return call


@pytest.fixture
def stop_at_check():
    return StopAtCheck


@pytest.fixture
def stopped(gpt, out):
    """Leave in `out` a run stopped between checkpoints, after about two thirds of its steps.

    Returns the folder of the same run, uninterrupted.
    """
    counter = StopAtCheck()
    gpt(out=out.with_name("straight"), stop=counter)
    gpt(stop=StopAtCheck(counter.checks * 5 // 6 - 4), status=75)
    return out.with_name("straight")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from tiny_models import save_chat_model  # only after set_up_libraries

    return save_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture
def records(tmp_path):
    return write_jsonl(tmp_path / "records.jsonl", questions(22))


@pytest.fixture
def inspect(trainer, chat_model, tmp_path):
    """Inspects a path, a list of records, or bytes under the given name."""

    def call(content, *args, name="rows.jsonl", status=0, **changes):
        path = tmp_path / name
        if isinstance(content, list):
            write_jsonl(path, content)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path = content
        settings = flags(**{"model": chat_model, **changes})
        result = trainer("inspect", path, "--json", *settings, *args, status=status)
        return result.err if status else result.json

    return call


@pytest.fixture
def tune(trainer, chat_model, records, out):
    """Tunes the tiny chat model. Keywords are settings."""

    def call(*args, pipeline="sft", status=0, stop=None, **changes):
        data = records
        if pipeline == "dpo" and not (data := records.with_name("pairs.jsonl")).exists():
            write_jsonl(data, pairs(22))
        if pipeline == "grpo" and not (data := records.with_name("prompts.jsonl")).exists():
            write_jsonl(data, prompts(22))
        own = TUNE | (GRPO if pipeline == "grpo" else {})
        settings = {**own, "model": chat_model, "data": data, "out": out, **changes}
        return trainer(pipeline, *flags(**settings), *args, status=status, stop=stop)

    return call


@pytest.fixture
def dpo(tune):
    return partial(tune, pipeline="dpo")


@pytest.fixture
def grpo(tune):
    return partial(tune, pipeline="grpo")


@pytest.fixture(params=PIPELINES)
def train(request, gpt, continual, tune):
    """Each pipeline in turn, on a tiny model."""
    calls = {"gpt": gpt, "continual": continual}
    call = partial(calls.get(request.param) or partial(tune, pipeline=request.param))
    call.pipeline = request.param
    return call


@pytest.fixture
def continual(trainer, chat_model, text, out):
    """Trains the tiny chat model further on text. Keywords are settings."""

    def call(*args, status=0, stop=None, **changes):
        settings = {**CONTINUAL, "model": chat_model, "data": text, "out": out, **changes}
        return trainer("continual", *flags(**settings), *args, status=status, stop=stop)

    return call
