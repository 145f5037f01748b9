"""`trainer eval`: a model's loss, and the scores of its answers if those are asked for."""

import dataclasses
import logging
import shlex
from pathlib import Path
from typing import Any

from trainer.data.records.chat import ChatFormat
from trainer.data.records.encoder import end_texts
from trainer.data.records.tokenizers import sequence_length
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.errors import InputError
from trainer.progress import Display
from trainer.settings.layers import Resolved
from trainer.settings.tools import EvalSettings
from trainer.storage.volumes import cache_folder
from trainer.tools.evaluation import loss
from trainer.tools.evaluation.questions import (
    Questions,
    SourceOfQuestions,
    whole_sources,
    with_fields_of_run,
)
from trainer.tools.evaluation.records import RecordSplits
from trainer.tools.evaluation.sources import Wanted
from trainer.tools.saved_model import SavedModel
from trainer.units import counted

log = logging.getLogger(__name__)


def evaluate(name: str, resolved: Resolved[EvalSettings], display: Display) -> dict[str, Any]:
    with cache_folder() as cache:
        saved = SavedModel(name, resolved.settings, seq_len=resolved.settings.seq_len)
        wanted = with_fields_of_run(Wanted.of(resolved, saved.run, name))
        facts = {"model": saved.name, "data": wanted.shown}
        if resolved.settings.generates:
            return facts | _with_answers(wanted, saved, cache, display)
        if wanted.is_of_own_prompts:
            rewards = " ".join(f"--metric {shlex.quote(own)}" for own in wanted.recorded("reward"))
            raise InputError(
                "This run trained on rewards, so its prompts have no loss to measure.",
                f"To score its answers as it did, pass {rewards}",
            )
        return facts | _with_preferences(wanted, saved, cache, display)


def _with_preferences(
    wanted: Wanted, saved: SavedModel, cache: Path, display: Display
) -> dict[str, Any]:
    """The loss, and for pairs or labelled answers also what the model prefers."""
    scored, scoring = loss.read(wanted, saved, cache, display), None
    if scored.preferences:
        from trainer.tools.evaluation.preferences import PreferenceScoring

        scoring = PreferenceScoring(
            scored.preferences, wanted, saved, scored.seq_len, cache, display
        )
        scoring = scoring if scoring.can_score else None
    elif wanted.settings.compare:
        log.warning(
            "--compare is ignored: it applies only with --metric or --predictions, or to pairs."
        )
    opened = saved.load(wanted.settings, scored.seq_len, cache, display)
    facts = loss.measure(scored, *opened, saved.name, display)
    if scoring is None:
        return facts
    scoring.score(*opened)
    del opened
    return facts | scoring.finish()


def _with_answers(
    wanted: Wanted, saved: SavedModel, cache: Path, display: Display
) -> dict[str, Any]:
    from trainer.tools.evaluation.answers import Scoring

    settings = wanted.settings
    if settings.bos is not None:
        log.warning("--bos and --no-bos are ignored: a chat template decides that for answers.")
    tokenizer = saved.tokenizer_for_records(settings.system)
    seq_len = sequence_length(saved.source, settings.seq_len)
    questions, scored = _choose(wanted, tokenizer, seq_len, cache, display)
    if questions.unasked:
        log.warning(
            "Leaving out %s with no prompt to answer: it is blank, or two answers are in a row.",
            counted(questions.unasked, "record"),
        )
    with Scoring(saved, questions, settings, cache, display) as scoring:
        model, fast_paths = saved.load(settings, seq_len, cache, display)
        scoring.answer(model)
        facts = {"split": "test" if wanted.split == "test" else "all"}
        if scored and wanted.is_of_own_prompts:
            facts = {"split": scored.split}
        elif scored:
            facts = loss.measure(scored, model, fast_paths, saved.name, display)
        del model
        return facts | scoring.finish(seq_len)


def _choose(
    wanted: Wanted, tokenizer: Tokenizer, seq_len: int, cache: Path, display: Display
) -> tuple[Questions, loss.Scored | None]:
    """The questions to answer, and their records for the loss if they have answers."""
    most = wanted.resolved.settings.max_examples
    if most:  # they are chosen from all, and not the first
        wanted = dataclasses.replace(
            wanted, resolved=wanted.resolved.changed("flag", max_examples=0)
        )
    ends = end_texts(ChatFormat(tokenizer), tokenizer)
    if wanted.own_flag is None:
        questions = Questions(whole_sources(wanted, ends), most, wanted.shown)
        if not questions.has_references:
            if wanted.split in ("train", "val"):
                raise InputError(f"{wanted.shown} has no answers to split by.", "Pass --split all.")
            if questions.skipped:
                log.warning("Skipped broken records: %s.", f"{questions.skipped:,}")
            return questions, None
    splits = RecordSplits(wanted, tokenizer, seq_len, cache, display)
    split, chosen = splits.choose()
    sources = [
        SourceOfQuestions(
            splits.reader_of(part),
            ends,
            # A whole source includes records that have no answer, or none within --seq-len.
            None if len(part) == len(part.examples) else frozenset(part.keys.tolist()),
        )
        for part in chosen
    ]
    if most:
        chosen = [part.spread(most) for part in chosen]
    scored = loss.of_selections(split, chosen, tokenizer, seq_len)
    return Questions(sources, most, wanted.shown), scored
