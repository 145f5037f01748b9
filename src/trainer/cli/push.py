"""`trainer push`."""

import click

from trainer.cli.output import Output
from trainer.host.signals import StopRequest


def push_command(stop: StopRequest, output: Output) -> click.Command:
    return click.Command("push")
