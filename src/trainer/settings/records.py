"""The settings of the pipelines that fine-tune a model on records, and of `trainer inspect`."""

import os
from dataclasses import dataclass
from typing import ClassVar

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings.common import (
    WITHOUT_VAL_DATA,
    config_file,
    data_weights,
    json_switch,
    remote_code_switch,
)
from trainer.settings.declare import Kind, Settings, When, setting
from trainer.settings.field_template import FieldTemplate
from trainer.settings.scoring import MetricSettings, PatienceSettings
from trainer.settings.sources import SOURCES, Sources
from trainer.settings.text import ReadSettings
from trainer.settings.tokens import TokenSettings
from trainer.settings.training import TrainSettings

SFT_MODEL = "Qwen/Qwen3-0.6B"


@dataclass(frozen=True, kw_only=True)
class HubSettings(Settings):
    GROUP = "Model"

    revision: str | None = setting(
        None,
        v.text("REF"),
        Kind.INPUT,
        "The branch, tag or commit of a model on the Hugging Face Hub.",
        applies=When(lambda s: not os.path.isdir(s.get("model") or ""), "to a model on the hub"),
    )
    trust_remote_code: bool = remote_code_switch()


@dataclass(frozen=True, kw_only=True)
class BaseModelSettings(HubSettings):
    GROUP = "Model"

    model: str = setting(
        SFT_MODEL,
        v.PATH_OR_URL,
        Kind.INPUT,
        "Base model: a Hugging Face name, a folder or a run. It may be a LoRA adapter.",
    )
    base_model: str | None = setting(
        None,
        v.PATH_OR_URL,
        Kind.INPUT,
        "For an adapter: its base model, if that is not where it was.",
    )


@dataclass(frozen=True, kw_only=True)
class TemplateSettings(Settings):
    GROUP = "Model"

    chat_template: str | None = setting(
        None, v.PATH, Kind.INPUT, "A Jinja chat template to use, and save, instead of the model's."
    )


@dataclass(frozen=True, kw_only=True)
class RecordSettings(ReadSettings):
    GROUP = "Reading files"

    prompt_field: str | None = setting(
        None, v.FIELD, Kind.INPUT, "The prompt's field: a name, or a column number from 1."
    )
    response_field: str | None = setting(
        None,
        v.FIELD,
        Kind.INPUT,
        "The field of the response, or of a pair's chosen one: a name, or a column number from 1.",
        aliases=("chosen_field",),
    )
    prompt_template: str | None = setting(
        None,
        v.text("TEXT"),
        Kind.INPUT,
        'The prompt, made of fields by name, such as "Classify: {text}".',
    )
    response_template: str | None = setting(
        None, v.text("TEXT"), Kind.INPUT, "The response, made of fields by name in the same way."
    )
    system: str | None = setting(
        None,
        v.text("TEXT"),
        Kind.INPUT,
        "A system prompt for records that have none. The result keeps it as its default.",
    )
    header: str = setting(
        "auto",
        v.choice("auto", "yes", "no"),
        Kind.INPUT,
        "Whether a CSV or TSV file has a header row.",
    )
    skip_bad_records: bool = setting(
        False, v.SWITCH, Kind.INPUT, "Skip and count broken records instead of stopping."
    )
    train_on: str = setting(
        "answers",
        v.choice("answers", "all"),
        Kind.RECIPE,
        "answers: loss on assistant tokens only, with their end token. all: on the prompt too.",
    )
    min_tokens: int = setting(
        0, v.integer(0), Kind.RECIPE, "Drop records of fewer tokens, their template included."
    )
    max_examples: int = setting(
        0, v.integer(0), Kind.RECIPE, "Use only the first N usable records; 0 is all."
    )

    def check(self) -> None:
        super().check()
        self.field_templates()

    def field_templates(self) -> tuple[FieldTemplate | None, FieldTemplate | None]:
        """Parse the prompt's and the response's template. Raises InputError for a bad one."""
        return (
            _field_template("prompt", self.prompt_template, self.prompt_field),
            _field_template("response", self.response_template, self.response_field),
        )


@dataclass(frozen=True, kw_only=True)
class PreferenceFieldSettings(RecordSettings):
    GROUP = "Reading files"

    rejected_field: str | None = setting(
        None, v.FIELD, Kind.INPUT, "The field of a pair's rejected answer; see --chosen-field."
    )
    label_field: str | None = setting(
        None, v.FIELD, Kind.INPUT, "The field that labels an answer as good or bad, for KTO."
    )


def _field_template(side: str, template: str | None, field: str | None) -> FieldTemplate | None:
    if template is None:
        return None
    if field is not None:
        raise InputError(
            f"--{side}-template and --{side}-field both say what the {side} is.",
            f"Leave out --{side}-field, and name the field in the template, in braces.",
        )
    return FieldTemplate.parse(template, f"--{side}-template")


@dataclass(frozen=True, kw_only=True)
class EpochSettings(Settings):
    GROUP = "Length and batches"

    epochs: int = setting(
        3,
        v.integer(),
        Kind.RECIPE,
        "Epochs, unless --max-steps is set.",
        applies=When(lambda s: not s["max_steps"] or s["time_budget"], "without --max-steps"),
    )
    warmup_ratio: float = setting(
        0.03,
        v.number(below=1),
        Kind.RECIPE,
        "Learning rate warmup as a fraction of the steps, unless --warmup-steps is set.",
        applies=When(lambda s: s["warmup_steps"] is None, "without --warmup-steps"),
    )
    val_fraction: float | None = setting(
        None,
        v.or_auto(v.number(below=1)),
        Kind.INPUT,
        "Validation split, as a fraction of the records; 0 for none. By default 5%, up to 200.",
        applies=WITHOUT_VAL_DATA,
    )


@dataclass(frozen=True, kw_only=True)
class TuneSettings(
    MetricSettings,
    PatienceSettings,
    EpochSettings,
    RecordSettings,
    TokenSettings,
    BaseModelSettings,
    TrainSettings,
):
    SHAPE: ClassVar[tuple[str, ...]] = ("model", "revision", "base_model")
    SETTLED_BY_INPUTS = ("max_steps", "warmup_steps", "seq_len")
    CHOSEN_FROM_DATA: ClassVar[tuple[str, ...]] = ("grad_accum", "learning_rate", "eval_interval")

    @property
    def inherited_names(self) -> tuple[str, ...]:
        return (*super().inherited_names, "add_tokens")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(PreferenceFieldSettings, TokenSettings, TemplateSettings, BaseModelSettings):
    data: Sources | None = setting(
        None, SOURCES, Kind.FREE, "The records, in place of FILE. It may repeat."
    )
    data_weights: str | None = data_weights()
    val_data: Sources | None = setting(
        None, SOURCES, Kind.FREE, "Validation data, to count what is in the training data too."
    )
    seq_len: int | None = setting(
        None,
        v.integer(),
        Kind.FREE,
        "Sequence length (context length); by default 512, or the model's limit.",
    )
    examples: int = setting(3, v.integer(0), Kind.FREE, "How many examples to show.")
    config: str | None = config_file()
    json: bool = json_switch()


def trusts_remote_code(settings: Settings) -> bool:
    return isinstance(settings, HubSettings) and settings.trust_remote_code
