"""Reads JSONL files a line at a time, in memory that does not grow with them."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class BatchError(Exception):
    """The command cannot go on. Results that have been written stay."""


class DiskIndex:
    """A table of texts that spills to a temporary file, so that memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT)")

    def get(self, key: str) -> str | None:
        rows = self._db.execute("SELECT value FROM entries WHERE key = ?", [json.dumps(key)])
        return next(rows, [None])[0]

    def put(self, key: str, value: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", [json.dumps(key), value])


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number. Bad bytes spoil only their own line."""
    try:
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} must be a plain file, since it is read more than once.")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from ((number, text) for number, text in enumerate(file, 1) if text.strip())
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {error.strerror}.") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields


def parse_object(text: str, unique_keys: bool = False) -> Json:
    """Raises a `ValueError` whose message names the cause."""
    hook = _refuse_repeated_keys if unique_keys else None
    try:
        fields = json.loads(text.encode(), parse_constant=_refuse_constant, object_pairs_hook=hook)
    except UnicodeError:
        raise ValueError("It is not UTF-8 text.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, at column {error.colno}"
        raise ValueError(f"It is not one whole JSON object in UTF-8: {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"It is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ValueError("It is not a JSON object.")
    return fields


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
