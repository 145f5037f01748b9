"""The command line with --device cuda, on the stand-in GPU."""

from functools import partial

import pytest
import torch
from helpers import lines, manifest, outcome, public, weights_of
from stand_in_gpu import GIB
from tiny_models import save_chat_model

from trainer.engine.learner import Learner
from trainer.host.signals import StopRequest
from trainer.objectives.loss import ModelLoss
from trainer.optim.optimizer import Optimizer

SHORT = {"max_steps": 3}
TURING = (7, 5)


def losses(run):
    steps = [line["loss"] for line in lines(run / "metrics.jsonl")]
    return [*steps, manifest(run)["result"]["val_loss"]]


def arithmetic(run):
    settings = manifest(run)["settings"]
    return settings["device"], settings["dtype"]


class WaitsByStep(StopRequest):
    """Notes how often the host had waited by the end of each step."""

    def __init__(self, card):
        super().__init__()
        self._card, self._counts = card, {}

    def check(self):
        self._counts.setdefault(self.step, len(self._card.waits))
        super().check()

    def during(self, step):
        return self._card.waits[self._counts[step - 1] : self._counts[step]]


@pytest.fixture
def as_on_a_cpu(gpu, out):
    """Trains on the CPU and then on a card, which it returns. The losses must agree."""

    def compare(train, tolerance, card=None, **settings):
        on_cpu = out.with_name("on-cpu")
        train(**SHORT | settings | {"out": on_cpu, "dtype": "float32"})
        with card or gpu() as card:
            said = train(**SHORT | settings, device="cuda")
        assert "No sample" not in said.err
        assert losses(out) == pytest.approx(losses(on_cpu), abs=tolerance)
        return card

    return compare


@pytest.fixture
def resumed(gpu, out, after_step):
    """The outcomes of a run that is stopped and resumed, and of one that is not."""

    def run(train, capability=(8, 6), **settings):
        straight, settings = out.with_name("straight"), SHORT | settings | {"device": "cuda"}
        for changes in ({"out": straight}, {"stop": after_step(2), "status": 75}, {}):
            with gpu(capability):
                train(**settings, **changes)
        return outcome(out), outcome(straight)

    return run


def test_each_pipeline_has_the_cpus_losses_in_float32(train, as_on_a_cpu, out):
    as_on_a_cpu(train, 1e-4, dtype="float32", sample_tokens=2)
    assert arithmetic(out) == ("cuda", "float32")


def test_each_pipeline_resumes_to_the_same_bytes_in_bfloat16(train, resumed, out):
    stopped, straight = resumed(train)
    assert stopped == straight
    assert arithmetic(out) == ("cuda", "bfloat16")
    train(**SHORT, out=out.with_name("on-cpu"))
    assert losses(out) == pytest.approx(losses(out.with_name("on-cpu")), abs=0.02)


def test_the_host_waits_once_a_step(train, gpu):
    with gpu() as card:
        train(**SHORT, device="cuda", stop=(waits := WaitsByStep(card)))
    in_training = [place for place in waits.during(2) if "trainer.generation." not in place]
    assert len(in_training) == 1, in_training


def test_dropout_under_gradient_checkpointing_is_the_cpus(gpt, as_on_a_cpu):
    classic = {"arch": "gpt2", "optimizer": "sgd", "learning_rate": 0.5, "warmup_steps": 0}
    as_on_a_cpu(gpt, 1e-4, **classic, dropout=0.3, gradient_checkpointing=True, dtype="float32")


def test_float16_resumes_with_its_loss_scale_and_dropout(gpt, resumed, out):
    stopped, straight = resumed(gpt, TURING, dropout=0.1)
    assert stopped == straight
    assert arithmetic(out) == ("cuda", "float16")


@pytest.mark.parametrize("pipeline", ["sft", "lora"])
def test_turing_tunes_in_float16(pipeline, tune, gpu, as_on_a_cpu, out):
    as_on_a_cpu(tune, 0.005, gpu(TURING), pipeline=pipeline)
    assert arithmetic(out) == ("cuda", "float16")


@pytest.mark.parametrize(("name", "value"), [("quantize_base", "nf4"), ("weights", "streamed")])
def test_a_quantised_or_streamed_base_has_the_cpus_losses(name, value, tune, as_on_a_cpu):
    as_on_a_cpu(tune, 0.02, pipeline="lora", **{name: value})


@pytest.mark.parametrize(
    ("family", "pipeline"), [("gemma3_text", "sft"), ("mixtral", "sft"), ("gpt2", "lora")]
)
def test_other_families_have_the_cpus_losses(family, pipeline, tune, as_on_a_cpu, tmp_path):
    model = save_chat_model(tmp_path / "base", family, dtype=torch.bfloat16)
    as_on_a_cpu(tune, 1e-4, pipeline=pipeline, model=model, dtype="float32", max_steps=2)


def test_the_consumer_profile_compiles_and_has_the_cpus_losses(gpt, as_on_a_cpu, out):
    card = as_on_a_cpu(gpt, 0.02, hardware="cuda-consumer")
    assert manifest(out)["settings"]["compile"]
    assert len(card.graphs) == 3  # a layer in each direction, and the loss


@pytest.mark.parametrize("pipeline", ["gpt", "lora"])
def test_eval_sample_and_reproduce_work_on_what_a_gpu_trained(
    pipeline, gpt, tune, trainer, gpu, out
):
    def reports(device):
        greedy = ("--prompt", "the ", "--max-new-tokens", 4, "--temperature", 0)
        text = trainer("sample", out, *greedy, "--device", device, "--json").json["text"]
        return text, trainer("eval", out, "--device", device, "--json").json["loss"]

    train = gpt if pipeline == "gpt" else partial(tune, pipeline=pipeline)
    with gpu():
        train(max_steps=2, device="cuda")
    with gpu() as card:
        text, loss = reports("cuda")
    assert card.peak_bytes > 0
    assert reports("cpu") == (text, pytest.approx(loss, abs=0.01))
    with gpu():
        trainer("reproduce", out, "--out", out.with_name("again"))
    assert weights_of(out.with_name("again")) == weights_of(out)


def test_a_run_on_a_gpu_exports_the_file_that_a_cpu_makes_of_it(gpt, trainer, gpu, out, tmp_path):
    with gpu():
        gpt(max_steps=1, device="cuda", export="gguf")
    trainer("export", out, "--out", tmp_path / "model.gguf")
    assert (out / "out-f16.gguf").read_bytes() == (tmp_path / "model.gguf").read_bytes()


def test_a_dry_run_plans_for_the_card_and_times_it(train, gpu, out, monkeypatch):
    monkeypatch.setattr("trainer.planning.probe._SECONDS_OF_OTHERS", 0)
    with gpu(total_bytes=8 * GIB) as card:
        said = train("--dry-run", "--json", max_steps=1, device="cuda").json
    assert (said["settings"]["device"], said["settings"]["dtype"]) == ("cuda", "bfloat16")
    assert said["plan"]["seconds"] > 0 and card.peak_bytes > 0
    assert not out.exists()


def test_a_stopped_run_moves_between_a_gpu_and_a_cpu(gpt, gpu, after_step, out):
    gpt(**SHORT, out=out.with_name("on-cpu"))
    gpt(**SHORT, stop=after_step(1), status=75)
    with gpu():
        gpt(**SHORT, device="cuda", dtype="float32", stop=after_step(2), status=75)
    gpt(**SHORT)
    assert [entry["device"] for entry in manifest(out)["arithmetic"]] == ["cpu", "cuda", "cpu"]
    assert losses(out) == pytest.approx(losses(out.with_name("on-cpu")), abs=1e-4)


def test_a_planted_batch_left_on_the_host_is_caught(gpt, gpu, monkeypatch):
    monkeypatch.setattr(ModelLoss, "_tensor", lambda _, array: torch.from_numpy(array))
    with gpu(), pytest.raises(RuntimeError, match="on the same device"):
        gpt(**SHORT, device="cuda")


def test_a_planted_optimizer_state_left_on_the_host_is_caught(gpt, gpu, after_step, monkeypatch):
    load_state = Optimizer.load_state

    def forgetful(self, tensors):
        load_state(self, tensors)
        state = self._rest.state[next(iter(self._rest.state))]
        state["step"] = state["step"].cpu()

    monkeypatch.setattr(Optimizer, "load_state", forgetful)
    with gpu():
        gpt(**SHORT, device="cuda", stop=after_step(1), status=75)
        with pytest.raises(RuntimeError, match="on the same device"):
            gpt(**SHORT, device="cuda")


def test_a_planted_unseeded_card_is_caught(gpt, resumed, monkeypatch):
    def cpu_only(self, step, index):
        torch.default_generator.manual_seed(step)

    monkeypatch.setattr(Learner, "_seed_dropout", cpu_only)
    stopped, straight = resumed(gpt, dropout=0.1)
    assert stopped != straight


def test_a_planted_read_in_each_micro_batch_is_counted(gpt, gpu, monkeypatch):
    def waits_in_a_step():
        with gpu() as card:
            gpt(**SHORT, **split, device="cuda", overwrite=True, stop=(waits := WaitsByStep(card)))
        return len(waits.during(2))

    def reading(*args):
        loss = summed_loss(*args)
        assert loss > 0
        return loss

    split, summed_loss = {"tokens_per_pass": 32}, ModelLoss.summed_loss
    usual = waits_in_a_step()
    monkeypatch.setattr(ModelLoss, "summed_loss", reading)
    assert waits_in_a_step() == usual + 2


@pytest.mark.headline
def test_the_headline_preset_trains_on_the_books_resumes_and_samples(
    trainer, gpu, after_step, tmp_path
):
    def train(name, **how):
        short = ("--max-steps=4", "--seq-len=64", "--grad-accum=1", "--eval-iters=1")
        line = ("gpt", "--preset=rtx3090_8h", "--device=cuda", "--data", public("text"), *short)
        with gpu():
            trainer(*line, "--log-interval=1", "--out", tmp_path / name, **how)
        return tmp_path / name

    straight = train("straight")
    assert manifest(train("stopped", stop=after_step(2), status=75))["step"] == 2
    stopped = train("stopped")
    assert outcome(stopped) == outcome(straight)
    settings = manifest(stopped)["settings"]
    assert [settings[name] for name in ("n_layer", "n_head", "n_embd")] == [12, 12, 768]
    assert arithmetic(stopped) == ("cuda", "bfloat16")
    assert losses(stopped)[-1] < losses(stopped)[0] - 0.5
    with gpu() as card:
        said = trainer("sample", stopped, "--prompt=It was", "--max-new-tokens=8", "--device=cuda")
    assert said.out.startswith("It was") and len(said.out.strip()) > len("It was")
    assert card.peak_bytes > 85e6 * 2
