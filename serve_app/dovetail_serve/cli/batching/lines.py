"""Reads the requests of a file in OpenAI's batch format, a line at a time."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ID_PREFIX = "batch_req_"
GENERATING = ("/v1/chat/completions", "/v1/completions")
_PATHS = (*GENERATING, "/v1/embeddings", "/v1/rerank")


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


@dataclass(frozen=True)
class BatchRequest:
    """One line of the input. If it has a `problem`, it cannot be run."""

    line: int
    custom_id: str | None = None
    path: str = ""
    body: Json = field(default_factory=dict)
    problem: str | None = None

    @property
    def id(self) -> str:
        """A hash of the request, by which a result shows what it answers."""
        content = [self.custom_id, self.path, self.body, self.problem and self.line]
        digest = hashlib.sha256(json.dumps(content).encode())
        return ID_PREFIX + digest.hexdigest()[:32]

    @property
    def own_seed(self) -> Any:
        return None if self.body.get("seed") == -1 else self.body.get("seed")

    @property
    def seed(self) -> Any:
        """A request without one gets a seed from its content, so that every run gives the same."""
        if self.path not in GENERATING:
            return None
        return int(self.id[-13:], 16) if self.own_seed is None else self.own_seed

    def to_send(self, seed: Any) -> Json:
        more = {"stream": False, "seed": seed, "return_token_ids": True}
        return self.body | more if self.path in GENERATING else self.body


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number. Bad bytes spoil only their own line."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from ((number, text) for number, text in enumerate(file, 1) if text.strip())
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {error.strerror}.") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def parse_object(text: str) -> Json:
    """Raises a `ValueError` whose message names the cause."""
    try:
        fields = json.loads(text.encode(), parse_constant=_refuse_constant)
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


def _request(number: int, text: str, lines_of_ids: DiskIndex) -> BatchRequest:
    try:
        fields = parse_object(text)
    except ValueError as error:
        return BatchRequest(number, problem=str(error))
    name, path, body = fields.get("custom_id"), fields.get("url"), fields.get("body")
    if not (isinstance(name, str) and name):
        return BatchRequest(number, problem="custom_id must be a string that is not empty.")
    if earlier := lines_of_ids.get(name):
        return BatchRequest(number, problem=f"Line {earlier} has the same custom_id, {name!r:.80}.")
    lines_of_ids.put(name, str(number))
    if fields.get("method") not in (None, "POST", "post"):
        return BatchRequest(number, name, problem="method must be POST.")
    if path not in _PATHS:
        return BatchRequest(number, name, problem=f"url must be one of {', '.join(_PATHS)}.")
    if not isinstance(body, dict):
        return BatchRequest(number, name, problem="body must be a JSON object.")
    return BatchRequest(number, name, path, body)


def read_requests(path: Path) -> Iterator[BatchRequest]:
    if path.exists() and not path.is_file():
        raise BatchError(f"{path} must be a plain file, since it is read more than once.")
    lines_of_ids = DiskIndex()
    return (_request(number, text, lines_of_ids) for number, text in read_lines(path))
