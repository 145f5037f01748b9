"""`trainer sample` and `trainer eval`: use and score a result."""

import hashlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data.corpus import Corpus
from trainer.data.prepare import Preparation
from trainer.data.streams import require_same_tokenizer
from trainer.data.tokenizer import Tokenizer
from trainer.data.tokens import Tokens, is_prepared, open_prepared
from trainer.data.vocabulary import fixed_tokenizer
from trainer.data.windows import Windows
from trainer.host.limits import usable_cores
from trainer.host.volumes import cache_folder
from trainer.models.load import ModelFolder, context_length, find_model, load_model, read_config
from trainer.runs.display import Display
from trainer.settings.errors import InputError, TrainerError
from trainer.settings.tools import EvalSettings, InferenceSettings, SampleSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LOGITS_PER_PASS = 1 << 24
_MOST_TOKENS_PER_PASS = 4096


def sample(path: Path, settings: SampleSettings) -> dict[str, Any]:
    found = find_model(path)
    with cache_folder():
        tokenizer = _tokenizer_of(found, settings)
        if tokenizer is None:
            raise InputError(
                f"{found.path} has no tokenizer, since the tokens it was trained on had none.",
                "Name the one that made them with --tokenizer.",
            )
        tokenizer.encode(settings.prompt)  # refuses unknown characters before the slow imports
        model = _load(found, settings)
        from trainer.engine.sampling import continue_text
        from trainer.models.generate import Sampling

        sampling = Sampling(
            settings.max_new_tokens,
            settings.seed,
            settings.temperature,
            settings.top_k,
            settings.top_p,
        )
        text = continue_text(model, tokenizer, settings.prompt, sampling)
    return {"prompt": settings.prompt, "text": text, "completion": text[len(settings.prompt) :]}


def evaluate(path: Path, settings: EvalSettings, display: Display) -> dict[str, Any]:
    found = find_model(path)
    data = settings.data or (found.manifest.settings["data"] if found.manifest else None)
    if data is None:
        raise InputError(f"{path} does not say what it was trained on.", "Pass --data.")
    with cache_folder() as cache:
        tokenizer = _tokenizer_of(found, settings)
        if is_prepared(Path(data)):
            split, tokens, tokenizer = _prepared_split(data, settings, tokenizer)
        elif tokenizer is None:
            raise InputError(f"{found.path} has no tokenizer to read {data}.", "Pass --tokenizer.")
        else:
            preparation = Preparation(Corpus.find([data], settings), tokenizer, 0.0, display)
            split, tokens = _text_split(preparation.cached(cache).train.tokens, settings, found)
        vocab_size = read_config(found.path)["vocab_size"]
        if len(tokens) < 2:
            raise InputError(f"The {split} split of {data} has too few tokens to score.")
        if tokens.max() >= vocab_size:
            raise InputError(f"{data} has ids beyond the model's vocabulary of {vocab_size:,}.")
        model = _load(found, settings)
        length = settings.seq_len or context_length(model)
        if length > context_length(model):
            raise InputError(f"--seq-len {length} is beyond the model's {context_length(model)}.")
        import torch

        from trainer.engine.loss import mean_loss

        per_pass = min(_MOST_TOKENS_PER_PASS, _LOGITS_PER_PASS // vocab_size)
        with display.working("Evaluating", len(tokens) - 1) as advance:
            loss = mean_loss(model, Windows(tokens, length).whole(per_pass), torch.float32, advance)
        if not loss < math.log(1e300):
            raise TrainerError(f"The loss is {loss}: the model in {found.path} has diverged.")
        size = tokenizer.count_bytes(tokens[1:]) if tokenizer else None
    return {
        "model": str(found.path),
        "data": data,
        "split": split,
        "seq_len": length,
        "tokens": len(tokens) - 1,
        "bytes": size,
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": loss * (len(tokens) - 1) / size / math.log(2) if size else None,
    }


def _prepared_split(
    data: str, settings: EvalSettings, tokenizer: Tokenizer | None
) -> tuple[str, Tokens, Tokenizer | None]:
    split = "val" if settings.split == "auto" else settings.split
    prepared = open_prepared(Path(data), tokenizer, needs_val=split != "train")
    require_same_tokenizer(prepared.tokenizer, tokenizer, data, "the model")
    if prepared.val is None:
        if settings.split == "val":
            raise InputError(f"{data} has no validation split.", "Pass --split all.")
        return "train" if split == "train" else "all", prepared.train.tokens, prepared.tokenizer
    if split == "all":
        return (
            split,
            np.concatenate([prepared.train.tokens, prepared.val.tokens]),
            prepared.tokenizer,
        )
    return split, prepared.val.tokens, prepared.tokenizer


def _text_split(tokens: Tokens, settings: EvalSettings, found: ModelFolder) -> tuple[str, Tokens]:
    """Scoring all of the text that a run trained on would flatter it, so that is told apart."""
    run = found.manifest
    head = int(len(tokens) * (1 - (run.settings.get("val_fraction", 0) if run else 0)))
    split = settings.split
    if split == "auto":
        is_trained_on = run and run.inputs["data"] == hashlib.sha256(tokens[:head].data).hexdigest()
        split = "val" if is_trained_on and head < len(tokens) else "all"
    return split, {"val": tokens[head:], "train": tokens[:head], "all": tokens}[split]


def _tokenizer_of(found: ModelFolder, settings: InferenceSettings) -> Tokenizer | None:
    own = Tokenizer.beside(found.path)
    if own or not settings.tokenizer:
        return own
    named = fixed_tokenizer(settings.tokenizer)
    if named.size > read_config(found.path)["vocab_size"]:
        raise InputError(f"--tokenizer {settings.tokenizer} has more tokens than the model knows.")
    return named


def _load(found: ModelFolder, settings: InferenceSettings) -> "PreTrainedModel":
    import torch

    from trainer.host.devices import choose_device

    torch.set_num_threads(settings.threads or usable_cores())
    return load_model(found.path, choose_device(settings.device))
