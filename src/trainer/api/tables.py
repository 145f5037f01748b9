"""Data in memory as JSON Lines: a list of dicts, a DataFrame, a Dataset, or splits of those."""

import json
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, TypeGuard

from trainer.api.files import keeping
from trainer.data.readers.split_names import SPLITS
from trainer.errors import InputError
from trainer.settings.sources import SOURCE_KEYS


def is_table(value: object) -> bool:
    """Whether this is data itself, and not a path or a source with settings of its own."""
    if isinstance(value, list | tuple):
        return not value or (isinstance(value[0], Mapping) and not _is_source(value[0]))
    if isinstance(value, Mapping):
        return not _is_source(value)
    return isinstance(value, Iterable | Sized) and not isinstance(value, str | bytes)


def table_path(name: str, table: Any) -> Path:
    """Write the table of the keyword `name`. Splits become a folder with a file for each."""
    has_splits = isinstance(table, Mapping)
    if has_splits and not (table and table.keys() <= SPLITS.keys()):
        raise InputError(
            f"{name} is a dict of {', '.join(map(str, table)) or 'nothing'}, which are no splits.",
            "Give a list with a dict for each row, or train, validation and test as its keys.",
        )
    with keeping() as written:
        for own, rows in table.items() if has_splits else [(name, table)]:
            with (written.folder / f"{own}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(_line(own, *row) for row in enumerate(_rows(own, rows), start=1))
    return written.folder if has_splits else written.folder / f"{name}.jsonl"


def _is_source(value: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(value, Mapping) and "path" in value and value.keys() <= SOURCE_KEYS


def _rows(name: str, table: Any) -> Any:
    if not isinstance(table, Sized):
        raise InputError(f"{name} has no length, and may never end.", "Make it a list.")
    if not len(table):
        raise InputError(f"{name} has no rows.")
    rows: Any = table
    if hasattr(rows, "with_format"):  # datasets
        return rows.with_format(None)
    if hasattr(rows, "iter_rows"):  # polars
        return rows.iter_rows(named=True)
    if hasattr(rows, "notna") and hasattr(rows, "columns"):  # pandas
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    return rows.to_pylist() if hasattr(rows, "to_pylist") else rows


def _line(name: str, number: int, row: object) -> str:
    def plain(value: Any) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        for method in ("tolist", "isoformat"):
            if hasattr(value, method):
                return getattr(value, method)()
        raise TypeError(f"a {type(value).__name__} is no text, number, list or dict")

    if not isinstance(row, Mapping):
        raise InputError(
            f"{name}, row {number:,}, is a {type(row).__name__} and not a dict.",
            'For plain text, give rows such as {"text": ...}.',
        )
    try:
        return json.dumps(row, default=plain) + "\n"
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}, row {number:,}: {error}.", "Leave that column out.") from None
