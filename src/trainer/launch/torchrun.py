"""Starting a run's processes under torchrun, passing signals in and their ending out.

torchrun itself never gets a signal: it would kill its workers 30 s later, saved or not.
"""

import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from trainer.distributed.endings import Ending
from trainer.errors import InputError, LastingError, LostPeerError, Stopped
from trainer.host.limits import usable_cores
from trainer.host.portable import set_pins
from trainer.host.signals import StopRequest
from trainer.launch.found import FoundRun
from trainer.launch.inputs import Expected
from trainer.launch.stored_run import store_what_is_left
from trainer.runs.lock import RunLock
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.storage import volumes
from trainer.storage.json_files import read_json

_JOB = "job.json"
_STANDARD_ERROR = 2
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_THE_REST = 6.0  # how long the other ranks get to end, once one has
_SECONDS_TO_DIE = 30.0  # one that hangs in a driver or on a volume may never do so


@dataclass(frozen=True)
class Job:
    """What the launcher leaves in a folder for its processes. They leave their endings there."""

    command: str
    settings: dict[str, Any]
    sources: dict[str, str]
    ceiling: int | None
    launched: float
    run_began: float
    expected: Expected | None

    @classmethod
    def read(cls, folder: Path) -> "Job":
        content = read_json(folder / _JOB)
        expected = content.pop("expected")
        return cls(expected=expected and Expected(**expected), **content)


def leave_ending(folder: Path, name: str, ending: Ending) -> None:
    """Tell the launcher how this process ended. The rename keeps it from reading half a file."""
    (folder / name).write_bytes(ending.encode())
    (folder / name).rename(folder / f"{name}.ending")


def count_processes(resolved: Resolved[TrainSettings], before: Mapping[str, Any]) -> int:
    """The processes on this node: as many as asked, else as the run had, else one for each GPU."""
    settings = resolved.settings
    before = before if settings.nodes == 1 else {}  # only node 0 sees the run
    device = settings.device if resolved.is_asked("device") else before.get("device")
    wanted = settings.processes
    if not resolved.is_given("processes") and before.get("device") == device is not None:
        wanted = before.get("processes", 1)
    if wanted == 1 or settings.portable or (device or settings.device) == "cpu":
        return wanted or 1
    from trainer.host import devices

    if devices.choose_device(settings.device) == "cpu":
        return wanted if wanted and resolved.is_given("processes") else 1
    gpus = devices.count_gpus()
    if resolved.is_asked("processes") and wanted and wanted > gpus:
        raise InputError(
            f"--processes {wanted} needs as many GPUs, and this machine shows {gpus}.",
            "Lower it, or pass --device cpu.",
        )
    return min(gpus, wanted or gpus)


def run_under_torchrun(
    processes: int,
    stop: StopRequest,
    expected: Expected | None,
    resolved: Resolved[TrainSettings],
    found: FoundRun,
    ceiling: int | None,
) -> None:
    """Run one attempt under torchrun, and return or raise as it would have in this process.

    Rank 0 reads and locks --out itself. This process only watches that lock, for its restarts.
    """
    settings = resolved.settings
    sources = dict(resolved.sources)
    times = stop.launched, stop.run_began
    job = Job(resolved.command, settings.as_dict(), sources, ceiling, *times, expected)
    with volumes.scratch_folder() as folder, stop.when_checked():
        (folder / _JOB).write_text(json.dumps(dataclasses.asdict(job)))
        python = [sys.executable, "-P", "-m", "trainer.cli.worker"]
        command = [*python, "agent", str(folder), str(os.getpid()), *_options(settings, processes)]
        variables = _variables(settings, processes, folder)
        log = _STANDARD_ERROR if expected else None  # a replay's output is its verdict
        with (
            subprocess.Popen(command, env=variables, stdout=log, start_new_session=True) as agent,
            ending_all(agent) as started,
            _pausing_together(agent),
        ):
            stopped = _supervise(agent, started, stop, folder, processes, found.folder.lock)
        ending = _ending_in(folder, processes, stopped)
        if ending.signal and ending.kind != "stopped":  # it may have gone to any rank or node
            stop.request(ending.signal)
    stop.how_to_continue = ending.how_to_continue or stop.how_to_continue
    if error := ending.error:
        if not isinstance(error, Stopped | InputError | LastingError):  # with those it has stored
            store_what_is_left(settings, stop)
        raise error


def _options(settings: TrainSettings, processes: int) -> list[str]:
    address, port = settings.master_addr, settings.master_port
    if settings.nodes == 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address, port = free.getsockname()
    elif address is None:
        raise InputError(
            f"--nodes {settings.nodes} needs --master-addr.", "Give the address of node 0."
        )
    return [
        f"--nproc-per-node={processes}",
        f"--nnodes={settings.nodes}",
        f"--node-rank={settings.node_rank}",
        f"--master-addr={address}",
        f"--master-port={port}",
        f"--rdzv-conf=timeout={max(1, round(settings.join_timeout))}",
    ]


def _variables(settings: TrainSettings, processes: int, folder: Path) -> dict[str, str]:
    threads = settings.threads or max(1, usable_cores() // processes)
    quiet = {"TORCH_CPP_LOG_LEVEL": "FATAL"}
    variables = {
        **quiet,
        **os.environ,
        **dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(threads)),
        "TMPDIR": str(folder),
    }
    set_pins(variables, settings.portable)
    return variables


@contextmanager
def ending_all(agent: "subprocess.Popen[bytes]") -> Iterator[set[psutil.Process]]:
    """On leaving, kill the agent, its workers and those added to the set, and wait for them.

    A killed process holds the run's lock and its GPU memory until the kernel has taken it apart.
    """
    workers: set[psutil.Process] = set()
    try:
        yield workers
    finally:
        workers.update(_workers_of(agent))
        agent.kill()
        _send(workers, signal.SIGKILL)
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while not all(map(_is_gone, workers)) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _is_gone(process: psutil.Process) -> bool:
    """Whether it holds nothing any more. In a container, nobody may ever reap an orphan."""
    with suppress(psutil.Error):
        if process.is_running():
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True


def _supervise(
    agent: "subprocess.Popen[bytes]",
    started: set[psutil.Process],
    stop: StopRequest,
    folder: Path,
    processes: int,
    lock: RunLock,
) -> Stopped | None:
    """Forward signals until every rank here has ended. Returns the stop that was sent, if any."""
    stopped, deadline = None, math.inf
    while agent.poll() is None and time.monotonic() < deadline:
        if (ended := len(list(folder.glob("[0-9]*.ending")))) == processes:
            break
        if len(started) < processes:
            started.update(_workers_of(agent))
        # Over NCCL the others would keep waiting for one that was killed.
        if ended or not all(worker.is_running() for worker in started):
            deadline = min(deadline, time.monotonic() + _SECONDS_FOR_THE_REST)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        lock.watch()
        if stop.take_save_request():
            _send(_workers_of(agent), signal.SIGUSR1)
        try:
            stop.check()
        except Stopped as request:
            if stopped is None:
                stopped, workers = request, _workers_of(agent)
                _send(workers, getattr(signal.Signals, str(request), signal.SIGTERM))
                if not workers:  # it still waits for the other nodes
                    break
    return stopped


@contextmanager
def _pausing_together(agent: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Forward Ctrl+Z to the workers, which it does not reach in their own sessions."""

    def pause(*_: object) -> None:
        workers = _workers_of(agent)
        _send(workers, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        _send(workers, signal.SIGCONT)

    before = signal.signal(signal.SIGTSTP, pause)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, before)


def _ending_in(folder: Path, processes: int, stopped: Stopped | None) -> Ending:
    """How the run ended: the gravest of the endings that its processes left in the folder."""
    endings = {path.stem: Ending.decode(path.read_bytes()) for path in folder.glob("*.ending")}
    of_agent = endings.pop("agent", None)
    if stopped and not (endings or of_agent):
        return Ending("stopped", str(stopped))
    worst = max(endings.values(), key=lambda ending: ending.severity, default=Ending("finished"))
    if len(endings) == processes:
        return worst
    # A process that left no ending was killed, which explains the errors of the others.
    lost = Ending.of(LostPeerError("A process has ended without a word."), 0)
    return of_agent or (worst if worst.severity >= lost.severity else lost)


def _workers_of(agent: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(agent.pid).children() if agent.poll() is None else []
    return []


def _send(workers: Iterable[psutil.Process], number: signal.Signals) -> None:
    for worker in workers:
        with suppress(psutil.Error):
            worker.send_signal(number)
