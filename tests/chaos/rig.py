"""Runs one pipeline's command again and again, as a process or in the image."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from helpers import CONTINUAL, GRPO, TINY, TUNE, container_engine, contents, flags, outcome

from trainer.runs.checkpoints import verify

IMAGE = "trainer:cpu-lowmem"
PROBE = Path(__file__).with_name("probe")
STEPS = 96
_COMMON = {
    "max_steps": STEPS,
    "eval_interval": 5,
    "save_interval": 4,
    "keep_checkpoints": 2,
    "export": "gguf",
    "restarts": 0,
}
_RECORDS = {**TUNE, "data": "{}/rows.jsonl"}
# Dropout wherever there is any, since a resume could get its masks wrong.
RECIPES = {
    "gpt": {**TINY, "data": "{}/text.txt", "tokenizer": "bpe:300", "dropout": 0.1},
    "continual": {**CONTINUAL, "data": "{}/text.txt", "model": "{}/gpt2", "steps_per_epoch": 8},
    "sft": {**_RECORDS, "model": "{}/gpt2"},
    "instruct": {**_RECORDS, "model": "{}/llama"},
    "lora": {**_RECORDS, "model": "{}/llama", "weights": "streamed", "lora_dropout": 0.1},
    "dpo": {**TUNE, "data": "{}/pairs.jsonl", "model": "{}/gpt2"},
    # Two steps on each batch, so that some checkpoints hold answers.
    "grpo": {**TUNE, **GRPO, "data": "{}/prompts.jsonl", "model": "{}/llama"}
    | {"reward": "regex:[aet]", "iterations": 2, "beta": 0.1},
}


engine = cache(container_engine)


def engine_says(*args):
    return subprocess.run([engine(), *map(str, args)], capture_output=True, text=True).stdout


@dataclass
class Launch:
    process: subprocess.Popen
    folder: Path  # shared with the probe
    container: str | None

    def wait_until(self, name):
        """Wait for the probe to write this file. Returns False if the process ended first."""
        sign = self.folder / name
        deadline = time.monotonic() + 300
        while not sign.exists() and self.process.poll() is None:
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.005)
        return sign.exists()

    def send(self, number):
        if self.container:
            engine_says("kill", "--signal", signal.Signals(number).name, self.container)
        else:
            self.process.send_signal(number)

    def release(self):
        (self.folder / "released").touch()

    def end(self, *statuses):
        """Wait for the exit, check its status and return the output.

        A signal gives 128 + its number, as in a shell.
        """
        status = self.process.wait(timeout=300)
        self.status = 128 - status if status < 0 else status
        output = (self.folder / "output").read_text()
        assert (self.status in statuses, "Traceback" in output) == (True, False), output[-3000:]
        return output


class Rig:
    def __init__(self, pipeline, place, inputs, folder):
        self.pipeline, self.place, self.inputs, self.folder = pipeline, place, inputs, folder
        self.out = folder / "output"
        self.out.mkdir(parents=True)
        self.inputs_in_store = self.url = None  # with these, a container gets no volume for them
        self._launches = []

    def start(self, moment=None, options=(), variables=None, words=None, **changes):
        """Launch the command.

        `options` go to the container engine. In a setting, {} is the folder of inputs.
        """
        in_image = self.place == "image"
        folder = self.folder / f"launch-{len(self._launches)}"
        folder.mkdir()
        settings = {**RECIPES[self.pipeline], **_COMMON, "out": "{out}", **changes}
        places = ("/data", "/output") if in_image else (self.inputs, self.out)
        places = (self.inputs_in_store, self.url) if self.url else places
        words = words or [self.pipeline, *flags(**settings)]
        words = [word.format(places[0], out=places[1]) for word in words]
        own_path = os.pathsep.join(filter(None, [str(PROBE), os.environ.get("PYTHONPATH")]))
        variables = {
            "PYTHONPATH": "/probe" if in_image else own_path,
            "CHAOS_FOLDER": "/signs" if in_image else str(folder),
            "CHAOS_MOMENT": json.dumps(moment),
            **(variables or {}),
        }
        container = f"trainer-chaos-{uuid.uuid4().hex}" if in_image else None
        if in_image:
            mounts = [] if self.url else [f"{self.inputs}:/data:ro", f"{self.out}:/output"]
            mounts += [f"{PROBE}:/probe:ro"]
            line = [engine(), "run", "--name", container, "--cap-drop=all"]
            line += [] if self.url else ["--read-only"]
            line += [f"--user={os.getuid()}", *options]
            line += ["--network=none"] if "--network=host" not in options else []
            line += [f"--volume={mount}" for mount in (*mounts, f"{folder}:/signs")]
            line += [f"--env={name}={value}" for name, value in variables.items()] + [IMAGE]
            variables = {}
        else:
            line = [sys.executable, "-m", "trainer"]
            variables["XDG_CACHE_HOME"] = str(self.folder / "cache")
        with (folder / "output").open("w") as log:
            # podman leaves a file named oom in its working folder when a container runs out.
            process = subprocess.Popen(
                line + words, env=os.environ | variables, cwd=self.folder, stdout=log, stderr=log
            )
        self._launches.append(Launch(process, folder, container))
        return self._launches[-1]

    def run(self, status=0, **how):
        return self.start(**how).end(status)

    def held_at(self, phase, entry=1, event=1, **how):
        launch = self.start([phase, entry, event], **how)
        assert launch.wait_until("held"), launch.end()
        return launch

    def stop_after(self, steps, **how):
        launch = self.held_at("steps", steps + 1, **how)
        launch.send(signal.SIGTERM)
        time.sleep(0.5)
        launch.release()
        launch.end(75)

    def take_over(self, run):
        shutil.copytree(run, self.out, dirs_exist_ok=True, symlinks=True)

    def saved_step(self):
        """The step of the newest checkpoint. Every visible checkpoint must be intact."""
        steps = [verify(path).progress.step for path in self.out.glob("checkpoints/step-*")]
        return max(steps, default=0)

    def saved_work(self):
        return contents(self.out / "checkpoints"), contents(self.out / "best")

    def close(self):
        for launch in self._launches:
            launch.process.kill()
            launch.process.wait()
        if containers := [launch.container for launch in self._launches if launch.container]:
            engine_says("kill", *containers)
            engine_says("rm", "--force", *containers)


def all_bytes(run):
    (export,) = run.glob("*.gguf")
    return outcome(run), contents(run / "segments"), export.read_bytes()
