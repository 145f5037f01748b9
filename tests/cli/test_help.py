import os
import re
import shlex
import subprocess
import sys

import pytest
from helpers import command, program

from trainer.cli.commands import Commands
from trainer.cli.output import Output
from trainer.host.signals import StopRequest
from trainer.pipelines.registry import PIPELINES

COMMANDS = {command.name: command for command in Commands(StopRequest(), Output()).all()}


@pytest.fixture(autouse=True)
def small_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_the_first_screen_lists_every_command(trainer):
    screen = "\n".join(trainer("--help").out.splitlines()[:25])
    assert [name for name in COMMANDS if f"\n  {name} " not in screen] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_has_an_example_that_parses_and_lists_each_flag_once(trainer, name):
    shown, command = trainer(name, "--help").out, COMMANDS[name]
    _, called, *args = shlex.split(re.search("Example: (.*)", shown)[1])
    assert called == name
    command.make_context(name, args)
    listed = re.findall(r"^  --(?:\[no-\])?([\w-]+)", shown, re.MULTILINE)
    declared = [own.opts[0][2:] for own in command.params if own.param_type_name == "option"]
    if hasattr(command, "schema"):
        declared = [setting.shown_name for setting in command.schema.declarations().values()]
    assert sorted(listed) == sorted(option.replace("_", "-") for option in declared)
    if name in PIPELINES:
        screen = "\n".join(shown.splitlines()[:24])
        assert all(
            text in screen for text in ("Example:", "--data", "--out", "--preset", "dry-run")
        )
        most_used = shown.partition("Most used:\n")[2].partition("\n\n")[0]
        assert 9 <= len(re.findall("^  --", most_used, re.MULTILINE)) <= 12


def test_zsh_is_offered_a_value_with_the_flag_that_it_would_replace():
    variables = {"_TRAINER_COMPLETE": "zsh_complete", "COMP_CWORD": "2"}
    variables["COMP_WORDS"] = "trainer gpt --preset=cp"
    said = subprocess.check_output(command(), env=os.environ | variables, text=True)
    assert "--preset=cpu_quick" in said.splitlines()


def test_a_default_is_what_a_user_gets_with_the_default_preset(trainer):
    assert "0 is all. [default: 50]" in " ".join(trainer("instruct", "--help").out.split())


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sta", "status"),
        ("gpt --max-", "--max-steps --max-time"),
        ("gpt --preset rtx", "rtx3090_8h rtx3090_quality"),
        ("lora --preset o", "offload"),
        ("sft --report-to t", "tensorboard"),
        ("k8s l", "lora"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""eval "$(_TRAINER_COMPLETE=bash_source trainer)"
        COMP_WORDS=(trainer {typed}); COMP_CWORD={len(typed.split())}
        _trainer_completion trainer; echo "${{COMPREPLY[@]}}" """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    said = subprocess.check_output([program("bash"), "-c", script], env=os.environ | {"PATH": path})
    assert sorted(said.decode().split()) == offered.split()
