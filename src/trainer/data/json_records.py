"""Stream the values of a JSON-lines file or of one JSON array, each with its line."""

import json
import re
from collections.abc import Iterator

from trainer.settings.errors import InputError

MAX_RECORD_CHARS = 32 << 20
_ELEMENT_START = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder()


class _Buffer:
    """The unread text, refilled from the blocks on demand."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self.text = ""
        self.position = 0
        self.line = 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def refill(self) -> bool:
        """At least double what is unread, so that a long record is not parsed over and over."""
        parts = [self.text[self.position :]]
        added = 0
        while added <= len(parts[0]) and (block := next(self._blocks, "")):
            parts.append(block)
            added += len(block)
        self.text, self.position = "".join(parts), 0
        return added > 0

    def skip_to(self, start: re.Pattern[str]) -> str:
        """Move to the next match and return it, or nothing at the end of the file."""
        while not (match := start.search(self.text, self.position)):
            self.move_to(len(self.text))
            if not self.refill():
                return ""
        self.move_to(match.start())
        return match[0]


def read_json_values(name: str, blocks: Iterator[str]) -> Iterator[tuple[int, object]]:
    buffer = _Buffer(blocks)
    in_array = False
    while character := buffer.skip_to(_ELEMENT_START):
        if character == ("]" if in_array else "["):
            in_array = not in_array
            buffer.move_to(buffer.position + 1)
        else:
            yield buffer.line, _next_value(name, buffer)
    if in_array:
        raise InputError(
            f"{name}, line {buffer.line}: the file ends inside its JSON array.",
            "It may have been cut short: copy or export it again.",
        )


def _next_value(name: str, buffer: _Buffer) -> object:
    where = f"{name}, line {buffer.line}"
    while True:
        try:
            value, end = _DECODER.raw_decode(buffer.text, buffer.position)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so a fault on a whole line is not for want of more text.
            may_be_cut = "\n" not in buffer.text[error.pos :]
            end, problem = len(buffer.text), error.msg.removesuffix(" at").lower()
            line = buffer.line + buffer.text.count("\n", buffer.position, error.pos)
            if may_be_cut and end - buffer.position > MAX_RECORD_CHARS:
                break
            if may_be_cut and buffer.refill():
                continue
            seen_at = f" on line {line}" if line != buffer.line else ""
            raise InputError(f"{where}: not valid JSON: {problem}{seen_at}.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{where}: nested too deeply, or a number is too long.") from None
        if end - buffer.position > MAX_RECORD_CHARS:
            break
        buffer.move_to(end)
        return value
    raise InputError(
        f"{where}: a record is over the limit of {MAX_RECORD_CHARS >> 20} Mi characters.",
        "Split it, or save long text as a .txt file, which has no limit.",
    )
