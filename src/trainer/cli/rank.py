"""Running as one rank of a process group: only rank 0 reports, and all end in the same way."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable

from trainer.cli.escaping import print_traceback
from trainer.distributed.endings import Ending
from trainer.distributed.group import ProcessGroup
from trainer.errors import InputError, LastingError, Stopped
from trainer.host.faults import explain_fault
from trainer.host.signals import StopRequest
from trainer.progress import Display
from trainer.settings.training import TrainSettings
from trainer.storage.objects.places import as_urls

log = logging.getLogger(__name__)


class Rank:
    def __init__(
        self,
        settings: TrainSettings,
        stop: StopRequest,
        display: Display,
        on_ending: Callable[[Ending], None],
    ) -> None:
        """Join the process group. Any ending but a finish calls `on_ending`, and then exits."""
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
        from trainer.distributed.torch_group import TorchProcessGroup

        self._stop, self._on_ending = stop, on_ending
        self._peer_timeout = settings.peer_timeout
        self._group = group = TorchProcessGroup(settings.join_timeout)
        self._display = display if group.is_rank_zero else Display()
        if group.rank and not group.local_rank:
            log.info("Joined as process %d of %d. Node 0 has the log.", group.rank, group.size)

    def run(self, work: Callable[[ProcessGroup, Display], object]) -> None:
        """Run `work`, and return only if it has finished on every rank."""
        import torch.distributed as dist

        from trainer.distributed.watch import Watch

        group, stop = self._group, self._stop
        watch = Watch(
            group.watch_store, group.rank, group.size, self._peer_timeout, stop.request, self._ended
        )

        def end(error: BaseException) -> None:
            ending = Ending.of(error, group.rank)
            if isinstance(error, InputError):  # the launcher does not know this rank's copies
                ending = dataclasses.replace(ending, message=as_urls(ending.message))
            ending = dataclasses.replace(ending, how_to_continue=stop.how_to_continue)
            watch.end(dataclasses.replace(ending, signal=stop.received))

        if not group.is_rank_zero:
            stop.relay = watch.ask_to_stop
            logging.getLogger("trainer").setLevel(logging.ERROR)
        try:
            with stop.at_once(lambda reason: end(stop.failure or Stopped(reason))):
                if not dist.is_initialized():
                    group.connect()
                work(group, self._display)
                group.all_gather(0)
        except (Exception, Stopped) as error:
            if not group.is_rank_zero and isinstance(error, Stopped | LastingError):
                threading.Event().wait()  # rank 0 has met the same, and ends all after saving
            if not isinstance(error, Stopped) and explain_fault(error) is None:
                print_traceback(error)
            end(error)
        watch.close()
        group.all_gather(0)  # node 0 takes the store with it, so nobody may still be watching

    def _ended(self, ending: Ending) -> None:
        self._stop.how_to_continue = ending.how_to_continue or self._stop.how_to_continue
        try:
            self._group.on_abort(ending)
        finally:
            self._on_ending(ending)
