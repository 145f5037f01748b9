"""SIGKILL and SIGTERM at seeded moments: a run gets one in each phase, and then finishes."""

import json
import signal
import time

import pytest
from helpers import logged_steps, manifest, wait_for
from rig import RECIPES, all_bytes

from trainer.runs.folder import RunFolder

pytestmark = pytest.mark.chaos
# Each phase, with the most entries into it that may come before the signal. None means that the
# clock picks the moment, which can also land within the libraries' own code.
PHASES = {
    "preparing": 1,
    "reference": 1,
    "start-up": None,
    "sampling": 3,
    "scoring": 9,
    "steps": 6,
    "evaluation": 2,
    "saving": 3,
    "pruning": 2,
    "training": None,
    "final write": 1,
    "export": 1,
}
ONLY_IN = {"reference": "dpo", "sampling": "grpo", "scoring": "grpo"}
RUNS = [
    pytest.param(
        name,
        place,
        n,
        marks=[pytest.mark.slice] if (name, place, n) == ("lora", "image", 0) else [],
    )
    for n in range(3)
    for name in RECIPES
    for place in ("image", "process")
]


def launched_until(rig, phase, straight, chance):
    if entries := PHASES[phase]:
        launch = rig.start(
            [phase, chance.randint(1, entries), chance.randint(1, straight.events[phase])]
        )
        launch.wait_until("held")
        return launch
    events = RunFolder(rig.out).events
    before, launch = events.size, rig.start()
    launch.wait_until("started")
    if phase == "start-up":
        due = time.monotonic() + chance.random() * 0.9 * straight.seconds[phase]
        wait_for(lambda: time.monotonic() > due or events.size > before, launch.process)
    else:  # early in what is left, since the later phases need steps too
        wait_for(lambda: events.size > before, launch.process)
        time.sleep(chance.random() * 0.1 * straight.seconds[phase])
    return launch


@pytest.mark.parametrize("pipeline", ["continual"])
def test_kills_at_the_end_of_a_segment_lose_nothing(rig, straight, chance, record_property):
    """Kill while the segment's model is written, and between that and its checkpoint."""
    for event in (chance.randint(1, straight.events["segment"]), 10**9):
        launch = rig.held_at("segment", 2, event)
        launch.send(signal.SIGKILL)
        launch.end(137)
    rig.run()
    assert all_bytes(rig.out) == all_bytes(straight.out)
    record_property("fault", "two kills at the end of a segment")


@pytest.mark.parametrize(("pipeline", "place", "number"), RUNS)
def test_signals_in_every_phase_lose_nothing(rig, straight, chance, record_property, number):
    saved = 0
    for phase in PHASES:
        if ONLY_IN.get(phase, rig.pipeline) != rig.pipeline:
            continue
        sent = chance.choice([signal.SIGKILL, signal.SIGTERM])
        launch = launched_until(rig, phase, straight, chance)
        if launch.process.poll() is not None:  # the last signal came too late to stop the run
            assert manifest(rig.out)["status"] == "finished", launch.end()
            launch.end(0)
            break
        began = time.monotonic()
        launch.send(sent)
        if sent == signal.SIGTERM:
            time.sleep(0.1)
            launch.release()
        statuses = [137] if sent == signal.SIGKILL else [75]
        if phase == "training" or (sent == signal.SIGTERM and phase in ("final write", "export")):
            statuses.append(0)
        if (phase, rig.place, sent) == ("start-up", "process", signal.SIGTERM):
            statuses.append(143)  # only the image can hold a signal until Python has started
        launch.end(*statuses)
        moment = {"phase": phase, "signal": sent.name, "pipeline": rig.pipeline, "place": rig.place}
        record_property("moment", moment | {"seconds": time.monotonic() - began})

        assert rig.saved_step() >= (
            logged_steps(rig.out) if launch.status == 75 and phase != "start-up" else 0
        )
        assert saved <= (saved := rig.saved_step())
        if launch.status == 0:
            assert all_bytes(rig.out) == all_bytes(straight.out)

    rig.run()
    assert all_bytes(rig.out) == all_bytes(straight.out)
    assert not [path for path in rig.out.glob("**/.*.partial") if ".cache" not in path.parts]
    if number == 0:
        said = rig.run(words=["reproduce", "{out}", "--json"])
        assert json.loads(said.splitlines()[-1])["weights_sha256"]["replayed"]
        record_property("fault", "a run that got those signals is reproduced")
