"""The settings of the commands that do not train."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings import versions
from trainer.settings.adapter import WeightsSettings
from trainer.settings.common import config_file, json_switch, remote_code_switch
from trainer.settings.custom import FACTORY, FactorySettings
from trainer.settings.declare import Kind, Settings, When, setting
from trainer.settings.image import volume
from trainer.settings.records import HubSettings, PreferenceFieldSettings
from trainer.settings.scoring import METRICS, AnswerSettings
from trainer.settings.sources import SOURCES, Sources
from trainer.settings.text import TextSettings
from trainer.settings.training import MemorySettings
from trainer.settings.weight_types import FLOAT_TYPES, QUANTIZE, QUANTIZE_TYPES

_WHEN_SAMPLING = When(lambda s: s["temperature"] > 0, "with a --temperature above 0")


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(TextSettings):
    out: str = setting(
        volume("/output", "data"), v.PATH_OR_URL, Kind.FREE, "Where the token files go."
    )
    overwrite: bool = setting(False, v.SWITCH, Kind.FREE, "Replace other token files in --out.")
    defaults_version: int = versions.defaults_version("A prepared folder keeps its own.")
    json: bool = json_switch()
    config: str | None = config_file()


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    data: Sources = setting(volume("/data", "data"), SOURCES, Kind.FREE, "Where the data is.")
    out: str = setting(volume("/output", "runs"), v.PATH_OR_URL, Kind.FREE, "Where runs will go.")
    json: bool = json_switch()


@dataclass(frozen=True, kw_only=True)
class SavedModelSettings(HubSettings):
    GROUP = "Model"

    base_model: str | None = setting(
        None,
        v.PATH_OR_URL,
        Kind.FREE,
        "For an adapter: its base model, if that is not where it was.",
    )
    tokenizer: str | None = setting(
        None, v.TOKENIZER, Kind.FREE, "For a model that has no tokenizer: a hub name or a folder."
    )


@dataclass(frozen=True, kw_only=True)
class ExportSettings(SavedModelSettings):
    GROUP = "Settings"

    format: str = setting(
        "gguf",
        v.choice("gguf", "hf"),
        Kind.FREE,
        "gguf for llama.cpp and Ollama, or hf for transformers.",
    )
    out: str = setting(
        volume("/output", "."),
        v.PATH_OR_URL,
        Kind.FREE,
        "The GGUF file, or a folder to put it in; for hf, the model's folder.",
    )
    quantize: str | None = setting(
        None,
        v.or_auto(QUANTIZE),
        Kind.FREE,
        f"Quantization or dtype of the weights: {QUANTIZE_TYPES} By default f16, and for hf their "
        "own dtype.",
    )
    merge: bool = setting(False, v.SWITCH, Kind.FREE, "Merge a LoRA adapter into its base model.")
    modelfile: bool = setting(False, v.SWITCH, Kind.FREE, "Write an Ollama Modelfile beside it.")
    overwrite: bool = setting(False, v.SWITCH, Kind.FREE, "Replace an earlier export that differs.")
    config: str | None = config_file()
    json: bool = json_switch()

    def check(self) -> None:
        if self.format == "hf" and (self.modelfile or self.quantize not in (None, *FLOAT_TYPES)):
            asked = "--modelfile" if self.modelfile else f"--quantize {self.quantize}"
            raise InputError(f"{asked} goes with --format gguf.")
        if self.format == "hf" and Path(self.out) == Path():
            raise InputError("--format hf needs a folder of its own.", "Give --out FOLDER.")


def _moved(what: str, parser: v.Parser = v.PATH) -> Any:
    return setting(None, parser, Kind.FREE, f"{what}, if not where run.json says.")


@dataclass(frozen=True, kw_only=True)
class MovedInputs(Settings):
    GROUP = "Where the inputs are now"

    data: Sources | None = _moved("The data", SOURCES)
    val_data: Sources | None = _moved("The validation data", SOURCES)
    model: str | None = _moved("The base model", v.PATH_OR_URL)
    base_model: str | None = _moved(
        "The base of an adapter that the run started from", v.PATH_OR_URL
    )
    tokenizer: str | None = _moved("The tokenizer", v.PATH_OR_URL)
    chat_template: str | None = _moved("The chat template")
    init_weights: str | None = _moved("The initial weights of your own model")
    checkpoint: str | None = _moved(
        "The checkpoint that the run began from with --resume PATH", v.PATH_OR_URL
    )
    model_factory: str | None = setting(
        None, FACTORY, Kind.FREE, "The code of your own model, which runs only if it is named."
    )
    metric: list[str] | None = setting(
        None,
        METRICS,
        Kind.FREE,
        "Your own metric, if --patience watched it. Code runs only if named.",
    )
    reward: list[str] | None = setting(
        None,
        METRICS,
        Kind.FREE,
        "Each reward of your own that the run had. Code runs only if named.",
    )
    trust_remote_code: bool = remote_code_switch()


@dataclass(frozen=True, kw_only=True)
class ReproduceSettings(MemorySettings, MovedInputs):
    GROUP = "Settings"

    out: str | None = setting(
        None, v.PATH, Kind.FREE, "Keep the replay here, so that it resumes if it is stopped."
    )
    steps: int | None = setting(
        None, v.integer(), Kind.FREE, "Check only the first N logged steps, and not the weights."
    )
    tolerance: float | None = setting(
        None,
        v.TOLERANCE,
        Kind.FREE,
        "For other hardware: compare only losses, which may be this far apart; 0.01 with no value.",
    )
    device: str = setting(
        "auto", v.choice("auto", "cuda", "cpu"), Kind.FREE, "auto is the device that the run had."
    )
    log_format: str = setting(
        "auto",
        v.choice("auto", "plain", "json"),
        Kind.FREE,
        "Format of the replay's log, on standard error.",
    )
    json: bool = json_switch()


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(FactorySettings, WeightsSettings, MemorySettings, SavedModelSettings):
    GROUP = "Hardware and memory"

    device: str = setting(
        "auto", v.choice("auto", "cuda", "cpu"), Kind.FREE, "auto takes a GPU if there is one."
    )
    threads: int | None = setting(
        None,
        v.or_auto(v.integer(1, 1024)),
        Kind.FREE,
        "CPU threads; by default the cores that the container may use.",
    )
    config: str | None = config_file()
    json: bool = json_switch()


@dataclass(frozen=True, kw_only=True)
class SampleSettings(InferenceSettings):
    prompt: str = setting("", v.text("TEXT"), Kind.FREE, "The text to continue or answer.")
    chat: bool = setting(False, v.SWITCH, Kind.FREE, "Chat: each line of standard input is a turn.")
    system: str = setting(
        "", v.text("TEXT"), Kind.FREE, "A system prompt, for a chat or instruction model."
    )
    raw: bool = setting(False, v.SWITCH, Kind.FREE, "Continue the prompt, with no chat template.")
    max_new_tokens: int = setting(
        200, v.integer(), Kind.FREE, "Maximum tokens to generate.", aliases=("max_tokens",)
    )
    temperature: float = setting(
        0.8, v.number(), Kind.FREE, "Sampling temperature; 0 is greedy decoding."
    )
    top_k: int = setting(
        200,
        v.integer(0),
        Kind.FREE,
        "Top-k sampling: from the k likeliest tokens; 0 is off.",
        applies=_WHEN_SAMPLING,
    )
    top_p: float = setting(
        1.0,
        v.number(zero=False),
        Kind.FREE,
        "Nucleus (top-p) sampling; 1 is off.",
        applies=_WHEN_SAMPLING,
    )
    seed: int = setting(
        1337, v.integer(0), Kind.FREE, "Random seed; the same seed gives the same text."
    )

    def check(self) -> None:
        if self.top_p > 1:
            raise InputError(f"--top-p must be 1 or less, not {self.top_p:g}.")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(InferenceSettings, AnswerSettings, PreferenceFieldSettings):
    data: Sources | None = setting(
        None, SOURCES, Kind.FREE, "Prepared tokens, text or records; by default the run's own data."
    )
    split: str = setting(
        "auto",
        v.choice("auto", "val", "train", "test", "all"),
        Kind.FREE,
        "auto is val for the run's own data and for data that has such a split, otherwise all.",
    )
    seq_len: int | None = setting(
        None,
        v.integer(),
        Kind.FREE,
        "Sequence length (context length); by default the one that the model was trained at.",
        aliases=("block_size",),
    )
    bos: bool | None = setting(
        None,
        v.SWITCH,
        Kind.FREE,
        "Put the tokenizer's BOS before each document; by default as the model was trained.",
    )
