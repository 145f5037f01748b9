"""Running a command in a child process, which leaves the caller's process as it was."""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trainer
from trainer.api.arguments import Arguments
from trainer.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError, TrainerError

_READ_BYTES = 1 << 16
_SECONDS_BETWEEN_LOOKS = 0.2

Event = dict[str, Any]


@dataclass
class Outcome:
    """How a command ended: the keys of its termination message, and its last JSON object."""

    ending: dict[str, Any] = field(default_factory=dict)
    result: Event = field(default_factory=dict)


def run_command(
    arguments: Arguments,
    on_event: Callable[[Event], object],
    *,
    prompts: list[Any] | None = None,
    may_stop: bool = False,
) -> Outcome:
    """Run it to its end. `on_event` gets each line of its log, and asks for a stop with True.

    After an interrupt, or an error in `on_event`, the command is stopped and may save before that
    is raised. A second interrupt kills it.
    """
    with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
        request, ending = Path(folder, "request.json"), Path(folder, "ending.json")
        content = {"arguments": arguments.words, "prompts": prompts, "caller": os.getpid()}
        request.write_text(json.dumps(content))
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "trainer.api.child", str(request)],
            env=_variables(arguments) | {"TRAINER_TERMINATION_LOG": str(ending)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # an interrupt comes once, through this process
        ) as child:
            try:
                outcome, error = _follow(child, lambda event: on_event(_reworded(event, arguments)))
            finally:
                child.kill()
        with suppress(OSError, ValueError):
            outcome.ending = json.loads(ending.read_bytes())
    if child.returncode == 0 or (may_stop and child.returncode == EXIT_STOPPED):
        return outcome
    message = error or outcome.ending.get("message") or _without_a_word(child.returncode)
    kind = InputError if child.returncode == EXIT_BAD_INPUT else TrainerError
    raise kind(arguments.in_callers_words(message))


def _reworded(event: Event, arguments: Arguments) -> Event:
    is_message = isinstance(event.get("message"), str)
    return (
        event | {"message": arguments.in_callers_words(event["message"])} if is_message else event
    )


def _follow(
    child: "subprocess.Popen[bytes]", on_event: Callable[[Event], object]
) -> tuple[Outcome, str]:
    """Pass on what the child says, until it ends. Returns that, and its last error message."""
    outcome, error, lines = Outcome(), "", _Lines(child)
    raised: BaseException | None = None
    while True:
        try:
            for line, is_output in lines:
                event = _as_event(line, is_output)
                if event.get("event") == "error":
                    error = event["message"]
                elif "event" not in event:
                    outcome.result = event
                elif not (raised and event["event"] == "step") and on_event(event) is True:
                    child.send_signal(signal.SIGTERM)
            child.wait()
            break
        except BaseException as interruption:
            if raised:
                raise
            raised = interruption
            child.send_signal(signal.SIGTERM)
    if raised:
        raise raised from (TrainerError(error) if error else None)
    return outcome, error


class _Lines:
    """The lines of both of a process's outputs. Reading can go on after an interrupt."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout and child.stderr
        self._child = child
        self._unended = {child.stdout.fileno(): b"", child.stderr.fileno(): b""}
        self._output = child.stdout.fileno()
        self._ready: list[tuple[str, bool]] = []

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        """Yield each line, and whether it is of standard output."""
        while self._ready or self._unended:
            if self._ready:
                yield self._ready.pop(0)
            else:
                self._read()

    def _read(self) -> None:
        has_ended = self._child.poll() is not None
        with selectors.DefaultSelector() as selector:
            for descriptor in self._unended:
                selector.register(descriptor, selectors.EVENT_READ)
            readable = selector.select(_SECONDS_BETWEEN_LOOKS)
        if has_ended and not readable:  # a process that it started may hold the pipes
            self._unended.clear()
        for key, _ in readable:
            block = os.read(key.fd, _READ_BYTES)
            *whole, self._unended[key.fd] = (self._unended[key.fd] + (block or b"\n")).split(b"\n")
            texts = (line.decode(errors="replace") for line in whole if line)
            self._ready += [(text, key.fd == self._output) for text in texts]
            if not block:
                del self._unended[key.fd]


def _as_event(line: str, is_output: bool) -> Event:
    """A line of the log or a result as it is. Anything else is what some other code printed."""
    with suppress(ValueError):
        event = json.loads(line)
        if isinstance(event, dict) and (is_output or event.keys() == {"time", "event", "message"}):
            return event
    return {"event": "printed", "message": line}


def _variables(arguments: Arguments) -> dict[str, str]:
    """The caller's, with the folders from which it imports the package and its own functions."""
    own = [os.path.abspath(folder) for folder in sys.path] if arguments.has_functions else []
    # Python's own come first, so that a tokenizers.py of the caller's shadows no library.
    own.sort(key=lambda folder: not folder.startswith((sys.prefix, sys.base_prefix)))
    home = Path(trainer.__file__).parent.parent
    folders = [*own, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    folders = folders if home.name.endswith("-packages") else [str(home), *folders]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def _without_a_word(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The process was killed, perhaps for lack of memory. Saved work is intact."
    return f"The process ended with status {status}. What it printed is above."
