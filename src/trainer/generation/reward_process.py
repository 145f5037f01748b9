"""The process in which the user's rewards run. `rewards.py` starts it, and sends it calls."""

import faulthandler
import os
import random
import signal
import sys
import threading
from collections.abc import Sequence
from functools import cache
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from trainer.errors import InputError
from trainer.generation.answer import Answer
from trainer.generation.scorers import Scorer, scorers_of
from trainer.host.signals import SIGNALS

# A reward that holds the interpreter's lock keeps this process from noticing that the run is gone.
_SECONDS_TO_OUTLIVE_A_CALL = 3600
_TRL_LOGGERS = ("log_metric", "log_extra")
_STATE = SimpleNamespace(global_step=0, max_steps=0)


class Call(NamedTuple):
    spec: str
    answers: Sequence[Answer] | None  # None only loads the reward, and asks for its hash
    seconds: float
    seed: int = 0
    steps: tuple[int, int] = (0, 0)


def serve(pipe: Connection) -> None:
    _handle_signals(lambda *_: None)  # the run decides what they mean
    # A reward may fork to run an answer's code, and terminate that process.
    os.register_at_fork(after_in_child=lambda: _handle_signals(signal.SIG_DFL))
    threading.Thread(target=_exit_with_the_run, args=(os.dup(0),), daemon=True).start()
    with open(os.devnull, "r+") as nowhere:
        os.dup2(nowhere.fileno(), 0)
        while True:
            try:
                call: Call = pipe.recv()
            except (EOFError, OSError):
                return
            limit = min(call.seconds + _SECONDS_TO_OUTLIVE_A_CALL, 1e9)
            faulthandler.dump_traceback_later(limit, exit=True, file=nowhere)
            reply = _answer(call)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(reply)


def _handle_signals(handler: Any) -> None:
    for number in SIGNALS:
        signal.signal(number, handler)


def _answer(call: Call) -> object:
    _STATE.global_step, _STATE.max_steps = call.steps
    random.seed(call.seed)
    np.random.seed(call.seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(call.seed)
    try:
        scorer = _scorer(call.spec)
        return scorer.sha256 if call.answers is None else scorer.score(call.answers)
    except InputError as error:
        return InputError(str(error))


@cache
def _scorer(spec: str) -> Scorer:
    loggers = {name: lambda *_, name=name, **__: _ignored(name) for name in _TRL_LOGGERS}
    return scorers_of([spec], "--reward", {"trainer_state": _STATE, **loggers})[0]


@cache
def _ignored(name: str) -> None:
    sys.stderr.write(f"What a reward gives to {name} is not recorded.\n")


def _exit_with_the_run(from_run: int) -> None:
    os.read(from_run, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
