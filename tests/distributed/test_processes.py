"""Several real processes under torchrun, over gloo."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import transformers
from helpers import (
    ROOT,
    TINY,
    TUNE,
    checkpoint_steps,
    command,
    flags,
    lines,
    logged_steps,
    manifest,
    outcome,
    questions,
    spawn,
    thorough,
    wait_for,
    write_jsonl,
)
from safetensors.torch import load_file
from tiny_models import save_chat_model

LONG = TINY | {"max_steps": 10**6, "eval_interval": 10**6, "save_interval": 20, "processes": 2}


def assert_same_losses(run, other):
    for name in ("loss", "grad_norm", "val_loss", "tokens"):
        ours, theirs = (
            [line[name] or 0 for line in lines(folder / "metrics.jsonl")] for folder in (run, other)
        )
        assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-4 if name == "grad_norm" else 0.0), (
            name
        )


def workers_of(process):
    below = psutil.Process(process.pid).children(recursive=True)
    found = [child for child in below if "LOCAL_RANK" in child.environ()]
    return sorted(found, key=lambda worker: worker.environ()["RANK"])


def ended(process, status):
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (status, False), said
    return said


@pytest.fixture
def start(data, out):
    """Starts `gpt` as a program, and waits until it trains."""
    started = []

    def call(until=1, **changes):
        started.append(
            process := spawn("gpt", *flags(**LONG | {"data": data, "out": out} | changes))
        )
        logged = logged_steps(out)
        wait_for(lambda: logged_steps(out) >= logged + until, process)
        return process

    yield call
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.cluster
def test_a_run_that_went_from_one_process_to_two_is_reproduced(gpt, trainer, after_step, text, out):
    recipe = {"data": text, "tokenizer": "bytes", "dropout": 0.1}
    gpt(**recipe, stop=after_step(5), status=75)
    gpt(**recipe, processes=2)
    assert trainer("reproduce", out, "--json").json["steps_compared"] == 12


@pytest.mark.cluster
@pytest.mark.parametrize("pipeline", [thorough("sft"), "lora"])
def test_a_mix_gives_the_same_losses_on_three_processes(pipeline, tune, out, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", questions(9, seed=100))
    settings = {"pipeline": pipeline, "data_weights": "1,2", "val_fraction": 0.2}
    settings |= {"batch_size": 1, "grad_accum": 5}
    tune("--data", other, out=tmp_path / "one", **settings)
    tune("--data", other, processes=3, **settings)
    assert manifest(out)["environment"]["processes"] == 3
    assert_same_losses(out, tmp_path / "one")
    ours, theirs = (lines(run / "metrics.jsonl")[-1] for run in (out, tmp_path / "one"))
    for name in ("val_loss/records", "val_loss/other"):
        assert ours[name] == pytest.approx(theirs[name], abs=1e-4)


@pytest.mark.parametrize(
    ("pipeline", "parallel"),
    [
        ("gpt", "ddp"),
        pytest.param("sft", "fsdp", marks=pytest.mark.cluster),
        pytest.param("gpt", "fsdp", marks=[pytest.mark.cluster, pytest.mark.thorough]),
        pytest.param("sft", "ddp", marks=[pytest.mark.cluster, pytest.mark.thorough]),
        pytest.param("lora", "ddp", marks=[pytest.mark.cluster, pytest.mark.thorough]),
        pytest.param("lora", "fsdp", marks=[pytest.mark.cluster, pytest.mark.thorough]),
    ],
)
def test_two_processes_match_one(pipeline, parallel, gpt, tune, out, tmp_path):
    # Three rows do not divide, and an epoch's last step leaves one process without any.
    sizes = {"batch_size": 1, "grad_accum": 3}
    if pipeline == "gpt":
        train, settings = gpt, sizes
    else:
        train = tune
        settings = sizes | {"pipeline": pipeline, "tokens_per_pass": 40, "val_fraction": 0.14}
        settings |= {"optimizer": "muon"} if pipeline == "sft" else {"weights": "resident"}
    train(out=tmp_path / "one", **settings)
    train(processes=2, parallel=parallel, **settings)
    assert_same_losses(out, tmp_path / "one")
    run = manifest(out)
    assert (run["environment"]["processes"], run["settings"]["parallel"]) == (2, parallel)
    for folder in ("model", "best", f"checkpoints/step-{run['step']:08d}"):
        for path in (tmp_path / "one" / folder).glob("*.safetensors"):
            shards = (out / folder).glob(f"{path.stem}*.safetensors")
            ours = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
            torch.testing.assert_close(ours, load_file(path), atol=2e-3, rtol=1e-2)
    if pipeline != "lora":
        transformers.AutoModelForCausalLM.from_pretrained(out / "model")


@pytest.mark.cluster
def test_shards_of_a_tied_model_that_cannot_pack_and_gains_tokens(tune, out, tmp_path):
    model = save_chat_model(tmp_path / "base", "gemma2", vocab_size=271, tie_word_embeddings=True)
    settings = {"pipeline": "instruct", "model": model, "epochs": 1, "gradient_checkpointing": True}
    tune(out=tmp_path / "one", **settings)
    tune(processes=2, parallel="fsdp", **settings)
    assert_same_losses(out, tmp_path / "one")
    assert transformers.AutoModelForCausalLM.from_pretrained(out / "model").config.vocab_size > 271


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("pipeline", "parallel", "is_tied"),
    [
        thorough("lora", "ddp", False),
        ("lora", "fsdp", True),
        thorough("sft", "fsdp", False),
    ],
)
def test_two_processes_add_tokens_as_one_does(pipeline, parallel, is_tied, tune, out, tmp_path):
    model = save_chat_model(tmp_path / "base", vocab_size=313, tie_word_embeddings=is_tied)
    settings = {"pipeline": pipeline, "model": model, "epochs": 1, "add_tokens": "the cat,a dog"}
    tune(out=tmp_path / "one", **settings)
    tune(processes=2, parallel=parallel, **settings)
    assert_same_losses(out, tmp_path / "one")


@pytest.mark.cluster
def test_continual_with_a_module_of_ones_own(continual, out, tmp_path):
    factory = f"{ROOT}/configs/examples/own_model.py:build"
    settings = {"model": None, "model_factory": factory, "tokenizer": "char", "max_steps": 14}
    continual(out=tmp_path / "one", **settings)
    assert "--max-segments" in continual(processes=2, max_segments=1, status=75, **settings).err
    continual(**settings)
    assert_same_losses(out, tmp_path / "one")
    assert manifest(out)["environment"]["processes"] == 2  # as it was, though not asked for again


SHORT_OF_MEMORY = """
import os, torch

class Model(torch.nn.Embedding):
    def forward(self, ids):
        if len(ids) > 1 and os.environ.get("RANK") == "1" and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(ids)

def build(vocab_size):
    return Model(vocab_size, vocab_size)
"""


@pytest.mark.cluster
def test_when_a_step_does_not_fit_in_one_process_all_shrink_it(continual, out, tmp_path):
    (tmp_path / "short.py").write_text(SHORT_OF_MEMORY)
    settings = {"model": None, "model_factory": f"{tmp_path}/short.py:build", "tokenizer": "char"}
    settings |= {"max_steps": 4, "batch_size": 4, "grad_accum": 1}
    continual(out=tmp_path / "one", **settings)
    assert "smaller micro-batches" in continual(processes=2, **settings).err
    assert_same_losses(out, tmp_path / "one")


# With three, the order in which gradients are added up shows in the last bit.
@pytest.mark.parametrize(("parallel", "processes"), [thorough("ddp", 3), ("fsdp", 2)])
@pytest.mark.cluster
def test_a_signal_to_any_process_stops_all_and_a_rerun_gives_the_same_bytes(
    parallel, processes, start, gpt, out, tmp_path
):
    settings = {"parallel": parallel, "processes": processes, "dropout": 0.1, "max_steps": 60}
    settings |= {"eval_interval": 25, "save_interval": 100}
    process = start(until=3, **settings)
    workers_of(process)[-1].terminate()
    assert "Stopped by SIGTERM" in ended(process, 75)
    assert (manifest(out)["status"], checkpoint_steps(out)) == ("stopped", [manifest(out)["step"]])
    (alone := tmp_path / "alone").mkdir()
    subprocess.run(["cp", "-R", f"{out}/.", alone], check=True)

    gpt(**settings)
    gpt(out=tmp_path / "straight", **settings)
    assert outcome(out) == outcome(tmp_path / "straight")

    assert f"processes {processes} to 1" in gpt(out=alone, **settings | {"processes": 1}).err
    final = [manifest(folder)["result"]["val_loss"] for folder in (alone, out)]
    assert final[0] == pytest.approx(final[1], abs=0.1)  # its dropout masks are others


@pytest.mark.cluster
def test_a_checkpoint_of_one_process_resumes_in_shards(gpt, out, stopped):
    gpt(processes=2, parallel="fsdp")
    assert_same_losses(out, stopped)


@pytest.mark.cluster
def test_the_launcher_forwards_signals_and_takes_its_processes_with_it(start, out):
    process = start(save_interval=10**6, overwrite=True, peer_timeout=2)
    process.send_signal(signal.SIGTSTP)
    wait_for(lambda: all(worker.status() == "stopped" for worker in workers_of(process)), process)
    time.sleep(3)  # longer than a peer may be silent
    process.send_signal(signal.SIGCONT)
    process.send_signal(signal.SIGUSR1)
    wait_for(lambda: checkpoint_steps(out), process)
    wait_for(lambda: logged_steps(out) > checkpoint_steps(out)[0], process)  # new work to save
    process.terminate()
    assert "without --overwrite" in ended(process, 75)
    assert len(checkpoint_steps(out)) == 2

    process = start()
    everyone = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate(timeout=30)  # they hold its pipe open while they live
    assert len(everyone) == 3


def test_a_stop_during_start_up_is_not_lost(data, out):
    process = spawn("gpt", *flags(**LONG, data=data, out=out))
    wait_for(lambda: len(psutil.Process(process.pid).children(recursive=True)) >= 2, process)
    process.terminate()
    ended(process, 75)


@pytest.mark.parametrize(
    ("rank", "number", "said"),
    [(0, signal.SIGKILL, "Process 0 was killed"), (1, signal.SIGSTOP, "heard of process 1")],
)
@pytest.mark.cluster
def test_a_lost_process_ends_the_run(rank, number, said, start, out):
    process = start(until=25, peer_timeout=4)
    workers = workers_of(process)
    workers[rank].send_signal(number)
    assert said in ended(process, 1)
    assert checkpoint_steps(out)
    time.sleep(0.2)
    assert not any(worker.is_running() and worker.status() != "zombie" for worker in workers)


@pytest.mark.cluster
def test_restarts_start_all_processes_anew(start, out):
    process = start(until=25, restarts=1, restart_delay=0)
    workers_of(process)[1].kill()
    wait_for(lambda: "resume" in (out / "events.jsonl").read_text(), process)
    assert "restart" in [event["event"] for event in lines(out / "events.jsonl")]


@pytest.mark.cluster
def test_shards_of_experts_are_saved_under_their_published_names(tune, out, tmp_path):
    model = save_chat_model(tmp_path / "base", "mixtral")
    tune(model=model, processes=2, parallel="fsdp", max_steps=2)
    names = [load_file(folder / "model.safetensors").keys() for folder in (model, out / "model")]
    assert names[0] == names[1]


@pytest.mark.cluster
def test_bad_input_is_said_once_and_leaves_nothing(data, out):
    settings = flags(**TINY | {"seq_len": 10**5}, data=data, out=out, processes=2)
    assert ended(spawn("gpt", *settings), 2).count("Add text") == 1
    assert not out.exists()


@pytest.mark.cluster
def test_under_ones_own_torchrun(tune, chat_model, records, out, tmp_path):
    settings = TUNE | {"model": chat_model, "data": records, "out": out, "log_format": "json"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ran = subprocess.run(
        [*torchrun, *command("lora", *flags(**settings))[1:]], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    events = [json.loads(line)["event"] for line in ran.stdout.splitlines()]
    assert (events.count("start"), events.count("finish")) == (1, 1)
    tune(pipeline="lora", out=tmp_path / "one")
    assert_same_losses(out, tmp_path / "one")
    assert (out / "out-lora-f16.gguf").exists()


@pytest.fixture
def nodes():
    """Two network namespaces with a cable between them. Starts a command in either."""
    names = [f"trainer-test-{os.getpid()}-{number}" for number in range(2)]
    started = []

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `ip netns`, which takes root")
    ip("netns", "add", names[1])
    ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", names[1])
    for number, name in enumerate(names):
        ip("-n", name, "address", "add", f"192.0.2.{number + 1}/24", "dev", "cable")
        for link in ("lo", "cable"):
            ip("-n", name, "link", "set", link, "up")

    def start(number, *args):
        variables = os.environ | {"JOB_COMPLETION_INDEX": str(number), "MASTER_ADDR": "192.0.2.1"}
        line = ["ip", "netns", "exec", names[number], *command(*args, "--nodes=2")]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(line, env=variables, **options))
        return started[-1]

    start.cable = lambda state: ip("-n", names[1], "link", "set", "cable", state)
    yield start
    for process in started:
        process.kill()
        process.communicate()
    for name in names:
        ip("netns", "delete", name)


@pytest.mark.cluster
def test_two_nodes_of_which_one_dies_resume_to_the_same_bytes(nodes, gpt, data, out, tmp_path):
    settings = TINY | {"max_steps": 90, "eval_interval": 30, "save_interval": 10, "data": data}
    settings |= {"parallel": "fsdp", "peer_timeout": 5}

    def both():
        places = (out, tmp_path / "not-shared")
        return [nodes(n, "gpt", *flags(**settings, out=places[n])) for n in range(2)]

    first, second = both()
    wait_for(lambda: logged_steps(out) >= 12, first)
    nodes.cable("down")  # as when a machine loses power: no connection is closed
    second.kill()
    assert "Nothing has been heard" in ended(first, 1)
    assert manifest(out)["status"] == "failed"

    nodes.cable("up")
    first, second = both()
    wait_for(lambda: logged_steps(out) >= 40, first)
    second.terminate()
    for node in (first, second):
        ended(node, 75)
    for node in both():
        ended(node, 0)
    gpt(out=tmp_path / "straight", processes=2, **settings)
    assert outcome(out, same_command=False) == outcome(tmp_path / "straight", same_command=False)
    assert not (tmp_path / "not-shared").exists()


@pytest.mark.cluster
def test_nodes_with_other_data_are_refused_on_both(nodes, text, out, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(text.read_text()[::-1])
    settings = flags(**TINY, out=out, tokenizer="bytes")
    started = [nodes(n, "gpt", *settings, "--data", path) for n, path in enumerate((text, other))]
    for node in started:
        assert "In process 1: the data has other content" in ended(node, 2)
    started = [nodes(n, "gpt", *settings, "--data", text, "--processes", n + 1) for n in range(2)]
    for node in started:
        assert "number of processes" in ended(node, 2)


@pytest.mark.cluster
def test_a_node_that_stays_alone_gives_up(nodes, data, out):
    node = nodes(0, "gpt", *flags(**TINY, data=data, out=out, join_timeout=2))
    assert "--join-timeout" in ended(node, 1)


@pytest.mark.cluster
@pytest.mark.parametrize("parallel", [thorough("ddp"), "fsdp"])
def test_two_processes_score_and_stop_early_as_one_does(parallel, tune, out, tmp_path):
    (own := tmp_path / "own.py").write_text(
        "def letters(completions, **_):\n    return [len(set(text)) for text in completions]"
    )
    settings = {"metric": f"{own}:letters", "val_fraction": 0.14, "max_new_tokens": 3}
    settings |= {"max_steps": 40, "eval_interval": 3, "patience": 1, "learning_rate": 0.01}
    tune(out=tmp_path / "one", **settings)
    tune(processes=2, parallel=parallel, **settings)
    ours, theirs = (
        [line.get("val_letters", -1) for line in lines(run / "metrics.jsonl")]
        for run in (out, tmp_path / "one")
    )
    assert ours == pytest.approx(theirs) and max(ours) > 0
    assert manifest(out)["result"]["stopped_early"]
