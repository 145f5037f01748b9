"""The `trainer` command."""

import gc
import signal
import sys
from typing import TYPE_CHECKING

from trainer.distributed.group import exit_as_rank, is_under_torchrun
from trainer.host.signals import SIGNALS, StopRequest

if TYPE_CHECKING:
    from trainer.cli.app import Adjust


def main(arguments: list[str] | None = None, adjust: "Adjust" = lambda *_: None) -> None:
    stop = StopRequest()
    stop.listen()
    # Importing torch and transformers makes millions of long-lived objects. At Python's default
    # threshold the garbage collector scans them again and again, which costs a second in all.
    gc.set_threshold(200_000, 50)

    from trainer.cli.app import run
    from trainer.cli.escaping import escape_what_python_prints

    escape_what_python_prints()
    status = run(sys.argv[1:] if arguments is None else arguments, stop, adjust)
    # The outcome is settled: a late signal must not change it, nor a last collection delay it.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if is_under_torchrun():
        exit_as_rank(status)
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    main()
