"""What a release has stored opens in every later one, and what scripts call stays there."""

import json
import shutil

import click
import pytest
from helpers import ROOT, contents, lines, manifest

from trainer.cli.commands import Commands
from trainer.cli.output import Output
from trainer.host.signals import StopRequest
from trainer.settings.declare import variable
from trainer.settings.layers import RESERVED_VARIABLES

FIXTURES = ROOT / "tests/fixtures"
STORED = [
    (path.parent.name, name)
    for path in sorted(FIXTURES.glob("*/runs.json"))
    for name in json.loads(path.read_text())
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    def call(release):
        monkeypatch.chdir(folder := shutil.copytree(FIXTURES / release, tmp_path / "stored"))
        return folder, json.loads((folder / "runs.json").read_text())

    return call


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_stored_run_opens_and_resumes(trainer, stored, release, name):
    folder, runs = stored(release)
    run, command = folder / name, [*runs[name]["command"], "--out", name]
    before = contents(run)
    base = ["--base-model=base"] if command[0] == "lora" else []
    trainer("sample", name, "--prompt=the", "--max-new-tokens=2", *base)
    trainer("eval", name, *base)
    trainer("export", name, "--out=a.gguf", *base)
    trainer("reproduce", name, "--tolerance=1e-3")
    assert contents(run) == before

    said = trainer(*command)
    if name.endswith("finished"):
        assert contents(run) == before
    else:
        assert ("from step 4" in said.out, "damaged" in said.err) == (True, False)
    losses = [line["loss"] for line in lines(run / "metrics.jsonl")]
    assert losses == pytest.approx(runs[name]["losses"], abs=1e-4)
    trainer(*command, "--resume", name, "--max-steps=7")
    assert (manifest(run)["step"], manifest(run)["origins"][0]["step"]) == (7, 6)


def test_a_stored_checkpoint_in_shards_opens_and_resumes(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "format-2", tmp_path / "stored"))
    saved = "gpt-sharded/checkpoints/step-00000004"
    trainer("sample", saved, "--prompt=the", "--max-new-tokens=2")
    trainer("gpt", "--extend", saved, "--out=again", "--processes=1")
    losses = [lines(folder / run / "metrics.jsonl")[-1]["loss"] for run in ("gpt-sharded", "again")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize(
    "file",
    [
        "gpt-stopped/run.json",
        "gpt-stopped/checkpoints/step-00000004/checkpoint.json",
        "tokens/meta.json",
    ],
)
def test_a_newer_format_is_refused_and_left_alone(trainer, stored, file):
    folder, runs = stored("format-1")
    (folder / file).write_text(json.dumps({"format": 3, "all else": "is different"}))
    before = contents(folder)
    commands = [[*runs["gpt-stopped"]["command"], "--out=gpt-stopped"]]
    if "run" not in file:
        commands += [["eval", "gpt-stopped"]]
    if "checkpoint" not in file:
        commands += [["reproduce", "gpt-stopped"]]
    if "run" in file:
        commands += [["diff", "gpt-stopped", "gpt-finished"], [*commands[0], "--overwrite"]]
    for command in commands:
        assert "has format 3" in trainer(*command, status=2).err
    assert contents(folder) == before


def interface():
    names = {"(any)": set(RESERVED_VARIABLES)}
    for command in Commands(StopRequest(), Output()).all():
        parameters = [*command.params, *getattr(command, "options", ())]
        options = [parameter for parameter in parameters if isinstance(parameter, click.Option)]
        flags = {name for option in options for name in (*option.opts, *option.secondary_opts)}
        spellings = command.schema.spellings() if hasattr(command, "schema") else ()
        names[command.name] = flags | set(map(variable, spellings))
    return names


def test_no_command_flag_or_variable_vanishes():
    frozen = {}
    for block in (FIXTURES / "interface.txt").read_text().split("\n\n")[1:]:
        command, *names = block.split()
        frozen[command] = set(names)
    now = interface()
    gone = [(command, name) for command in frozen for name in frozen[command] - now[command]]
    assert gone == [], "scripts use these: keep them, as aliases if need be"
    new = [(command, name) for command in now for name in now[command] - frozen.get(command, set())]
    assert new == [], "add these to tests/fixtures/interface.txt"
