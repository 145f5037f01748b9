"""Each preference loss and its gradients, against TRL's own trainers."""

import math
import warnings

import pytest
import torch
import transformers
from helpers import labelled, lines, pairs, turns, write_jsonl
from safetensors.torch import load_file
from tiny_models import TEMPLATE, save_chat_model, saved_adapter, stock_model

from trainer.data.records.preference_shape import Form
from trainer.data.records.reader import Findings, RecordReader
from trainer.progress import Display
from trainer.settings.layers import resolve
from trainer.settings.records import InspectSettings

COUNT = 6
WEIGHTS = {
    "all weights": {"tune": "full", "learning_rate": 1e-3},
    "resident adapter": {"weights": "resident", "learning_rate": 1e-2},
    "streamed adapter": {"weights": "streamed", "learning_rate": 1e-2, "micro_batch_tokens": 1},
}
# With beta1 at 0, AdamW's first moment is the gradient. At step 2 the model has left its reference.
TWO_STEPS = {"beta1": 0, "grad_clip": 0, "val_fraction": 0, "save_interval": 1, "export": "none"}
TWO_STEPS |= {"batch_size": COUNT, "grad_accum": 1, "epochs": 2}
LOSSES = {
    "sigmoid": {"beta": 0.3},
    "ipo": {"beta": 0.3},
    "simpo": {"beta": 2.5, "simpo_gamma": 0.7, "label_smoothing": 0.1},
    "orpo": {"beta": 0.3},
    "kto": {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 1.7},
}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """With no line break after the end token, which TRL would train and we do not."""
    template = TEMPLATE.replace("{{ '\n' }}", "")
    return save_chat_model(tmp_path_factory.mktemp("chat-model"), template=template)


class Judge:
    """TRL's loss of one batch, for a model and its reference."""

    def __init__(self, model, reference, folder):
        self._model, self._reference, self._folder = model, reference, folder
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def dpo(self, rows, **options):
        from trl import DPOConfig, DPOTrainer

        return self._loss(self._trainer(DPOTrainer, DPOConfig, rows, options))

    def kto(self, rows, partners, **options):
        from trl import KTOConfig, KTOTrainer

        trainer = self._trainer(KTOTrainer, KTOConfig, rows, options)
        shuffled = {row["prompt"][0]["content"]: row for row in trainer.train_dataset}
        encoded = [shuffled[row["prompt"]] for row in rows]
        for row, partner in zip(encoded, partners, strict=True):
            row["KL_completion_ids"] = encoded[partner]["completion_ids"]
        loss = self._loss(trainer, encoded)
        assert trainer._metrics["train"]["kl"][0] > 0.1  # or the baseline would not be tested
        return loss

    def simpo(self, rows, **options):
        from trl.experimental.cpo import CPOConfig, CPOTrainer

        options |= {"loss_type": "simpo", "cpo_alpha": 0}
        return self._without_reference(CPOTrainer, CPOConfig, rows, options)

    def orpo(self, rows, **options):
        from trl.experimental.orpo import ORPOConfig, ORPOTrainer

        return self._without_reference(ORPOTrainer, ORPOConfig, rows, options)

    def _without_reference(self, kind, config, rows, options):
        """These trainers add a BOS of their own, so they get the template's ids."""
        encoded = [{} for _ in rows]
        for row, own in zip(rows, encoded, strict=True):
            for side in ("chosen", "rejected"):
                chat = turns(("user", row["prompt"]), ("assistant", row[side]))
                found = self._tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
                marked = zip(found["input_ids"], found["assistant_masks"], strict=True)
                own[f"{side}_labels"] = [token if mask else -100 for token, mask in marked]
                own |= {f"{side}_{key}": found[key] for key in ("input_ids", "attention_mask")}
        self._reference = None
        return self._loss(self._trainer(kind, config, rows, options), encoded)

    def _trainer(self, kind, config, rows, options):
        from datasets import Dataset

        roles = {"prompt": "user"} | dict.fromkeys(
            ("chosen", "rejected", "completion"), "assistant"
        )
        chats = [
            {key: turns((roles[key], own)) if key in roles else own for key, own in row.items()}
            for row in rows
        ]
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        arguments = config(
            self._folder / "trl", per_device_train_batch_size=COUNT, **plain, **options
        )
        return kind(
            self._model,
            **({"ref_model": self._reference} if self._reference else {}),
            args=arguments,
            train_dataset=Dataset.from_list(chats),
            processing_class=self._tokenizer,
        )

    def _loss(self, trainer, encoded=None):
        batch = trainer.data_collator(encoded or list(trainer.train_dataset))
        return trainer.compute_loss(trainer.model.train(), batch)


def partners_in(data):
    """For each record, the one halfway round the order of the prompts' hashes."""
    settings = resolve("inspect", InspectSettings, {}).settings
    reader = RecordReader(str(data), settings, Display(), Form.LABELLED)
    keys = [key for _, key in reader.read(reader.key_of, Findings())]
    order = sorted(range(COUNT), key=keys.__getitem__)
    return [order[order.index(index) - COUNT // 2] for index in range(COUNT)]


@pytest.fixture
def compare(dpo, chat_model, out, tmp_path):
    """Trains two steps, and holds the second to `expected`, a function of a `Judge`."""

    def call(rows, expected, adapter=None, **settings):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        dpo(data=data, model=adapter or chat_model, **TWO_STEPS, **settings)
        model, weights = stock_model(out / "checkpoints/step-00000001", chat_model)
        reference = stock_model(adapter or chat_model, chat_model)[0]
        reference = reference.merge_and_unload() if adapter else reference
        with warnings.catch_warnings(action="ignore"):
            loss = expected(Judge(model, reference, chat_model))
        theirs = dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))
        state = load_file(out / "checkpoints/step-00000002/optimizer.safetensors")
        first, second = lines(out / "metrics.jsonl")
        assert second["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert abs(first["loss"] - second["loss"]) > 1e-3
        assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-2
        ours = {name: state[f"{name}/exp_avg"] for name in theirs}
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
        return first

    return call


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_and_its_gradients_are_trls(compare, tmp_path, loss, weights):
    rows, options = labelled(COUNT) if loss == "kto" else pairs(COUNT), LOSSES[loss]

    def expected(judge):
        if loss == "kto":
            return judge.kto(rows, partners_in(tmp_path / "rows.jsonl"), **options)
        if loss in ("sigmoid", "ipo"):
            return judge.dpo(rows, loss_type=[loss], **options)
        return getattr(judge, loss)(rows, **options)

    first = compare(rows, expected, loss=loss, **options, **WEIGHTS[weights])
    if loss == "sigmoid":
        assert (first["loss"], first["reward_margin"]) == (pytest.approx(math.log(2), abs=1e-12), 0)


def test_the_supervised_term_is_a_mean_over_the_steps_chosen_tokens(compare):
    options = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}
    rows, split = pairs(COUNT), WEIGHTS["streamed adapter"]
    compare(rows, lambda judge: judge.dpo(rows, **options), sft_weight=0.5, **split)


def test_label_smoothing_mixes_in_the_loss_of_the_swapped_pairs(compare):
    rows = pairs(COUNT)
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]

    def expected(judge):
        return 0.8 * judge.dpo(rows) + 0.2 * judge.dpo(swapped)

    compare(rows, expected, label_smoothing=0.2, **WEIGHTS["all weights"])


def test_an_adapter_that_training_starts_from_is_part_of_the_reference(
    compare, chat_model, tmp_path
):
    saved_adapter(adapter := tmp_path / "adapter", chat_model, lora_dropout=0.3)
    rows = pairs(COUNT)
    first = compare(rows, lambda judge: judge.dpo(rows), adapter, learning_rate=1e-2)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-12)
