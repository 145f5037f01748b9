"""The settings of `trainer convert`."""

from dataclasses import dataclass

from trainer.settings import values as v
from trainer.settings.common import json_switch
from trainer.settings.declare import Kind, Settings, setting

PREFERENCE_LOSSES = ("ipo", "simpo", "orpo", "kto")
METHODS = ("sft", "dpo", *PREFERENCE_LOSSES)


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(Settings):
    out: str | None = setting(
        None, v.PATH, Kind.FREE, "A new file to write, instead of printing the settings."
    )
    gpus: int = setting(
        1,
        v.integer(1, 1024),
        Kind.FREE,
        "How many GPUs the file was run on, since its batch size is for each.",
    )
    project: str = setting(
        "auto",
        v.choice("auto", "axolotl", "llama-factory", "trl"),
        Kind.FREE,
        "The trainer that the file is written for; auto tells by its keys.",
    )
    method: str = setting(
        "auto",
        v.choice("auto", *METHODS),
        Kind.FREE,
        "What the file trains, which one of TRL's does not say; auto tells by its keys and name.",
    )
    json: bool = json_switch()
