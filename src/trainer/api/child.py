"""The child process of a call: the command line, with its arguments in a file.

It stops, and saves, if its caller dies. Its `sample` can take many prompts.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.__main__ import main
from trainer.host.signals import StopRequest

if TYPE_CHECKING:
    import click

    from trainer.cli.output import Output

_SECONDS_BETWEEN_LOOKS = 0.2


def _generate_command(prompts: list[Any], stop: StopRequest, output: "Output") -> "click.Command":
    from trainer.cli.commands import Commands
    from trainer.cli.display import write_data
    from trainer.cli.options import SettingsCommand, path_argument
    from trainer.settings.tools import SampleSettings

    def generate(run: str, flags: Mapping[str, str]) -> None:
        settings = Commands(stop, output).resolve("sample", SampleSettings, flags).settings
        from trainer.tools.sample import sample

        results = sample(run, settings, prompts, output.display)
        write_data(json.dumps({"completions": [result["completion"] for result in results]}))

    return SettingsCommand("sample", SampleSettings, generate, [path_argument("run")])


def _adjust(
    prompts: list[Any] | None, group: "click.Group", stop: StopRequest, output: "Output"
) -> None:
    output.use("json")  # also for the commands that have no --log-format
    if prompts:
        group.add_command(_generate_command(prompts, stop, output))


def _stop_without(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_bytes())
    threading.Thread(target=_stop_without, args=[request["caller"]], daemon=True).start()
    main(request["arguments"], partial(_adjust, request["prompts"]))
