"""The sources of --data and --val-data, once their files have been found."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeVar

from trainer.data.mixing import Interleaving
from trainer.data.readers.hub_datasets import HubDataset
from trainer.data.readers.sources import HUB_PREFIX, Source
from trainer.errors import InputError
from trainer.settings.declare import Settings
from trainer.settings.sources import GivenSource
from trainer.storage.objects.places import as_urls

S = TypeVar("S", bound=Settings)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataKind:
    """What a command reads: records, or text and tokens."""

    suffixes: Sequence[str]  # of the files that are read from a folder
    builtin: Mapping[str, str] = field(default_factory=dict)  # the file for each builtin: name
    holds_tokens: Callable[[str], bool] = lambda _: False


@dataclass(frozen=True)
class DataSource:
    """One source of --data or --val-data, with its files."""

    name: str  # for the banner and the metrics; no other source of that flag has it
    given: GivenSource
    location: str  # an absolute path, or a name on the hub with its split and commit
    files: tuple[Source, ...] = ()  # none, if it holds tokens
    validation: "DataSource | None" = None  # the validation split of its folder

    @property
    def path(self) -> str:
        return self.given.path

    def reading(self, settings: S) -> S:
        """The settings by which it is read: the command's, overridden by its own."""
        return dataclasses.replace(settings, **dict(self.given.options))

    def describe(self) -> dict[str, Any]:
        """What a run's inputs record of it, besides what was held out."""
        record: dict[str, Any] = {
            "name": self.name,
            "path": as_urls(self.path),
            "location": as_urls(self.location),
        }
        if not self.path.startswith(HUB_PREFIX):
            return record
        commit = HubDataset.parse(self.location).commit
        return record | {"path": str(hub_dataset(self.given)), "commit": commit}


@dataclass(frozen=True)
class Data:
    """The sources to train on, and those of --val-data."""

    train: list[DataSource]
    val: list[DataSource]

    @property
    def weights(self) -> list[Fraction] | None:
        """Each training source's share, if there are several and they were given weights."""
        given = [source.given.weight for source in self.train if source.given.weight]
        return [weight / sum(given) for weight in given] if len(given) > 1 else None

    def shares(self, sizes: Sequence[int]) -> list[Fraction]:
        """Each training source's share: by its weight, or else by its size."""
        total = max(1, sum(sizes))
        return self.weights or [Fraction(size, total) for size in sizes]

    def val_counts(self, total: int, shares: Sequence[Fraction]) -> dict[str, int]:
        """How many of `total` validation windows each source gets: its share, and at least one."""
        sources = self.val or self.train
        counts = Interleaving([1] * len(self.val) or shares).counts(total)
        return {source.name: max(1, count) for source, count in zip(sources, counts, strict=True)}

    @property
    def separate_val(self) -> list[DataSource]:
        """The validation data that is not cut from the training data."""
        return self.val or [source.validation for source in self.train if source.validation]

    @property
    def may_overlap(self) -> bool:
        """Whether validation data may be a copy of training data in another file."""
        return bool(self.separate_val) or len(self.train) > 1

    def warn_if_fraction_is_unused(self, fraction: float | None) -> None:
        """Warn where the files show it. The setting's own declaration covers --val-data."""
        if fraction and not self.val and all(source.validation for source in self.train):
            log.warning("--val-fraction is ignored: there is separate validation data.")

    def metric(self, loss: str, source: str) -> str:
        """The name of a validation loss on one source. It names the source if there are several."""
        return f"{loss}/{source}" if len(self.val or self.train) > 1 else loss


def hub_dataset(given: GivenSource) -> HubDataset:
    dataset = HubDataset.parse(given.path)
    for part, own in (("split", given.split), ("revision", given.revision)):
        if own and getattr(dataset, part) not in ("", own):
            raise InputError(f"The source {given.path} also has the {part} {own}.", "Keep one.")
        dataset = dataclasses.replace(dataset, **{part: own or getattr(dataset, part)})
    return dataset
