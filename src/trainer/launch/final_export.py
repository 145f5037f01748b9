"""`--export gguf`: checked before step 1, and written beside the finished model."""

import logging
from pathlib import Path

from trainer.engine.task import Task
from trainer.errors import InputError, first_line
from trainer.export.destination import exporting_to
from trainer.export.gguf.families import Family
from trainer.export.gguf.file import GgufFile, named_weights
from trainer.export.gguf.quantizer import own_type, require_quantizer, write_as
from trainer.export.gguf.vocabulary import Vocabulary
from trainer.export.weights import SavedWeights
from trainer.host.signals import StopRequest
from trainer.models.adapters.saved import SavedAdapter
from trainer.models.source import ModelSource
from trainer.progress import Display
from trainer.runs import kept
from trainer.runs.folder import RunFolder, export_name
from trainer.runs.start import Start
from trainer.storage.files import partial_path, sha256_file

log = logging.getLogger(__name__)


def plan_export(task: Task, start: Start) -> "FinalExport | None":
    """Check the export before training. None if it is impossible and was only `--export auto`."""
    try:
        export = FinalExport(task)
    except InputError as error:
        if task.settings.export == "gguf":
            raise InputError(f"--export gguf: {error}") from None
        log.info("No GGUF will be written. %s", first_line(error))
        return None
    if not start.is_finished:  # a finished run may have its export, and stays finished anywhere
        require_quantizer(task.settings.quantize)
    return export


class FinalExport:
    def __init__(self, task: Task) -> None:
        """Refuse a model or a tokenizer that could not be written as GGUF at the end."""
        self._quantize = task.settings.quantize
        source = task.weights.source  # a new model has none, and is of a known family
        self._base = source if task.weights.is_adapter else None
        self._vocabulary: Vocabulary | None = None
        family = Family.of(source) if source else None
        if obstacle := task.weights.gguf_obstacle:
            raise InputError(
                f"A GGUF adapter cannot hold this one: {obstacle}. For llama.cpp, merge it after "
                "training: trainer export RUN --merge",
                "Leave out --export.",
            )
        if self._base:
            return
        if task.tokenizer is None:
            raise InputError("These tokens come with no tokenizer.", "Name it with --tokenizer.")
        self._vocabulary = Vocabulary(
            task.tokenizer, is_of_plain_text=not task.is_of_records, has_bos=task.has_bos
        )
        self._vocabulary.metadata(task.vocab_size, source.end_ids if source else [])
        if source and family and not task.settings.dry_run:
            named_weights(SavedWeights(source, None), family, source.name)

    def write(self, folder: RunFolder, stop: StopRequest, display: Display) -> None:
        """Write the GGUF file, unless it is there already, perhaps under the folder's old name."""
        run = folder.read_manifest()
        folder.lock.require()  # or that may be another run's
        assert run and run.result
        written = run.result.setdefault("exports", {})
        if folder.holds_export(written.get(self._quantize)):
            return
        stop.how_to_continue = "The model is saved. Give the same command again to export it."
        stop.check_signal()
        require_quantizer(self._quantize)
        name = export_name(folder.path, self._quantize, is_adapter=self._base is not None)
        path = folder.path / name
        kept.set_aside(folder.path, [path] if path.exists() else [], "this run did not write it")
        with exporting_to(folder.path, display, stop, overwrite=False) as destination:
            write_as(self._quantize, self._file_of(folder.model), destination, name)
            written[self._quantize] = {"name": name, "sha256": sha256_file(partial_path(path))}
            folder.write_manifest(run)  # first, so that the file is never there unlisted
        log.info("For llama.cpp: %s", path)

    def _file_of(self, model: Path) -> GgufFile:
        result = ModelSource(model)
        if self._base:
            return GgufFile.of_adapter(self._base, SavedAdapter.read(result), self._quantize)
        assert self._vocabulary
        return GgufFile.of_model(result, None, self._vocabulary, own_type(self._quantize))
