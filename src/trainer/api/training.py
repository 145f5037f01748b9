"""`train` and `plan`."""

from collections.abc import Callable
from typing import Any

from trainer.api.arguments import Arguments
from trainer.api.command import Event, run_command
from trainer.api.progress import Progress
from trainer.api.run import Run
from trainer.errors import TrainerError
from trainer.pipelines.registry import require_pipeline


def train(
    pipeline: str,
    /,
    *,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train as `trainer PIPELINE` does, in a child process. The same call again resumes.

    Args:
        pipeline: "gpt", "continual", "sft", "instruct", "lora", "dpo" or "grpo".
        on_step: Called with each logged step. If it returns True, the run saves and stops.
        quiet: Show only warnings.
        settings: The pipeline's flags, such as `learning_rate=1e-4`. `data` and `val_data` may
            also be a list of dicts, a DataFrame or a Dataset, and `metric` and `reward` functions.

    Returns:
        The run, which has finished or was stopped: see `Run.status`.

    Raises:
        InputError: For bad settings or data.
        TrainerError: For any other failure.
        KeyboardInterrupt: After an interrupt, once the run has saved.
    """
    progress, is_stopping = Progress(quiet=quiet), False

    def on_event(event: Event) -> bool:
        nonlocal is_stopping
        progress.show(event)
        if on_step and event["event"] == "step" and not is_stopping:
            answer = on_step({key: own for key, own in event.items() if key != "event"})
            is_stopping = type(answer).__name__ == "bool" and bool(answer)  # numpy's too
            return is_stopping
        return False

    arguments = _arguments(pipeline, ["--log-format=json"], settings)
    ending = run_command(arguments, on_event, may_stop=True).ending
    if "out" not in ending:
        raise TrainerError(f"The run was stopped before it began. {ending.get('message', '')}")
    return Run(ending["out"])


def plan(pipeline: str, /, **settings: Any) -> dict[str, Any]:
    """Check settings and data, and estimate time and memory, as `--dry-run --json` does.

    Returns the keys of that command's `plan`, and the final `settings`. It trains nothing.
    """
    arguments = _arguments(pipeline, ["--dry-run", "--json"], settings)
    result = run_command(arguments, Progress(quiet=True).show).result
    return {**result["plan"], "settings": result["settings"]}


def _arguments(pipeline: str, flags: list[str], settings: dict[str, Any]) -> Arguments:
    return Arguments([pipeline, *flags], require_pipeline(pipeline).settings, settings)
