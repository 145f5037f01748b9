"""Showing a command's log in the caller's process: as lines, or in a notebook as a progress bar."""

import html
import sys
from typing import Any

from trainer.api.command import Event
from trainer.cli.display import step_in_words
from trainer.cli.escaping import escaped
from trainer.units import format_duration


class Progress:
    def __init__(self, *, quiet: bool) -> None:
        """If it is `quiet`, it shows only warnings, and what the caller's own functions print."""
        self._quiet = quiet
        self._steps = 0
        self._bar: Any = None

    def show(self, event: Event) -> None:
        kind = event["event"]
        if kind in ("warning", "printed"):
            level = "warning: " if kind == "warning" else ""
            print(level + escaped(event["message"]), file=sys.stderr, flush=True)
        elif self._quiet:
            return
        elif kind in ("start", "finish", "stop"):
            self._steps = event.get("settings", {}).get("max_steps") or self._steps
            print(escaped(event["text"]), flush=True)
        elif kind == "step":
            self._show_step(event)
        elif text := event.get("message") or event.get("text"):
            print(escaped(text), flush=True)

    def _show_step(self, step: Event) -> None:
        parts = step_in_words(step, self._steps)
        if step["eta_seconds"] is not None and step["step"] < self._steps:
            parts.append(f"ETA {format_duration(step['eta_seconds'])}")
        line = escaped("  ".join(parts))
        is_evaluation = any(key.startswith("val_") and own is not None for key, own in step.items())
        if not _is_in_notebook() or is_evaluation:
            print(line, flush=True)
        if _is_in_notebook():
            from IPython.display import display

            bar = f'<progress value="{step["step"]}" max="{self._steps}"></progress>'
            content = {"text/html": f"{bar} <code>{html.escape(line)}</code>", "text/plain": line}
            if self._bar is None:
                self._bar = display(content, raw=True, display_id=True)
            else:
                self._bar.update(content, raw=True)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")
