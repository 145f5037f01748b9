"""A run in an object store, in containers with no volume, ends with a local run's bytes."""

import os
import signal
import threading
import time
from collections import Counter

import pytest
from rig import RECIPES, STEPS, all_bytes, engine_says
from stores import newest_step

pytestmark = pytest.mark.chaos

LEASE_SECONDS = 2


def cases(in_slice=None):
    marks = {in_slice: [pytest.mark.slice]}
    params = [pytest.param(name, marks=marks.get(name, [])) for name in RECIPES]
    return pytest.mark.parametrize("pipeline", params)


@pytest.fixture
def launch(rig, store):
    """Starts the command in a new container, whose inputs and --out are in the store."""
    rig.inputs_in_store = store.upload(rig.inputs, f"{store.url}/inputs")
    rig.url = f"{store.url}/output"

    def start(**changes):
        limits = {"lease_timeout": LEASE_SECONDS, **changes}
        return rig.start(options=["--network=host"], variables=store.proxy.variables, **limits)

    return start


@pytest.fixture
def is_straight(rig, store, straight):
    return lambda: all_bytes(store.download(rig.url, rig.out)) == all_bytes(straight.out)


def is_upload(method, path):
    return method != "GET" and "/output/" in path and ".trainer." not in path


@pytest.mark.parametrize("kills", [30, pytest.param(2, marks=pytest.mark.slice)])
@pytest.mark.parametrize("pipeline", ["gpt"])
def test_kills_at_random(rig, store, launch, is_straight, chance, record_property, kills):
    saved = 0
    for number in range(kills):
        # Most come within an upload, and the rest at any time after the launch.
        uploads, seconds = chance.randint(1, 24), chance.uniform(0, 6)
        is_timed, is_due = number % 5 == 4, threading.Event()

        def count(method, path, is_due=is_due):
            nonlocal uploads
            uploads -= is_upload(method, path)
            if uploads <= 0 and is_upload(method, path):
                is_due.set()
                return chance.choice(["stall", "lose"])  # killed before it arrives, or just after
            return None

        store.proxy.fault = count
        started = launch()
        started.wait_until("started")
        is_due.wait(seconds if is_timed else 120)
        started.send(signal.SIGKILL)
        started.end(128 + signal.SIGKILL)
        assert newest_step(store.objects(rig.url)) >= saved
        saved = newest_step(store.objects(rig.url))
        where = "in an upload" if is_due.is_set() else "at another time"
        record_property("fault", f"killed {where}, with {10 * (saved // 10)}+ steps stored")
    store.proxy.fault = lambda *_: None
    launch().end(0)
    assert is_straight()


@cases()
def test_a_store_that_fails_stalls_and_cuts_transfers(
    rig, store, launch, is_straight, chance, record_property
):
    until = None

    def fault(method, path):
        nonlocal until
        if until is None and "/output/checkpoints/" in path:
            until = time.monotonic() + 20
        left = (until or 0) - time.monotonic()
        if 8 < left < 14:
            return "fail"
        return chance.choice(["fail", "stall", "cut", "lose", None, None]) if left > 0 else None

    store.proxy.fault = fault
    assert "keeps trying" in launch(store_timeout=30).end(0)
    assert is_straight()
    for kind, count in Counter(filter(None, (own[3] for own in store.proxy.requests))).items():
        for _ in range(count):
            record_property("fault", f"a request to the store: {kind}")


@cases(in_slice="gpt")
def test_a_run_that_was_paused_past_its_lease(
    rig, store, launch, is_straight, chance, record_property
):
    uploads, is_due, is_awake = chance.randint(10, 40), threading.Event(), threading.Event()

    def hold(method, path):
        """Keep one request back too, as a network may, until the paused run wakes."""
        nonlocal uploads
        uploads -= is_upload(method, path)
        if uploads == 0 and not is_due.is_set():
            is_due.set()
            is_awake.wait(300)

    store.proxy.fault = hold
    paused = launch()
    assert is_due.wait(120)
    process = int(engine_says("inspect", "--format={{.State.Pid}}", paused.container))
    os.kill(process, signal.SIGSTOP)
    launch().end(0)
    assert newest_step(store.objects(rig.url)) == STEPS
    before = store.objects(rig.url)
    is_awake.set()
    time.sleep(0.5)
    os.kill(process, signal.SIGCONT)
    assert "lost its lease" in paused.end(1)
    assert is_straight()
    after = store.objects(rig.url)
    assert {name: after[name] for name in before} == before
    record_property("fault", "paused past its lease")


@cases()
def test_a_stop_signal_leaves_all_work_in_the_store(rig, store, launch, is_straight):
    started = launch(moment=["steps", 19, 1], save_interval=1000)
    assert started.wait_until("held")
    started.send(signal.SIGTERM)
    time.sleep(0.5)
    started.release()
    started.end(75)
    assert newest_step(store.objects(rig.url)) == 18
    assert "holds the lease" not in launch().end(0)
    assert is_straight()
