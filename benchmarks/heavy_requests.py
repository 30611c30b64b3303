"""The heaviest requests that we can think of, within the limits and past them."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dovetail_serve.ingress.limits import MAX_FLOATS, MAX_TOKEN_IDS, MAX_VALUES

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
WINDOW = 8192
_VOCABULARY = 49152
_MANY = MAX_VALUES - 100
_MOST_BYTES = (16 << 20) - 1000
_ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
_SCORED = {"echo": True, "logprobs": 20, "max_tokens": 0}


@dataclass(frozen=True)
class HeavyRequest:
    path: str
    body: bytes
    patience_s: float = 4
    """After this long, the client leaves."""
    headers: dict[str, str] = field(default_factory=dict)


def _post(path: str, patience_s: float = 4, **fields: Any) -> HeavyRequest:
    return HeavyRequest(path, json.dumps(fields, separators=(",", ":")).encode(), patience_s)


def _text(patience_s: float = 4, **fields: Any) -> HeavyRequest:
    return _post(TEXT, patience_s, **{"prompt": "Once", "max_tokens": 1} | fields)


def _chat(patience_s: float = 4, **fields: Any) -> HeavyRequest:
    return _post(CHAT, patience_s, **{"messages": [_said("Hi")], "max_tokens": 1} | fields)


def _grammar(**form: Any) -> HeavyRequest:
    return _text(12, structured_outputs=form, max_tokens=20)


def _said(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _ids(count: int, first: int = 0) -> list[int]:
    return [1000 + (first + 7919 * place) % 9000 for place in range(count)]


def _raw_list(member: bytes, count: int) -> HeavyRequest:
    return HeavyRequest(TEXT, b'{"prompt":[' + (member + b",") * count + member + b"]}")


def _gzipped(body: bytes) -> HeavyRequest:
    return HeavyRequest(TEXT, gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})


def _repeated(value: Any) -> HeavyRequest:
    """Three events of this stream repeat the value."""
    return _post(RESPONSES, input="Hi", max_output_tokens=1, stream=True, metadata={"x": value})


def _past_call(arguments: str) -> HeavyRequest:
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return _chat(messages=[_said("Hi"), {"role": "assistant", "tool_calls": [call]}, _said("Hi")])


def _chained_references(links: int) -> dict[str, Any]:
    steps = {f"n{n}": {"properties": {"a": {"$ref": f"#/$defs/n{n + 1}"}}} for n in range(links)}
    return {"$ref": "#/$defs/n0", "$defs": steps | {f"n{links}": {"type": "null"}}}


REQUESTS: dict[str, Callable[[], HeavyRequest]] = {
    "nothing_heavy": _text,
    # Past a limit
    "too_many_lists": lambda: _raw_list(b"[]", 5_500_000),
    "too_many_numbers": lambda: _raw_list(b"1", 8_000_000),
    "too_many_floats": lambda: _text(other=[0.1234] * MAX_TOKEN_IDS),
    "too_many_keys": lambda: _text(logit_bias={f"x{n}": 1 for n in range(1_000_000)}),
    "too_many_messages": lambda: _chat(messages=[_said("a")] * 500_000),
    "too_many_arguments": lambda: _past_call("[" + "[]," * 5_000_000 + "[]]"),
    "too_many_biases": lambda: _text(n=1024, logit_bias=dict.fromkeys(range(_VOCABULARY), 1)),
    "too_long_numbers": lambda: _raw_list(b"9" * 4000, 4000),
    "too_long_stops": lambda: _text(stop=["a" * 250_000] * 64),
    "too_deep": lambda: HeavyRequest(TEXT, b"[" * _MOST_BYTES),
    "too_large": lambda: _text(prompt="a" * (64 << 20)),
    "gzip_bomb": lambda: _gzipped(b" " * (512 << 20)),
    "huge_prompt": lambda: _text(prompt="a " * (_MOST_BYTES // 2)),
    "huge_markers": lambda: _chat(messages=[_said("<|im_end|>" * (_MOST_BYTES // 10))]),
    # Heavy to read
    "bad_keys": lambda: _text(logit_bias={f"x{n}": 1 for n in range(_MANY)}),
    "escapes": lambda: _text(other='\\"é' * (_MOST_BYTES // 10)),
    "gzipped_values": lambda: _gzipped(_text(other=[{}] * _MANY, pad="a" * (15 << 20)).body),
    "many_messages": lambda: _post(MESSAGES, messages=[_said("a")] * (_MANY // 3)),
    "many_tools": lambda: _chat(tools=[{"function": {"name": f"f{n}"}} for n in range(_MANY // 3)]),
    "many_floats": lambda: _repeated([1 / 3e300] * MAX_FLOATS),
    "much_metadata": lambda: _repeated([["é" * 12]] * (_MANY // 2)),
    "count_markers": lambda: _post(
        f"{MESSAGES}/count_tokens", messages=[_said("<|im_end|>" * 25_000)]
    ),
    "tokenize": lambda: _post("/tokenize", prompt="🦜" * (1 << 20)),
    "detokenize": lambda: _post("/detokenize", tokens=_ids(1 << 20)),
    # Heavy to run
    "many_stops": lambda: _text(n=32, stop=[f"{n:e>256}" for n in range(64)], **_ENDLESS),
    "many_biases": lambda: _text(n=42, logit_bias=dict.fromkeys(range(_VOCABULARY), 1), **_ENDLESS),
    "many_choices": lambda: _text(n=1024, stream=True, **_ENDLESS),
    "many_prompts": lambda: _text(prompt=[_ids(MAX_TOKEN_IDS // 1024 - 1, n) for n in range(1024)]),
    "many_texts": lambda: _text(6, prompt=[f"{n} " + "word " * 800 for n in range(1024)]),
    "full_window": lambda: _text(8, prompt=_ids(WINDOW - 1)),
    "full_windows": lambda: _text(prompt=_ids(WINDOW - 1, 1), n=1024),
    "scoring": lambda: _text(12, prompt=_ids(1500, 2), **_SCORED),
    # Heavy to answer
    "many_logprobs": lambda: _chat(12, n=1024, logprobs=True, top_logprobs=20),
    "many_echoes": lambda: _text(
        prompt=_ids(WINDOW), n=1024, echo=True, max_tokens=0, return_token_ids=True
    ),
    # Grammars
    "deep_schema": lambda: _grammar(json=_chained_references(3000)),
    "wide_schema": lambda: _grammar(json={"properties": {f"p{n}": {} for n in range(30_000)}}),
    "wide_choice": lambda: _grammar(choice=[f"{n:x}" for n in range(100_000)]),
    "slow_regex": lambda: _grammar(regex="(.{0,200}[a-m].{20}){1,200}"),
    "slow_grammar": lambda: _grammar(grammar="start: a\na: a a a | a a | /./"),
}
