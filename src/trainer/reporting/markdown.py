"""Any text as Markdown code, whatever backticks it holds."""

import re


def code(text: str) -> str:
    ticks, line = _ticks(text, 1), " ".join(text.split())
    return f"{ticks}{line}{ticks}" if len(ticks) == 1 else f"{ticks} {line} {ticks}"


def fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _ticks(text: str, least: int) -> str:
    """A fence for the text: more backticks than it has in a row."""
    return "`" * max([least, *(len(row) + 1 for row in re.findall("`+", text))])
