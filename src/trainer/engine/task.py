"""What a pipeline gives the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.data.batch import Batch, MicroBatching
from trainer.data.records.preference_batches import ReferenceBlock
from trainer.data.records.question import Question
from trainer.data.tokens.tokenizer import Tokenizer
from trainer.engine.weights import TrainedWeights
from trainer.models.footprint import Footprint, RowSizes
from trainer.models.source import ModelSource
from trainer.objectives.objective import Objective
from trainer.optim import schedules
from trainer.progress import Display
from trainer.settings.layers import Resolved
from trainer.settings.scoring import PatienceSettings
from trainer.settings.training import TrainSettings

if TYPE_CHECKING:
    from trainer.generation.scorers import Scorer


@dataclass(frozen=True)
class Context:
    """What a launch knows before it reads the data, and gives to the task."""

    device: str
    cache: Path
    parent: ModelSource | None  # the saved model that gives the shape and tokenizer, if any
    settings_before: Mapping[str, Any]  # of the run being resumed; empty for a new one
    inputs_before: Mapping[str, Any]
    display: Display
    is_replay: bool = False  # of a run that had `inputs_before`, and nothing appended since


def epochs_offset(
    parent: ModelSource | None,
    settings: TrainSettings,
    data_sha256: str | None,
    epochs_in: Callable[[int, Mapping[str, Any]], float],
) -> float:
    """How many more epochs the parent's steps have read than they would under these settings.

    `epochs_in` takes steps and their settings. Steps on other data count for none, unless no
    `data_sha256` is given.
    """
    run = parent.manifest if parent else None
    if run is None or settings.reset_step:
        return 0.0
    now = epochs_in(run.step, settings.as_dict())
    if data_sha256 not in (None, run.inputs["data"]):
        return -now
    return run.epochs_offset + (epochs_in(run.step, run.settings) - now)


def tokens_per_step(settings: Mapping[str, Any]) -> int:
    """The tokens in a step of full sequences, under these settings or a manifest's."""
    return int(settings["batch_size"] * settings["grad_accum"] * settings["seq_len"])


@dataclass(frozen=True)
class Position:
    """Where a step falls. Epochs and segments count from 1."""

    epoch: int | None = None
    ends_epoch: bool = False
    segment: int | None = None
    ends_segment: bool = False


@dataclass(frozen=True)
class Allowance:
    """What a time budget leaves for training."""

    seconds: float
    device: str
    processes: int
    tokens: float | None  # what the present model size trains in that time; None until timed


class Task(ABC):
    """One run's data, with the objective and the weights that its pipeline has chosen.

    Making one reads and checks the inputs, but loads no weights and leaves --out alone.
    """

    settings: TrainSettings  # with the values that depend on the data filled in
    objective: Objective
    weights: TrainedWeights
    tokenizer: Tokenizer | None
    vocab_size: int
    inputs: Mapping[str, Any]  # hashes, which must match for a run to resume
    grown_inputs: tuple[str, ...] = ()  # inputs that may have grown, which the task checks itself
    summary: Mapping[str, str]  # lines for the start-up summary

    steps: int
    tokens: int  # in all the steps
    epochs: float  # how often the steps read the data
    # What `epochs` has for steps that were taken with another batch size or on other data.
    epochs_offset = 0.0
    steps_per_epoch: int | None = None
    steps_per_segment: int | None = None
    segments_kept = 0  # how many segments' models are kept; 0 is all
    most_steps: int | None = None  # the most that a time budget may set

    is_of_records = False  # its rows differ in length, and are packed
    longest_row: int | None = None
    # Equal for two evaluations exactly when their validation losses can be compared.
    validation_key: str
    evaluation_tokens: int  # in all the batches of one evaluation
    best_metric = "val_loss"  # decides which model is kept in best/, after the first scorer
    scorers: Sequence["Scorer"] = ()  # of the answers to `questions`
    max_new_tokens = 0  # of such an answer
    scored_tokens = 0  # in the questions that are scored, with their references

    @abstractmethod
    def batches(self, step: int, micro_batching: MicroBatching) -> Iterable[Batch]:
        """The micro-batches of a step, which follow from the seed and the step number alone.

        Steps count from 1.
        """

    @abstractmethod
    def evaluation(self, micro_batching: MicroBatching, step: int) -> Mapping[str, Iterable[Batch]]:
        """The fixed micro-batches to evaluate on after that step, by the name of their metric."""

    def questions(self) -> Sequence[Question]:
        """The validation prompts to answer: all that are scored, or else a few to show."""
        return ()

    @property
    def reference_key(self) -> object:
        """All that decides the values of `reference_blocks`, apart from the arithmetic."""
        return None

    def reference_blocks(
        self, steps_done: int, check: Callable[[], None]
    ) -> Sequence[ReferenceBlock]:
        """What the model must score before it trains, for the steps after those.

        Long work calls `check`, which raises if the run must stop.
        """
        return ()

    def predicted_tokens(self, steps_done: int, last_step: int) -> float:
        """The tokens that a reference and `Objective.for_whole_step` read, up to that step."""
        return 0

    def resize(self, settings: Any) -> None:
        """Take the steps and size that a time budget chose, without reading the inputs again."""
        raise NotImplementedError

    def sizes(self, resolved: Resolved[Any], allowance: Allowance) -> Sequence[Mapping[str, int]]:
        """Candidate values for `SIZED_BY_BUDGET`: those that suit the time, then smaller ones."""
        raise NotImplementedError

    def position(self, step: int) -> Position:
        if self.steps_per_epoch is None:
            return Position()
        done, within = divmod(step - 1, self.steps_per_epoch)
        return Position(done + 1, within == self.steps_per_epoch - 1)

    def length_warning(self, steps_done: int) -> str | None:
        """A warning if the steps that are left repeat the data too often, with a remedy."""
        return None

    @property
    def patience(self) -> int | None:
        return self.settings.patience if isinstance(self.settings, PatienceSettings) else None

    @property
    def has_bos(self) -> bool:
        """Whether its texts begin with the tokenizer's BOS, if that adds one."""
        return self.is_of_records or bool(self.inputs.get("bos"))

    @property
    def row_sizes(self) -> RowSizes:
        return RowSizes(self.settings.seq_len, self.settings.seq_len)

    @property
    def footprint(self) -> Footprint:
        return self.weights.footprint

    def learning_rate(self, step: int) -> float:
        first = self.settings.schedule_start
        return schedules.learning_rate(self.settings, step - first, self.steps - first)
