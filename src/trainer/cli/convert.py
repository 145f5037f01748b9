"""`trainer convert`."""

import click


def convert_command() -> click.Command:
    return click.Command("convert")
