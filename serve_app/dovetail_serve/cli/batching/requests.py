"""The requests of a file in OpenAI's batch format, and what is sent for each."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.request import consecutive_seeds
from dovetail_serve.cli.batching.lines import DiskIndex, Json, parse_object, read_lines
from dovetail_serve.ingress.calls import ENGINE_CALLS
from dovetail_serve.ingress.openai.completions import CompletionGeneration, listed_prompts
from dovetail_serve.ingress.openai.request import ChoicesBody

ID_PREFIX = "batch_req_"
_SEED_DIGITS = 13  # These hex digits make 52 bits, which JavaScript can hold.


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
    def model(self) -> Any:
        """The model that it names, or None if it leaves that to the server."""
        return self.body.get("model") or None

    @property
    def generates(self) -> bool:
        return ENGINE_CALLS[self.path].task == "generate"

    @property
    def has_token_ids(self) -> bool:
        """Whether its route can give the ids of an answer's tokens, and take them as a draft."""
        return issubclass(ENGINE_CALLS[self.path].wire_types().body, ChoicesBody)

    @property
    def first_seed(self) -> Any:
        """The body's own seed, or else one from its content, so that every run gives the same."""
        if not self.generates:
            return None
        return self.body["seed"] if self._is_seeded else int(self.id[-_SEED_DIGITS:], 16)

    @property
    def seed(self) -> Any:
        """The seed that is sent. Unseeded prompts of a list each get their own."""
        if self._is_seeded or self._prompt_count == 1:
            return self.first_seed
        return consecutive_seeds(self.first_seed, self._prompt_count)

    def to_send(self, seed: Any) -> Json:
        if not self.generates:
            return self.body
        body = self.body | {"stream": False, "seed": seed}
        return body | {"return_token_ids": True} if self.has_token_ids else body

    @property
    def _is_seeded(self) -> bool:
        return self.body.get("seed") not in (None, -1, "-1")

    @property
    def _prompt_count(self) -> int:
        if ENGINE_CALLS[self.path] is not CompletionGeneration:
            return 1
        try:
            return len(listed_prompts(self.body.get("prompt"), "prompt"))
        except RequestError:  # The route will say so.
            return 1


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
    if not (isinstance(path, str) and path in ENGINE_CALLS):
        return BatchRequest(number, name, problem=f"url must be one of {', '.join(ENGINE_CALLS)}.")
    body = fields.get("body")
    if not isinstance(body, dict):
        return BatchRequest(number, name, problem="body must be a JSON object.")
    return BatchRequest(number, name, path, body)


def read_requests(path: Path) -> Iterator[BatchRequest]:
    lines_of_ids = DiskIndex()
    return (_request(number, text, lines_of_ids) for number, text in read_lines(path))
