"""What a pipeline declares. No other code asks for a pipeline's name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.settings.layers import Resolved
from trainer.settings.preferences import PreferenceSettings
from trainer.settings.records import BaseModelSettings, RecordSettings
from trainer.settings.training import TrainSettings

if TYPE_CHECKING:
    from trainer.engine.task import Context, Task


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """A training command: its settings, its task and its help."""

    name: str
    settings: type[TrainSettings]
    # Makes the three choices: the data, the objective and the trained weights. It imports them
    # when it is called, since numpy and torch read their settings from variables as they load.
    task: Callable[[Resolved[Any], "Context"], "Task"]

    summary: str
    example: str
    most_used: tuple[str, ...]  # the settings that --help opens with, besides the common ones
    # For `trainer doctor`: the preset that suits a GPU of so many bytes, or with None a CPU.
    preset_for: Callable[[int | None], str] | None = None
    preset_note: str = ""

    @property
    def starts_from_a_model(self) -> bool:
        return issubclass(self.settings, BaseModelSettings)

    @property
    def trains_on_preferences(self) -> bool:
        return issubclass(self.settings, PreferenceSettings)

    @property
    def trains_on_records(self) -> bool:
        """Whether it trains with a chat template, and not on plain text."""
        return issubclass(self.settings, RecordSettings)
