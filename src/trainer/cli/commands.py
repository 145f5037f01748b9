"""The commands. Each resolves its settings first, and only then imports what does the work."""

import importlib
import json
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from trainer.cli.display import Output, aligned, write_result
from trainer.cli.inspection import describe
from trainer.cli.member import Member
from trainer.cli.options import SettingsCommand
from trainer.cli.termination import conclude
from trainer.host.endings import Ending
from trainer.host.libraries import give_way, set_up_libraries
from trainer.host.signals import StopRequest
from trainer.host.team import is_started_as_member
from trainer.host.units import format_bytes
from trainer.settings import files
from trainer.settings.continual import ContinualSettings
from trainer.settings.declare import Settings
from trainer.settings.errors import InputError, TrainerError, suggest
from trainer.settings.gpt import GptSettings
from trainer.settings.layers import Resolved, resolve, unknown_variables
from trainer.settings.lora import LoraSettings
from trainer.settings.records import InspectSettings, InstructSettings, SftSettings
from trainer.settings.tools import EvalSettings, ExportSettings, PrepareSettings, SampleSettings
from trainer.settings.training import TrainSettings

if TYPE_CHECKING:
    from trainer.engine.task import Task

S = TypeVar("S", bound=Settings)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pipeline:
    settings: type[TrainSettings]
    task: str  # the class in trainer.pipelines.NAME
    help: str
    example: str


PIPELINES = {
    "gpt": Pipeline(
        GptSettings,
        "GptTask",
        "Pre-train a language model from scratch.",
        "trainer gpt --data books/ --out runs/books --preset cpu_quick",
    ),
    "continual": Pipeline(
        ContinualSettings,
        "ContinualTask",
        "Keep training a model over a large token stream.",
        "trainer continual --model runs/books --data corpus/ --out runs/more --preset single_pass",
    ),
    "sft": Pipeline(
        SftSettings,
        "SftTask",
        "Fine-tune a whole model on chat or instruction records.",
        "trainer sft --data chats.jsonl --out runs/chats --model Qwen/Qwen3-0.6B",
    ),
    "instruct": Pipeline(
        InstructSettings,
        "InstructTask",
        "Teach a base model to answer prompts.",
        "trainer instruct --data questions.csv --out runs/answers --model runs/books",
    ),
    "lora": Pipeline(
        LoraSettings,
        "LoraTask",
        "Train a LoRA adapter, also for a model far larger than memory.\n\n"
        "With a NAME, it trains on NAME.jsonl in the folder --data, or as adapters.yaml there "
        "says, into OUT/NAME.",
        "trainer lora --data chats.jsonl --out runs/chats --preset offload --memory-limit 2GiB",
    ),
}


def task_of(pipeline: str) -> "type[Task]":
    module = importlib.import_module(f"trainer.pipelines.{pipeline}")
    return cast("type[Task]", getattr(module, PIPELINES[pipeline].task))


class Commands:
    def __init__(self, stop: StopRequest, output: Output) -> None:
        self._stop = stop
        self._output = output
        self._member: Member | None = None

    def all(self) -> list[click.Command]:
        run = [click.Argument(["run"])]
        pipelines = [
            SettingsCommand(
                name,
                pipeline.settings,
                self._lora if name == "lora" else partial(self._pipeline, name),
                [click.Argument(["name"], required=False)] if name == "lora" else [],
                help=f"{pipeline.help}\n\n\b\nExample: {pipeline.example}",
                epilog="Each flag is also a variable (TRAINER_MAX_STEPS) and a key in --config "
                "(max_steps). A preset comes before the defaults shown here. "
                "To continue a run, give the same command again.",
            )
            for name, pipeline in PIPELINES.items()
        ]
        return [
            *pipelines,
            SettingsCommand(
                "prepare",
                PrepareSettings,
                self._prepare,
                [click.Argument(["inputs"], nargs=-1, required=True, metavar="INPUT...")],
                help="Turn text into token files.\n\nAn INPUT is a text, JSONL or Parquet file "
                "(text may be gzipped), a folder of them, or hf:NAME[:CONFIG].",
            ),
            SettingsCommand(
                "inspect",
                InspectSettings,
                self._inspect,
                [click.Argument(["file"])],
                help="Show what a file of records will train on. Loads no weights.",
            ),
            SettingsCommand(
                "sample",
                SampleSettings,
                self._sample,
                run,
                help="Generate text with a run, a model folder or a hub model.",
            ),
            SettingsCommand(
                "eval",
                EvalSettings,
                self._evaluate,
                run,
                help="Score a model: loss, perplexity and bits per byte.",
            ),
            SettingsCommand(
                "export",
                ExportSettings,
                self._export,
                run,
                help="Write a run or a model for llama.cpp and Ollama, or merge an adapter.\n\n"
                "\b\nExample: trainer export runs/chats --merge --quantize q4_0 --out chats.gguf",
            ),
            click.Command(
                "presets",
                callback=_list_presets,
                params=[
                    click.Argument(["pipeline"], required=False),
                    click.Option(
                        ["--json", "as_json"], is_flag=True, help="Print one JSON object."
                    ),
                ],
                help="List the presets and what each sets.",
            ),
        ]

    def _resolve(self, command: str, schema: type[S], flags: Mapping[str, str]) -> Resolved[S]:
        # A container's variables and config are its pipeline's, also while a tool runs in it.
        own = schema.spellings()
        of_pipelines = {name for each in PIPELINES.values() for name in each.settings.spellings()}
        tolerated = set() if command in PIPELINES else of_pipelines - own
        resolved = resolve(command, schema, flags, tolerated)
        self._output.use(getattr(resolved.settings, "log_format", "auto"))
        for warning in unknown_variables(sorted(own | tolerated)):
            log.warning("%s", warning)
        set_up_libraries(getattr(resolved.settings, "threads", None))
        return resolved

    def _pipeline(self, name: str, flags: Mapping[str, str]) -> None:
        self._train(self._resolve(name, PIPELINES[name].settings, flags))

    def _lora(self, name: str | None, flags: Mapping[str, str]) -> None:
        if name is not None:
            if flags.get("adapter", name) != name:
                raise InputError(f"{name} and --adapter disagree.", "Keep one of them.")
            if Path(name).name != name or Path(name).suffix in (".jsonl", ".json", ".csv"):
                raise InputError(f"{name} is a path, not an adapter's name.", "Give it as --data.")
            flags = {**flags, "adapter": name}
        resolved = self._resolve("lora", LoraSettings, flags)
        from trainer.cli.lora import LoraCommand

        LoraCommand(self._stop, self._output.display, self._train).run(resolved, flags)

    def _train(self, resolved: Resolved[TrainSettings]) -> None:
        name, settings, display = resolved.command, resolved.settings, self._output.display
        if settings.priority == "idle" and not settings.dry_run:
            give_way()
        from trainer.pipelines.launch import evaluate_only, launch

        task, self._output.out = task_of(name), Path(settings.out)
        if is_started_as_member() and not settings.only_reports:
            self._take_part(task, resolved)
            return
        as_json = settings.json or settings.log_format == "json"
        if settings.eval_only:
            _report(evaluate_only(task, resolved, display), as_json)
            return
        settled = launch(task, resolved, self._stop, display)
        if settings.dry_run:
            values = settled.settings.as_dict()
            lines = {key: f"{value}  ({settled.sources[key]})" for key, value in values.items()}
            facts = {"pipeline": name, "settings": values, "sources": settled.sources}
            _report(facts if as_json else lines, as_json)

    def _take_part(self, task: "type[Task]", resolved: Resolved[TrainSettings]) -> None:
        """Under the user's own torchrun."""
        from trainer.pipelines.launch import take_part

        def ended(ending: Ending) -> None:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                conclude(ending.error, self._stop, self._output)

        stop, display = self._stop, self._output.display
        self._member = self._member or Member(resolved.settings, stop, display, ended)
        self._member.run(lambda team, shown: take_part(task, team, stop, shown, resolved, None))

    def _prepare(self, inputs: Sequence[str], flags: Mapping[str, str]) -> None:
        settings = self._resolve("prepare", PrepareSettings, flags).settings
        from trainer.pipelines.prepare import prepare

        _report(prepare(inputs, settings, self._output.display), settings.json)

    def _inspect(self, file: str, flags: Mapping[str, str]) -> None:
        settings = self._resolve("inspect", InspectSettings, flags).settings
        from trainer.pipelines.inspect import inspect

        facts = inspect(file, settings, self._output.display)
        text = json.dumps(facts) if settings.json else describe(facts, colour=sys.stdout.isatty())
        write_result(text)
        for warning in facts["warnings"]:
            log.warning("%s", warning)
        if not facts["kept"]:
            raise InputError(f"No record of {file} is left to use.")

    def _sample(self, run: str, flags: Mapping[str, str]) -> None:
        settings = self._resolve("sample", SampleSettings, flags).settings
        from trainer.pipelines.sample import sample

        prompts = _typed_prompts(settings.prompt) if settings.chat else [settings.prompt]
        for result in sample(run, settings, prompts, self._output.display):
            write_result(json.dumps(result) if settings.json else result["text"])

    def _evaluate(self, run: str, flags: Mapping[str, str]) -> None:
        resolved = self._resolve("eval", EvalSettings, flags)
        from trainer.pipelines.evaluate import evaluate

        _report(evaluate(run, resolved, self._output.display), resolved.settings.json)

    def _export(self, run: str, flags: Mapping[str, str]) -> None:
        settings = self._resolve("export", ExportSettings, flags).settings
        from trainer.pipelines.export import export

        facts = export(run, settings, self._stop, self._output.display)
        size = format_bytes(facts["bytes"])
        said = f"Wrote {facts['out']}: the {facts['kind']}, {facts['quantize']}, {size}."
        write_result(json.dumps(facts) if settings.json else said)


def _typed_prompts(first: str) -> Iterator[str]:
    if sys.stdin.isatty():
        log.info("Type a message. Ctrl+D ends the conversation.")
    line = first or "\n"
    while line:
        if line.strip():
            yield line.strip()
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()


def _report(facts: Mapping[str, Any], as_json: bool) -> None:
    for name, value in facts.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise TrainerError(f"{name} is {value}: the model has diverged.")
    shown = {
        name: f"{value:.4f}" if isinstance(value, float) else "unknown" if value is None else value
        for name, value in facts.items()
    }
    write_result(json.dumps(facts) if as_json else aligned(shown))


def _list_presets(pipeline: str | None, as_json: bool) -> None:
    if pipeline and pipeline not in PIPELINES:
        raise InputError(f"There is no pipeline {pipeline!r}.", suggest(pipeline, PIPELINES))
    listing: dict[str, dict[str, Any]] = {}
    lines = []
    for name in [pipeline] if pipeline else PIPELINES:
        declared = PIPELINES[name].settings.declarations()
        lines.append(f"trainer {name} --preset NAME")
        for preset, path in files.presets(name).items():
            entries = files.read_entries(path)
            values = {each.name: declared[each.name].parser.parse(each.text) for each in entries}
            about = files.summary_line(path)
            listing.setdefault(name, {})[preset] = {"description": about, "settings": values}
            mark = " (default)" if preset == declared["preset"].default else ""
            shown = " ".join(f"{each.name}={each.text}" for each in entries)
            indent = " " * 6
            lines.append(f"  {preset}{mark}: {about}")
            lines.append(click.wrap_text(shown, 98, indent, indent))
    write_result(json.dumps(listing) if as_json else "\n".join(lines))
