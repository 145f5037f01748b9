"""A process group of several ranks, joined through the variables that torchrun sets."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from trainer.distributed.group import ProcessGroup
from trainer.host import shared_memory

T = TypeVar("T")

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # nodes other than the first are quiet, but must warn of their host

# Long, since the other ranks wait while rank 0 prepares data or saves. `Watch` notices a lost rank.
_TIMEOUT = timedelta(days=7)
# Only for a GPU that hangs under a process that is alive.
_TIMEOUT_WITH_GPUS = timedelta(minutes=30)
_SECONDS_BETWEEN_CHECKS = 0.005


class TorchProcessGroup(ProcessGroup):
    def __init__(self, join_timeout: float) -> None:
        super().__init__(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        address = os.environ["MASTER_ADDR"]
        os.environ.setdefault("MASTER_PORT", "29500")
        joining = dist.rendezvous("env://", timeout=timedelta(seconds=join_timeout))  # type: ignore[attr-defined]
        store, self.rank, self.size = next(joining)
        # torchrun keeps its store when it restarts the processes.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = PrefixStore(f"trainer/{attempt}", store)
        self.watch_store = PrefixStore(f"trainer/{attempt}/watch", store.clone())
        if interface := "lo" if self.size == self.local_size else _interface_toward(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def connect(self) -> None:
        dist.init_process_group(
            "gloo", store=self._store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
        )

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, 0)
        return box[0]

    def all_gather(self, *numbers: float) -> list[tuple[float, ...]]:
        own = torch.tensor(numbers, dtype=torch.float64)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own)
        return list(zip(*(values.tolist() for values in gathered), strict=True))

    def all_gather_objects(self, value: T, check_stop: Callable[[], None]) -> list[T]:
        arrived = dist.barrier(async_op=True)
        while not arrived.is_completed():
            check_stop()
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        arrived.wait()
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Fill a tensor on the CPU with rank 0's values."""
    dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
    return tensor


@cache
def side_group() -> dist.ProcessGroup:
    """A torch group for a second thread, whose messages must not mix with those of training."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_TIMEOUT))


def gather_aside(value: T) -> list[T]:
    """Return every rank's value, in rank order, through the `side_group`."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, side_group())
    return values


@cache
def compute_group(device: str) -> dist.ProcessGroup:
    """The torch group for gradients and weights, separate from the one for control messages."""
    is_gpu = device == "cuda"
    if is_gpu and os.environ.get("LOCAL_RANK", "0") == "0":
        num_gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if shortage := shared_memory.shortage(num_gpus):
            log.warning("%s\n%s", *shortage)
    timeout = _TIMEOUT_WITH_GPUS if is_gpu else _TIMEOUT
    group = dist.new_group(backend="nccl" if is_gpu else "gloo", timeout=timeout)
    # NCCL takes its memory at its first use, which would otherwise be at a step's peak.
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    return cast(dist.ProcessGroup, group)


def _interface_toward(address: str) -> str | None:
    """The name of the network interface that routes to `address`, if it can be found.

    gloo would use the address of the host's name, which is often a loopback address.
    """
    with suppress(OSError):
        family, *_, target = socket.getaddrinfo(address, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # only looks up the route
            own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in addresses):
                return name
    return None
