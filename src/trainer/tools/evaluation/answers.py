"""`trainer eval --metric` and `--predictions`: generate answers, score them and compare models."""

import gc
import itertools
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from transformers import PreTrainedModel

from trainer.errors import InputError
from trainer.generation.answering import Answerer
from trainer.generation.batched import spare_memory
from trainer.generation.intervals import Mean
from trainer.generation.sampling import Sampling
from trainer.generation.scorers import scorers_of
from trainer.host.memory import release_freed_memory
from trainer.progress import Display
from trainer.settings.tools import EvalSettings
from trainer.storage.files import writing_file
from trainer.storage.volumes import require_writable
from trainer.tools.evaluation.questions import Questions
from trainer.tools.saved_model import SavedModel
from trainer.units import counted

# Enough to find batches of like length among them, and the bound on what is held in memory.
_QUESTIONS_AT_ONCE = 1024

Line = dict[str, Any]

log = logging.getLogger(__name__)


class Scoring:
    """Answers the questions with one model, or two in turn, and keeps the count of their scores."""

    def __init__(
        self,
        saved: SavedModel,
        questions: Questions,
        settings: EvalSettings,
        cache: Path,
        display: Display,
    ) -> None:
        """Refuse what would otherwise fail only after the answers were generated."""
        self._saved, self._questions, self._settings = saved, questions, settings
        self._cache, self._display = cache, display
        self._scorers = scorers_of(settings.metric or [])
        for scorer in self._scorers:
            scorer.require_references(
                questions, "Name its column with --response-field, or pass only --predictions FILE."
            )
        self._other = saved.to_compare(settings.compare) if settings.compare else None
        if self._other:
            self._other.tokenizer_for_records(settings.system)
        if settings.predictions:
            _require_room(Path(settings.predictions), questions)

    def __enter__(self) -> Self:
        self._cache.mkdir(parents=True, exist_ok=True)  # prompts alone put nothing there
        self._first = tempfile.TemporaryFile("w+", dir=self._cache)
        return self

    def __exit__(self, *_: object) -> None:
        self._first.close()

    def answer(self, model: PreTrainedModel) -> None:
        """Have the first model answer. It is not needed after this, so two are never held."""
        self._first.writelines(f"{json.dumps(line)}\n" for line in self._lines(self._saved, model))

    def finish(self, seq_len: int) -> dict[str, Any]:
        """Have the other model answer, write the predictions, and return the facts to report."""
        self._first.seek(0)
        lines: Iterator[Line] = map(json.loads, self._first)
        if self._other:
            lines = self._beside(lines, self._other, seq_len)
        if not (path := self._settings.predictions):
            return self._summed(lines)
        with (
            writing_file(Path(path).resolve()) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            return self._summed(_written(lines, file))

    def _lines(self, saved: SavedModel, model: PreTrainedModel) -> Iterator[Line]:
        settings, tokenizer = self._settings, saved.tokenizer_for_records(self._settings.system)
        sampling = Sampling(settings.max_new_tokens, settings.seed, settings.temperature, top_k=0)
        spare = spare_memory(model.device.type, settings.memory_limit)
        for_rewards = bool(self._saved.run and self._saved.run.has_rewards)
        answerer = Answerer(model, tokenizer, sampling, spare, for_rewards=for_rewards)
        questions = enumerate(self._questions)
        with self._display.working("Answering", len(self._questions)) as advance:
            while part := list(itertools.islice(questions, _QUESTIONS_AT_ONCE)):
                answers = answerer.answer(part, advance)
                scores = {scorer.name: scorer.score(answers) for scorer in self._scorers}
                for place, answer in enumerate(answers):
                    yield {
                        "prompt": answer.question.prompt,
                        "reference": answer.reference,
                        "prediction": answer.reply,
                        **({"reasoning": answer.reasoning} if answer.reasoning else {}),
                        "scores": {name: own[place] for name, own in scores.items()},
                        "cut": not answer.completion.has_ended,
                    }

    def _beside(self, first: Iterator[Line], other: SavedModel, seq_len: int) -> Iterator[Line]:
        """The first model's lines, each with the other's answer."""
        gc.collect()
        release_freed_memory()
        model, _ = other.load(self._settings, seq_len, self._cache, self._display)
        for line, theirs in zip(first, self._lines(other, model), strict=True):
            yield line | {"compare": {key: theirs[key] for key in ("prediction", "scores", "cut")}}

    def _summed(self, lines: Iterator[Line]) -> dict[str, Any]:
        names = [scorer.name for scorer in self._scorers]
        own, other = _Tally(names), _Tally(names)
        differences = {name: Mean(is_difference=True) for name in names}
        for line in lines:
            own.add(line)
            if theirs := line.get("compare"):
                other.add(theirs)
                for name, mean in differences.items():
                    if None not in (pair := (line["scores"][name], theirs["scores"][name])):
                        mean.add(pair[0] - pair[1])
        facts = {"answers": own.answers, **own.facts(self._saved.name)}
        if self._other:
            facts["compare"] = {
                "model": self._other.name,
                **other.facts(self._other.name),
                "difference": {name: mean.estimate() for name, mean in differences.items()},
            }
        return facts


class _Tally:
    """One model's scores so far."""

    def __init__(self, names: list[str]) -> None:
        self.answers, self._cut = 0, 0
        self._means = {name: Mean() for name in names}

    def add(self, line: Line) -> None:
        self.answers += 1
        self._cut += line["cut"]
        for name, score in line["scores"].items():
            if score is not None:
                self._means[name].add(score)

    def facts(self, model: str) -> dict[str, Any]:
        answers = counted(self.answers, "answer")
        if self._cut:
            log.warning(
                "%s: %s of %s did not end within --max-new-tokens or the model's context.",
                model,
                f"{self._cut:,}",
                answers,
            )
        for name, mean in self._means.items():
            if missing := self.answers - mean.count:
                log.warning(
                    "%s: %s does not apply to %s of %s.", model, name, f"{missing:,}", answers
                )
        metrics = {name: mean.estimate() for name, mean in self._means.items()}
        return {"cut_answers": self._cut, "metrics": metrics}


def _require_room(path: Path, questions: Questions) -> None:
    refused = {
        "a folder": path.is_dir(),
        "a pipe or a device": path.exists() and not path.is_file(),  # it would be replaced
        "a file of the data": path.resolve() in questions.files,
    }
    if what := next(filter(refused.get, refused), None):
        raise InputError(f"--predictions {path} is {what}.", "Give the name of a new file.")
    require_writable(path.parent, "--predictions")
    path.parent.mkdir(parents=True, exist_ok=True)


def _written(lines: Iterator[Line], file: IO[str]) -> Iterator[Line]:
    for line in lines:
        print(json.dumps(line, ensure_ascii=False), file=file)
        yield line
