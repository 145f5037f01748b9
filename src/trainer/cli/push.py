"""`trainer push`. It takes only flags, so that no variable or config file can publish a model."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from trainer.cli.completion import paths
from trainer.cli.display import write_result
from trainer.cli.options import path_argument, with_example
from trainer.cli.output import Output
from trainer.host.libraries import set_up_libraries
from trainer.host.signals import StopRequest
from trainer.units import format_bytes

_HELP = """Upload a result and its card to the Hugging Face Hub.

RUN is a finished run, its best/ or a model folder. A new repository is private. The token comes \
from HF_TOKEN or `hf auth login`."""


def push_command(stop: StopRequest, output: Output) -> click.Command:
    def run_push(as_json: bool, **given: Any) -> None:
        output.use()
        set_up_libraries(None)
        from trainer.storage import volumes

        with volumes.cache_folder():
            from trainer.tools.push.contents import PushRequest
            from trainer.tools.push.push import push

            facts = push(PushRequest(**given), stop, output.display)
        write_result(json.dumps(facts) if as_json else "\n".join(_in_words(facts)))

    def switch(flag: str, name: str, help: str) -> click.Option:
        return click.Option([flag, name], is_flag=True, help=help)

    params = [
        path_argument("run"),
        click.Argument(["repository"], metavar="OWNER/NAME"),
        switch("--public", "is_public", "Create a public repository, or push to one."),
        click.Option(
            ["--gguf", "ggufs"],
            multiple=True,
            metavar="FILE",
            shell_complete=paths,
            help="Also push this GGUF file; the flag repeats.",
        ),
        click.Option(
            ["--base-model"],
            metavar="OWNER/NAME",
            help="The name on the hub of a base model that was a folder in training.",
        ),
        switch("--with-records", "with_records", "Also push run.json and metrics.jsonl."),
        switch("--dry-run", "is_dry_run", "List what would be pushed and deleted; write nothing."),
        switch("--json", "as_json", "Print one JSON object."),
    ]
    described = with_example(_HELP, "trainer push runs/chats ada/chats-lora --dry-run")
    return click.Command("push", callback=run_push, params=params, help=described)


def _in_words(facts: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{size:>14,}  {name}" for name, size in facts["files"].items())
    yield from (f"{'delete':>14}  {name}" for name in facts["deleted"])
    yield "{} {} to {}, which is {}.".format(
        "Would push" if facts["dry_run"] else "Pushed",
        format_bytes(facts["bytes"]),
        facts["url"] or facts["repository"],
        "private" if facts["private"] else "public",
    )
