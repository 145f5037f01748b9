"""`Run` and `open_run`."""

import html
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from trainer.api.arguments import Arguments
from trainer.api.command import run_command
from trainer.api.progress import Progress
from trainer.errors import InputError, TrainerError
from trainer.reporting.status import read_status
from trainer.runs.record import Record
from trainer.settings.declare import Settings
from trainer.settings.tools import EvalSettings, ExportSettings, SampleSettings
from trainer.settings.urls import is_url

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase

Chat = Sequence[Mapping[str, str]]


def open_run(path: str | os.PathLike[str]) -> "Run":
    """Open a run folder or its URL, whatever made it. Raises InputError if it holds no run."""
    Record.open(os.path.expanduser(path))
    return Run(os.path.expanduser(path))


class Run:
    """A run, from `train` or `open_run`. Each attribute is read anew, so the run may be live.

    Its methods use the result, or the newest checkpoint of a run that has not finished.
    """

    def __init__(self, path: str) -> None:
        self._path = path if is_url(path) else os.path.abspath(path)

    @property
    def path(self) -> str:
        """The run's folder, or its URL."""
        return self._path

    @property
    def status(self) -> str:
        """The state that `trainer status` shows: finished, stopped, failed, running and so on."""
        return str(read_status(self._record().folder)[0]["state"])

    @property
    def settings(self) -> dict[str, Any]:
        """Each setting's final value."""
        return dict(self._record().manifest.settings)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The logged steps, as in metrics.jsonl."""
        return list(self._record().metrics())

    @property
    def result(self) -> dict[str, Any]:
        """`val_loss`, `metrics`, `weights_sha256` and more. Raises unless the run has finished."""
        run = self._record().manifest
        if run.status != "finished" or run.result is None:
            raise TrainerError(
                f"{self.path} has no result: it is {self.status}, at step {run.step:,}.",
                "The same call continues it.",
            )
        return dict(run.result)

    @overload
    def generate(self, prompts: str, **settings: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[str | Chat], **settings: Any) -> list[str]: ...
    def generate(self, prompts: str | Sequence[str | Chat], **settings: Any) -> str | list[str]:
        """Answer or continue each prompt on its own, with the settings of `trainer sample`.

        A prompt is a text, or a list of dicts with `role` and `content`. Returns the new text.
        """
        if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
            raise InputError(
                "The prompts must be a text or a list.", "Of a table, give one column."
            )
        asked = [prompts] if isinstance(prompts, str) else list(map(_checked, prompts))
        if not asked:
            return []
        texts: list[str] = self._ask("sample", SampleSettings, settings, asked)["completions"]
        return texts[0] if isinstance(prompts, str) else texts

    def evaluate(self, data: Any = None, **settings: Any) -> dict[str, Any]:
        """What `trainer eval --json` reports of `data`, by default the run's validation data.

        A run of `grpo` has no loss, so give its rewards as `metric`.
        """
        return self._ask("eval", EvalSettings, {"data": data, **settings})

    def export(self, out: str | os.PathLike[str], **settings: Any) -> str:
        """Write GGUF or a merged model, as `trainer export` does. Returns the file or folder."""
        return str(self._ask("export", ExportSettings, {"out": out, **settings})["out"])

    def load(self, **options: Any) -> tuple["nn.Module", "PreTrainedTokenizerBase"]:
        """Load the model and its tokenizer into this process, with transformers and PEFT.

        The options, such as `dtype`, go to transformers' `from_pretrained`.
        """
        from trainer.api.loading import load

        return load(self.path, options)

    def __repr__(self) -> str:
        return f"trainer.open_run({self.path!r})"

    def _repr_html_(self) -> str | None:
        """In a notebook: the run's report, in a frame that keeps its style to itself."""
        folder = self._record().folder
        if not folder.has_own_report():
            return None
        page = html.escape(folder.report.read_text("utf-8", errors="replace"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:44rem;border:0"></iframe>'

    def _record(self) -> Record:
        return Record.open(self.path)

    def _ask(
        self,
        command: str,
        schema: type[Settings],
        settings: Mapping[str, Any],
        prompts: list[Any] | None = None,
    ) -> dict[str, Any]:
        arguments = Arguments([command, "--json", self.path], schema, settings)
        return run_command(arguments, Progress(quiet=True).show, prompts=prompts).result


def _checked(prompt: object) -> str | list[dict[str, str]]:
    if isinstance(prompt, str):
        return prompt
    turns = prompt if isinstance(prompt, Sequence) else ()
    keys = ("role", "content")
    if turns and all(
        isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in keys)
        for turn in turns
    ):
        return [{key: turn[key] for key in keys} for turn in turns]
    raise InputError(
        "A prompt must be a text, or a list of dicts with a role and a content.",
        "For one chat, give a list that holds it.",
    )
