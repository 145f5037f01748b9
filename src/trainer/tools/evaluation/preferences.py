"""`trainer eval` on pairs or labelled answers: how often the model prefers the right one."""

import dataclasses
import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from trainer.data.batch import MicroBatching
from trainer.data.records.preference_batches import Floats, PreferenceBatch, PreferenceSet
from trainer.data.records.preference_shape import Form
from trainer.data.records.tokenizers import USUAL_SEQ_LEN
from trainer.errors import InputError
from trainer.generation.intervals import Mean
from trainer.host.memory import release_freed_memory
from trainer.objectives.fast_paths import FastPaths
from trainer.objectives.loss import ModelLoss
from trainer.objectives.preference import Answers, preference_objective
from trainer.pipelines.weights.reference_model import require_reference
from trainer.progress import Display
from trainer.settings.layers import resolve_recorded
from trainer.settings.preferences import PreferenceSettings
from trainer.tools.evaluation.records import Preferences
from trainer.tools.evaluation.sources import Wanted
from trainer.tools.saved_model import SavedModel


class PreferenceScoring:
    """Scores every answer with the model, and then with its reference, so two are never held."""

    def __init__(
        self,
        found: Preferences,
        wanted: Wanted,
        saved: SavedModel,
        seq_len: int,
        cache: Path,
        display: Display,
    ) -> None:
        """Find the reference now, so that a missing one shows before any work."""
        self._settings, self._seq_len, self._display = wanted.settings, seq_len, display
        self._cache = cache
        self._is_paired = found.form is Form.PAIRS
        run = wanted.run.settings if wanted.run and wanted.is_of_preference_run else {}
        own = resolve_recorded("", PreferenceSettings, {"loss": run.get("loss")}).settings
        name = self._settings.compare or ("base" if run and own.has_reference else None)
        self._reference = _reference_of(saved, name) if name else None
        if self._reference and name == "base" and wanted.run and run:
            base, adapter = self._reference.source, self._reference.adapter
            require_reference(wanted.run.inputs, base, adapter, "--compare", cache, display)
        loss = "simpo" if not self._reference else "sigmoid" if self._is_paired else "kto"
        # A run's own scale, where its rewards are of the same kind.
        is_alike = own.has_reference == bool(self._reference)
        beta = run.get("beta") if is_alike else None
        chosen = {"loss": loss, "beta": beta or (own.beta if self._reference else 1.0)}
        self._objective = preference_objective(
            resolve_recorded("", PreferenceSettings, chosen).settings
        )
        self._examples = PreferenceSet(found.parts)
        self._log_probs: list[Floats] = []

    @property
    def can_score(self) -> bool:
        """A single answer can be compared only with what a reference makes of it."""
        return self._is_paired or self._reference is not None

    def score(self, model: PreTrainedModel, fast_paths: FastPaths | None) -> None:
        self._log_probs = self._row_sums(model, fast_paths, "Scoring both answers")

    def finish(self) -> dict[str, Any]:
        """Score with the reference, and return the facts to report."""
        reference: Sequence[Floats] = [np.zeros_like(own) for own in self._log_probs]
        if self._reference:
            gc.collect()
            release_freed_memory()
            opened = self._reference.load(self._settings, self._seq_len, self._cache, self._display)
            reference = self._row_sums(*opened, "Scoring with the reference")
        objective, accuracy = self._objective, Mean()
        totals = torch.zeros(objective.num_totals, dtype=torch.float64)
        for batch, own, theirs in zip(self._batches(), self._log_probs, reference, strict=True):
            compared, sums = dataclasses.replace(batch, reference=theirs), torch.from_numpy(own)
            totals += objective.totals_of(sums, compared)
            for credit in objective.credits(Answers.of(sums, compared)).tolist():
                accuracy.add(credit)
        metrics = objective.metrics(totals.tolist())
        return {
            "pairs" if self._is_paired else "labelled_answers": len(self._examples),
            "reference": self._reference and self._reference.name,
            **metrics,
            "metrics": {"reward_accuracy": accuracy.estimate()},
        }

    def _batches(self) -> Iterator[PreferenceBatch]:
        micro_batching = MicroBatching(max(self._seq_len, USUAL_SEQ_LEN))
        return self._examples.batches(np.arange(len(self._examples)), micro_batching)

    @torch.no_grad()
    def _row_sums(
        self, model: PreTrainedModel, fast_paths: FastPaths | None, label: str
    ) -> list[Floats]:
        model_loss = ModelLoss(model, torch.float32, self._seq_len, fast_paths, self._objective)
        tokens, sums = self._examples.count_tokens(np.arange(len(self._examples))), []
        with self._display.working(label, tokens) as advance:
            for batch in self._batches():
                sums.append(model_loss.row_sums(batch).cpu().numpy())
                advance(batch.tokens)
        return sums


def _reference_of(saved: SavedModel, name: str) -> SavedModel:
    reference = saved.to_compare(name)
    ours, theirs = (model.require_tokenizer().vocabulary_sha256 for model in (saved, reference))
    if ours != theirs:
        raise InputError(
            f"{reference.name} has another tokenizer than {saved.name}, so it cannot be its "
            "reference.",
            "Give --compare the model that it was tuned from.",
        )
    return reference
