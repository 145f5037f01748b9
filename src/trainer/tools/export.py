"""`trainer export`: a result as a GGUF file, or as a plain transformers folder."""

import dataclasses
import hashlib
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.export.destination import exporting_to
from trainer.export.gguf.families import Family
from trainer.export.gguf.file import GgufFile
from trainer.export.gguf.modelfile import MODELFILE, modelfile, warn_of_ollamas_limits
from trainer.export.gguf.quantizer import own_type, require_quantizer, write_as
from trainer.export.gguf.vocabulary import Vocabulary
from trainer.export.merged import MergedFolder
from trainer.export.peft_merge import merge_with_peft
from trainer.export.weights import SavedWeights
from trainer.host.memory import peak_memory
from trainer.host.signals import StopRequest
from trainer.models.adapters.base_identity import require_own_base
from trainer.models.adapters.reading import read_whole
from trainer.models.adapters.saved import SavedAdapter
from trainer.models.adapters.variants import PeftAdapter
from trainer.models.lookup import find_model
from trainer.models.source import ModelSource
from trainer.progress import Display
from trainer.reporting.card import merged_card
from trainer.runs.checkpoints import WEIGHTS
from trainer.runs.folder import ADAPTER_CONFIG, CARD, MANIFEST, export_name, run_that_owns
from trainer.runs.stored.reading import run_around
from trainer.settings.tools import ExportSettings
from trainer.settings.urls import is_url
from trainer.settings.weight_types import ADAPTER_TYPES
from trainer.storage import volumes
from trainer.storage.files import partial_path
from trainer.storage.objects.copies import writing_to
from trainer.storage.objects.places import local_path
from trainer.tools.saved_card import card_of
from trainer.tools.saved_model import SavedModel

log = logging.getLogger(__name__)


def export(
    name: str, settings: ExportSettings, stop: StopRequest, display: Display
) -> dict[str, Any]:
    stop.how_to_continue = "Nothing was written."
    if is_url(settings.out):
        return _export_to_store(name, settings, stop, display)
    with volumes.cache_folder() as cache:
        job = Export(name, settings, stop, display)
        if job.saved.adapter and settings.merge:
            require_own_base(job.saved.adapter, job.saved.source, cache, display)
        with job.merging():
            paths = job.as_gguf() if settings.format == "gguf" else job.as_folder()
    return {
        "out": str(job.out),
        "format": settings.format,
        "kind": "adapter" if job.is_adapter else "model",
        "quantize": job.quantize or "as stored",
        "files": [path.name for path in paths],
        "bytes": sum(path.stat().st_size for path in paths),
        "peak_memory_bytes": peak_memory(),
    }


def _export_to_store(
    name: str, settings: ExportSettings, stop: StopRequest, display: Display
) -> dict[str, Any]:
    """Export beside copies of the objects that could be replaced, and upload the result."""
    url, file = settings.out, ""
    if settings.format == "gguf" and url.endswith(".gguf"):
        url, _, file = url.rpartition("/")
    if settings.format == "hf":
        saved = SavedModel(name, settings)
        sources = [source.name for source in (saved.source, saved.adapter) if source]
        if url.rstrip("/") in sources or run_around(url):
            raise _taken(url)

    def may_replace(own: str) -> bool:
        ending = file or f"-{settings.quantize or 'f16'}.gguf"
        return settings.format == "hf" or own.endswith((ending, MODELFILE))

    with writing_to(url, may_replace, "config.json".__eq__) as folder:
        facts = export(name, dataclasses.replace(settings, out=str(folder / file)), stop, display)
        stop.how_to_continue = "Give the same command again to upload all of it."
    return facts


def _taken(out: object) -> InputError:
    return InputError(
        f"--out {out} belongs to a run, an adapter or the model itself.", "Choose a new folder."
    )


class Export:
    """One export. Making it checks the request, and its methods return the files they wrote."""

    def __init__(
        self, name: str, settings: ExportSettings, stop: StopRequest, display: Display
    ) -> None:
        self._settings, self._stop, self._display = settings, stop, display
        self.saved = saved = SavedModel(name, settings)
        if saved.source.is_custom:
            raise InputError(f"{name} is a model of your own: no other program has its code.")
        self.is_adapter = saved.adapter is not None and not settings.merge
        self.quantize = settings.quantize or ("f16" if settings.format == "gguf" else None)
        if self.is_adapter and settings.format == "hf":
            raise InputError(
                f"{saved.name} is a PEFT folder already.", "Add --merge for a whole model."
            )
        if self.is_adapter and self.quantize not in ADAPTER_TYPES:
            raise InputError(
                f"An adapter is f16 or f32, not {self.quantize}.",
                "Add --merge to quantise it together with its base.",
            )
        require_quantizer(str(self.quantize))
        self.out = self._settled_out(local_path(name))
        self._source, adapter = saved.source, None
        if saved.adapter:
            adapter, self._source = read_whole(saved.adapter, saved.source)
        self._adapter = adapter if isinstance(adapter, SavedAdapter) else None
        self._for_peft = adapter if isinstance(adapter, PeftAdapter) else None
        if self._for_peft and self.is_adapter:
            raise InputError(
                f"A GGUF adapter cannot hold {saved.name}: {self._for_peft.reason}.", "Add --merge."
            )

    @contextmanager
    def merging(self) -> Iterator[None]:
        """Merge an adapter that is not plain LoRA into a temporary model, to export."""
        if not self._for_peft:
            yield
            return
        if self._settings.format == "gguf":
            Family.of(self._source)  # refuses before the long work
        with volumes.scratch_folder(roomy=True) as folder:
            self._source = merge_with_peft(
                self._for_peft, self._source, folder, keeps_dtypes=not self.quantize
            )
            yield

    def as_gguf(self) -> list[Path]:
        source, quantize = self._source, str(self.quantize)
        if self._adapter and self.is_adapter:
            file = GgufFile.of_adapter(source, self._adapter, quantize)
        else:
            file = GgufFile.of_model(source, self._adapter, self._vocabulary(), own_type(quantize))
        for note in file.family.notes:
            log.warning("%s", note)
        with exporting_to(
            self.out.parent, self._display, self._stop, overwrite=self._settings.overwrite
        ) as destination:
            if self._settings.modelfile:
                destination.write(MODELFILE, self._modelfile(file).encode())
            write_as(quantize, file, destination, self.out.name)
        return destination.paths

    def as_folder(self) -> list[Path]:
        saved = self.saved
        folder = MergedFolder(self._source, self._adapter, saved.tokenizer, self.quantize)
        _restore_buffers(folder.weights, self._source, self._display)
        card = card_of(saved.adapter or saved.source)
        with exporting_to(
            self.out, self._display, self._stop, overwrite=self._settings.overwrite
        ) as destination:
            if card:
                destination.begin(CARD)
            folder.write(destination)
            if card:
                digest = _sha256(partial_path(self.out / WEIGHTS), self._stop)
                text = merged_card(card, self.quantize, digest).encode(errors="replace")
                destination.append(CARD, [text], len(text))
        return destination.paths

    def _vocabulary(self) -> Vocabulary:
        saved = self.saved
        return Vocabulary(
            saved.require_tokenizer(),
            is_of_plain_text=saved.is_of_plain_text,
            has_bos=saved.has_bos,
        )

    def _modelfile(self, file: GgufFile) -> str:
        vocabulary, source = self._vocabulary(), self.saved.source
        warn_of_ollamas_limits(file.family.name, vocabulary, is_adapter=self.is_adapter)
        if not self.is_adapter:
            return modelfile(self.out.name, None, vocabulary)
        base = self.out.with_name(export_name(Path(source.name), "f16", is_adapter=False))
        if not base.exists():
            revision = ["--revision", source.revision] if source.revision else []
            command = shlex.join(["trainer", "export", source.name, *revision, "--out", str(base)])
            log.warning("The Modelfile needs the base beside it: %s", command)
        return modelfile(base.name, self.out.name, vocabulary)

    def _settled_out(self, given: Path) -> Path:
        """The file or folder to write. Refuses one that holds a run, a model or another file."""
        settings, out = self._settings, Path(self._settings.out)
        if settings.format == "gguf" and (out.is_dir() or settings.out.endswith("/")):
            out /= export_name(given, str(self.quantize), is_adapter=self.is_adapter)
        if settings.format == "gguf":
            volumes.require_writable(out.parent)
            if _holds_other_than_gguf(out) or (settings.modelfile and out.name == MODELFILE):
                raise InputError(f"--out {out} is another kind of file.", "Choose another --out.")
            return out
        volumes.require_writable(out)
        sources = [
            source.path.resolve() for source in (self.saved.source, self.saved.adapter) if source
        ]
        is_taken = any((out / name).exists() for name in (MANIFEST, ADAPTER_CONFIG))
        if is_taken or out.resolve() in sources or run_that_owns(out):
            raise _taken(out)
        return out


def _restore_buffers(weights: SavedWeights, source: ModelSource, display: Display) -> None:
    """Supply the buffers that the first release left out of checkpoints and best/.

    Training does not change them, so those of the model that the run started from serve.
    """
    if not (missing := weights.missing_buffers()):
        return
    if run := source.manifest:
        name = run.settings.get("model")
        problem = f"{source.name} lacks {missing[0]}, which is in the run's base model, {name}."
        remedy = "Put that model back as it was, or export the run's model/."
        try:
            base = find_model(
                str(name), run.inputs.get("revision"), trust_remote_code=source.trust_remote_code
            )
        except InputError:
            raise InputError(problem, remedy) from None
        if base.sha256(volumes.lasting_cache(), display) != run.inputs.get("model"):
            raise InputError(problem, remedy)
        weights.take_buffers_from(base)
    if missing := weights.missing_buffers():
        log.warning("%s lacks %s, so transformers will use a default.", source.name, missing[0])


def _sha256(path: Path, stop: StopRequest) -> str:
    """Hash a file that may be too large for a stop to wait for."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            stop.check()
            digest.update(block)
    return digest.hexdigest()


def _holds_other_than_gguf(path: Path) -> bool:
    """Whether the path is another kind of file, which not even --overwrite replaces.

    It may be the weights themselves.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) not in (b"", b"GGUF")
