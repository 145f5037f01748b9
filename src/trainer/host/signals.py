"""Stop requests: SIGTERM, SIGINT, SIGHUP and limits; and SIGUSR1, which asks only for a save.

While there is nothing to save, a signal ends the process at once, from a watcher thread: the main
thread may be deep in an import, a tokenizer or a compiler. That is safe because everything on disk
survives a kill. While training, a signal only sets a request, which is checked between layers.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer.errors import EXIT_STOPPED, Stopped, TrainerError

TIME_LIMIT, SEGMENT_LIMIT, REPLAY = "--max-time", "--max-segments", "the replay"

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)

ExitHandler = Callable[[str], object]  # takes the reason for the stop


class StopRequest:
    """Collects the reasons to stop a run, from signals and limits, and acts on them."""

    def __init__(self) -> None:
        self.launched = time.monotonic()
        self.run_began = self.launched  # later for a command's second run
        self.deadline: float | None = None
        self.how_to_continue = "Give the same command again to continue."
        self.failure: TrainerError | None = None  # with which a handler of `at_once` ends a stop
        self.segments_left: int | None = None
        # A replay stops at a given step, and as soon as it is seen to differ from the original.
        self.step, self.last_step = 0, math.inf
        self.has_mismatch: Callable[[], bool] = lambda: False
        # Where another process decides when to stop, requests go there instead.
        self.relay: Callable[[str], None] | None = None
        self._wants_save = False
        self._reason: str | None = None
        self._late_signal: str | None = None  # it came in a `when_checked` that has ended
        self._exit_handlers: list[ExitHandler | None] = [None]  # the innermost last
        self._switching = threading.Lock()

    def listen(self) -> None:
        """Take over the signals. Call this before anything else, from the main thread."""
        signals = list(SIGNALS)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup still holds
            signals.remove(signal.SIGHUP)
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in signals:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch, args=(read_end, signals), daemon=True).start()
        # The entrypoint blocks them, since process 1 loses a signal that comes before its handler.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    def request(self, reason: str) -> None:
        """Ask for a stop. Inside `at_once`, this exits the process."""
        with self._switching:
            if self._reason in (None, "SIGINT"):  # others override SIGINT, which may restart
                self._reason = reason
            self._exit_if_requested()

    def check(self) -> None:
        """Raise Stopped if a stop was asked for."""
        if self._reason is not None:
            raise Stopped(self._reason)
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise Stopped(TIME_LIMIT)
        if self.segments_left == 0:
            raise Stopped(SEGMENT_LIMIT)
        if self.step >= self.last_step or self.has_mismatch():
            raise Stopped(REPLAY)

    @property
    def received(self) -> str | None:
        """The signal that has asked for a stop, even if the work of that moment went on to end."""
        return self._reason or self._late_signal

    @property
    def is_interrupted(self) -> bool:
        """Whether Ctrl+C has come within the present `when_checked`."""
        return self._reason == "SIGINT" and self._exit_handlers[-1] is None

    def check_signal(self) -> None:
        """Raise Stopped if a signal has come. Call this before more work begins."""
        if self.received:
            raise Stopped(self.received)

    def forget_signal(self) -> None:
        self._late_signal = None

    def lift_limits(self) -> None:
        """End --max-time and --max-segments, which limit training and nothing after it."""
        self.deadline = self.segments_left = None

    def take_save_request(self) -> bool:
        """Whether SIGUSR1 has asked for a save since the last call."""
        if not self._wants_save:
            return False
        self._wants_save = False
        return True

    @contextmanager
    def at_once(self, on_exit: ExitHandler) -> Iterator[None]:
        """A context in which a signal calls `on_exit` with its name and exits with status 75."""
        yield from self._handled_by(on_exit)

    @contextmanager
    def when_checked(self) -> Iterator[None]:
        """A context in which a signal takes effect only at the next `check`."""
        yield from self._handled_by(None)

    def _handled_by(self, on_exit: ExitHandler | None) -> Iterator[None]:
        with self._switching:
            self._exit_handlers.append(on_exit)
            self._exit_if_requested()
        try:
            yield
        finally:
            with self._switching:
                self._exit_handlers.pop()
                if on_exit is None:
                    self._late_signal, self._reason = self.received, None

    def _watch(self, read_end: int, signals: list[signal.Signals]) -> None:
        while True:
            number = os.read(read_end, 1)[0]
            if number == signal.SIGUSR1:
                self._wants_save = True
            elif number in signals:
                (self.relay or self.request)(signal.Signals(number).name)

    def _exit_if_requested(self) -> None:
        if self._reason is not None and self._exit_handlers[-1] is not None:
            try:
                for on_exit in filter(None, reversed(self._exit_handlers)):
                    on_exit(self._reason)
            finally:
                os._exit(self.failure.exit_status if self.failure else EXIT_STOPPED)
