"""The settings that every pipeline takes."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings import versions
from trainer.settings.checkpoints import CheckpointSettings
from trainer.settings.common import config_file, data_weights
from trainer.settings.declare import (
    Derived,
    Kind,
    Settings,
    Values,
    When,
    flag,
    setting,
    when_set_to,
)
from trainer.settings.files import hardware_profiles
from trainer.settings.image import image_name, volume
from trainer.settings.processes import ProcessSettings
from trainer.settings.reporting import ReportSettings
from trainer.settings.scoring import deciding_early_stop, names_code
from trainer.settings.sources import SOURCES, Sources, given_sources

EFFECTIVE_BATCH = "batch_size x grad_accum"  # its name in a recipe
TENTH_OF_THE_PEAK = Derived(
    lambda s: float(f"{s['learning_rate'] / 10:.12g}"), "a tenth of the peak"
)
_WITH_ADAMW = when_set_to("optimizer", "adamw", "muon")
_WITH_MUON = when_set_to("optimizer", "muon")


def _profile_of_image(_: Mapping[str, Any]) -> str | None:
    return image_name() if image_name() in hardware_profiles() else None


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    GROUP = "Run"

    data: Sources = setting(
        volume("/data", "data"),
        SOURCES,
        Kind.INPUT,
        "Training data: a file, a folder, s3://... or hf:NAME[:CONFIG[:SPLIT]][@REVISION]. Repeat "
        "it to mix several datasets.",
        aliases=("data_dir",),
    )
    data_weights: str | None = data_weights()
    val_data: Sources | None = setting(
        None, SOURCES, Kind.INPUT, "Validation data, instead of a split of --data. It may repeat."
    )
    out: str = setting(
        None,
        v.PATH_OR_URL,
        Kind.FREE,
        "Output folder of the run, or s3://BUCKET/FOLDER.",
        aliases=("out_dir",),
    )
    preset: str | None = setting(
        None, v.text("NAME"), Kind.FREE, "Named settings; see `trainer presets`."
    )
    config: str | None = config_file()
    seed: int = setting(
        1337, v.integer(0), Kind.RECIPE, "Random seed for initial weights, data order and dropout."
    )
    defaults_version: int = versions.defaults_version("A run keeps its own.")
    max_time: float | None = setting(
        None, v.DURATION, Kind.FREE, "Time limit, such as 7h30m: checkpoint and exit 75."
    )
    expect_sha256: str | None = setting(
        None, v.SHA256, Kind.FREE, "Exit 1 unless the final weights have this SHA-256."
    )
    restarts: int = setting(
        0,
        v.integer(0),
        Kind.FREE,
        "How many times to resume from the last checkpoint after a failure.",
    )
    restart_delay: float = setting(
        60.0,
        v.DELAY,
        Kind.FREE,
        "The wait before each restart.",
        applies=When(lambda s: s["restarts"], "with --restarts"),
    )
    resume: bool | str = setting(
        False,
        v.SWITCH_OR_PATH,
        Kind.INPUT,
        "Resume from this run or checkpoint, with the settings given now and defaults for the "
        "rest; see --extend. A run in --out resumes without this flag; with no PATH, it is an "
        "error if there is none.",
    )
    extend: bool | str = setting(
        False,
        v.SWITCH_OR_PATH,
        Kind.INPUT,
        "Train this run or checkpoint further, up to a higher --max-steps or --epochs. Every "
        "setting not given is the run's, even --out, and the added steps get their own warmup and "
        "decay. With no PATH, it is the run in --out.",
    )
    reset_optimizer: bool = setting(
        False, v.SWITCH, Kind.INPUT, "With --extend or --resume PATH: drop the optimizer state."
    )
    reset_step: bool = setting(
        False, v.SWITCH, Kind.INPUT, "With --extend or --resume PATH: count steps from 0 again."
    )
    overwrite: bool = setting(
        False, v.SWITCH, Kind.FREE, "Delete what an earlier run wrote in --out and start afresh."
    )
    dry_run: bool = setting(
        False,
        v.SWITCH,
        Kind.FREE,
        "Check settings and data, and estimate time and memory.",
    )
    eval_only: bool = setting(
        False,
        v.SWITCH,
        Kind.FREE,
        "Evaluate the run in --out or --resume PATH, and change nothing.",
    )


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    GROUP = "Length and batches"

    max_steps: int | None = setting(
        None, v.integer(), Kind.RECIPE, "Total optimizer steps.", aliases=("max_iters",)
    )
    time_budget: float | None = setting(
        None,
        v.DURATION,
        Kind.RECIPE,
        "Set the steps to fit this time, such as 8h; with no preset or shape, gpt's model size "
        "too. Not for continual.",
    )
    # Only the product of these two is recipe: see TrainSettings.recipe.
    batch_size: int = setting(
        1,
        v.integer(1, 1 << 20),
        Kind.ARITHMETIC,
        "Times --grad-accum, the effective batch size in sequences. When all weights train, also "
        "the micro-batch size; see --micro-batch-tokens.",
    )
    grad_accum: int = setting(
        1,
        v.integer(1, 1 << 20),
        Kind.ARITHMETIC,
        "Gradient accumulation steps: the effective batch size is batch_size x grad_accum, on any "
        "number of GPUs.",
        aliases=("gradient_accumulation_steps",),
    )
    seq_len: int = setting(
        512,
        v.integer(),
        Kind.RECIPE,
        "Sequence length (context length), in tokens.",
        aliases=("block_size",),
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    GROUP = "Optimizer"

    optimizer: str = setting(
        "adamw",
        v.choice("muon", "adamw", "sgd"),
        Kind.RECIPE,
        "muon trains hidden matrices with Muon, and the rest with AdamW.",
    )
    learning_rate: float = setting(
        2.5e-4,
        v.number(zero=False),
        Kind.RECIPE,
        "Peak learning rate, on AdamW's scale even for Muon.",
        aliases=("lr",),
    )
    min_lr: float = setting(
        TENTH_OF_THE_PEAK,
        v.number(),
        Kind.RECIPE,
        "Final learning rate; 0 is reached one step after the last, so that every step learns.",
        applies=When(
            lambda s: s["schedule"] != "constant", "with a --schedule that is not constant"
        ),
    )
    schedule: str = setting(
        "cosine",
        v.choice("cosine", "linear", "wsd", "constant"),
        Kind.RECIPE,
        "Learning rate schedule; wsd (warmup-stable-decay) stays flat, then decays linearly.",
    )
    warmup_steps: int | None = setting(
        None,
        v.integer(0),
        Kind.RECIPE,
        "Learning rate warmup, in steps.",
        aliases=("warmup_iters",),
    )
    schedule_start: int = setting(
        0,
        v.integer(0),
        Kind.RECIPE,
        "The step after which warmup and decay begin. --extend sets it to the step it starts from.",
    )
    decay_fraction: float = setting(
        0.4,
        v.number(zero=False),
        Kind.RECIPE,
        "For wsd: the fraction of the steps spent in decay.",
        applies=when_set_to("schedule", "wsd"),
    )
    weight_decay: float = setting(
        0.1,
        v.number(),
        Kind.RECIPE,
        "Weight decay of matrices, not of norms or biases; SGD's is L2.",
    )
    grad_clip: float = setting(
        1.0, v.number(), Kind.RECIPE, "Gradient clipping: the maximum norm; 0 is off."
    )
    beta1: float = setting(
        0.9, v.number(below=1), Kind.RECIPE, "AdamW's first beta.", applies=_WITH_ADAMW
    )
    beta2: float = setting(
        0.95, v.number(below=1), Kind.RECIPE, "AdamW's second beta.", applies=_WITH_ADAMW
    )
    momentum: float = setting(
        0.9,
        v.number(below=1),
        Kind.RECIPE,
        "SGD's momentum; Muon's is --muon-momentum.",
        applies=when_set_to("optimizer", "sgd"),
    )
    muon_lr_multiplier: float = setting(
        10.0,
        v.number(zero=False),
        Kind.RECIPE,
        "Muon's learning rate, as a multiple of --learning-rate.",
        applies=_WITH_MUON,
    )
    muon_momentum: float = setting(
        0.95, v.number(below=1), Kind.RECIPE, "Muon's momentum.", applies=_WITH_MUON
    )
    embedding_lr_multiplier: float = setting(
        1.0,
        v.number(zero=False),
        Kind.RECIPE,
        "The input embedding's learning rate, as a multiple of --learning-rate.",
    )


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    GROUP = "Hardware and memory"

    memory_limit: int | None = setting(
        None,
        v.or_auto(v.SIZE),
        Kind.FREE,
        "Memory to fit in, such as 2GiB; by default the container's limit, or free RAM or VRAM.",
    )


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(MemorySettings):
    GROUP = "Hardware and memory"

    hardware: str | None = setting(
        Derived(_profile_of_image, "the image's own"),
        v.text("NAME"),
        Kind.FREE,
        "Hardware profile, which sets defaults for this group.",
    )
    device: str = setting(
        "auto",
        v.choice("auto", "cuda", "cpu"),
        Kind.ARITHMETIC,
        "auto takes a GPU if there is one.",
    )
    dtype: str = setting(
        "auto",
        v.choice("auto", "float32", "float16", "bfloat16"),
        Kind.ARITHMETIC,
        "Mixed precision (AMP): the dtype of matrix products; trained weights stay float32. On a "
        "CPU, auto is bfloat16 only where the CPU has it and the model is at least 512 wide.",
    )
    threads: int | None = setting(
        None,
        v.or_auto(v.integer(1, 1024)),
        Kind.ARITHMETIC,
        "CPU threads of each process; by default they share the cores that the container may use.",
    )
    tokens_per_pass: int | None = setting(
        None,
        v.or_auto(v.integer()),
        Kind.ARITHMETIC,
        "Maximum tokens in a micro-batch; by default what memory allows. When all weights train, "
        "that is at most --batch-size sequences, unless a GPU has room and --batch-size is not "
        "given. Packing records into it is automatic.",
        shown_as="micro_batch_tokens",
    )
    cpu_library: str = setting(
        versions.revised(4, before="default", since="auto"),
        v.choice("auto", "default", "onednn"),
        Kind.ARITHMETIC,
        "What multiplies matrices on a CPU: torch's default library, or oneDNN. auto takes oneDNN "
        "on AMD's Zen 5 and later.",
    )
    compile: bool = setting(
        False,
        v.SWITCH,
        Kind.ARITHMETIC,
        "Use torch.compile on layers and loss; a CPU needs a C++ compiler.",
    )
    deterministic: bool = setting(
        True, v.SWITCH, Kind.ARITHMETIC, "Use only deterministic kernels, on a GPU too."
    )
    portable: bool = setting(
        False,
        v.SWITCH,
        Kind.ARITHMETIC,
        "Bit-identical weights on any x86-64 CPU with AVX2; slower.",
    )
    gradient_checkpointing: bool = setting(
        False,
        v.SWITCH,
        Kind.ARITHMETIC,
        "Gradient (activation) checkpointing for every layer, or with --no- for none. By default "
        "it is used for as few layers as memory allows.",
        applies=When(
            lambda s: s["recomputed_layers"] is None, "without --gradient-checkpointing-layers"
        ),
    )
    recomputed_layers: int | None = setting(
        None,
        v.or_auto(v.integer(0)),
        Kind.ARITHMETIC,
        "Gradient checkpointing for exactly this many layers.",
        shown_as="gradient_checkpointing_layers",
    )
    priority: str = setting(
        "normal",
        v.choice("normal", "idle"),
        Kind.FREE,
        "idle lets other programs have the CPU first.",
    )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    ReportSettings,
    CheckpointSettings,
    ProcessSettings,
    ComputeSettings,
    OptimizerSettings,
    BatchSettings,
    RunSettings,
):
    SHAPE: ClassVar[tuple[str, ...]] = ()  # the settings that decide which model it is
    OFFERS_RESTART: ClassVar[bool] = False  # after Ctrl+C on a terminal
    # Recipe settings whose defaults wait for the data or the model.
    SETTLED_BY_INPUTS: ClassVar[tuple[str, ...]] = ()
    # Settings that follow from the data, unless the user or a named preset sets them.
    CHOSEN_FROM_DATA: ClassVar[tuple[str, ...]] = ()
    # What --time-budget chooses besides the steps, unless a preset or a shape is given.
    SIZED_BY_BUDGET: ClassVar[tuple[str, ...]] = ()

    @property
    def shape_names(self) -> tuple[str, ...]:
        """The settings that --resume PATH takes from PATH, whatever is given."""
        return self.SHAPE

    @property
    def inherited_names(self) -> tuple[str, ...]:
        """The settings that --resume PATH takes from PATH unless they are given."""
        return ("seq_len",)

    @property
    def resume_flag(self) -> str:
        """The flag by which the user named the run to start from."""
        return "--extend" if self.extend else "--resume"

    @property
    def only_reports(self) -> bool:
        return self.dry_run or self.eval_only

    @property
    def trackers(self) -> list[str]:
        return [] if self.report_to == "none" else self.report_to.split(",")

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size * self.grad_accum

    @classmethod
    def recipe(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The part of flat settings, ours or a manifest's, that must match for a run to resume."""
        declared = cls.declarations()
        # A run from before a setting existed had its default, as of the run's version.
        values = Values({name: declared[name].default for name in declared} | dict(settings))
        recipe = {name: values[name] for name in declared if declared[name].kind is Kind.RECIPE}
        recipe |= deciding_early_stop(values)
        if (metric := recipe.get("metric")) and names_code(metric):  # its file is an input
            recipe["metric"] = metric.rpartition(":")[2]
        return recipe | {EFFECTIVE_BATCH: settings["batch_size"] * settings["grad_accum"]}

    def warn_if_ranks_idle(self, processes: int) -> None:
        if processes > self.sequences_per_step:
            logging.getLogger(__name__).warning(
                "A step has %d sequences for %d processes, so some stay idle. Raise --grad-accum.",
                self.sequences_per_step,
                processes,
            )

    def handle_overruled(self, name: str, saved: object) -> None:
        """Handle a given setting that a saved model overrules.

        It is ignored with a warning under --resume PATH or --eval-only, and refused otherwise.
        """
        if not (isinstance(self.resume, str) or self.eval_only):
            raise InputError(
                f"{self.out} holds a run of another recipe:\n"
                f"  {name}: {saved} there, {getattr(self, name)} now",
                f"Leave out {flag(name)}, choose another --out, or pass --overwrite.",
            )
        logging.getLogger(__name__).warning(
            "%s is ignored: the saved model has %s.", flag(name), saved
        )

    def check_given(self, is_given: Callable[[str], bool]) -> None:
        if isinstance(self.resume, str) and isinstance(self.extend, str):
            raise InputError("--extend and --resume both name a run.", "Keep one of them.")
        if self.time_budget and is_given("max_steps"):
            raise InputError(
                "--time-budget and --max-steps both set the run's length.",
                "Keep one of them. To pause a run of --max-steps at a given time, pass --max-time.",
            )

    def check(self) -> None:
        super().check()
        given_sources(self.data, self.declarations(), self.data_weights)
        if self.val_data:
            given_sources(self.val_data, self.declarations())
        if self.min_lr > self.learning_rate:
            raise InputError(
                f"--min-lr {self.min_lr:g} is above --learning-rate {self.learning_rate:g}.",
                "Lower --min-lr, or raise --learning-rate.",
            )
        if self.decay_fraction > 1:
            raise InputError(f"--decay-fraction must be 1 or less, not {self.decay_fraction:g}.")
        has_path = isinstance(self.resume, str)
        if (self.reset_optimizer or self.reset_step) and not (has_path or self.extend):
            raise InputError(
                "--reset-optimizer and --reset-step need a checkpoint to start from.",
                "Add --extend PATH or --resume PATH.",
            )
        if self.overwrite and self.resume is True:
            raise InputError(
                "--overwrite deletes the run that --resume would continue.", "Keep one of them."
            )
        if self.expect_sha256 and self.eval_only:
            raise InputError("--eval-only makes no weights for --expect-sha256 to check.")
        if self.json and not self.only_reports:
            raise InputError(
                "--json goes with --dry-run or --eval-only.",
                "For a training log in JSON, pass --log-format json.",
            )
