"""The commands. Each resolves its settings first, and only then imports what does the work."""

import json
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import click

from trainer.cli.completion import among
from trainer.cli.convert import convert_command
from trainer.cli.display import write_data, write_facts, write_result
from trainer.cli.inspection import describe
from trainer.cli.options import SettingsCommand, path_argument, repeated_flags, with_example
from trainer.cli.output import Output
from trainer.cli.pipeline_command import pipeline_command
from trainer.cli.presets import list_presets
from trainer.cli.push import push_command
from trainer.cli.scores import with_scores_in_words
from trainer.errors import InputError
from trainer.host.libraries import set_up_libraries
from trainer.host.signals import StopRequest
from trainer.pipelines.pipeline import Pipeline
from trainer.pipelines.registry import PIPELINES, require_pipeline
from trainer.settings.declare import Settings
from trainer.settings.kubernetes import JobSettings
from trainer.settings.layers import Resolved, resolve, unknown_variables
from trainer.settings.records import InspectSettings
from trainer.settings.sweep import SweepSettings
from trainer.settings.tools import (
    DoctorSettings,
    EvalSettings,
    ExportSettings,
    PrepareSettings,
    ReproduceSettings,
    SampleSettings,
)

S = TypeVar("S", bound=Settings)

_AS_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object.")

log = logging.getLogger(__name__)


class Commands:
    def __init__(self, stop: StopRequest, output: Output) -> None:
        self._stop = stop
        self._output = output

    def all(self) -> list[click.Command]:
        return [command for section in self.sections().values() for command in section]

    def sections(self) -> dict[str, list[click.Command]]:
        pipelines = [
            pipeline_command(pipeline, partial(self._pipeline, pipeline))
            for pipeline in PIPELINES.values()
        ]
        sweep = SettingsCommand(
            "sweep",
            SweepSettings,
            self._sweep,
            _a_pipeline_and_its_flags(),
            help=with_example(
                "Train with each combination of some settings, and rank the runs.\n\nEach run gets "
                "a folder under --out. To continue a sweep, give the same command again.",
                "trainer sweep lora --data train.csv --metric exact --out runs/rates "
                "--vary learning_rate=3e-4,1e-3,3e-3",
            ),
            context_settings={"ignore_unknown_options": True},
        )
        return {
            "Train": [*pipelines, sweep],
            "Before a run": self._before(),
            "During and after": self._after(),
        }

    def _before(self) -> list[click.Command]:
        return [
            SettingsCommand(
                "doctor",
                DoctorSettings,
                self._doctor,
                help=with_example(
                    "Check this machine, and say what suits it.\n\n"
                    "The exit status is 1 for a problem that would stop runs.",
                    "trainer doctor --data books/ --out runs",
                ),
            ),
            click.Command(
                "presets",
                callback=list_presets,
                params=[_pipeline_argument(required=False), _AS_JSON],
                help=with_example("List the presets and what each sets.", "trainer presets gpt"),
            ),
            SettingsCommand(
                "prepare",
                PrepareSettings,
                self._prepare,
                [path_argument("inputs", nargs=-1, required=True, metavar="INPUT...")],
                help=with_example(
                    "Tokenize text into token files.\n\nAn INPUT is a file of text or records, "
                    "compressed or not, a folder of them, or hf:NAME[:CONFIG[:SPLIT]][@REVISION].",
                    "trainer prepare books/ --out data/books --tokenizer bpe:4096",
                ),
            ),
            SettingsCommand(
                "inspect",
                InspectSettings,
                self._inspect,
                [path_argument("files", nargs=-1, metavar="FILE...")],
                ["model", "prompt_field", "response_field", "examples"],
                help=with_example(
                    "Show which tokens of a fine-tuning dataset are trained on. Loads no weights.",
                    "trainer inspect questions.csv --model Qwen/Qwen3-0.6B",
                ),
            ),
            convert_command(),
            SettingsCommand(
                "k8s",
                JobSettings,
                self._kubernetes,
                _a_pipeline_and_its_flags(),
                help=with_example(
                    "Print a Kubernetes Job that runs a pipeline.\n\nIts settings are checked "
                    "first. With --nodes N it is an Indexed Job, with its Service.",
                    "trainer k8s gpt --preset rtx3090_8h --image trainer:cuda-consumer",
                ),
                context_settings={"ignore_unknown_options": True},
            ),
        ]

    def _after(self) -> list[click.Command]:
        run = [path_argument("run")]
        return [
            click.Command(
                "status",
                callback=_status,
                params=[path_argument("run", required=False), _AS_JSON],
                help=with_example(
                    "Show how a run is doing, or each run in a folder.\n\nIt is safe beside a "
                    "live run. RUN is /output in an image by default, or else runs.",
                    "trainer status runs/books",
                ),
            ),
            SettingsCommand(
                "sample",
                SampleSettings,
                self._sample,
                run,
                ["prompt", "chat", "max_new_tokens", "temperature"],
                help=with_example(
                    "Generate text with a run, a model folder or a hub model.",
                    'trainer sample runs/books --prompt "It was"',
                ),
            ),
            SettingsCommand(
                "eval",
                EvalSettings,
                self._evaluate,
                run,
                ["data", "split", "metric", "compare", "predictions", "json"],
                help=with_example(
                    "Evaluate a model: its loss, and with --metric its answers.",
                    "trainer eval runs/chats --data test.csv --metric exact --compare base",
                ),
            ),
            SettingsCommand(
                "export",
                ExportSettings,
                self._export,
                run,
                help=with_example(
                    "Export GGUF for llama.cpp and Ollama, or merge a LoRA adapter.",
                    "trainer export runs/chats --merge --quantize q4_0 --out chats.gguf",
                ),
            ),
            push_command(self._stop, self._output),
            SettingsCommand(
                "reproduce",
                ReproduceSettings,
                self._reproduce,
                run,
                help=with_example(
                    "Replay a run, and check that it comes out the same.\n\n"
                    "RUN is a run folder, or a run.json with its metrics.jsonl beside it. The exit "
                    "status is 0 for the same bytes and 1 for a difference.",
                    "trainer reproduce runs/books --steps 5",
                ),
            ),
            click.Command(
                "diff",
                callback=_diff,
                params=[path_argument("a"), path_argument("b"), _AS_JSON],
                help=with_example(
                    "Compare two runs, and find the first step that differs.",
                    "trainer diff runs/books runs/books-again",
                ),
            ),
        ]

    def resolve(
        self, command: str, schema: type[S], flags: Mapping[str, str], outer: Collection[str] = ()
    ) -> Resolved[S]:
        """Resolve and warn. `outer` names the settings of a command that runs this one."""
        # A container's variables and config are its pipeline's, also while a tool runs in it.
        own = schema.spellings()
        theirs = {name for pipeline in PIPELINES.values() for name in pipeline.settings.spellings()}
        tolerated = set() if command in PIPELINES else theirs - own
        resolved = resolve(command, schema, flags, tolerated)
        values = resolved.settings.as_dict()
        self._output.use(values.get("log_format", "auto"))
        unused = [] if command in PIPELINES else resolved.unused()  # a run's show at its launch
        for warning in (
            *repeated_flags(),
            *unused,
            *unknown_variables(sorted({*own, *tolerated, *outer})),
        ):
            log.warning("%s", warning)
        set_up_libraries(values.get("threads"))
        return resolved

    def _pipeline(self, pipeline: Pipeline, flags: Mapping[str, str]) -> None:
        resolved = self.resolve(pipeline.name, pipeline.settings, flags)
        from trainer.cli.train import TrainCommand

        TrainCommand(pipeline, self._stop, self._output).run(resolved, flags)

    def _doctor(self, flags: Mapping[str, str]) -> None:
        resolved = self.resolve("doctor", DoctorSettings, flags)
        from trainer.cli.doctor import run_doctor

        run_doctor(resolved)

    def _prepare(self, inputs: Sequence[str], flags: Mapping[str, str]) -> None:
        resolved = self.resolve("prepare", PrepareSettings, flags)
        from trainer.tools.prepare import prepare

        write_facts(prepare(inputs, resolved, self._output.display), resolved.settings.json)

    def _inspect(self, files: Sequence[str], flags: Mapping[str, str]) -> None:
        if files:
            flags = {**flags, "data": json.dumps([*files, *filter(None, [flags.get("data")])])}
        resolved = self.resolve("inspect", InspectSettings, flags)
        # Those of a config belong to the config's own data.
        others = [name for name in ("data_weights", "val_data") if resolved.sources[name] != "flag"]
        settings = resolved.changed("default", **dict.fromkeys(others if files else ())).settings
        from trainer.tools.inspect import inspect

        facts = inspect(settings, self._output.display)
        write_result(*([json.dumps(facts)] if settings.json else describe(facts)))
        for warning in facts["warnings"]:
            log.warning("%s", warning)
        for source in (*facts["sources"], *facts["val_sources"]):
            if not (source["kept"] or facts.get("preferences", {}).get("kept")):
                raise InputError(f"No record of {source['path']} is left to use.")

    def _sample(self, run: str, flags: Mapping[str, str]) -> None:
        settings = self.resolve("sample", SampleSettings, flags).settings
        from trainer.tools.sample import sample

        prompts = _typed_prompts(settings.prompt) if settings.chat else [settings.prompt]
        for result in sample(run, settings, prompts, self._output.display):
            write_data(json.dumps(result) if settings.json else result["text"])

    def _evaluate(self, run: str, flags: Mapping[str, str]) -> None:
        resolved = self.resolve("eval", EvalSettings, flags)
        from trainer.tools.evaluation.evaluate import evaluate

        facts, as_json = evaluate(run, resolved, self._output.display), resolved.settings.json
        write_facts(facts if as_json else with_scores_in_words(facts), as_json)

    def _export(self, run: str, flags: Mapping[str, str]) -> None:
        settings = self.resolve("export", ExportSettings, flags).settings
        from trainer.tools.export import export

        facts = export(run, settings, self._stop, self._output.display)
        said = "Wrote {out}: the {kind}, {quantize}, {bytes:,} bytes.".format(**facts)
        write_result(json.dumps(facts) if settings.json else said)

    def _reproduce(self, run: str, flags: Mapping[str, str]) -> None:
        resolved = self.resolve("reproduce", ReproduceSettings, flags)
        from trainer.cli.reproduce import run_reproduce

        run_reproduce(run, resolved, self._stop, self._output.display)

    def _kubernetes(self, name: str, rest: Sequence[str], flags: Mapping[str, str]) -> None:
        from trainer.cli.kubernetes.job import render

        pipeline = require_pipeline(name)
        job = self.resolve("k8s", JobSettings, flags)
        # In an image, TRAINER_IMAGE says which one it is, and not where a cluster finds it.
        if job.sources["image"] != "flag":
            raise InputError("A Job needs --image.", "Give it as the cluster can pull it.")

        def show(its_flags: Mapping[str, str]) -> None:
            for warning in repeated_flags():
                log.warning("%s", warning)
            write_data(render(job, resolve(name, pipeline.settings, its_flags)))

        _with_flags_of(pipeline, rest, show)

    def _sweep(self, name: str, rest: Sequence[str], flags: Mapping[str, str]) -> None:
        pipeline, sweep = require_pipeline(name), resolve("sweep", SweepSettings, flags).settings

        def train(its_flags: Mapping[str, str]) -> None:
            from trainer.cli.sweep import run_sweep

            set_up = partial(self.resolve, name, pipeline.settings, outer=sweep.spellings())
            run_sweep(pipeline, sweep, its_flags, set_up, self._stop, self._output)

        _with_flags_of(pipeline, rest, train)


def _pipeline_argument(*, required: bool = True) -> click.Argument:
    return click.Argument(["pipeline"], required, shell_complete=among(lambda: [*PIPELINES]))


def _a_pipeline_and_its_flags() -> list[click.Argument]:
    rest = click.Argument(["rest"], nargs=-1, type=click.UNPROCESSED, metavar="[ITS FLAGS]")
    return [_pipeline_argument(), rest]


def _with_flags_of(
    pipeline: Pipeline, words: Sequence[str], use: Callable[[Mapping[str, str]], None]
) -> None:
    """Parse the words as that pipeline's command does, and call `use` with the flags."""
    command = pipeline_command(pipeline, use)
    with command.make_context(pipeline.name, list(words), click.get_current_context()) as context:
        command.invoke(context)


def _status(run: str | None, as_json: bool) -> None:
    from trainer.cli.status import run_status

    run_status(run, as_json)


def _diff(a: str, b: str, as_json: bool) -> None:
    from trainer.cli.reproduce import run_diff

    run_diff(a, b, as_json)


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
