"""`trainer dpo`: its reference, its metrics, and the commands around it."""

import math
import shutil
import subprocess

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from helpers import (
    TUNE,
    command,
    flags,
    labelled,
    lines,
    manifest,
    outcome,
    pairs,
    thorough,
    turns,
    weights_of,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import TEMPLATE, save_chat_model, saved_adapter, stock_model, tiny_model

from trainer.data.records.preference_batches import PreferenceBatch
from trainer.engine import reference as reference_module
from trainer.errors import Stopped
from trainer.host.signals import StopRequest
from trainer.objectives.loss import ModelLoss

STORE = ".reference.jsonl"
LN_2 = pytest.approx(math.log(2), abs=1e-12)
OF_STEPS = ("loss", "grad_norm", "reward_margin", "chosen_log_prob", "val_loss", "tokens")


def curves(run):
    return [line[name] or 0 for line in lines(run / "metrics.jsonl") for name in OF_STEPS]


@pytest.fixture
def computed(monkeypatch):
    """The examples of each block of the reference that is computed."""
    blocks, compute = [], reference_module.compute_reference

    def watched(block, *rest):
        values = compute(block, *rest)
        blocks.append(len(block.numbers))
        return values

    monkeypatch.setattr(reference_module, "compute_reference", watched)
    return blocks


@pytest.fixture(params=["new adapter", "all weights", "further adapter", "merged adapter"])
def start(request, chat_model, tmp_path):
    """Each kind of model that training can start from."""
    settings = {"tune": "full" if request.param in ("all weights", "merged adapter") else "lora"}
    if request.param in ("further adapter", "merged adapter"):
        saved_adapter(tmp_path / "adapter", chat_model)
        settings["model"] = tmp_path / "adapter"
    return settings | {"export": "none"}


def test_losing_the_reference_changes_no_byte(dpo, start, out, after_step):
    dpo(out=(straight := out.with_name("straight")), **start)
    dpo(stop=after_step(2), status=75, **start)
    (out / STORE).unlink()
    assert "not stored" in dpo(stop=after_step(8), status=75, **start).err
    first, second, *others = lines(out / STORE)
    first["log_probs"][0][0] += 1
    write_jsonl(out / STORE, [first, second | {"log_probs": "?"}, *others])
    (out / STORE).write_bytes((out / STORE).read_bytes()[:-20])
    dpo(**start)
    assert outcome(out) == outcome(straight)
    assert lines(out / "metrics.jsonl")[0]["loss"] == LN_2


@pytest.mark.parametrize("loss", ["sigmoid", "kto"])
def test_a_stop_keeps_the_reference_so_far(dpo, out, after_step, computed, loss):
    dpo(out=(straight := out.with_name("straight")), loss=loss)
    whole, computed[:] = list(computed), []

    class StopAtThirdBlock(StopRequest):
        def check(self):
            if len(computed) == 3:
                raise Stopped("SIGTERM")

    dpo(stop=StopAtThirdBlock(), status=75, loss=loss)
    assert 0 < len(computed) < len(whole) and manifest(out)["status"] == "stopped"
    dpo(stop=after_step(3), status=75, loss=loss)
    dpo(loss=loss)
    assert computed == whole and sum(whole) == (44 if loss == "kto" else 22)
    assert outcome(out) == outcome(straight)


def test_the_reference_is_computed_only_for_what_is_used(dpo, computed):
    dpo(max_steps=2, val_fraction=0)
    dpo("--overwrite", loss="simpo")
    assert computed == [4, 4]


def test_a_run_that_changed_its_arithmetic_and_lost_its_reference_replays(
    dpo, trainer, out, after_step
):
    dpo(stop=after_step(4), status=75, dtype="bfloat16")
    dpo(stop=after_step(7), status=75, dtype="float32", micro_batch_tokens=1)
    (out / STORE).unlink()
    dpo()
    assert lines(out / "metrics.jsonl")[0]["loss"] == LN_2
    assert trainer("reproduce", out, "--json").json["reproduced"]


def test_an_extended_run_keeps_its_reference(dpo, trainer, start, out):
    flat = start | {"schedule": "constant", "warmup_steps": 0}
    dpo(out=(straight := out.with_name("straight")), **flat)
    dpo(out=(first := out.with_name("first")), epochs=1, **flat)
    trainer("dpo", "--extend", first, "--epochs=2", "--out", out)
    assert weights_of(out) == weights_of(straight)


def test_the_reference_is_found_from_any_folder_and_must_be_unchanged(
    dpo, trainer, chat_model, out, tmp_path, monkeypatch
):
    shutil.copytree(chat_model, model := tmp_path / "model")
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    monkeypatch.chdir(tmp_path)
    dpo(model="model", tune="full", max_steps=2, chat_template=template)
    template.unlink()
    monkeypatch.chdir(out)
    further = "dpo", "--extend", out, "--max-steps=3"
    commands = [further, ("eval", out), ("dpo", "--eval-only", "--extend", out)]
    assert trainer("eval", out, "--json").json["reference"] == str(model)
    moved = model.rename(tmp_path / "moved")
    monkeypatch.chdir(moved)
    for words in commands:
        assert "is no longer in" in trainer(*words, status=2).err
    save_chat_model(model, initializer_range=0.2)
    for words in (*commands, (*further, "--dry-run")):
        assert "not the model that this run began from" in trainer(*words, status=2).err
    trainer(*further, "--model", moved)
    assert manifest(out)["step"] == 3


def test_an_extension_with_another_loss_gets_its_own_defaults(dpo, trainer, out):
    dpo(max_steps=2)
    trainer("dpo", "--extend", out, "--max-steps=3", "--loss=orpo")
    settings = manifest(out)["settings"]
    assert (settings["sft_weight"], settings["train_on"]) == (1, "all")
    assert manifest(out)["result"]["initial_val_loss"] is None  # it was of the other loss


def test_max_time_ends_the_reference_of_an_extension(dpo, trainer, out, computed, monkeypatch):
    dpo(max_steps=2)
    monkeypatch.setattr("trainer.launch.session._LEAST_TRAINING_SECONDS", 0)
    computed.clear()
    trainer("dpo", "--extend", out, "--max-steps=5", "--max-time=0.001s", status=75)
    assert computed == []


def test_a_supervised_run_is_scored_on_the_pairs_that_it_held_out(tune, trainer, out, tmp_path):
    tune(data=write_jsonl(tmp_path / "rows.jsonl", pairs(20)), max_steps=2, val_fraction=0.2)
    facts = trainer("eval", out, "--compare=base", "--json").json
    assert (facts["pairs"], facts["chosen_loss"]) == (4, pytest.approx(facts["loss"]))


@pytest.mark.parametrize("settings", [{"loss": "kto"}, {"loss": "orpo"}], ids=str)
def test_the_split_into_micro_batches_changes_only_rounding(dpo, out, tmp_path, settings):
    rows = labelled(22) if settings["loss"] == "kto" else pairs(22)
    settings = settings | {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "epochs": 1}
    dpo(micro_batch_tokens=1, **settings)
    dpo(micro_batch_tokens=4096, out=out.with_name("whole"), **settings)
    assert curves(out) == pytest.approx(curves(out.with_name("whole")), rel=1e-4, abs=1e-5)


def test_dropout_is_off(dpo, out, tmp_path):
    model = save_chat_model(tmp_path / "gpt2", "gpt2", resid_pdrop=0.5)
    said = dpo(model=model, lora_dropout=0.5, max_steps=2, eval_interval=1, learning_rate=1e-20).err
    assert [line["loss"] for line in lines(out / "metrics.jsonl")] == [LN_2] * 2
    assert "--lora-dropout is ignored" in said


def batch_of(rows):
    ids = np.concatenate(rows)[None]
    nothing = {name: np.zeros(0) for name in ("is_rejected", "is_answer", "reference")}
    return PreferenceBatch(ids, (ids + 1) % 7, tuple(map(len, rows)), **nothing)


@pytest.fixture(scope="module")
def both_ways():
    packing = ModelLoss(tiny_model(), torch.float32, longest_row=80)
    assert packing.packs
    return packing, ModelLoss(tiny_model(), torch.float32, None)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=1, max_size=5))
def test_sharing_prefixes_changes_no_log_probability(both_ways, rows):
    shared, apart = (model_loss.log_probs(batch_of(rows)) for model_loss in both_ways)
    torch.testing.assert_close(shared, apart)


def test_a_pairs_prompt_and_the_system_prompt_are_computed_once():
    system, first, second = [1, 2, 3], [4, 5, 6, 7], [8, 9]
    rows = [system + first + [10, 11], system + first + [10, 12, 13]]
    batch = batch_of([*rows, system + second + [14], system + second + [15]])
    assert batch.inputs[0, batch.shared_rows().held].tolist() == [
        *(1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 8, 9, 14, 15)
    ]


def log_prob(model, tokenizer, prompt, answer):
    chat = turns(("user", prompt), ("assistant", answer))
    row = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
    ids, is_answer = torch.tensor(row["input_ids"]), torch.tensor(row["assistant_masks"]) > 0
    own = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])
    return own[is_answer[1:]].sum().item()


def test_its_metrics_are_those_of_the_result_in_peft(dpo, trainer, chat_model, out, tmp_path):
    held_out = write_jsonl(tmp_path / "val.jsonl", rows := pairs(7, seed=40))
    dpo(val_data=held_out, beta=0.2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    tuned, base = (
        np.array(
            [
                [
                    log_prob(model, tokenizer, row["prompt"], row[side])
                    for side in ("chosen", "rejected")
                ]
                for row in rows
            ]
        )
        for model in (stock_model(path, chat_model)[0] for path in (out / "model", chat_model))
    )
    margins = 0.2 * (tuned - base) @ [1, -1]
    expected = {"reward_accuracy": (margins > 0).mean(), "reward_margin": margins.mean()}
    last = lines(out / "metrics.jsonl")[-1]
    assert {name: last[f"val_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert {"reward_accuracy", "reward_margin", "chosen_log_prob", "rejected_log_prob"} <= {*last}

    expected |= dict(zip(("chosen_log_prob", "rejected_log_prob"), tuned.mean(0), strict=True))
    shutil.copy(held_out, other := tmp_path / "other.jsonl")
    for words in ([], ["--data", other], ["--data", other, "--weights=streamed"]):
        facts = trainer("eval", out, *words, "--json").json
        assert {name: facts[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert (facts["pairs"], facts["loss"]) == (7, pytest.approx(facts["chosen_loss"]))

    accuracy = f"{expected['reward_accuracy']:.3f}, from 0.500"
    shown = [(out / name).read_text() for name in ("report.html", "model/README.md")]
    assert all(accuracy in text for text in (*shown, trainer("status", out).out))
    assert "Log-probability of an answer" in shown[0]

    # Any other model is scored by its own likelihoods, or against the one that is named.
    plain = trainer("eval", chat_model, "--data", other, "--json").json
    assert (plain["reference"], plain["chosen_log_prob"]) == (
        None,
        pytest.approx(base[:, 0].mean()),
    )
    against = trainer("eval", chat_model, "--data", other, "--compare", out, "--json").json
    assert against["reward_margin"] == pytest.approx(-margins.mean() / 2, abs=1e-4)
    assert "reward_accuracy" in trainer("eval", chat_model, "--data", other).out


@pytest.mark.parametrize("loss", ["kto", "simpo"])
def test_eval_and_eval_only_repeat_the_runs_own_scores(dpo, trainer, start, out, loss):
    settings = start | {"loss": loss, "val_fraction": 0.2, "max_steps": 3}
    dpo(**settings)
    last = lines(out / "metrics.jsonl")[-1]
    again, scored = (
        dpo("--eval-only", "--json", **settings).json,
        trainer("eval", out, "--json").json,
    )
    for name in ("val_loss", "val_reward_margin"):
        assert again[name] == pytest.approx(last[name], abs=1e-4)
    assert scored["reward_margin"] == pytest.approx(last["val_reward_margin"], abs=1e-4)


@pytest.mark.parametrize("val_fraction", [0, 0.2])
def test_a_collapse_of_the_chosen_answers_is_named(dpo, trainer, out, tmp_path, val_fraction):
    # Both answers are one word, so all that can be learnt is to dislike it.
    rows = [row | {"chosen": "mat " * 6, "rejected": "mat " * 40} for row in pairs(22)]
    settings = {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "val_fraction": val_fraction}
    settings |= {"tune": "full", "learning_rate": 5e-2, "beta": 0.001}
    assert "has collapsed" in dpo(**settings).err
    assert trainer("status", out, "--json").json["outcome"]["verdict"] == "collapsed"
    assert "collapsed" not in dpo("--overwrite", sft_weight=1, **settings).err


def test_new_tokens_need_a_loss_with_no_reference(dpo):
    assert "--loss orpo" in dpo(add_tokens="<new>", status=2).err
    dpo(add_tokens="<new>", loss="orpo", max_steps=1)


def test_flags_of_an_adapter_are_named_when_all_weights_train(dpo):
    assert "--rank is ignored" in dpo(tune="full", rank=4, max_steps=1).err


def test_kto_says_how_to_balance_its_labels(dpo, tmp_path):
    rows = [row | {"label": n > 3} for n, row in enumerate(labelled(20))]
    settings = {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "loss": "kto", "max_steps": 1}
    assert "--undesirable-weight 4 would" in dpo(**settings).err
    assert "would balance" not in dpo("--overwrite", undesirable_weight=4, **settings).err


def test_llama_cpp_computes_what_peft_does(dpo, trainer, chat_model, out, tmp_path):
    dpo(quantize="f32", learning_rate=3e-2)
    trainer("export", chat_model, "--quantize=f32", "--out", base := tmp_path / "base.gguf")
    ids, theirs = llama_cpp.last_logits(base, "the cat sat", next(out.glob("*.gguf")))
    tuned, plain = (
        stock_model(path, chat_model)[0](torch.tensor(ids)[None].long())
        .logits[0, -1]
        .detach()
        .numpy()
        for path in (out / "model", chat_model)
    )
    assert np.abs(theirs - tuned).max() < 2e-3 < 0.1 < np.abs(theirs - plain).max()


@pytest.mark.parametrize(
    "settings",
    [{"loss": "kto", "weights": "streamed"}, {"loss": "orpo", "tune": "full"}],
    ids=["kto", "orpo"],
)
def test_the_stand_in_gpu_gives_the_cpus_losses(dpo, gpu, out, settings):
    dpo(out=(on_cpu := out.with_name("on-cpu")), max_steps=3, **settings)
    with gpu():
        dpo(device="cuda", max_steps=3, **settings)
    ours, expected = (
        [line["loss"] for line in lines(run / "metrics.jsonl")] for run in (out, on_cpu)
    )
    assert manifest(out)["settings"]["dtype"] == "bfloat16"
    assert ours == pytest.approx(expected, abs=0.02)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("loss", "parallel", "family"),
    [
        ("kto", "fsdp", "llama"),
        thorough("sigmoid", "ddp", "llama"),
        thorough("kto", "ddp", "llama"),
        thorough("sigmoid", "fsdp", "gemma2"),  # it cannot pack
    ],
)
def test_three_processes_match_one(dpo, out, tmp_path, loss, parallel, family):
    rows = labelled(22) if loss == "kto" else pairs(22)
    settings = {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "loss": loss, "tune": "full"}
    settings |= {"model": save_chat_model(tmp_path / "model", family), "sft_weight": 0.1}
    words = flags(**TUNE, **settings, parallel=parallel, processes=3, out=tmp_path / "three")
    subprocess.run(command("dpo", *words), check=True)
    dpo(**settings)
    assert curves(tmp_path / "three") == pytest.approx(curves(out), rel=1e-3, abs=1e-4)
