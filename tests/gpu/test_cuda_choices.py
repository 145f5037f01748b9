"""What is done for a GPU, as far as a CPU can show it. benchmarks/gpu_check.py has the rest."""

import dataclasses
import os
import shutil
import socket
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from helpers import (
    TUNE,
    command,
    flags,
    lines,
    logged_steps,
    manifest,
    model_of,
    outcome,
    stand_in_driver,
    thorough,
)
from safetensors.torch import load_file
from tiny_models import save_chat_model, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.checkpoint.state import StreamedState
from trainer.distributed.group import ProcessGroup
from trainer.engine import learner
from trainer.engine.learner import Learner
from trainer.errors import InputError
from trainer.host import devices, gpus
from trainer.launch.torchrun import count_processes
from trainer.models.footprint import RowSizes, config_footprint, gpt_footprint
from trainer.models.kernels import packing
from trainer.models.source import ModelSource
from trainer.models.streaming import nf4
from trainer.objectives import head as heads
from trainer.objectives.loss import ModelLoss
from trainer.pipelines.gpt import GptSettings
from trainer.pipelines.lora import LoraSettings
from trainer.pipelines.sft import SftSettings
from trainer.pipelines.weights.adapter import AdapterWeights
from trainer.pipelines.weights.full import FullWeights
from trainer.pipelines.weights.pretrained import DataNeeds
from trainer.planning.arithmetic import choose_device
from trainer.planning.memory import Planner
from trainer.settings.layers import resolve

GIB = 1 << 30


@pytest.fixture
def card(monkeypatch):
    """Has torch report these cards. Nothing can be computed on them."""

    def install(capability=(8, 6), gibibytes=24, count=1, taken=0):
        major, minor = capability
        facts = SimpleNamespace(name="Card", major=major, minor=minor, total_memory=gibibytes * GIB)
        answers = {
            "is_available": count > 0,
            "device_count": count,
            "get_device_properties": facts,
            "get_device_capability": capability,
            "get_arch_list": ["sm_75", "sm_80", "sm_120", "compute_120"],
            "set_device": None,
            "mem_get_info": (facts.total_memory - int(taken * GIB), facts.total_memory),
            "memory_reserved": 0,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return install


def settings(schema=GptSettings, **given):
    command = "gpt" if schema is GptSettings else "sft"
    return resolve(command, schema, {name: str(value) for name, value in given.items()})


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_turing_gets_float16_and_later_cards_bfloat16(card, capability, dtype):
    card(capability)
    assert devices.best_dtype(choose_device(settings(), {}), 64) == dtype


@pytest.mark.parametrize(
    ("driver", "said"),
    [
        (None, "--gpus all"),
        ((12040, 0), "too old: it runs CUDA 12.4, and this needs 13.0.\nInstall driver 580"),
        ((13000, 804), "does not start: CUDA error 804"),
        ((13000, 100), "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_with_no_gpu_a_cuda_image_says_why(driver, said, card, gpt, out, tmp_path, monkeypatch):
    card(count=0)
    library = stand_in_driver(tmp_path / "driver", *driver) if driver else tmp_path / "none"
    monkeypatch.setattr(gpus, "_DRIVER", str(library))
    monkeypatch.setattr(gpus, "image_name", lambda: "cuda-consumer")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for profile in ("cuda-consumer", "cuda-datacenter"):
        assert said in gpt(hardware=profile, device=None, status=2).err
    assert not out.exists()


def test_a_card_that_is_too_old_is_named(card, gpt, trainer, out):
    gpt()
    card((6, 1))
    assert "capability 6.1" in trainer("sample", out, status=2).err
    shutil.rmtree(out)
    assert "capability 6.1, and this build of PyTorch needs 7.5" in gpt(device="cuda", status=2).err


def test_a_cuda_profile_runs_on_a_cpu_only_when_asked(card, gpt, out):
    gpt(hardware="cuda-datacenter", max_steps=1)
    assert [manifest(out)["settings"][name] for name in ("compile", "processes")] == [False, 1]
    card(count=0)
    was_on_a_gpu = {"device": "cuda"}
    assert choose_device(settings(), was_on_a_gpu) == "cpu"
    with pytest.raises(InputError, match="No GPU"):
        choose_device(settings(hardware="cuda-consumer"), was_on_a_gpu)


def test_only_the_datacenter_profile_takes_every_gpu_unasked(card):
    card(count=4)
    assert count_processes(settings(hardware="cuda-consumer"), {}) == 1
    assert count_processes(settings(hardware="cuda-datacenter"), {}) == 4
    assert count_processes(settings(hardware="cuda-datacenter", device="cpu"), {}) == 1
    with pytest.raises(InputError, match="shows 4"):
        count_processes(settings(processes=8), {})
    for before, now in ((2, 2), (8, 4)):
        run = {"device": "cuda", "processes": before}
        assert count_processes(settings(hardware="cuda-datacenter"), run) == now


def test_micro_batches_grow_with_the_card_but_not_past_a_given_batch(card):
    def tokens(gibibytes, **given):
        card(gibibytes=gibibytes)
        resolved = settings(preset="rtx3090_8h", **given)
        footprint = gpt_footprint(resolved.settings, 512, 16_384)
        planner = Planner(resolved, footprint, RowSizes(512, 512), "cuda", "bfloat16")
        return planner.choose({}).tokens_per_pass

    assert tokens(6) < tokens(24) <= tokens(80)
    assert tokens(80, batch_size=8) == 8 * 512 < tokens(80)


def test_a_desktop_on_the_card_changes_no_rounding_and_the_plan_fits_what_is_free(card):
    def planner(taken):
        card(gibibytes=16, taken=taken)
        resolved = settings(preset="rtx3090_quality")
        footprint = gpt_footprint(resolved.settings, 512, 16_384)
        return Planner(resolved, footprint, RowSizes(512, 512), "cuda", "bfloat16")

    planners = {taken: planner(taken) for taken in (0.4, 1.5, 7)}
    empty, desktop, crowded = plans = [
        card_planner.choose({}) for card_planner in planners.values()
    ]
    assert empty == desktop and crowded.tokens_per_pass == empty.tokens_per_pass
    assert crowded.recomputed_layers > empty.recomputed_layers
    for (taken, card_planner), plan in zip(planners.items(), plans, strict=True):
        assert card_planner.peak_bytes(plan) - devices.GPU_CONTEXT_BYTES <= (16 - taken) * GIB


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """The memory footprint of `lora` on a model of Llama 8B's shape."""
    folder = tmp_path_factory.mktemp("8b")
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, dtype="bfloat16").save_pretrained(folder)
    defaults = resolve("lora", LoraSettings, {}).settings
    return AdapterWeights(ModelSource(folder), defaults, DataNeeds(None, 512)).footprint


@pytest.mark.parametrize(
    ("gibibytes", "dtype", "given"),
    [
        (7.7, "bfloat16", {"quantize_base": "nf4"}),
        (7.7, "float16", {"quantize_base": "nf4"}),
        (23.6, "bfloat16", {}),
        (23.6, "float16", {}),
        (18, "bfloat16", {}),
    ],
)
def test_an_8b_model_stays_on_the_card_that_users_expect(card, llama_8b, gibibytes, dtype, given):
    card(gibibytes=gibibytes, taken=0.6)
    resolved = resolve("lora", LoraSettings, given)
    planner = Planner(resolved, llama_8b, RowSizes(300, 512), "cuda", dtype)
    plan = planner.choose({})
    assert plan.weights == "resident"
    assert planner.peak_bytes(plan) < (gibibytes - 0.25) * GIB


def test_a_smaller_plan_after_an_overflow_is_refused_if_none_fits(card):
    card(gibibytes=2)
    resolved = settings(preset="gpu_40gb_quality")
    footprint = gpt_footprint(resolved.settings, 768, 16_384)
    with pytest.raises(InputError, match="needs at least"):
        Planner(resolved, footprint, RowSizes(768, 768), "cuda", "bfloat16").choose({}, GIB)


def test_sft_uses_gradient_checkpointing_only_where_memory_is_short(card, tmp_path):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    transformers.Qwen3Config(
        **shape, num_attention_heads=16, num_key_value_heads=8
    ).save_pretrained(tmp_path)
    footprint = config_footprint(ModelSource(tmp_path), 4096)
    card(gibibytes=80)

    def checkpointed_layers(device, limit):
        resolved = settings(SftSettings, seq_len=4096, memory_limit=limit)
        planner = Planner(resolved, footprint, RowSizes(4096, 4096), device, "bfloat16")
        return planner.choose({}).recomputed_layers

    with mock.patch.object(devices, "available_memory", lambda: 1 << 40):
        for device in ("cpu", "cuda"):
            assert checkpointed_layers(device, "16GiB") > checkpointed_layers(device, "64GiB") == 0


def test_a_4b_model_is_sharded_only_where_it_would_not_fit(card, tmp_path):
    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    transformers.Qwen3Config(**shape).save_pretrained(tmp_path)
    footprint = config_footprint(ModelSource(tmp_path), 512)
    assert round(footprint.parameters / 1e9) == 4

    def plan(gibibytes, processes):
        card(gibibytes=gibibytes, count=processes)
        sizes = RowSizes(300, 512), "cuda", "bfloat16", ProcessGroup(processes)
        return Planner(settings(SftSettings), footprint, *sizes).choose({})

    assert (plan(40, 4).parallel, plan(141, 4).parallel) == ("fsdp", "ddp")
    with pytest.raises(InputError, match="needs at least"):
        plan(40, 1)


@pytest.fixture
def small_card(monkeypatch):
    """From some step on, a micro-batch of more than `most_tokens` runs out of memory."""

    def install(out, most_tokens, from_step=0):
        summed_loss = ModelLoss.summed_loss

        def limited(self, batch, *more):
            if batch.tokens > most_tokens and logged_steps(out) >= from_step:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return summed_loss(self, batch, *more)

        monkeypatch.setattr(ModelLoss, "summed_loss", limited)

    return install


def test_a_step_that_does_not_fit_is_shrunk_and_keeps_its_batch(gpt, out, small_card, tmp_path):
    sizes = {"batch_size": 8, "grad_accum": 1, "save_interval": 100}
    gpt(out=tmp_path / "roomy", **sizes)
    small_card(out, most_tokens=32, from_step=5)
    assert "smaller micro-batches" in gpt(overwrite=True, **sizes).err
    run = manifest(out)
    assert run["arithmetic"][0]["tokens_per_pass"] == 128
    assert run["arithmetic"][-1]["from_step"] == 5 and run["settings"]["tokens_per_pass"] <= 32
    for name in ("tokens", "loss"):
        ours, roomy = (
            [step[name] for step in lines(folder / "metrics.jsonl")]
            for folder in (out, tmp_path / "roomy")
        )
        assert ours == pytest.approx(roomy, abs=1e-4)


def test_when_not_even_the_smallest_plan_fits_it_fails_plainly(gpt, out, small_card):
    small_card(out, most_tokens=1, from_step=2)
    assert "Memory ran out" in gpt(status=1).err
    run = manifest(out)
    assert (run["checkpoint_step"], run["settings"]["gradient_checkpointing"]) == (2, True)


class NoReadingBack(TorchDispatchMode):
    """Fails on any operation that would make the host wait for a GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output} & set(operation.tags), operation
        assert operation.overloadpacket.__name__ not in ("nonzero", "masked_select", "_unique2")
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("pipeline", ["modern", "gpt2", "sft", "lora"])
def test_no_micro_batch_reads_a_result_back(pipeline, gpt, tune, monkeypatch):
    backward, steps = Learner._backward, []

    def watched(self, step, *args):
        steps.append(step)
        with NoReadingBack():
            return backward(self, step, *args)

    monkeypatch.setattr(Learner, "_backward", watched)
    tune(pipeline=pipeline, max_steps=2) if pipeline in ("sft", "lora") else gpt(
        arch=pipeline, max_steps=2
    )
    assert steps == [1, 2]


def test_prefetching_changes_nothing(continual, out, tmp_path, monkeypatch):
    continual(out=tmp_path / "plain", max_steps=14)
    prefetch = Learner._prefetch

    def as_on_a_gpu(self, step):
        self._is_on_gpu = True
        prefetch(self, step)
        self._is_on_gpu = False
        assert list(self._prefetched) == ([step] if step <= 14 else [])

    monkeypatch.setattr(Learner, "_prefetch", as_on_a_gpu)
    continual(max_steps=14)
    assert outcome(out) == outcome(tmp_path / "plain")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_formula_for_the_compiler_is_the_loss_in_place(family):
    head = heads.Head.of(
        tiny_model(family, final_logit_softcapping=3.0 if family == "gemma2" else 0.0)
    )
    products, targets = torch.randn(9, 320) * 4, torch.arange(9) * 30
    torch.testing.assert_close(
        head._as_formula(products, targets), head.in_place(products, targets)
    )


@pytest.fixture
def graphs(out, monkeypatch):
    """The step and the sizes of each graph that torch.compile traces. They run as they are."""
    steps, compile_ = [], torch.compile

    def backend(graph, inputs):
        sizes = [argument.node.hint for argument in inputs if isinstance(argument, torch.SymInt)]
        steps.append((logged_steps(out) + 1, sizes))
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda work, **how: compile_(work, backend=backend, **how)
    )
    return steps


def assert_same_result(run, other):
    losses = [manifest(folder)["result"]["val_loss"] for folder in (run, other)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        thorough({"pipeline": "lora", "quantize_base": "nf4"}),
        {"pipeline": "lora", "weights": "streamed"},
        thorough({"pipeline": "dpo"}),
    ],
    ids=["sft", "nf4", "streamed", "dpo"],
)
def test_rows_of_ever_new_lengths_are_not_compiled_anew(changes, tune, out, graphs, tmp_path):
    tune(**changes, compile=True, tokens_per_pass=60, sample_tokens=3)
    assert {step for step, _ in graphs} == {1} and len(graphs) < 10
    tune(**changes, tokens_per_pass=60, out=tmp_path / "eager")
    assert_same_result(out, tmp_path / "eager")


def test_a_resumed_run_compiles_on_the_sizes_that_a_straight_one_does(
    tune, out, graphs, stop_at_check, tmp_path
):
    # Some micro-batches have one row, and some more.
    settings = {"compile": True, "tokens_per_pass": 45}
    tune(stop=stop_at_check(50), status=75, **settings)
    first = [sizes for _, sizes in graphs]
    graphs.clear()
    tune(**settings)
    assert graphs[0][0] > 1 and [sizes for _, sizes in graphs] == first and any(first)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral"])
def test_loading_and_saving_piece_by_piece_gives_the_same_files(
    family, tune, out, stop_at_check, monkeypatch, tmp_path
):
    settings = {"model": save_chat_model(tmp_path / "base", family)}
    tune(out=tmp_path / "whole", **settings)
    monkeypatch.setattr(learner, "State", StreamedState)
    build = FullWeights.build  # for a GPU, it leaves the weights unread
    monkeypatch.setattr(
        FullWeights,
        "build",
        lambda weights, given: build(weights, dataclasses.replace(given, device="cuda")),
    )
    tune(stop=stop_at_check(50), status=75, **settings)
    tune(**settings)
    for name in ("model/model.safetensors", "checkpoints/step-00000012/optimizer.safetensors"):
        ours, whole = load_file(out / name), load_file(tmp_path / "whole" / name)
        torch.testing.assert_close(ours, whole, atol=0, rtol=0)
    assert model_of(out).keys() == model_of(tmp_path / "whole").keys()


def test_grouped_heads_that_are_written_out_give_the_same_loss(tune, out, monkeypatch, tmp_path):
    tune(out=tmp_path / "grouped")
    asked = []
    monkeypatch.setattr(packing, "_is_fused_with_groups", asked.append)
    assert "cannot keep packed rows" not in tune().err and asked
    assert_same_result(out, tmp_path / "grouped")


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_all_layers_share_one_compiled_graph(dropout, gpt, out, tmp_path, graphs):
    gpt(compile=True, n_layer=10, max_steps=3, dropout=dropout)
    assert len(graphs) == 2  # a layer, and the loss
    gpt(n_layer=10, max_steps=3, dropout=dropout, out=tmp_path / "eager")
    assert_same_result(out, tmp_path / "eager")


def test_giving_up_determinism_is_recorded_and_kept(gpt, out, stop_at_check):
    assert "not deterministic" in gpt(deterministic=False, stop=stop_at_check(60), status=75).out
    gpt()
    assert [entry["deterministic"] for entry in manifest(out)["arithmetic"]] == [False]


def test_nf4_trains_the_model_that_bitsandbytes_would(tune, chat_model, out, tmp_path):
    functional = nf4.bitsandbytes_functions()
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            packed = functional.quantize_4bit(module.weight.data, quant_type="nf4")
            module.weight.data = functional.dequantize_4bit(*packed)
    model.save_pretrained(tmp_path / "rounded")
    transformers.AutoTokenizer.from_pretrained(chat_model).save_pretrained(tmp_path / "rounded")
    runs = {
        "rounded": {"model": tmp_path / "rounded"},
        "plain": {},
        "nf4": {"quantize_base": "nf4"},
    }
    adapters = {}
    for name, changes in runs.items():
        tune(pipeline="lora", out=out / name, **changes)
        adapters[name] = load_file(out / name / "model" / "adapter_model.safetensors")
    torch.testing.assert_close(adapters["nf4"], adapters["rounded"])
    with pytest.raises(AssertionError):
        torch.testing.assert_close(adapters["nf4"], adapters["plain"], atol=1e-4, rtol=0)
    refusal = tune(pipeline="lora", out=out / "plain", quantize_base="nf4", status=2)
    assert "quantize_base: none there" in refusal.err


def test_int8_is_refused_on_a_gpu(tune, gpu):
    with gpu():
        refusal = tune(pipeline="lora", quantize_base="int8", device="cuda", status=2)
    assert "is for CPUs" in refusal.err


def test_nf4_asks_the_hub_for_nothing(chat_model, records, out):
    """By default bitsandbytes asks the hub for kernels, on a CPU with bfloat16."""
    settings = flags(**TUNE, model=chat_model, data=records, out=out, quantize_base="nf4")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        variables = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        ran = subprocess.run(
            command("lora", *settings), env=variables, capture_output=True, text=True, timeout=90
        )
        assert (ran.returncode, "kernels" in ran.stderr) == (0, False), ran.stderr
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
