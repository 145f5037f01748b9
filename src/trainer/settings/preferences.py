"""The settings for preference tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from trainer.settings import values as v
from trainer.settings.adapter import TuneChoiceSettings
from trainer.settings.declare import Derived, Kind, When, never_here, setting, when_set_to
from trainer.settings.records import PreferenceFieldSettings, TemplateSettings, TuneSettings

PREFERENCE_SEQ_LEN = 1024
_WITHOUT_REFERENCE = ("simpo", "orpo")
_WITH_KTO = when_set_to("loss", "kto")


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(
    TuneChoiceSettings, TemplateSettings, PreferenceFieldSettings, TuneSettings
):
    GROUP = "Preference loss"
    APPLIES: ClassVar[Mapping[str, When | None]] = {
        "train_on": When(lambda s: s["sft_weight"], "with an --sft-weight above 0"),
        "label_field": _WITH_KTO,
        "lora_dropout": never_here("to `trainer lora`: preference tuning has no dropout"),
    }

    loss: str = setting(
        "sigmoid",
        v.choice("sigmoid", "ipo", "simpo", "orpo", "kto"),
        Kind.RECIPE,
        "sigmoid is DPO. simpo and orpo need no reference model. kto also takes answers that are "
        "labelled good or bad, with no pair.",
        aliases=("loss_type",),
    )
    beta: float = setting(
        Derived(lambda s: 2.0 if s["loss"] == "simpo" else 0.1, "0.1, and for simpo 2"),
        v.number(zero=False),
        Kind.RECIPE,
        "The scale of the rewards: a higher beta keeps the model nearer its start. For orpo, the "
        "weight of the odds ratio.",
    )
    label_smoothing: float = setting(
        0.0,
        v.number(below=0.5),
        Kind.RECIPE,
        "The share of the pairs that are taken to be labelled the wrong way round.",
        applies=when_set_to("loss", "sigmoid", "simpo"),
    )
    sft_weight: float = setting(
        Derived(lambda s: float(s["loss"] == "orpo"), "0, and for orpo 1"),
        v.number(),
        Kind.RECIPE,
        "Add this much of the supervised loss on the chosen answers, which keeps them likely.",
    )
    simpo_gamma: float = setting(
        0.5,
        v.number(),
        Kind.RECIPE,
        "SimPO's target for the reward margin.",
        applies=when_set_to("loss", "simpo"),
    )
    desirable_weight: float = setting(
        1.0, v.number(zero=False), Kind.RECIPE, "KTO's weight of a good answer.", applies=_WITH_KTO
    )
    undesirable_weight: float = setting(
        1.0, v.number(zero=False), Kind.RECIPE, "KTO's weight of a bad answer.", applies=_WITH_KTO
    )

    @staticmethod
    def loss_recipe(settings: Mapping[str, Any]) -> list[Any]:
        """The values that decide the loss, of these settings or a manifest's."""
        declared = PreferenceSettings.declarations()
        own = (name for name in declared if declared[name].group == PreferenceSettings.GROUP)
        return [settings.get(name) for name in own]

    @property
    def has_reference(self) -> bool:
        return self.loss not in _WITHOUT_REFERENCE

    @property
    def is_paired(self) -> bool:
        return self.loss != "kto"

    @property
    def inherited_names(self) -> tuple[str, ...]:
        """Add what makes the reference model: a checkpoint lacks that, so it may have moved."""
        return (*super().inherited_names, *self.SHAPE)
