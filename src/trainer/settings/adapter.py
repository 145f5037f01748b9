"""The settings for training a LoRA adapter on a frozen model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings.declare import Derived, Kind, Settings, When, setting, when_set_to
from trainer.settings.training import TrainSettings
from trainer.settings.versions import revised
from trainer.settings.weight_types import ADAPTER_TYPES

ADAPTER_SHAPE = (
    "rank",
    "alpha",
    "rslora",
    "dora",
    "target_modules",
    "adapt_experts",
    "train_modules",
)
# The default of --export where --tune chooses the weights.
EXPORT_ONLY_AN_ADAPTER = Derived(
    lambda s: "none" if s["tune"] == "full" else "auto", "auto, and for all weights none"
)


@dataclass(frozen=True, kw_only=True)
class WeightsSettings(Settings):
    GROUP = "Hardware and memory"

    weights: str = setting(
        "auto",
        v.choice("auto", "resident", "streamed"),
        Kind.ARITHMETIC,
        "Hold the base model in memory, or stream (offload) it from disk a part at a time.",
    )


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(WeightsSettings, TrainSettings):
    """The settings of a pipeline that trains a LoRA adapter, or that can."""

    GROUP = "LoRA adapter"

    rank: int = setting(
        8, v.integer(1, 4096), Kind.RECIPE, "LoRA rank.", aliases=("lora_rank", "lora_r")
    )
    alpha: float = setting(
        16,
        v.WHOLE_IF_POSSIBLE,
        Kind.RECIPE,
        "LoRA alpha: the adapter's output is scaled by alpha / rank.",
        aliases=("lora_alpha",),
    )
    rslora: bool = setting(
        False, v.SWITCH, Kind.RECIPE, "Rank-stabilized LoRA: scale by alpha / sqrt(rank) instead."
    )
    dora: bool = setting(
        False,
        v.SWITCH,
        Kind.RECIPE,
        "DoRA: also train the magnitude of each row of a weight. The base must be resident.",
    )
    lora_dropout: float = setting(
        0.0, v.number(below=1), Kind.RECIPE, "LoRA dropout, on the adapter's input."
    )
    target_modules: str = setting(
        v.ALL_LINEAR,
        v.MODULES,
        Kind.RECIPE,
        "The linear layers to apply LoRA to, such as q_proj,v_proj.",
    )
    adapt_experts: bool = setting(
        revised(3, before=False, since=True),
        v.SWITCH,
        Kind.RECIPE,
        "In a mixture of experts, let --target-modules select the experts and routers, as in PEFT.",
    )
    train_modules: str | None = setting(
        None,
        v.MODULE_NAMES,
        Kind.RECIPE,
        "Modules to train whole and save with the adapter, such as embed_tokens,lm_head. The base "
        "must be resident.",
        aliases=("modules_to_save",),
    )
    learn_template_tokens: bool = setting(
        revised(3, before=False, since=True),
        v.SWITCH,
        Kind.RECIPE,
        "Also train the chat template's end token and other control tokens, if the model has not "
        "learnt them, as a base model has not. Not with --export gguf, which cannot hold them.",
    )
    quantize_base: str = setting(
        "none",
        v.choice("none", "nf4", "int8"),
        Kind.RECIPE,
        "Quantization of the base model's layers. nf4 is QLoRA, in 4 bits, for GPUs. int8 is for "
        "CPUs, where it also trains faster.",
    )

    @property
    def trains_adapter(self) -> bool:
        """Whether this run trains one. A pipeline that can train all weights overrides this."""
        return True

    @property
    def may_learn_template_tokens(self) -> bool:
        """Whether a new run may train rows unasked. A GGUF adapter could not hold them."""
        return self.learn_template_tokens and self.export != "gguf"

    @property
    def shape_names(self) -> tuple[str, ...]:
        return ADAPTER_SHAPE if self.trains_adapter else super().shape_names

    @property
    def inherited_names(self) -> tuple[str, ...]:
        """Add the base model's settings: a checkpoint lacks that model, so it may have moved."""
        base = super().shape_names if self.trains_adapter else ()
        return (*super().inherited_names, *base)

    def check(self) -> None:
        super().check()
        if not self.trains_adapter:
            return
        if self.optimizer == "muon":
            raise InputError("Muon is for whole matrices.", "Pass --optimizer adamw or sgd.")
        if self.export != "none" and self.quantize not in ADAPTER_TYPES:
            raise InputError(
                f"--quantize: an adapter is f16 or f32, not {self.quantize}.",
                "After training: trainer export RUN --merge --quantize " + self.quantize,
            )
        if self.quantize_base == "nf4" and self.weights == "streamed":
            raise InputError("--quantize-base nf4 is for weights in memory, not streamed ones.")
        if self.parallel == "fsdp" and (self.quantize_base != "none" or self.weights == "streamed"):
            raise InputError(
                "--parallel fsdp shards plain resident weights, not streamed or quantised ones.",
                "Pass --parallel ddp.",
            )


@dataclass(frozen=True, kw_only=True)
class TuneChoiceSettings(AdapterSettings):
    """The settings of a pipeline that trains an adapter or all weights."""

    GROUP = "Model"
    APPLIES: ClassVar[Mapping[str, When | None]] = dict.fromkeys(
        AdapterSettings.declarations().keys() - TrainSettings.declarations().keys(),
        when_set_to("tune", "lora"),
    )

    tune: str = setting(
        "lora", v.choice("lora", "full"), Kind.RECIPE, "Train a LoRA adapter, or all weights."
    )

    @property
    def trains_adapter(self) -> bool:
        return self.tune != "full"

    @property
    def shape_names(self) -> tuple[str, ...]:
        return ("tune", *ADAPTER_SHAPE)


@dataclass(frozen=True, kw_only=True)
class FamilySettings(AdapterSettings):
    """The settings of a pipeline that trains adapters by name, one for each file of a folder."""

    GROUP = "LoRA adapter"

    adapter: str | None = setting(
        None,
        v.ADAPTER_NAME,
        Kind.FREE,
        "Train one of several adapters, on NAME.jsonl in --data or the file that adapters.yaml "
        "names, into OUT/NAME. NAME may also follow the command. For QLoRA, see --quantize-base.",
    )
    list: bool = setting(
        False, v.SWITCH, Kind.FREE, "Show the adapters in --data, and their state."
    )
    all: bool = setting(False, v.SWITCH, Kind.FREE, "Train every unfinished adapter in --data.")
    pagefile_info: bool = setting(
        False, v.SWITCH, Kind.FREE, "Show memory, swap, limits and what this run needs, and stop."
    )

    @property
    def only_reports(self) -> bool:
        return super().only_reports or self.list or self.pagefile_info

    def check(self) -> None:
        super().check()
        if self.all and (self.adapter or str in (type(self.resume), type(self.extend))):
            raise InputError(
                "--all trains each adapter, so it goes with neither a NAME nor "
                f"{self.resume_flag} PATH."
            )


def adapter_settings(settings: Settings) -> AdapterSettings | None:
    """The same settings if their run trains an adapter, and else None."""
    return settings if isinstance(settings, AdapterSettings) and settings.trains_adapter else None
