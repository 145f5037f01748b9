"""Which files go to the hub, and what each holds there."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import ChangedFileError, InputError
from trainer.models.lookup import find_model
from trainer.models.side_files import side_files
from trainer.models.source import ModelSource
from trainer.pipelines.registry import PIPELINES
from trainer.reporting.card import published_card
from trainer.runs.checkpoints import MARKER, WEIGHTS, WEIGHTS_INDEX
from trainer.runs.folder import (
    ADAPTER_CONFIG,
    CARD,
    CUSTOM_CONFIG,
    MANIFEST,
    RunFolder,
    holds_model,
    run_that_owns,
)
from trainer.runs.results import BEST_RECORD, SEGMENT_RECORD
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_saved
from trainer.storage.files import sha256_file
from trainer.tools.push.privacy import BASE_KEY, Guard, cleaned_config, cleaned_manifest, paths_in
from trainer.tools.saved_card import card_of, new_card

RECORDS = "training"  # the folder on the hub, so that a download is not taken for a run
_CONFIGS = re.compile(rf"(\w+_)?config\.json|{re.escape(CUSTOM_CONFIG)}")
_NOTICES = re.compile(r"(LICEN[SC]E|NOTICE|USE_POLICY)(\.(md|txt))?", re.IGNORECASE)
_VOCABULARIES = re.compile(r"(tokenizer|tekken)\.json|vocab\.\w+|merges\.txt|.*\.(model|tiktoken)")
# What would be mistaken for a part of this model, if an earlier push had left it.
_OF_A_MODEL = re.compile(
    rf"[^/]+\.(safetensors|gguf)(\.index\.json)?|(pytorch|adapter)_model[^/]*\.bin(\.index\.json)?"
    rf"|{_CONFIGS.pattern}|(?!.*/)({_VOCABULARIES.pattern})|(special_tokens_map|added_tokens)\.json"
    rf"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+"
    rf"|{RECORDS}/(run\.json|metrics\.jsonl)"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PushRequest:
    run: str
    repository: str
    is_public: bool = False
    with_records: bool = False
    ggufs: Sequence[str] = ()
    base_model: str | None = None
    is_dry_run: bool = False


class Contents:
    """The files to push, by their names on the hub. Making it checks them, and sends nothing."""

    def __init__(self, request: PushRequest, token: str | None) -> None:
        self._request = request
        given = fetch_saved(request.run, Need.RESULTS)
        self._model = model = _pushable_model(given, request.run)
        self._run = RunFolder(run_that_owns(model.path) or given) if model.manifest else None
        in_folder = sorted(path for path in model.path.iterdir() if path.is_file())
        before = {path: _state(path) for path in in_folder}
        weights = model.weight_files()  # verifies their recorded hash
        if weights[0].suffix != ".safetensors":
            raise InputError(f"{weights[0]} is a pickle.", "Save the adapter as safetensors.")
        ggufs = self._ggufs(in_folder, with_exports=given != model.path)
        large = [*weights, *ggufs]
        self._states = {path: before.get(path) or _state(path) for path in large}
        small = self._small_files(in_folder, [path.name for path in ggufs])
        self.files: dict[str, bytes | Path] = dict(
            sorted((small | {path.name: path for path in large}).items())
        )
        self._refuse_leaks(small, large, token)
        known = {*self.files, BEST_RECORD, SEGMENT_RECORD}
        if others := [path.name for path in in_folder if path.name not in known]:
            log.warning("Not pushed, as no part of the model: %s.", ", ".join(others))

    def sizes(self) -> dict[str, int]:
        return {
            name: len(own) if isinstance(own, bytes) else own.stat().st_size
            for name, own in self.files.items()
        }

    def outdated(self, on_hub: Sequence[str]) -> list[str]:
        """Which of a repository's files belong to another model than this one."""
        return sorted(n for n in on_hub if n not in self.files and _OF_A_MODEL.fullmatch(n))

    def require_unchanged(self) -> None:
        """Refuse weights that were replaced after they were checked, as a live run's best/ is."""
        for path, state in self._states.items():
            if not path.exists() or _state(path) != state:
                raise ChangedFileError(path)

    def _ggufs(self, in_folder: list[Path], *, with_exports: bool) -> list[Path]:
        found = [path for path in in_folder if path.suffix == ".gguf"]
        found += map(Path, self._request.ggufs)
        if with_exports and self._run:
            found += self._exports(self._run, {path.resolve() for path in found})
        paths = list({path.resolve(): path for path in found}.values())
        for path in paths:
            if not (path.is_file() and path.suffix == ".gguf"):
                raise InputError(f"--gguf {path} is not a file whose name ends in .gguf.")
            if sum(other.name == path.name for other in paths) > 1:
                raise InputError(f"Two GGUF files have the name {path.name}.", "Rename one.")
        return sorted(paths, key=lambda path: path.name)

    def _exports(self, run: RunFolder, named: set[Path]) -> list[Path]:
        """The GGUF files that the run wrote. Others in its folder may be of other weights."""
        assert self._model.manifest and self._model.manifest.result
        own = []
        for listed in self._model.manifest.result.get("exports", {}).values():
            path = run.path / Path(listed["name"]).name
            if path.exists() and not run.holds_export(listed):
                raise InputError(
                    f"{path} is not the file that {MANIFEST} records.",
                    "Delete it. The run's own command writes it again.",
                )
            own += [path] if path.exists() else []
        for path in sorted(run.path.glob("*.gguf")):
            if path not in own and path.resolve() not in named:
                log.warning("Not pushed, as the run did not write it: %s. --gguf adds it.", path)
        return own

    def _small_files(self, in_folder: list[Path], ggufs: list[str]) -> dict[str, bytes]:
        model, request = self._model, self._request
        has_code = not (model.is_adapter or model.is_custom) and "auto_map" in model.raw_config
        paths = side_files(model.path, with_code=has_code) + [
            path
            for path in in_folder
            if _CONFIGS.fullmatch(path.name)
            or _NOTICES.fullmatch(path.name)
            or (path.name == WEIGHTS_INDEX and not model.has(WEIGHTS))
        ]
        files = {path.relative_to(model.path).as_posix(): path.read_bytes() for path in paths}
        for name in filter(_CONFIGS.fullmatch, files):
            files[name] = cleaned_config(name, files[name], request.base_model)
        if model.is_adapter and str(json.loads(files[ADAPTER_CONFIG]).get(BASE_KEY))[:1] == ".":
            log.warning(
                "This adapter's base is not on the hub, so others cannot load it. Name it with "
                "--base-model OWNER/NAME, or push what `trainer export --merge --format hf` writes."
            )
        if card := self._card():
            card = published_card(card, request.repository, request.base_model, ggufs)
            files[CARD] = card.encode(errors="replace")
        else:
            log.warning("%s has no model card.", model.name)
        return files | (self._records() if request.with_records else {})

    def _card(self) -> str | None:
        """A card that was edited, or else a new one: an earlier version's shows no usage."""
        model = self._model
        run, path = model.manifest, model.path / CARD
        if self._request.base_model and run and run.inputs.get("revision"):
            raise InputError("--base-model is for a base that was local, and this one was not.")
        if not path.is_file():
            return card_of(model)
        is_as_written = run and sha256_file(path) == (run.result or {}).get("card_sha256")
        written = path.read_text(encoding="utf-8", errors="replace")
        return (new_card(model) if is_as_written else None) or written

    def _records(self) -> dict[str, bytes]:
        run = self._model.manifest
        if not (run and self._run):
            raise InputError(f"--with-records: {self._model.name} is not in a run's folder.")
        pipeline = PIPELINES.get(run.pipeline)
        declared = pipeline.settings.declarations() if pipeline else {}
        lines = "".join(f"{json.dumps(line)}\n" for line in self._run.logged_steps())
        return {
            f"{RECORDS}/{MANIFEST}": cleaned_manifest(run, declared),
            f"{RECORDS}/{self._run.metrics.path.name}": lines.encode(),
        }

    def _refuse_leaks(self, small: dict[str, bytes], large: list[Path], token: str | None) -> None:
        model = self._model
        places = paths_in(model.manifest.as_json()) if model.manifest else set()
        folder = self._run.path if self._run else model.path
        guard = Guard([*places, str(folder.resolve())], token)
        for name, content in small.items():
            guard.check_text(name, content, is_vocabulary=bool(_VOCABULARIES.fullmatch(name)))
        for path in large:
            guard.check_weights(path)


def _pushable_model(path: Path, name: str) -> ModelSource:
    """The model of a finished run, or any model folder but a checkpoint."""
    if not path.is_dir():
        raise InputError(f"{name} is not a folder.", "Give a run, its best/ or a model folder.")
    if (path / MARKER).exists():
        raise InputError(
            f"{name} is a checkpoint, which other programs may not read.",
            "Push what `trainer export --format hf` writes, with --merge for an adapter.",
        )
    if not holds_model(path) and (run := (folder := RunFolder(path)).read_manifest()):
        if run.status != "finished":
            best = f", or push {name.rstrip('/')}/best" if holds_model(folder.best) else ""
            raise InputError(
                f"The run in {name} has not finished.",
                f"Give its command again to finish it{best}.",
            )
        if not holds_model(folder.model):
            raise InputError(f"{name} has lost its model/.", "Its own command writes that again.")
    elif not holds_model(path):
        raise InputError(f"{name} holds no model: it has neither config.json nor {MANIFEST}.")
    return find_model(str(path))


def _state(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
