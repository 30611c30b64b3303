"""The requests of a file in OpenAI's batch format."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dovetail_serve.cli.batching.lines import DiskIndex, Json, parse_object, read_lines

ID_PREFIX = "batch_req_"
INVALID_LINE = "invalid_line"
"""The code of the error for a line that is never sent."""
NO_SEED = (None, -1, "-1")

_SEED_DIGITS = 13  # These hex digits make 52 bits, which JavaScript can hold.


@dataclass(frozen=True)
class BatchRequest:
    """One line of the input. If it has a `problem`, it cannot be run."""

    line: int
    custom_id: str | None = None
    path: str = ""
    body: Json = field(default_factory=dict)
    problem: str | None = None
    size: int = 0
    """The length of its line."""

    @functools.cached_property
    def id(self) -> str:
        """A hash of the request, by which a result shows what it answers."""
        content = [self.custom_id, self.path, self.body, self.problem and self.line]
        digest = hashlib.sha256(json.dumps(content).encode())
        return ID_PREFIX + digest.hexdigest()[:32]

    @property
    def model(self) -> Any:
        """The model that it names, or None if it leaves that to the server."""
        return self.body.get("model") or None

    @property
    def is_seeded(self) -> bool:
        return self.body.get("seed") not in NO_SEED

    @property
    def seed(self) -> Any:
        """The body's own seed, or else one from its content, so that every run gives the same."""
        return self.body["seed"] if self.is_seeded else int(self.id[-_SEED_DIGITS:], 16)


def _request(number: int, text: str, lines_of_ids: DiskIndex) -> BatchRequest:
    try:
        fields = parse_object(text)
    except ValueError as error:
        return BatchRequest(number, problem=str(error))
    name = fields.get("custom_id")
    if not (isinstance(name, str) and name):
        return BatchRequest(number, problem="custom_id must be a string that is not empty.")
    if earlier := lines_of_ids.get(name):
        return BatchRequest(number, problem=f"Line {earlier} has the same custom_id, {name!r:.80}.")
    lines_of_ids.put(name, str(number))
    if fields.get("method") not in (None, "POST", "post"):
        return BatchRequest(number, name, problem="method must be POST.")
    path = fields.get("url")
    if not isinstance(path, str):
        return BatchRequest(number, name, problem="url must be a path, such as /v1/completions.")
    body = fields.get("body")
    if not isinstance(body, dict):
        return BatchRequest(number, name, problem="body must be a JSON object.")
    return BatchRequest(number, name, path, body, size=len(text))


def read_requests(path: Path) -> Iterator[BatchRequest]:
    lines_of_ids = DiskIndex()
    return (_request(number, text, lines_of_ids) for number, text in read_lines(path))
