"""Counts, sizes, times and names as people read them."""

import math


def format_bytes(count: float) -> str:
    if count < 2**20:
        return f"{count / 2**10:.0f} KiB"
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def format_limit(count: float) -> str:
    """Format a size in bytes as --memory-limit takes it, rounded up."""
    mebibytes = math.ceil(count / 2**20 / 10) * 10
    return f"{mebibytes}MiB" if mebibytes < 4096 else f"{math.ceil(count / 2**30 * 10) / 10:g}GiB"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 86400:,.1f} days"


def format_rate(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 10 else 1}f} tokens/s"


def counted(count: int, noun: str) -> str:
    """A count with its noun in the singular or plural, such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Text for one cell or line: line breaks, tabs and invisible characters are escaped too."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
