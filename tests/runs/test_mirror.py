"""What a kill or a pause at any request can leave in an object store."""

import json
import random
import re
import shutil
import threading
import time
from contextlib import closing

import pytest
import stores
from helpers import checkpoint_steps, manifest, outcome, thorough

from trainer.engine.recorder import Recorder
from trainer.errors import LastingError, LostLeaseError
from trainer.runs.checkpoints import verify
from trainer.runs.stored.download import Need
from trainer.runs.stored.mirror import Mirror
from trainer.storage.objects import partial_uploads
from trainer.storage.objects.store import PART_BYTES, Store

SHORT = {"max_steps": 6, "save_interval": 2, "eval_interval": 2, "keep_checkpoints": 1}
COMMANDS = {
    "new": SHORT,
    "overwriting": SHORT | {"seed": 1},
    "extending": SHORT | {"max_steps": 10, "extend": True},
    "from another": SHORT | {"max_steps": 10, "reset_step": True},
}


def is_write(method, path):
    return method in ("PUT", "POST", "DELETE") and ".trainer.lease" not in path


@pytest.fixture
def history(store, monkeypatch):
    """`history(url)` collects what the store holds before each write, as a kill would leave it."""
    mirrors, save, open_mirror = [], Recorder.save, Mirror.open

    def save_and_wait(*args, **options):
        save(*args, **options)
        for mirror in mirrors[-1:]:
            mirror.wait()

    def record(url):
        states, known = [], {}

        def look(method, path):
            if is_write(method, path) and ".trainer.probe" not in path:
                objects = store.objects(url)
                objects.pop(".trainer.lease", None)
                new = {tag: name for name, tag in objects.items() if tag not in known}
                known.update({tag: store.read(f"{url}/{name}") for tag, name in new.items()})
                states.append({name: known[tag] for name, tag in objects.items()})

        store.proxy.fault = look
        return states

    monkeypatch.setattr(
        Mirror, "open", lambda own, *need: (mirrors.append(own), open_mirror(own, *need))
    )
    monkeypatch.setattr(Recorder, "save", save_and_wait)
    return record


@pytest.mark.parametrize("share", [pytest.param(0.01, id="some"), thorough(1, id="all")])
@pytest.mark.parametrize("kind", COMMANDS)
def test_a_kill_before_any_write_leaves_a_run_that_goes_on_to_the_same_bytes(
    gpt, store, history, new_machine, tmp_path, kind, share
):
    url, command = f"{store.url}/run", COMMANDS[kind]
    if kind == "from another":
        gpt(**SHORT)
        command = command | {"resume": tmp_path / "out"}
    elif kind != "new":
        gpt(out=url, **SHORT)
    states = history(url)
    gpt(out=url, **command, overwrite=kind == "overwriting")
    store.proxy.fault = lambda *_: None
    straight = store.download(url, tmp_path / "straight")
    steps = list(map(stores.newest_step, states))
    if kind != "overwriting":
        assert steps == sorted(steps)  # saved work never shrinks

    chosen = random.Random(kind).sample(range(len(states)), round(share * len(states)))
    # Always one in which best/ or a checkpoint is half replaced.
    replacing = [
        n for n, state in enumerate(states) if any(re.match(r"\.next/.*/", name) for name in state)
    ]
    for number in sorted({*chosen, replacing[1], replacing[-2]}):
        own, state = f"{store.url}/{number}", states[number]
        for name, content in state.items():
            store.write(f"{own}/{name}", content)
        new_machine()
        is_old = (
            json.loads(state.get("run.json", "{}")).get("run_id") != manifest(straight)["run_id"]
        )
        said = gpt(out=own, **command, overwrite=kind == "overwriting" and is_old)
        copy = store.download(own, tmp_path / str(number))
        assert "amaged" not in said.err and "best.json" not in said.err, number
        assert outcome(copy) == outcome(straight), number
        if "finished already" not in said.err:
            assert checkpoint_steps(copy)[-1:] == checkpoint_steps(straight), number
            assert [verify(path) for path in copy.glob("checkpoints/*")]
            assert not (copy / ".next").exists(), number
            # An extension that begins again sets aside the best/ of its first try.
            assert kind == "extending" or not (copy / "kept").exists(), said.err


@pytest.fixture
def mirror(store, new_machine, monkeypatch):
    """Opens a mirror on a machine of its own, with a proxy of its own."""
    opened = []

    def call(lease_seconds=1, machine=new_machine):
        machine()
        proxy = stores.Proxy(store)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.variables["AWS_ENDPOINT_URL"])
        own = Mirror(f"{store.url}/run", lease_seconds, 40)
        opened.append(own)
        own.proxy = proxy
        own.open(Need.RESUME)
        return own

    yield call
    for own in opened:
        own.proxy.fault = lambda *_: None
        with closing(own.proxy):
            own.close(tidy=False)


def test_one_holder_at_a_time(mirror, store, trainer, gpt, out, after_step):
    gpt(**SHORT, stop=after_step(1), status=75)
    (out / "events.jsonl").unlink()
    (out / "run.json").write_text(json.dumps(manifest(out) | {"status": "running"}))
    url = store.upload(out, f"{store.url}/run")
    first = mirror(lease_seconds=5)
    for machine in ({"machine": lambda: None}, {}):
        with pytest.raises(LastingError, match="Another run is live"):
            mirror(**machine)
    assert "Another run is live" in gpt(out=url, **SHORT, status=1).err
    assert trainer("status", url, "--json").json["state"] == "running"
    first.close(tidy=True)
    assert trainer("status", url, "--json").json["state"] == "dead"
    assert mirror()


def test_a_lease_survives_lost_answers_and_an_outage_in_which_nobody_took_it(mirror):
    own = mirror()
    for fault in ("lose", "fail"):
        own.proxy.fault = lambda method, path, fault=fault: fault if method == "PUT" else None
        time.sleep(1.2)
    own.proxy.fault = lambda *_: None
    time.sleep(0.7)
    assert not own.has_ended_the_run
    with pytest.raises(LastingError, match="Another run is live"):
        mirror()


def publish(run, mirror, mark):
    """Put a run in a working folder, with a best/ of several parts that only this call writes."""
    shutil.copytree(run, mirror.folder, dirs_exist_ok=True, copy_function=shutil.copy)
    (mirror.folder / "best/model.safetensors").write_bytes(mark * (PART_BYTES + 1))
    (mirror.folder / "events.jsonl").write_bytes(mark)
    (mirror.folder / "run.json").write_text(json.dumps(manifest(run) | {"mark": mark.decode()}))


@pytest.mark.parametrize(
    ("method", "sign"),
    [
        ("POST", "uploadId"),
        ("POST", "uploads"),
        ("PUT", "run.json"),
        thorough("PUT", "partNumber=2"),
        thorough("PUT", "events.jsonl"),
        thorough("PUT", "step-00000006/checkpoint.json"),
    ],
)
def test_a_request_that_was_held_past_its_lease_changes_nothing(
    mirror, store, gpt, out, after_step, tmp_path, method, sign
):
    gpt(**SHORT, stop=after_step(3), status=75)
    url = store.upload(out, f"{store.url}/run")
    gpt(**SHORT)
    is_held, is_released = threading.Event(), threading.Event()

    def pause(own_method, path):
        if own_method == method and sign in path:
            is_held.set()
        if is_held.is_set():
            is_released.wait()

    paused = mirror()
    paused.proxy.fault = pause
    publish(out, paused, b"a")
    assert is_held.wait(20)
    successor = mirror()
    publish(out, successor, b"b")
    successor.wait()
    successor.close(tidy=False)
    before = store.objects(url)
    is_released.set()
    with pytest.raises(LostLeaseError):
        paused.wait()
    time.sleep(0.5)  # for the request that was held
    paused.close(tidy=False)
    assert store.objects(url) == before
    assert store.read(f"{url}/best/model.safetensors")[:1] == b"b"


def test_a_run_that_has_lost_its_lease_exits_1(gpt, store, meddling):
    def take_over():
        store.write(f"{store.url}/.trainer.lease", b'{"holder": "other", "seconds": 9}')
        time.sleep(1)

    stop = meddling(1, take_over)
    said = gpt(out=store.url, **SHORT, lease_timeout=1, restarts=1, stop=stop, status=1).err
    assert ("lost its lease" in said, "lost its lock" in said, "Restart" in said) == (
        True,
        False,
        False,
    )
    assert not any(name.startswith("checkpoints") for name in store.objects(store.url))


def test_open_uploads_of_the_run_are_cancelled_and_no_others(mirror, store):
    client = Store(store.url)
    names = ["run/checkpoints/step-00000001/a b", "run/inner/model/x", "run-2/model/x"]
    for name in names:
        partial_uploads._request(client, "POST", client.key(name), {"uploads": ""})
    mirror()
    left = [key for key, _ in partial_uploads._open_uploads(client, client.key("run"))]
    assert sorted(left) == sorted(map(client.key, names[1:]))
