"""Generates for many prompts at once, with one key-value cache.

Prompts of like length share a batch. What they all begin with is read once, and a row that has
ended leaves the batch, so that no step computes for it.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel

from trainer.generation.answer import Completion
from trainer.generation.choosing import choose
from trainer.generation.grouped_rows import GroupedRows
from trainer.generation.rows import BatchRows, Rows, try_batch
from trainer.generation.sampling import ATTENTION_KERNELS, Sampling, generate, known_only
from trainer.host import devices
from trainer.host.memory import resident_memory
from trainer.models.adapters.lora import adapters_as_constants
from trainer.models.end_token import end_ids
from trainer.models.kernels.packing import ROW_ATTENTION, usual_attention
from trainer.models.source import context_length
from trainer.progress import Advance

MOST_ROWS = {"cpu": 128, "cuda": 512}
# A layer's cache is copied as it grows, and its keys and values are repeated for each head.
_CACHE_MARGIN = 1.5
_COPIES_OF_LOGITS = 6
WORKING_BYTES = 400 << 20  # for one forward pass


@dataclass(frozen=True)
class Prompt:
    """A prompt's ids, and the seed of its one sample, on which no other prompt has any effect."""

    ids: Sequence[int]
    seed: int = 0


@dataclass(frozen=True)
class FixedBatches:
    """Batches whose size is given. They round alike however much memory is free."""

    rows: int
    longest_row: int  # a prompt with its completion


class BatchGenerator:
    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        vocab_size: int,
        end_id: int | None,
        room: int | FixedBatches,
    ) -> None:
        """`room` is the bytes that the cache and the logits of a batch may take, or its size."""
        self._model, self._sampling, self._vocab_size = model.eval(), sampling, vocab_size
        self._end_id, self._room = end_id, room
        self._ends = {*end_ids(model), end_id}
        self._longest_row = context_length(model.config) + 1
        self._grouped: Callable[[], BatchRows] | None = None
        self._bytes_per_token = 0
        if isinstance(room, FixedBatches):
            self._longest_row = room.longest_row
            if model.config._attn_implementation == ROW_ATTENTION:
                grouped = partial(
                    GroupedRows, model, min(sampling.max_new_tokens, room.longest_row)
                )
                self._bytes_per_token = try_batch(model, grouped)
                self._grouped = grouped if self._bytes_per_token else None
        if not self._grouped:
            with usual_attention(model):
                self._bytes_per_token = try_batch(model)

    def greedy(self) -> "BatchGenerator":
        other = copy.copy(self)
        other._sampling = dataclasses.replace(self._sampling, temperature=0.0)
        return other

    def generate(self, prompts: Sequence[Prompt], advance: Advance) -> list[Completion]:
        """A completion for each prompt. `advance` counts those that are done.

        None goes beyond the model's context, so a prompt that overflows it gets an empty one.
        """
        done = [Completion(limit=max(1, self._room_after(prompt))) for prompt in prompts]
        fitting = [index for index, prompt in enumerate(prompts) if self._room_after(prompt) > 0]
        advance(len(prompts) - len(fitting))
        fitting.sort(key=lambda index: -len(prompts[index].ids))
        fill = self._together if self._bytes_per_token else self._singly
        with (adapters_as_constants if self._grouped else usual_attention)(self._model):
            for batch in self._batches(fitting, prompts):
                fill([prompts[at] for at in batch], [done[at] for at in batch], advance)
        return done

    def _room_after(self, prompt: Prompt) -> int:
        return min(self._sampling.max_new_tokens, self._longest_row - len(prompt.ids))

    def _batches(self, longest_first: list[int], prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        while longest_first:
            if isinstance(self._room, FixedBatches):
                rows = self._room.rows
            else:
                longest = prompts[longest_first[0]]
                cache = (len(longest.ids) + self._room_after(longest)) * self._bytes_per_token
                rows = int(self._room / bytes_of_a_row(cache, self._vocab_size))
                rows = max(1, min(rows, MOST_ROWS[self._model.device.type]))
            yield longest_first[:rows]
            longest_first = longest_first[rows:]

    def _singly(self, prompts: list[Prompt], done: list[Completion], advance: Advance) -> None:
        for prompt, completion in zip(prompts, done, strict=True):
            own = dataclasses.replace(
                self._sampling,
                seed=prompt.seed,
                max_new_tokens=completion.limit,
                uses_generation_config=False,
            )
            new = generate(
                self._model, prompt.ids, own, self._vocab_size, self._end_id, lambda _: None
            )
            completion.ids, completion.end_id = new.ids, new.end_id
            advance(1)

    @torch.no_grad()
    @sdpa_kernel(ATTENTION_KERNELS)
    def _together(self, prompts: list[Prompt], done: list[Completion], advance: Advance) -> None:
        rows = self._grouped() if self._grouped else Rows(self._model)
        logits = rows.read_prompts([prompt.ids for prompt in prompts])
        live = [*zip(done, (np.random.default_rng(own.seed) for own in prompts), strict=True)]
        while True:
            tokens = self._choose(known_only(logits.float(), self._vocab_size), live)
            going_on = []
            for place, token in enumerate(tokens.tolist()):
                completion = live[place][0]
                if token in self._ends:
                    completion.end_id = token
                else:
                    completion.ids.append(token)
                    going_on += [place] if len(completion.ids) < completion.limit else []
            advance(len(live) - len(going_on))
            if not going_on:
                return
            if len(going_on) < len(live):
                going_on = rows.keep(going_on)
                live, tokens = [live[place] for place in going_on], tokens[going_on]
            logits = rows.read_next(tokens)

    def _choose(self, logits: Tensor, live: list[tuple[Completion, np.random.Generator]]) -> Tensor:
        """Each row's next token. A sampled one adds to the entropy of its completion."""
        if self._sampling.is_greedy:
            return logits.argmax(-1)
        tokens, entropies = choose(logits, self._sampling, [chance.random() for _, chance in live])
        for (completion, _), entropy in zip(live, entropies, strict=True):
            completion.entropy = (completion.entropy or 0.0) + entropy
        return tokens


def bytes_of_a_row(cache_bytes: int, vocab_size: int) -> float:
    """The memory that one more row of a batch takes, given that of its keys and values."""
    return _CACHE_MARGIN * cache_bytes + 4 * _COPIES_OF_LOGITS * vocab_size


def spare_memory(device: str, limit: int | None, processes: int = 1) -> int:
    """The bytes that are left for batches of generated text, once the model is open."""
    is_on_gpu = device == "cuda"
    held = (
        torch.cuda.memory_allocated() + devices.GPU_CONTEXT_BYTES
        if is_on_gpu
        else resident_memory()
    )
    return max(0, devices.memory_of(device, limit, processes) - held - WORKING_BYTES)
