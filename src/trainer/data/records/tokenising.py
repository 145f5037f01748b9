"""Tokenises a source of records once, into the cache."""

import dataclasses
import hashlib
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import numpy as np

from trainer import __version__
from trainer.data.records.examples import (
    Examples,
    Report,
)
from trainer.data.records.preference_shape import Form
from trainer.data.records.preference_writer import PreferenceWriter
from trainer.data.records.prompt_writer import PromptWriter
from trainer.data.records.reader import RecordReader
from trainer.data.records.stored_questions import StoredQuestions
from trainer.data.records.writer import Writer
from trainer.data.tokens.ranges import TokenFile
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.storage import files
from trainer.storage.json_files import DamageError, read_json
from trainer.storage.unchanged import CheckedFile
from trainer.storage.volumes import PREPARED

_TOKENS, _INDEX, _REPORT = "tokens.bin", "index.bin", "report.json"
_QUESTIONS = "questions.jsonl"


def read_examples(
    reader: RecordReader, tokenizer: Tokenizer, seq_len: int, cache: Path
) -> Examples:
    """Open the reader's examples in the cache, tokenising them first if missing or damaged."""
    contents = [hashlib.sha256(content).hexdigest() for content in tokenizer.files.values()]
    code = [__version__, _code_sha256()]
    key = files.sha256_json([code, reader.name, reader.fingerprint(), contents, seq_len])
    folder = cache / PREPARED / key[:24] / "examples"
    with files.sole_writer(folder.parent):
        with suppress(DamageError, FileNotFoundError):
            return _open(folder)
        with files.writing_folder(folder) as partial:
            with ExitStack() as opened:
                given = opened.enter_context((partial / _TOKENS).open("wb")), reader, tokenizer
                if reader.form is Form.PROMPTS:
                    questions = opened.enter_context((partial / _QUESTIONS).open("wb"))
                    writer: Writer = PromptWriter(*given, seq_len, questions)
                else:
                    kind = Writer if reader.form is Form.ANSWERS else PreferenceWriter
                    writer = kind(*given, seq_len)
                report = dataclasses.asdict(writer.write_all())
            for source in reader.sources:
                source.require_unchanged()
            (partial / _INDEX).write_bytes(writer.index)
            sides = [path for name in (_INDEX, _QUESTIONS) if (path := partial / name).exists()]
            check = files.sha256_json([report, *map(files.sha256_file, sides)])
            files.write_json(partial / _REPORT, {"report": report, "check": check})
        return _open(folder)


@cache
def _code_sha256() -> str:
    """The hash of the code that makes examples, so that a corrected reader serves no old ones."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return files.sha256_json([files.sha256_file(path) for path in sources])


def _open(folder: Path) -> Examples:
    stored = read_json(folder / _REPORT)
    listed = (folder / _INDEX).read_bytes()
    sides, questions = [hashlib.sha256(listed).hexdigest()], None
    if (folder / _QUESTIONS).exists():
        questions = StoredQuestions(CheckedFile(folder / _QUESTIONS))
        sides.append(questions.sha256)
    check = files.sha256_json([stored.get("report"), *sides])
    file, digest = CheckedFile(folder / _TOKENS), hashlib.sha256()
    for chunk in file.scan():
        digest.update(chunk)
    if stored.get("check") != check or stored["report"]["sha256"] != digest.hexdigest():
        raise DamageError(f"{folder} does not match its checksums")
    index = np.frombuffer(listed, np.uint64).reshape(-1, 2)
    tokens = TokenFile(file, np.dtype("<u4")).whole()
    return Examples(Report(**stored["report"]), index[:, 0], index[:, 1], tokens, questions)
