"""`trainer prepare`: text to token files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.data.readers.corpus import TEXT, Corpus
from trainer.data.readers.finding import Finder
from trainer.data.tokens.prepare import Preparation
from trainer.data.tokens.prepared import META
from trainer.data.tokens.shared_vocabulary import learn_from
from trainer.data.tokens.tokenizer import CONFIG_FILE, MAIN_FILE
from trainer.data.tokens.vocabulary import fixed_tokenizer, is_learnt
from trainer.errors import InputError
from trainer.progress import Display
from trainer.runs.manifest import read_if_valid
from trainer.settings import versions
from trainer.settings.layers import Resolved
from trainer.settings.sources import each_of
from trainer.settings.tools import PrepareSettings
from trainer.settings.urls import is_url
from trainer.storage import volumes
from trainer.storage.objects.copies import writing_to

_FILES = ("train.bin", "val.bin", META, MAIN_FILE, CONFIG_FILE, "chat_template.jinja")
_UNRECORDED_VERSION = 2  # of the defaults, in a folder that records none

log = logging.getLogger(__name__)


def prepare(
    inputs: Sequence[str], resolved: Resolved[PrepareSettings], display: Display
) -> dict[str, Any]:
    if is_url(url := resolved.settings.out):
        with writing_to(url, _FILES.__contains__, "train.bin".__eq__) as folder:
            return prepare(inputs, resolved.changed("flag", out=str(folder)), display)
    settings = _with_version_of_folder(resolved)
    out, spec = Path(settings.out), settings.tokenizer
    volumes.require_writable(out)
    found = Finder(TEXT, settings).find(each_of(inputs))
    if any(source.given.weight for source in found.train):
        raise InputError(
            "Prepared tokens have no weights.",
            "Prepare each source into a folder of its own, and give the weights when training.",
        )
    separate = found.separate_val
    if separate and resolved.is_given("val_fraction"):
        log.warning("--val-fraction is ignored: there is separate validation data.")
    with volumes.cache_folder(out) as cache:
        tokenizer = spec if is_learnt(spec) else fixed_tokenizer(spec)
        if separate and is_learnt(spec):
            tokenizer = learn_from(found.train, spec, settings, cache, display)
        preparation = Preparation(
            Corpus.of(found.train, settings),
            tokenizer,
            0 if separate else settings.val_fraction,
            display,
            bos=settings.bos,
            validation=Corpus.of(separate, settings) if separate else None,
        )
        data = preparation.into(
            out, overwrite=settings.overwrite, defaults_version=settings.defaults_version
        )
    if settings.bos != resolved.settings.bos and data.tokenizer and data.tokenizer.document_start:
        log.warning(
            "%s keeps the defaults that it was first prepared with, so its documents have no BOS. "
            "Pass --bos --overwrite to add it; then no run on these tokens can resume.",
            out,
        )
    return {
        "out": str(out),
        "vocab_size": data.vocab_size,
        "dtype": data.train.tokens.dtype.name,
        "train_tokens": len(data.train.tokens),
        "val_tokens": len(data.val.tokens) if data.val else 0,
        "bos": data.has_bos,
    }


def _with_version_of_folder(resolved: Resolved[PrepareSettings]) -> PrepareSettings:
    """The settings under the version of the defaults that --out was prepared with, if it was.

    That holds under --overwrite too: a continual run reads a longer text from the same folder,
    and the earlier tokens must come out the same.
    """
    meta = read_if_valid(Path(resolved.settings.out, META), dict)
    if "source_sha256" not in meta:
        return resolved.settings
    version = meta.get(versions.NAME)
    is_known = type(version) is int and versions.FIRST <= version <= versions.NEWEST
    record = {versions.NAME: version if is_known else _UNRECORDED_VERSION}
    return resolved.with_recorded(record, [versions.NAME]).derived_again().settings
