"""`trainer inspect`: what a file of records will train on. Loads no weights."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.data.readers.data_sources import DataSource
from trainer.data.readers.finding import Finder
from trainer.data.records.examples import ID_BITS, REJECTED, TRAINED, Examples
from trainer.data.records.joint_report import joint_report
from trainer.data.records.preference_shape import Form
from trainer.data.records.reader import RECORDS, RecordReader
from trainer.data.records.splitting import RecordSources, overlap_warning
from trainer.data.records.template_tokens import markers
from trainer.data.records.tokenising import read_examples
from trainer.data.records.tokenizers import (
    for_records,
    own_tokenizer,
    sequence_length,
    with_default_system,
    with_instruct_format,
    with_template_file,
)
from trainer.data.tokens.added import add_tokens
from trainer.data.tokens.tokenizer import Ids, Tokenizer
from trainer.errors import InputError
from trainer.models.lookup import find_base, find_model
from trainer.progress import Display
from trainer.settings.preferences import PREFERENCE_SEQ_LEN
from trainer.settings.records import InspectSettings
from trainer.storage.volumes import cache_folder


def inspect(settings: InspectSettings, display: Display) -> dict[str, Any]:
    if settings.data is None:
        raise InputError("There is nothing to inspect.", "Give a FILE, or --data.")
    notes: list[str] = []
    data = Finder(RECORDS, settings, note=notes.append).find(settings.data, settings.val_data)
    sources = RecordSources(data, settings, display)
    with cache_folder() as cache:
        model = find_model(
            settings.model, settings.revision, trust_remote_code=settings.trust_remote_code
        )
        base = find_base(model, settings.base_model, None) if model.is_adapter else model
        own = Tokenizer.of_model(model) or own_tokenizer(base)
        tokenizer = with_template_file(for_records(own, sources.readers), settings.chat_template)
        pipeline = "sft" if tokenizer.chat_templates else "instruct"
        tokenizer = tokenizer if tokenizer.chat_templates else with_instruct_format(tokenizer)
        tokenizer = with_default_system(tokenizer, settings.system)
        given, control = settings.add_tokens or [], markers(tokenizer)
        added = add_tokens(tokenizer, given, control=control, note=notes.append)
        tokenizer = added.tokenizer
        seq_len = sequence_length(base, settings.seq_len)
        read = [read_examples(reader, tokenizer, seq_len, cache) for reader in sources.readers]
        train, val = read[: len(data.train)], read[len(data.train) :]
        added.note_unused((examples.distinct_ids() for examples in train), notes.append)
        shown = [_spans(row, tokenizer) for row in _first_rows(train, settings.examples)]
        length = sequence_length(base, settings.seq_len, PREFERENCE_SEQ_LEN)
        try:
            as_dpo = _as_preferences(sources.train, tokenizer, length, cache, settings.examples)
        except InputError as error:
            if settings.rejected_field or settings.label_field:
                raise
            as_dpo = None
            notes.append(f"`trainer dpo` would refuse this: {error}")
    for reader, examples in zip(sources.readers, read, strict=True):
        prefix = f"{reader.name}: " if len(read) > 1 else ""
        notes += [prefix + warning for warning in examples.report.warnings]
    notes += [f"For `trainer dpo`: {warning}" for warning in (as_dpo or {}).get("warnings", ())]
    notes += filter(None, [overlap_warning([own.keys for own in train], [own.keys for own in val])])
    report = joint_report([examples.report for examples in train])
    shares = data.shares(list(map(len, train)))
    return {
        "model": model.name,
        "pipeline": pipeline,
        **dataclasses.asdict(report),
        "added_tokens": dict(added.ids),
        "warnings": notes,
        "sources": [
            _facts(source, examples) | {"share": float(share)}
            for source, examples, share in zip(data.train, train, shares, strict=True)
        ],
        "val_sources": [_facts(*pair) for pair in zip(data.separate_val, val, strict=True)],
        "examples": shown,
        **({"preferences": as_dpo} if as_dpo else {}),
    }


def _as_preferences(
    readers: Sequence[RecordReader],
    tokenizer: Tokenizer,
    seq_len: int,
    cache: Path,
    num_shown: int,
) -> dict[str, Any] | None:
    """The sources as `trainer dpo` reads them, if they all hold pairs or labelled answers."""
    forms = {reader.found_form() for reader in readers}
    if Form.ANSWERS in forms:
        return None
    form = Form.LABELLED if Form.LABELLED in forms else Form.PAIRS
    read = [read_examples(reader.reading(form), tokenizer, seq_len, cache) for reader in readers]
    report = joint_report([examples.report for examples in read])
    return {
        "form": form.value,
        **dataclasses.asdict(report),
        "examples": [_spans(row, tokenizer) for row in _first_rows(read, num_shown)],
        "are_rejected": [bool(row[0] & REJECTED) for row in _first_rows(read, num_shown)],
    }


def _first_rows(read: Sequence[Examples], count: int) -> list[Ids]:
    """The rows of so many examples of each source."""
    return [
        row
        for examples in read
        for index in range(min(count, len(examples)))
        for row in examples.rows(index)
    ]


def _facts(source: DataSource, examples: Examples) -> dict[str, Any]:
    files = [file.name for file in source.files]
    return source.describe() | {"files": files, **dataclasses.asdict(examples.report)}


def _spans(row: Ids, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The row's text, split into spans whose tokens are all trained or all untrained."""
    spans, end, seen = [], 0, ""
    for is_trained, tokens in itertools.groupby(row.tolist(), lambda token: token >= TRAINED):
        end += len(list(tokens))
        text = tokenizer.backend.decode((row[:end] & ID_BITS).tolist(), skip_special_tokens=False)
        spans.append({"text": text[len(seen) :], "trained": is_trained})
        seen = text
    return spans
