"""Data for pre-training: windows of a fixed token stream, shuffled anew for each epoch."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainer.data.batch import Batch, MicroBatching
from trainer.data.tokens.bos import bos_input
from trainer.data.tokens.mix import WindowMix, token_share_lines
from trainer.data.tokens.overlap import warn_of_overlap
from trainer.data.tokens.prepared import META, Split
from trainer.data.tokens.ranges import TokenRange
from trainer.data.tokens.splits import StreamReader
from trainer.data.tokens.windows import Windows
from trainer.engine.task import Allowance, Context, Task, epochs_offset, tokens_per_step
from trainer.errors import InputError
from trainer.models.footprint import gpt_footprint
from trainer.models.source import ModelSource
from trainer.objectives.objective import Objective
from trainer.pipelines.weights.new import NewWeights
from trainer.planning.model_sizes import MANY_EPOCHS, Sizes
from trainer.runs.stored.reading import fetch_data
from trainer.settings.layers import Resolved
from trainer.settings.pretraining import PretrainingSettings
from trainer.settings.sources import paths_of
from trainer.storage.json_files import DamageError, read_json
from trainer.units import counted, format_duration

_CPU_PRESETS = ("cpu_quality", "cpu_quick", "demo")
_SHARE_OF_MATRIX_RATE = 0.6  # that a training step reaches on a CPU

log = logging.getLogger(__name__)


class PretrainingTask(Task):
    settings: PretrainingSettings
    _is_sized_by_budget = False

    def __init__(
        self,
        resolved: Resolved[PretrainingSettings],
        context: Context,
        *,
        objective: Objective,
        weights: type[NewWeights],
    ) -> None:
        self.settings = settings = resolved.settings
        self.objective, self._new_weights, self._parent = objective, weights, context.parent
        is_new = not (context.settings_before or settings.eval_only)
        if is_new and not settings.time_budget and context.device == "cpu":
            self._warn_of_a_long_run(resolved)

        reader = StreamReader(resolved, context.cache, context.display)
        self._data = data = reader.read(context.parent, context.inputs_before)
        if is_new and data.data.may_overlap:
            val = [split.tokens for split in data.val.values()]
            warn_of_overlap([split.tokens for split in data.train], val, context.display)
        self.tokenizer, self.vocab_size = data.tokenizer, data.vocab_size
        if context.parent:
            self._fit_to(context.parent)
        self.inputs = {
            **data.inputs,
            "tokenizer": data.tokenizer and data.tokenizer.sha256,
            "vocab_size": self.vocab_size,
            **bos_input(data.has_bos),
        }
        if settings.time_budget and not settings.preset and resolved.sources["seq_len"] == "preset":
            # The budget has yet to choose a context, and the default one may be too long.
            settings = dataclasses.replace(settings, seq_len=1)
        self.resize(settings)

    def resize(self, settings: PretrainingSettings) -> None:
        assert settings.max_steps is not None
        self.settings, self.steps, data = settings, settings.max_steps, self._data
        streams = [self._long_enough(split) for split in data.train]
        self._train = WindowMix(streams, settings.seq_len, data.shares)
        most = settings.eval_iters * settings.batch_size
        self._train_starts = self._train.fixed_starts(most)
        counts, self._val = data.data.val_counts(most, data.shares), {}
        for name, split in data.val.items():
            own = Windows(self._long_enough(split), settings.seq_len)
            self._val[data.data.metric("val_loss", name)] = own, own.fixed_starts(counts[name])
        windows = sum(len(starts) for _, starts in self._val.values())
        self.evaluation_tokens = (len(self._train_starts) + windows) * settings.seq_len
        self.validation_key = f"{self.inputs['val_data']}:{windows}x{settings.seq_len}"
        self.weights = self._new_weights(settings, self.tokenizer, self.vocab_size)
        step_tokens = settings.sequences_per_step * settings.seq_len
        self.tokens = self.steps * step_tokens
        total = sum(map(len, streams))
        self.epochs_offset = epochs_offset(
            self._parent,
            settings,
            self.inputs["data"],
            lambda steps, own: steps * tokens_per_step(own) / total,
        )
        self.epochs = self.tokens / total + self.epochs_offset
        if self._is_sized_by_budget:  # the rest of the time would only make the model worse
            self.most_steps = max(1, MANY_EPOCHS * total // step_tokens)
        self.summary = {
            "model": f"{settings.arch}, {counted(settings.n_layer, 'layer')}, "
            f"{counted(settings.n_head, 'head')}, width {settings.n_embd}, "
            f"context {settings.seq_len}: {self.footprint.parameters:,} parameters",
            "data": f"{total:,} training and "
            f"{sum(len(split.tokens) for split in data.val.values()):,} validation tokens, "
            f"a vocabulary of {self.vocab_size:,}",
            "length": f"{counted(self.steps, 'step')} of {step_tokens:,} tokens, "
            f"{self.epochs:,.2f} epochs",
            **token_share_lines(
                data.data, data.shares, list(map(len, streams)), round(self.epochs * total)
            ),
        }

    def sizes(
        self, resolved: Resolved[PretrainingSettings], allowance: Allowance
    ) -> Sequence[Mapping[str, int]]:
        self._is_sized_by_budget = True
        train = [len(split.tokens) for split in self._data.train]
        shortest = min(train + [len(split.tokens) for split in self._data.val.values()])
        return Sizes(resolved, allowance, self.vocab_size, sum(train), shortest - 1).suitable()

    def length_warning(self, steps_done: int) -> str | None:
        share = (self.steps - steps_done) / self.steps
        epochs = self.epochs - self.epochs_offset  # if all steps were like those that are left
        if epochs * share <= MANY_EPOCHS:
            return None
        steps = int(self.steps * MANY_EPOCHS / epochs)
        shorter = f"pass --max-steps {steps_done + steps} for {MANY_EPOCHS} epochs"
        if self.settings.time_budget:
            shorter = "lower --time-budget"
        elif not steps:
            shorter = "lower --batch-size, --grad-accum or --seq-len"
        best = " best/ will hold the model with the lowest validation loss."
        return (
            f"This run reads {self.tokens * share:,.0f} tokens, {epochs * share:,.0f} epochs "
            f"of its data, so the model may memorise it. Add text, or {shorter}."
            f"{best if self._val else ''}"
        )

    def batches(self, step: int, micro_batching: MicroBatching) -> Iterable[Batch]:
        count = self.settings.sequences_per_step
        starts = self._train.training_starts((step - 1) * count, count, self.settings.seed)
        return self._train.batches(starts, micro_batching)

    def evaluation(self, micro_batching: MicroBatching, step: int) -> Mapping[str, Iterable[Batch]]:
        val = {
            name: own.batches(starts, *micro_batching) for name, (own, starts) in self._val.items()
        }
        return {"train_loss": self._train.batches(self._train_starts, micro_batching), **val}

    def _long_enough(self, split: Split) -> TokenRange:
        if len(split.tokens) <= self.settings.seq_len:
            raise InputError(
                f"{split.name} has {len(split.tokens):,} tokens, and a context of "
                f"{self.settings.seq_len} needs {self.settings.seq_len + 1}.",
                "Add text, lower --seq-len, or change --val-fraction (0 is no validation).",
            )
        return split.tokens

    def _fit_to(self, parent: ModelSource) -> None:
        """Take the vocabulary size of the model being resumed, and refuse what it cannot take."""
        config = parent.raw_config
        if self.vocab_size > config["vocab_size"]:
            raise InputError(
                f"--data has a vocabulary of {self.vocab_size:,}, and the model in "
                f"{parent.name} one of {config['vocab_size']:,}.",
                "Use data that was prepared with the model's tokenizer.",
            )
        self.vocab_size = config["vocab_size"]
        if config.get("n_positions", self.settings.seq_len) != self.settings.seq_len:
            raise InputError(
                f"The gpt2 model in {parent.name} has learnt {config['n_positions']} positions, "
                f"so --seq-len cannot become {self.settings.seq_len}."
            )

    def _warn_of_a_long_run(self, resolved: Resolved[PretrainingSettings]) -> None:
        """Warn of a run that is too large for a CPU, before time goes into preparing its text."""
        from trainer.host.devices import best_dtype, cpu_matrix_rate

        settings, steps = self.settings, self.settings.max_steps or 0
        is_gpu_preset = (
            resolved.sources["n_embd"] == "preset" and settings.preset not in _CPU_PRESETS
        )
        footprint = gpt_footprint(settings, settings.seq_len, _likely_vocab_size(settings))
        flops = footprint.flops_per_token * settings.sequences_per_step * settings.seq_len
        flops += footprint.muon_flops if settings.optimizer == "muon" else 0
        if is_gpu_preset or flops * steps > 1e14:
            is_float32 = settings.dtype == "float32"
            rate = cpu_matrix_rate(
                dtype="float32" if is_float32 else best_dtype("cpu", footprint.width)
            )
            seconds = flops * steps / (_SHARE_OF_MATRIX_RATE * rate)
            log.warning(
                "%s take about %s on this CPU. --preset cpu_quick suits a CPU.",
                f"The preset {settings.preset} is made for a GPU, and will"
                if is_gpu_preset
                else "This run will",
                format_duration(seconds),
            )


def _likely_vocab_size(settings: PretrainingSettings) -> int:
    """A guess at the vocabulary size, made before any tokenizer is read or trained."""
    with suppress(DamageError, OSError, KeyError, TypeError, ValueError):
        folder = Path(fetch_data(paths_of(settings.data)[0]))
        return min(1 << 20, int(read_json(folder / META)["vocab_size"]))
    if settings.tokenizer.startswith("bpe:"):
        return int(settings.tokenizer.removeprefix("bpe:"))
    return 256 if settings.tokenizer in ("char", "bytes") else 50_000
