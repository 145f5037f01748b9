"""The Python API. Each call starts a real process, so the slower cases run with `cluster`."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import (
    GRPO,
    TINY,
    TUNE,
    logged_steps,
    manifest,
    outcome,
    prompts,
    questions,
    wait_for,
    weights_of,
)

import trainer as api

ENDLESS = TINY | {"max_steps": 10**6, "eval_interval": 10**6, "save_interval": 10**6}


def test_importing_loads_nothing_and_offers_only_the_public_names():
    code = """import sys, trainer
print(*sorted(name for name in sys.modules if name.startswith("trainer")))
print(*(getattr(trainer, name).__name__ for name in trainer.__all__))
print(*{"numpy", "torch", "transformers", "pyarrow", "obstore"} & {*sys.modules})"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == [
        "trainer trainer.errors",
        "InputError Run TrainerError open_run plan train",
        "",
    ]


def test_python_and_the_command_line_continue_each_other_to_the_same_bytes(
    tune, chat_model, out, tmp_path, after_step, capsys
):
    tune(pipeline="lora", out=tmp_path / "straight")
    tune(pipeline="lora", stop=after_step(2), status=75)
    before, seen = (dict(os.environ), signal.getsignal(signal.SIGINT)), []
    threads = set(threading.enumerate())  # those of earlier tests may end meanwhile
    run = api.train(
        "lora", model=chat_model, data=questions(22), out=out, on_step=seen.append, **TUNE
    )
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before
    assert set(threading.enumerate()) <= threads
    assert outcome(out, same_command=False) == outcome(tmp_path / "straight", same_command=False)
    assert (run.status, run.path, run.result) == ("finished", str(out), manifest(out)["result"])
    assert [step["loss"] for step in seen] == [step["loss"] for step in run.metrics[2:]]
    assert "step 3/12  loss" in capsys.readouterr().out
    assert "finished already" in tune(pipeline="lora").err


def test_on_step_stops_the_run_which_has_no_result_yet(gpt, data, out, capsys):
    run = api.train(
        "gpt", **ENDLESS, data=data, out=out, quiet=True, on_step=lambda s: s["step"] > 2
    )
    assert (run.status, capsys.readouterr().out) == ("stopped", "")
    assert manifest(out)["checkpoint_step"] >= 3
    with pytest.raises(api.TrainerError, match="has no result: it is stopped"):
        run.result  # noqa: B018
    assert "&lt;polyline" in run._repr_html_()


@pytest.mark.parametrize(
    ("pipeline", "settings", "cause"),
    [
        ("lorra", {}, "Did you mean lora"),
        ("gpt", {"learning_rate": -1}, "--learning-rate must be a number"),
        ("gpt", {"max_step": 1}, "Did you mean --max-steps"),
        ("gpt", {"dry_run": True}, "is no keyword"),
        ("sft", {"model": object()}, "model cannot be a object"),
    ],
)
def test_bad_settings_raise(pipeline, settings, cause, capsys):
    with pytest.raises(api.InputError, match=cause):
        api.train(pipeline, **settings)
    assert capsys.readouterr() == ("", "")


def test_only_a_run_opens(tmp_path):
    with pytest.raises(api.InputError, match="is not a run"):
        api.open_run(tmp_path)


SCRIPT = """
import json, sys, trainer
try:
    trainer.train("gpt", **json.loads(sys.argv[1]))
except KeyboardInterrupt:
    print("after", trainer.open_run(json.loads(sys.argv[1])["out"]).status)
"""


@pytest.mark.cluster
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_run_saves_when_its_caller_is_interrupted_or_killed(data, out, number):
    settings = json.dumps(ENDLESS | {"data": str(data), "out": str(out), "quiet": True})
    line = [sys.executable, "-c", SCRIPT, settings]
    # A shell's background job, as CI may be, ignores interrupts.
    hearing = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **hearing) as caller:
        wait_for(lambda: logged_steps(out) > 2, caller)
        caller.send_signal(number)
        said = caller.communicate(timeout=60)[0]
    assert said == ("after stopped\n" if number == signal.SIGINT else "")
    with subprocess.Popen(["sleep", "60"]) as clock:
        wait_for(lambda: manifest(out)["status"] == "stopped", clock)
        clock.kill()
    assert manifest(out)["checkpoint_step"] == manifest(out)["step"] > 2


@pytest.mark.cluster
def test_a_reward_that_is_a_function_trains_and_is_replayed(
    trainer, grpo, chat_model, out, tmp_path
):
    wanted = "e"

    def letters(completions, **_):
        return [text.count(wanted) for text in completions]

    settings = TUNE | GRPO | {"max_steps": 2, "reward": [letters, "contains"]}
    run = api.train("grpo", model=chat_model, data=prompts(22), out=out, **settings)
    assert {"reward/letters", "reward/contains"} <= run.metrics[0].keys()
    spec = run.settings["reward"][0]
    grpo("--reward=contains", reward=spec, max_steps=2, out=tmp_path / "command")
    assert weights_of(out) == weights_of(tmp_path / "command")


@pytest.mark.cluster
def test_a_runs_methods_give_what_the_commands_give(tune, trainer, out, tmp_path):
    tune(pipeline="lora", add_tokens="the cat", export="none")
    run, greedy = api.open_run(out), {"temperature": 0, "max_new_tokens": 6}
    said = trainer("sample", out, "--prompt=Hi", "--temperature=0", "--max-new-tokens=6", "--json")
    chat = [{"role": "user", "content": "Hi"}]
    assert run.generate(["a dog", "Hi", chat], **greedy)[1:] == [said.json["completion"]] * 2

    model, tokenizer = run.load()
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**asked, do_sample=False, max_new_tokens=6)[
        0, asked["input_ids"].shape[1] :
    ]
    assert (
        tokenizer.decode(new, skip_special_tokens=True).strip() == said.json["completion"].strip()
    )

    scored = run.evaluate(questions(3), metric=lambda completions: [7] * len(completions), **greedy)
    assert scored["metrics"]["metric"]["value"] == 7
    assert Path(run.export(tmp_path / "a.gguf", merge=True)).read_bytes()[:4] == b"GGUF"


@pytest.mark.cluster
def test_a_plan_trains_nothing_and_a_bad_row_is_named(chat_model, out):
    settings = TUNE | {"model": chat_model, "out": out}
    plan = api.plan("sft", data=questions(22), **settings)
    assert (plan["steps"], plan["settings"]["epochs"], out.exists()) == (12, 2, False)
    with pytest.raises(api.InputError, match=r"^data, line 3\b.*\n."):
        api.plan("sft", data=[*questions(2), {"question": "Why?"}], **settings)
