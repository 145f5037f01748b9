"""Holds the trainer at a chosen moment, so that a fault can come exactly then.

Python loads this at start-up when its folder is on PYTHONPATH. A moment is the nth call or return
within the mth entry into a phase. The faults themselves come from outside: see rig.py.
"""

import functools
import json
import os
import sys
import time
from collections import Counter
from importlib.machinery import PathFinder
from pathlib import Path

PHASES = {
    "trainer.data.tokens.prepare": {"Preparation._write": "preparing"},
    "trainer.data.records.writer": {"Writer.write_all": "preparing"},
    "trainer.engine.reference": {"Reference.fill": "reference"},
    "trainer.engine.rollouts": {"Rollouts.for_step": "sampling"},
    "trainer.generation.rewards": {"Rewards.score": "scoring"},
    "trainer.engine.learner": {"Learner.step": "steps", "Learner.evaluate": "evaluation"},
    "trainer.runs.checkpoints": {"Checkpoints.save": "saving", "Checkpoints._remove": "pruning"},
    "trainer.engine.recorder": {
        "Recorder.finish": "final write",
        "Recorder.save_segment": "segment",
    },
    "trainer.launch.final_export": {"FinalExport.write": "export"},
}
FOLDER = Path(os.environ["CHAOS_FOLDER"])
MOMENT = json.loads(os.environ["CHAOS_MOMENT"])  # phase, entry, event; or "measure"
entries = Counter()


def hold():
    (FOLDER / "held").touch()
    while not (FOLDER / "released").exists():
        time.sleep(0.005)


def watched(function, phase):
    @functools.wraps(function)
    def call(*args, **kwargs):
        entries[phase] += 1
        if MOMENT != "measure" and MOMENT[:2] != [phase, entries[phase]]:
            return function(*args, **kwargs)
        events = 0

        def count(frame, *_):
            nonlocal events
            if frame.f_globals.get("__name__", "").startswith(("trainer.", "shutil")):
                events += 1
                if events == MOMENT[-1]:
                    hold()

        sys.setprofile(count)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(None)
            if MOMENT == "measure":
                with (FOLDER / "events").open("a") as file:
                    print(json.dumps([phase, events]), file=file)
            elif events < MOMENT[-1]:
                hold()

    return call


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PHASES:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_watch(module):
            load(module)
            for place, phase in PHASES[name].items():
                owner, method = place.split(".")
                owner = getattr(module, owner)
                setattr(owner, method, watched(getattr(owner, method), phase))

        spec.loader.exec_module = load_and_watch
        return spec


if MOMENT:
    sys.meta_path.insert(0, Finder)
(FOLDER / "started").touch()
