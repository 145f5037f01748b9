"""Saving a model that FSDP has sharded, with each rank writing a shard of the checkpoint.

A shard holds whole tensors, and not the rows that its rank trains. So the checkpoint opens as a
transformers model, and at any number of ranks.
"""

import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import torch
from torch import Tensor

from trainer.checkpoint.state import Parts, StreamedState
from trainer.checkpoint.writing import Outline, write_tensors
from trainer.distributed.torch_group import gather_aside, side_group
from trainer.errors import StoreError, TrainerError, first_line
from trainer.host.faults import explain_fault
from trainer.runs.checkpoints import OPTIMIZER, WEIGHTS, WEIGHTS_INDEX, Saving, shard_name
from trainer.settings.urls import is_url
from trainer.storage import files
from trainer.storage.objects import places
from trainer.storage.objects.store import Store, retrying

_TOKEN = ".token"


@dataclass(frozen=True)
class _Request:
    """What rank 0 asks of all ranks: a checkpoint in this folder, or with none a result."""

    folder: Path | None = None
    token: str = ""  # in that folder, so a rank can tell it from one of the same path
    url: str | None = None  # where a rank that does not see the folder puts its shards
    may_defer: bool = False


@dataclass(frozen=True)
class _Shard:
    """One rank's file of weights or of the optimizer's state."""

    whole_name: str
    number: int
    count: int
    outlines: dict[str, Outline]

    def name(self, checksum: str) -> str:
        if self.whole_name not in (WEIGHTS, OPTIMIZER):  # PEFT reads no shards
            return self.whole_name
        return shard_name(self.whole_name, self.number, self.count, checksum)


def divide(sizes: Mapping[str, int], loads: list[int]) -> list[list[str]]:
    """Give each key, largest first, to the writer that has the least, and add it to `loads`."""
    shares: list[list[str]] = [[] for _ in loads]
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        writer = loads.index(min(loads))
        shares[writer].append(key)
        loads[writer] += sizes[key]
    return shares


class ShardedState(StreamedState):
    _store_has_failed = False

    def on_rank_zero(self, record: Callable[[], object]) -> None:
        """Call `record` on rank 0, while the other ranks do their part whenever it saves."""
        side_group()  # which all ranks must make at the same point
        if self._group.is_rank_zero:
            record()
            self._group.broadcast(None)
            return
        while (request := self._group.broadcast(cast(_Request | None, None))) is not None:
            if request.folder is None:
                self._save_result(None)
            elif (saving := self._save_shards(request)).is_deferred:
                threading.Thread(target=saving.finish, daemon=True).start()  # rank 0 awaits it
            else:
                saving.finish()

    def save_result(self, folder: Path) -> None:
        self._group.broadcast(_Request())
        super().save_result(folder)

    def save_checkpoint(self, folder: Path, *, may_defer: bool = False) -> Saving:
        self._layout.save_description(folder, self._model)
        (folder / _TOKEN).write_text(token := uuid.uuid4().hex)
        url = places.as_urls(str(files.final_path(folder)))
        # After a failure, node 0 takes all of the next one, and keeps it until the store is back.
        is_direct, self._store_has_failed = is_url(url) and not self._store_has_failed, False
        request = _Request(folder.absolute(), token, url if is_direct else None, may_defer)
        return self._save_shards(self._group.broadcast(request))

    def _weights(self) -> dict[str, tuple[Tensor, torch.Size]]:
        parts = self._optimizer.weights
        return {
            key: (parts[name], self._strategy.trained[name].shape)
            for key, name in self._layout.keys(parts).items()
        }

    def _moments(self) -> Parts:
        trained = self._strategy.trained
        return {
            key: (moment, trained[key.rpartition("/")[0]].shape if moment.ndim else None)
            for key, moment in self._optimizer.state().items()
        }

    def _save_shards(self, request: _Request) -> Saving:
        """Exchange the tensors, so that each rank has its share to write now or later."""
        assert request.folder
        group, folder, sees_folder = self._group, request.folder, _sees(request)
        seeing = group.all_gather(sees_folder)[0]
        if group.is_rank_zero:
            (folder / _TOKEN).unlink()
        writers = [rank for rank in range(group.size) if seeing[rank] or request.url]
        contents = {self._layout.weights_file: self._model_parts(), OPTIMIZER: self._moments()}
        plans = _plan(contents, writers)
        own = {name: plan[group.rank] for name, plan in plans.items() if group.rank in plan}
        size = sum(outline.size for shard in own.values() for outline in shard.outlines.values())
        has_room = request.may_defer and self._has_room_for(size)
        is_large = request.may_defer and self._is_worth_deferring(_total(plans))
        is_copied = all(group.all_gather(has_room)[0]) and is_large
        written = _Written(folder if sees_folder else None)
        later: list[Callable[[], None]] = []
        for name, plan in plans.items():
            values = self._exchange(contents[name], plan)
            if name in own and is_copied:
                copies = [value.to("cpu", copy=True) for value in values]
                later.append(partial(written.add, own[name], copies))
            elif name in own:
                written.add(own[name], values)
            else:
                list(values)
        is_uploaded = request.url is not None and not all(seeing)
        finish = partial(self._finish, request, written, later)
        return Saving(finish, is_copied or (is_uploaded and request.may_defer), is_uploaded)

    def _exchange(self, parts: Parts, plan: Mapping[int, _Shard]) -> Iterator[Tensor]:
        """Yield this rank's tensors. Each round brings all ranks one, which they write together."""
        queues = {rank: list(shard.outlines) for rank, shard in plan.items()}
        for turn in range(max(map(len, queues.values()), default=0)):
            kept = None
            for rank, keys in queues.items():
                if turn < len(keys):
                    part, shape = parts[keys[turn]]
                    whole = self._strategy.whole(part.detach(), shape) if shape else part.detach()
                    kept = whole if rank == self._group.rank else kept
            if kept is not None:
                yield kept

    def _finish(
        self, request: _Request, written: "_Written", later: list[Callable[[], None]]
    ) -> dict[str, str]:
        """Write and upload what is left, and learn from all ranks what they have written."""
        failure: TrainerError | None = None
        try:
            while later:
                later.pop(0)()
            if request.url:
                written.upload(request.url, self._settings.store_timeout)
        except Exception as error:  # the others wait for this rank's report
            kind = StoreError if isinstance(error, StoreError) else TrainerError
            cause = first_line(explain_fault(error) or error)
            failure = kind(f"Process {self._group.rank} could not save its shard: {cause}")
        finally:
            written.close()
        reports = gather_aside((written.checksums, written.weight_map, written.size, failure))
        if not self._group.is_rank_zero:
            return {}
        if failure := next(filter(None, (report[3] for report in reports)), None):
            self._store_has_failed = isinstance(failure, StoreError)
            raise failure
        if weight_map := {key: name for report in reports for key, name in report[1].items()}:
            assert request.folder
            size = {"total_size": sum(report[2] for report in reports)}
            index = {"metadata": size, "weight_map": dict(sorted(weight_map.items()))}
            files.write_json(request.folder / WEIGHTS_INDEX, index)
        return {name: checksum for report in reports for name, checksum in report[0].items()}


class _Written:
    """One rank's shards: in the checkpoint's folder, or else in temporary files to upload."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._temporary: dict[str, BinaryIO] = {}
        self.checksums: dict[str, str] = {}
        self.weight_map: dict[str, str] = {}
        self.size = 0  # of the weights

    def add(self, shard: _Shard, values: Iterator[Tensor] | list[Tensor]) -> None:
        if self._folder:
            with (path := self._folder / shard.name("")).open("wb") as file:
                checksum = write_tensors(file, shard.outlines, values)
            files.sync(path)
            path.rename(self._folder / shard.name(checksum))
        else:
            places.root().mkdir(parents=True, exist_ok=True)
            temporary = tempfile.TemporaryFile(dir=places.root())  # noqa: SIM115
            checksum = write_tensors(temporary, shard.outlines, values)
            temporary.flush()
            self._temporary[shard.name(checksum)] = temporary
        self.checksums[name := shard.name(checksum)] = checksum
        if shard.whole_name == WEIGHTS:
            self.weight_map = dict.fromkeys(shard.outlines, name)
            self.size = sum(outline.size for outline in shard.outlines.values())

    def upload(self, url: str, patience: float) -> None:
        """This needs no lease: a name has its content's hash, and only a marker makes it count."""
        for name, file in self._temporary.items():
            size = os.fstat(file.fileno()).st_size
            retrying(partial(Store(url, patience).upload, name, file, size), patience)

    def close(self) -> None:
        for file in self._temporary.values():
            file.close()


def _sees(request: _Request) -> bool:
    with suppress(OSError):
        return Path(request.folder or "", _TOKEN).read_text() == request.token
    return False


def _plan(contents: Mapping[str, Parts], writers: Sequence[int]) -> dict[str, dict[int, _Shard]]:
    """For each file of an unsharded checkpoint, the shard of each rank that has one."""
    loads, plans = [0] * len(writers), {}
    for name, parts in contents.items():
        outlines = {
            key: Outline(shape or part.shape, part.dtype) for key, (part, shape) in parts.items()
        }
        # Rank 0 has the buffers that count, and an adapter is one file.
        is_divided = name in (WEIGHTS, OPTIMIZER)
        first = [key for key, (_, shape) in parts.items() if shape is None or not is_divided]
        loads[0] += sum(outlines[key].size for key in first)
        shares = divide({key: outlines[key].size for key in parts.keys() - first}, loads)
        shares[0] = sorted(shares[0] + first, key=lambda key: -outlines[key].dtype.itemsize)
        used = [(rank, keys) for rank, keys in zip(writers, shares, strict=True) if keys]
        used = used or [(0, [])]  # an optimizer with no state still has its file
        plans[name] = {
            rank: _Shard(name, number, len(used), {key: outlines[key] for key in keys})
            for number, (rank, keys) in enumerate(used, start=1)
        }
    return plans


def _total(plans: Mapping[str, Mapping[int, _Shard]]) -> int:
    shards = (shard for plan in plans.values() for shard in plan.values())
    return sum(outline.size for shard in shards for outline in shard.outlines.values())
