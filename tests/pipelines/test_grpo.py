"""`trainer grpo` as a user meets it. The losses and the sampling have tests of their own."""

import shutil

import psutil
import pytest
from helpers import lines, manifest, outcome, prompts, thorough, turns, write_jsonl

from trainer.engine.learner import Learner

SHORT = {"max_steps": 3, "export": "none", "tune": "full"}
CODE = """
import asyncio, multiprocessing, os, random, re, time

LIMIT = asyncio.Semaphore(1)

def noisy(completions, **_):
    return [random.random() for _ in completions]

def faulty(completions, question, trainer_state, **_):
    if trainer_state.global_step == 2 and (fault := os.environ.get("FAULT")):
        return eval(fault)
    return noisy(completions)

async def busy(completions, level):
    async def wait():
        async with LIMIT:
            await asyncio.sleep(0)
    await asyncio.gather(wait(), wait())
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
    time.sleep(0.02)
    child.terminate()
    child.join()
    return [own and len(turns[0]["content"]) for own, turns in zip(level, completions)]

def nothing(completions):
    return [None] * len(completions)

def always(completions):
    return [1] * len(completions)

def recording(**given):
    with open(os.environ["SEEN"], "w") as file:
        print({name: own for name, own in given.items() if isinstance(own, list)}, file=file)
    return [0] * len(given["completions"])
"""


@pytest.fixture
def code(tmp_path):
    (path := tmp_path / "own.py").write_text(CODE)
    return path


def test_it_learns_and_shows_that(grpo, trainer, out):
    settings = {"learning_rate": 3e-2, "epochs": 4, "generations": 8, "val_fraction": 0.3}
    said = grpo(**settings, tune="full", export="none", eval_interval=8)
    steps, result = lines(out / "metrics.jsonl"), manifest(out)["result"]
    assert sum(step["reward"] for step in steps[-4:]) > 1 + sum(
        step["reward"] for step in steps[:4]
    )
    reward = result["metrics"]["reward"]
    assert reward["value"] == steps[-1]["val_reward"] == -result["val_loss"] > reward["initial"]
    assert reward["best"] == max(step.get("val_reward", 0) for step in steps)
    assert "val_reward" in said.out
    assert "val reward" in (status := trainer("status", out).out)
    assert "loss" not in status + (out / "model/README.md").read_text().partition("## Settings")[0]
    report = (out / "report.html").read_text()
    assert "highest reward, 1" in report
    assert "prompt, at step 1<" in report
    assert (
        trainer("grpo", "--out", out, "--eval-only", "--json").json["val_reward"] == reward["value"]
    )
    advice = trainer("eval", out, status=2).err.partition("pass ")[2].split()
    scored = trainer("eval", out, *advice, "--json").json
    assert (scored["split"], scored["metrics"]["contains"]["value"]) == ("val", reward["value"])


@pytest.mark.parametrize(
    "settings",
    [{"iterations": 3, "beta": 0.1, "tune": "full"}, thorough({}), thorough({"beta": 0.1})],
)
def test_stops_at_any_moment_change_no_byte(grpo, out, stop_at_check, tmp_path, settings):
    settings = settings | {"max_steps": 7, "export": "none", "eval_interval": 4}
    grpo(out=tmp_path / "straight", stop=(counter := stop_at_check()), **settings)
    stopped_at, nth = set(), counter.checks // 4
    while grpo(stop=stop_at_check(nth := nth + 7), status=(0, 75), **settings).status:
        stopped_at.add(manifest(out)["step"])
    assert {step % 3 for step in stopped_at} - {0}  # between the steps on one batch
    assert outcome(out) == outcome(tmp_path / "straight")


def test_flat_groups_and_repeated_answers_and_prompts_are_not_computed(grpo, out, monkeypatch):
    backward, trained = Learner._backward, []
    monkeypatch.setattr(
        Learner, "_backward", lambda *given: trained.append(given[2]) or backward(*given)
    )
    grpo(**SHORT, max_new_tokens=1, generations=6, temperature=0.3)
    steps = lines(out / "metrics.jsonl")
    assert 0 < sum(step["flat_groups"] for step in steps) < len(steps)
    for step, batches in zip(steps, trained, strict=True):
        copies = [int(count) for batch in batches for count in batch.copies]
        assert sum(copies) == (1 - step["flat_groups"]) * 4 * 6
        for batch in batches:
            distinct = {tuple(row) for row in batch.rows}
            assert len(batch.shared_rows().held) <= sum(map(len, distinct)) + len(batch.rows)
    assert max(count for batches in trained for batch in batches for count in batch.copies) > 1


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "raise --reward-timeout"),
        thorough("[float('nan')] * len(completions)", "gave nan"),
        thorough("[1.0]", "It must return a list"),
        thorough("os._exit(3)", "its process ended: exit status 3"),
    ],
)
def test_a_faulty_reward_is_named_with_its_prompt_and_loses_nothing(
    grpo, out, code, tmp_path, monkeypatch, fault, said
):
    settings = SHORT | {"reward": f"{code}:faulty", "save_interval": 9}
    monkeypatch.setenv("FAULT", fault)
    error = grpo(status=2, reward_timeout="1s", **settings).err
    assert f"{code}:faulty" in error
    assert said in error
    assert any(f"The prompt was {row['question']!r}" in error for row in prompts(22))
    assert manifest(out)["checkpoint_step"] == 2
    monkeypatch.delenv("FAULT")
    grpo(**settings)
    grpo(out=tmp_path / "straight", **settings)
    assert outcome(out) == outcome(tmp_path / "straight")


def test_a_stop_does_not_wait_for_a_slow_reward(grpo, out, code, monkeypatch, stop_at_check):
    class WhileItSleeps(stop_at_check):
        def check(self):
            self.nth = 1 if (out.parent / "asleep").exists() else None
            self.checks = 0
            super().check()

    monkeypatch.setenv("FAULT", f"open('{out.parent}/asleep', 'w'), time.sleep(600)")
    grpo(reward=f"{code}:faulty", stop=WhileItSleeps(), status=75, **SHORT)
    assert manifest(out)["checkpoint_step"] == 2


def test_a_rewards_file_is_an_input_and_runs_only_if_it_is_named(
    grpo, trainer, out, code, tmp_path
):
    grpo(f"--reward={code}:noisy", **SHORT)
    for words in (
        ["reproduce", out],
        ["grpo", "--extend", out],
        ["grpo", "--out", out, "--eval-only"],
    ):
        assert "runs only if you name it now" in trainer(*words, status=2).err
    moved = shutil.copy(code, tmp_path / "moved.py")
    trainer("reproduce", out, "--reward", f"{moved}:noisy")
    code.write_text(CODE + "# changed")
    assert (
        "the list of rewards, or the file of one"
        in grpo(f"--reward={code}:noisy", **SHORT, status=2).err
    )


def test_a_column_that_only_a_reward_reads_is_part_of_the_data(grpo, tmp_path):
    rows = [row | {"level": 1} for row in prompts(8)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    grpo(data=data, **SHORT)
    write_jsonl(data, [dict(reversed(row.items())) for row in rows])
    assert "finished already" in grpo(data=data, **SHORT).err
    write_jsonl(data, [row | {"level": 2} for row in rows])
    assert "training data has other content" in grpo(data=data, **SHORT, status=2).err


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"prompt": "Add up.", "answer": [1, 2], "label": False, "nums": {"a": 1}}, "[1, 2]"),
        ({"prompt": turns(("system", "Hi"), ("user", "Add up.")), "solution": "3"}, "3"),
        ({"question": "Sum?", "prompt": "Add up.", "answer": "3", "solution": "1 + 2"}, "3"),
        thorough({"problem": "Add up.", "solution": "1 + 2", "ground_truth": "3"}, "3"),
        thorough({"prompt": "Add up."}, None),
        thorough({"question": "Add up.", "answer": 3}, "3"),
    ],
)
def test_a_reward_gets_the_records_own_columns(grpo, code, tmp_path, monkeypatch, row, reference):
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    grpo(data=data, reward=f"{code}:recording", generations=2, **SHORT)
    seen = eval((tmp_path / "seen").read_text())
    assert {name: seen[name] for name in row} == {name: [row[name]] * 2 for name in row}
    assert seen["references"] == [reference] * 2
    assert seen["prompts"] == [row.get("prompt", "Add up.")] * 2
    assert type(seen["completions"][0]) is type(seen["prompts"][0])


def test_a_reward_may_await_and_fork_and_read_turns_and_a_column_that_some_records_lack(
    grpo, out, code, tmp_path
):
    first, second = prompts(2)
    data = write_jsonl(tmp_path / "rows.jsonl", [first, second | {"level": 1}])
    grpo(data=data, reward=f"{code}:busy", reward_timeout="10s", **SHORT)
    assert all(step["reward"] > 0 for step in lines(out / "metrics.jsonl"))


def test_a_run_goes_on_with_a_corrected_reward_which_keeps_its_weight(
    grpo, out, code, monkeypatch, tmp_path
):
    monkeypatch.setenv("FAULT", "1 / 0")
    error = grpo(f"--reward={code}:faulty", reward_weights="0,1", status=2, **SHORT).err
    assert "add --extend" in error
    code.write_text(CODE.replace("eval(fault)", "noisy(completions)"))
    assert "for other rewards" in grpo("--extend", reward="exact", status=2, **SHORT).err
    grpo("--reward=contains", "--extend", reward=f"{code}:faulty", **SHORT)
    assert (manifest(out)["settings"]["reward_weights"], manifest(out)["step"]) == ([1, 0], 3)


@pytest.mark.thorough
def test_trls_own_rewards_run_unchanged(grpo, out, tmp_path):
    (code := tmp_path / "own.py").write_text(
        "from trl.rewards import get_soft_overlong_punishment as made\noverlong = made(4, 2)"
    )
    grpo(f"--reward={code}:overlong", reward="trl.rewards:think_format_reward", **SHORT)
    step = lines(out / "metrics.jsonl")[0]
    assert step["reward/think_format_reward"] == 0
    assert step["reward/overlong"] < -0.9


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"reward": None}, "There is no --reward"),
        ({"reward": "number"}, "--reward number needs a reference answer with a number"),
        ({"reward": "json:loads"}, "Trying the rewards on made-up answers: json:loads"),
        ({"reward": "gone.py:score"}, "--reward: gone.py does not exist"),
        ({"reward_weights": "1,2"}, "2 weights for 1 reward"),
        ({"reward_weights": "0"}, "nothing to learn from"),
        ({"generations": 1}, "from 2 to"),
        ({"metric": "exact"}, "Give it as another --reward"),
        ({"parallel": "fsdp", "processes": 2}, "Pass --parallel ddp"),
        ({"seq_len": 8}, "leaves no room for an answer"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(grpo, out, monkeypatch, settings, said):
    monkeypatch.setattr(Learner, "__init__", None)
    assert said in grpo(status=2, **settings).err
    assert not (out / "run.json").exists()


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        ("exact", "Most answers are cut at --max-new-tokens 4. Raise it"),
        thorough("{}:nothing", "each gave None"),
        thorough("{}:always", "Every answer earns 1."),
    ],
)
def test_a_run_with_no_signal_says_why(grpo, out, code, reward, said):
    error = grpo(reward=reward.format(code), **SHORT | {"max_steps": 6}).err
    assert "For 5 steps no answer has had a higher reward" in error
    assert error.count(said) == 2
    assert manifest(out)["result"]["outcome"]["verdict"] == "no_signal"


def test_the_answers_generated_at_once_fit_in_memory_and_stay_with_the_run(grpo, out, after_step):
    grpo(**SHORT, generation_batch=6, stop=after_step(1), status=75)
    grpo(**SHORT)
    assert [entry["generation_batch"] for entry in manifest(out)["arithmetic"]] == [6]
    limit = f"{psutil.Process().memory_info().rss + (1 << 30)}"
    refused = grpo(**SHORT, generation_batch=10**6, memory_limit=limit, overwrite=True, status=2)
    assert "Lower --generation-batch" in refused.err


@pytest.mark.parametrize(
    "settings",
    [{}, thorough({"top_p": 0.9, "beta": 0.1, "tune": "lora"}), thorough({"compile": True})],
)
def test_the_stand_in_gpu_samples_from_each_steps_own_weights(grpo, gpu, out, settings):
    settings = SHORT | {"learning_rate": 3e-2, "dtype": "float32"} | settings
    grpo(out=(on_cpu := out.with_name("on-cpu")), **settings | {"compile": False})
    with gpu():
        grpo(device="cuda", **settings)
    ours, expected = (
        [line[name] for line in lines(run / "metrics.jsonl") for name in ("entropy", "grad_norm")]
        for run in (out, on_cpu)
    )
    assert ours == pytest.approx(expected, abs=1e-3)
    assert abs(ours[0] - ours[-2]) > 0.01 or settings["tune"] != "full"


@pytest.mark.cluster
def test_two_processes_sample_what_one_does_and_a_fault_in_one_saves_the_work(
    grpo, trainer, out, code, tmp_path, monkeypatch
):
    settings = SHORT | {"reward": f"{code}:faulty", "iterations": 2, "beta": 0.1, "max_steps": 6}
    grpo(out=tmp_path / "one", **settings)
    monkeypatch.setenv("FAULT", "noisy(completions) if os.environ['RANK'] == '0' else 1 / 0")
    grpo(processes=2, status=2, **settings)
    assert manifest(out)["checkpoint_step"] == 2
    monkeypatch.delenv("FAULT")
    grpo(processes=2, **settings)
    for one, two in zip(
        *(lines(run / "metrics.jsonl") for run in (tmp_path / "one", out)), strict=True
    ):
        assert two["tokens"] == one["tokens"]
        for name in ("reward", "entropy", "loss", "grad_norm"):
            assert two[name] == pytest.approx(one[name], abs=1e-4)
