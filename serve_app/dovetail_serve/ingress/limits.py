"""Limits on what a request holds, and the checks of them.

A thread keeps Python code off the event loop, but a call into C holds the GIL until it returns:
parsing, validating, pickling and collecting garbage all do. These limits keep every such call
short, and each is checked before the call that it protects. benchmarks/isolation.py measures that.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.request import Request

MAX_BODY_BYTES = 16 << 20
MAX_IMAGE_BODY_BYTES = 192 << 20
"""It holds the most that a request's images may come to, in base64, and a body's worth of text."""

MAX_DEPTH = 128
MAX_DIGITS = 400
"""Reading and writing an integer takes time in the square of its length."""
MAX_VALUES = 1 << 17
MAX_TOKEN_IDS = 1 << 20
"""Integers are cheap, so the fields that list token ids may hold this many more values."""
MAX_FLOATS = 1 << 14
"""Writing a float takes ten times as long as any other value. `logit_bias` is never written."""
MAX_STOP_CHARACTERS = 1 << 14
MAX_PROMPT_LIST_BYTES = 4 << 20
MAX_POOLED_INPUTS = 2048
MAX_ECHOED_BYTES = 4 << 20
MAX_WHOLE_ANSWER_BYTES = 256 << 20

# Each of these is summed over a request's sequences, since each sequence has a copy.
MAX_PROMPT_TOKENS = 1 << 23
MAX_LISTED_IDS = 1 << 21
MAX_PROMPT_LOGPROBS = 1 << 22
MAX_ALTERNATIVES = 1 << 23
"""An answer's events are kept until it ends, for failover, and an alternative takes 120 bytes."""

FEW_ALTERNATIVES = 20
"""OpenAI's API allows this many for each token of any answer, however long."""

_TOKEN_ID_FIELDS = ("prompt", "tokens", "token_ids", "allowed_token_ids", "expected_token_ids")
_SLICE = 1 << 18
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789E", b"000000000e")


def _too_many_values() -> RequestError:
    return RequestError(
        f"The body's JSON is over the limit of {MAX_VALUES} values, and {MAX_TOKEN_IDS} token ids."
    )


def _too_many_floats() -> RequestError:
    return RequestError(
        f"The body's JSON is over the limit of {MAX_FLOATS} numbers that are not integers."
    )


def too_deep() -> RequestError:
    return RequestError(f"The body's JSON is nested over the limit of {MAX_DEPTH} deep.")


class JsonSize(NamedTuple):
    """Counts of punctuation, which are quick to take and never exceed what parsing would find."""

    commas: int
    objects: int
    """Strings, keys, arrays and objects, which cost far more than numbers."""
    floats: int


def _measure(text: bytes) -> JsonSize:
    """Count a slice at a time, and stop once no request could hold that much."""
    commas = brackets = quotes = floats = 0
    escape = tail = b""
    for start in range(0, len(text), _SLICE):
        piece = (escape + text[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        bare = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += bare.count(b",")
        brackets += bare.count(b"[") + bare.count(b"{")
        digits = bare.translate(_DIGITS_TO_ZERO)
        floats += max(digits.count(b"0."), digits.count(b"0e"))
        if b"0" * (MAX_DIGITS + 1) in tail + digits:
            raise RequestError(f"A number in the body is over the limit of {MAX_DIGITS} digits.")
        tail = (tail + digits)[-MAX_DIGITS:]
        if commas > MAX_VALUES + MAX_TOKEN_IDS or brackets + quotes // 2 > 2 * MAX_VALUES:
            break
    return JsonSize(commas, brackets + quotes // 2, floats)


def check_unparsed(body: bytes) -> None:
    """Refuse a body that would take long to parse. `check_parsed` then counts exactly."""
    size = _measure(body)
    if size.commas > MAX_VALUES + MAX_TOKEN_IDS or size.objects > 2 * MAX_VALUES:
        raise _too_many_values()
    if size.floats > MAX_VALUES:
        raise _too_many_floats()


def _values_within(fields: Iterable[Any]) -> list[Any]:
    values: list[Any] = []
    level = fields
    depth = 1
    while groups := [value for value in level if type(value) is list or type(value) is dict]:
        if (depth := depth + 1) > MAX_DEPTH:
            raise too_deep()
        level = [m for group in groups for m in (group.values() if type(group) is dict else group)]
        values += level
    return values


def check_parsed(fields: dict[str, Any]) -> None:
    rest = dict(fields)
    objects = [rest]
    if type(nested := rest.get("sampling_params")) is dict:
        rest["sampling_params"] = dict(nested)
        objects.append(rest["sampling_params"])
    ids = _values_within([each.pop(name, None) for each in objects for name in _TOKEN_ID_FIELDS])
    if (inputs := rest.get("input")) and type(inputs) is list and type(inputs[0]) in (int, list):
        ids += _values_within([rest.pop("input")])  # In Responses, this field lists objects.
    biases = _values_within([each.pop("logit_bias", None) for each in objects])
    others = _values_within(rest.values())
    if len(fields) + len(biases) + len(others) + max(len(ids) - MAX_TOKEN_IDS, 0) > MAX_VALUES:
        raise _too_many_values()
    if sum(type(value) is float for value in others) > MAX_FLOATS:
        raise _too_many_floats()


def check_arguments(texts: Iterable[str]) -> None:
    """Past calls hold JSON inside strings, which is parsed too."""
    commas = objects = floats = 0
    for text in texts:
        size = _measure(text.encode())
        commas += size.commas
        objects += size.objects
        floats += size.floats
        if floats > MAX_FLOATS:
            raise _too_many_floats()
        if commas > MAX_VALUES or objects > 2 * MAX_VALUES:
            message = f"The arguments of past calls are over the limit of {MAX_VALUES} JSON values."
            raise RequestError(message, "messages")


def check_sequences(requests: Sequence[Request]) -> None:
    params = requests[0].params
    tokens = sum(len(request.prompt) for request in requests)
    lists = ("logit_bias", "allowed_token_ids", "stop_token_ids")
    listed = {name: len(getattr(params, name) or ()) * len(requests) for name in lists}
    scored = 0 if params.prompt_logprobs is None else tokens * (params.prompt_logprobs + 1)
    for param, what, count, limit in [
        ("prompt", "tokens", tokens, MAX_PROMPT_TOKENS),
        *((name, "token ids", count, MAX_LISTED_IDS) for name, count in listed.items()),
        ("prompt_logprobs", "figures for the prompts", scored, MAX_PROMPT_LOGPROBS),
    ]:
        if count > limit:
            problem = f"comes to {count} {what} over all {len(requests)} sequences"
            raise RequestError.for_field(param, f"{problem}, and the limit is {limit}.")


def check_alternatives(requests: Sequence[Request], max_model_len: int) -> None:
    """Refuse a request whose answer could hold too many top logprobs."""
    params = requests[0].params
    if params.logprobs is None or params.logprobs <= FEW_ALTERNATIVES:
        return
    longest = max_model_len if params.max_tokens is None else params.max_tokens
    tokens = sum(min(longest, max_model_len - len(request.prompt)) for request in requests)
    if tokens * params.logprobs > MAX_ALTERNATIVES:
        problem = (
            f"allows {tokens} tokens over all {len(requests)} sequences, each with "
            f"{params.logprobs} top logprobs, and the limit is {MAX_ALTERNATIVES} of those."
        )
        raise RequestError.for_field("max_tokens", problem)


def check_whole_answer(size: int) -> None:
    """`size` is that of its JSON so far."""
    if size > MAX_WHOLE_ANSWER_BYTES:
        limit = f"{MAX_WHOLE_ANSWER_BYTES >> 20} MiB"
        raise RequestError.for_field("stream", f"must be true for an answer over {limit}.")
