"""Checks recorded answers. Each is asked for again with its own tokens as the draft."""

import dataclasses
import itertools
import json
from collections import Counter
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from dovetail_serve.cli.batching.clients import BatchClient, for_each
from dovetail_serve.cli.batching.lines import (
    GENERATING,
    BatchError,
    BatchRequest,
    DiskIndex,
    Json,
    parse_object,
    read_lines,
    read_requests,
)
from dovetail_serve.ingress.errors import ApiError


def _first_difference(recorded: list[Any], true: list[Any]) -> tuple[int, Any, Any] | None:
    pairs = enumerate(itertools.zip_longest(recorded, true, fillvalue="nothing"))
    return next(((place, a, b) for place, (a, b) in pairs if a != b), None)


def _texts(choice: Json) -> dict[str, str]:
    """The strings that a choice, or one delta of it, holds."""
    message = choice.get("message") or choice.get("delta") or choice
    texts = {name: message.get(name) or "" for name in ("reasoning", "content", "text")}
    for number, call in enumerate(message.get("tool_calls") or ()):
        for name, text in call["function"].items():
            texts[f"tool_calls[{call.get('index', number)}].{name}"] = text
    return {name: text for name, text in texts.items() if text}


def _comparable(choice: Json) -> Json:
    """A call's id comes from its request's, which is new each time."""
    message = choice.get("message") or {}
    calls = [call | {"id": ""} for call in message.get("tool_calls") or ()]
    return choice | {"message": message | {"tool_calls": calls}}


async def _changed_word(client: BatchClient, path: str, body: Json, recorded: Json) -> str:
    """Stream the answer, to see which token's text is not the recorded one."""
    left, tokens, found = _texts(recorded), 0, None
    async for event in client.stream(path, body | {"stream": True}):
        for delta in (c for c in event.get("choices", ()) if c["index"] == recorded["index"]):
            for name, text in _texts(delta).items():
                written, left[name] = (
                    left.get(name, "")[: len(text)],
                    left.get(name, "")[len(text) :],
                )
                if written != text and not found:
                    found = (
                        f"token {tokens} reads {text!r}, but the recorded {name} has {written!r}"
                    )
            tokens += len(delta.get("token_ids") or ())
    return found or f"the recorded text goes on after its last token, {tokens - 1}"


async def _choice_difference(
    client: BatchClient, path: str, body: Json, recorded: Json, true: Json
) -> str | None:
    for name, noun in [("prompt_token_ids", "prompt token"), ("token_ids", "token")]:
        if found := _first_difference(recorded.get(name, []), true.get(name, [])):
            return f"{noun} {found[0]} is recorded as {found[1]}, but the model gives {found[2]}"
    if _texts(recorded) != _texts(true):
        return await _changed_word(client, path, body, recorded)
    ours, theirs = _comparable(true), _comparable(recorded)
    changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return f"its tokens are right, but its {changed[0]} is not" if changed else None


async def _difference(client: BatchClient, request: BatchRequest, result: Json) -> str | None:
    recorded, seed = result["response"]["body"], result.get("seed")
    body = request.to_send(seed)
    if request.path in GENERATING:
        if seed is None or request.own_seed not in (None, seed):
            return f"its seed is recorded as {seed}, but the request has {request.own_seed}"
        body["expected_token_ids"] = [choice["token_ids"] for choice in recorded["choices"]]
    true = await client.call(request.path, body)
    prints = result.get("system_fingerprint"), true.get("system_fingerprint")
    note = "" if prints[0] == prints[1] else " (it was made by {}, and this is {})".format(*prints)
    for name in ("data", "results"):
        if found := _first_difference(recorded.get(name, []), true.get(name, [])):
            return f"{name}[{found[0]}] is not what the model gives{note}"
    for choice, own in zip(recorded.get("choices", ()), true.get("choices", ()), strict=True):
        if cause := await _choice_difference(client, request.path, body, choice, own):
            return f"in choice {own['index']}, {cause}{note}"
    return None


class _Verifier:
    def __init__(self, source: Path, client: BatchClient, requests: DiskIndex) -> None:
        self._source, self._client, self._requests = source, client, requests
        self.counts = Counter[str]()

    async def check(self, line: tuple[int, str]) -> None:
        name = ""
        try:
            result = parse_object(line[1])
            if result.get("error"):
                self.counts["errors"] += 1
                return
            name = f" ({result.get('custom_id')!r:.80})"
            cause = await self._judge(result)
        except ApiError as error:
            cause = f"it cannot be checked. {error}"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it is not a result of dovetail batch ({type(error).__name__}: {error})"
        self.counts["wrong" if cause else "right"] += 1
        if cause:
            print(f"Line {line[0]}{name}: {cause.removesuffix('.')}.", flush=True)

    async def _judge(self, result: Json) -> str | None:
        if stored := self._requests.get(result["custom_id"]):
            return await _difference(self._client, BatchRequest(**json.loads(stored)), result)
        return f"{self._source} has no such request"


async def verify_batch(
    source: Path,
    target: Path,
    connection: AbstractAsyncContextManager[BatchClient],
    concurrency: int,
) -> bool:
    """Print each difference, and return whether there is none."""
    requests, count = DiskIndex(), 0
    for count, request in enumerate(read_requests(source), 1):  # noqa: B007
        if request.custom_id and not request.problem:
            requests.put(request.custom_id, json.dumps(dataclasses.asdict(request)))
    total = sum(1 for _ in read_lines(target))
    async with connection as client:
        verifier = _Verifier(source, client, requests)
        await for_each(read_lines(target), verifier.check, concurrency or client.concurrency, total)
    right, wrong, errors = (verifier.counts[name] for name in ("right", "wrong", "errors"))
    if not right + wrong:
        raise BatchError(f"{target} holds no answer to check.")
    print(f"{right} of {right + wrong} answers are what this model gives.")
    if errors or total < count:
        print(f"{errors} results are errors, and {max(count - total, 0)} requests have no result.")
    return not wrong
