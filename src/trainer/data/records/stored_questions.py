"""The questions of tokenised prompts, in a file from which they are read back one at a time."""

import hashlib
import json
from functools import cached_property
from typing import Any

import numpy as np

from trainer.data.records.question import Question
from trainer.storage.unchanged import CheckedFile


def stored_line(content: object) -> bytes:
    """A value that JSON lacks, such as a date, is stored as its text."""
    return f"{json.dumps(content, default=str)}\n".encode()


class StoredQuestions:
    """A line for each question, and a last one with the names of all their columns."""

    def __init__(self, file: CheckedFile) -> None:
        self._file, digest = file, hashlib.sha256()
        starts, read = [np.zeros(1, np.int64)], 0
        for chunk in file.scan():
            digest.update(chunk)
            starts.append(read + 1 + np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            read += len(chunk)
        self._starts, self.sha256 = np.concatenate(starts), digest.hexdigest()

    def __getitem__(self, index: int) -> Question:
        return Question(**self._line(index))

    @cached_property
    def column_names(self) -> list[str]:
        return list(self._line(len(self._starts) - 2))

    def content(self, index: int) -> bytes:
        """What a reward can see of a record, wherever its file is and however that orders it."""
        question = self[index]
        return json.dumps([question.reference, question.columns], sort_keys=True).encode()

    def _line(self, index: int) -> Any:
        first, end = self._starts[index : index + 2].tolist()
        return json.loads(bytes(self._file.read(first, end - first)))
