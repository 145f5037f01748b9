"""--data and --val-data as token streams, whether they name prepared folders or raw text."""

import dataclasses
import logging
from pathlib import Path

from trainer.data.corpus import Corpus
from trainer.data.prepare import Preparation
from trainer.data.tokenizer import Tokenizer
from trainer.data.tokens import Split, TokenData, is_prepared, open_prepared, open_split
from trainer.data.vocabulary import fixed_tokenizer, is_learnt
from trainer.runs.display import Display
from trainer.settings.errors import InputError
from trainer.settings.text import TextSettings

log = logging.getLogger(__name__)


class StreamReader:
    def __init__(self, settings: TextSettings, cache: Path, display: Display) -> None:
        self._settings = settings
        self._cache = cache
        self._display = display

    def read(
        self, data: str, val_data: str | None, tokenizer: Tokenizer | None, *, is_named: bool
    ) -> TokenData:
        """`tokenizer` is the model's, if it has one; `is_named` says that the user gave one."""
        spec = self._settings.tokenizer
        val_fraction = 0.0 if val_data else self._settings.val_fraction
        if Path(data).suffix == ".bin" and Path(data).is_file():
            raise InputError(
                f"--data {data} is a token file.", "Give the folder that holds train.bin."
            )
        if is_prepared(Path(data)):
            named = None if is_learnt(spec) or not is_named else fixed_tokenizer(spec)
            tokens = open_prepared(Path(data), named or tokenizer, needs_val=val_fraction > 0)
            require_same_tokenizer(tokens.tokenizer, named, data, f"--tokenizer {spec}")
            if is_named and named is None:
                log.warning("--tokenizer %s is ignored: %s is already tokenised.", spec, data)
        else:
            chosen = tokenizer or (spec if is_learnt(spec) else fixed_tokenizer(spec))
            tokens = self._prepare(data, chosen, val_fraction)
        require_same_tokenizer(tokens.tokenizer, tokenizer, data, "the model")
        if val_data:
            return dataclasses.replace(tokens, val=self._validation(val_data, tokens))
        return tokens

    def _prepare(self, name: str, tokenizer: Tokenizer | str, val_fraction: float) -> TokenData:
        corpus = Corpus.find([name], self._settings)
        tokens = Preparation(corpus, tokenizer, val_fraction, self._display).cached(self._cache)
        # Messages should name the user's text, not a file in the cache.
        train = dataclasses.replace(tokens.train, name=f"The training part of {name}")
        val = tokens.val and dataclasses.replace(tokens.val, name=f"The validation part of {name}")
        return dataclasses.replace(tokens, train=train, val=val)

    def _validation(self, name: str, training: TokenData) -> Split:
        path = Path(name)
        if path.suffix == ".bin":
            return open_split(path, training.train.tokens.dtype, training.vocab_size)
        if is_prepared(path):
            other = open_prepared(path, training.tokenizer)
            require_same_tokenizer(other.tokenizer, training.tokenizer, name, "--data")
            if other.vocab_size > training.vocab_size:
                raise InputError(f"--val-data {name} has a larger vocabulary than --data.")
            return other.val or other.train
        if training.tokenizer is None:
            raise InputError(
                f"--val-data {name} is raw text, but --data has no tokenizer to read it with.",
                "Name it with --tokenizer, or give a .bin file of tokens.",
            )
        return dataclasses.replace(self._prepare(name, training.tokenizer, 0.0).train, name=name)


def require_same_tokenizer(
    used: Tokenizer | None, expected: Tokenizer | None, data: str, owner: str
) -> None:
    if used and expected and used.vocabulary_sha256 != expected.vocabulary_sha256:
        raise InputError(
            f"{data} was prepared with another tokenizer than that of {owner}, "
            "so its ids mean other text.",
            "Give the raw text instead, or prepare it again with that tokenizer.",
        )
