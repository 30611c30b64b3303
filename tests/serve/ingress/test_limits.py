"""The limits on what a request holds, and replies that are written a little at a time."""

import asyncio
import json
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dovetail_engine import RequestError, SamplingParams
from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.ingress import encoding, limits
from dovetail_serve.ingress.http import routing, sse
from dovetail_serve.ingress.http.body import parse_body
from dovetail_serve.ingress.openai.chat.request import ChatBody
from dovetail_serve.ingress.openai.completions import CompletionBody, CompletionGeneration

TEXTS = st.text('\\",[{9é\n', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
)


def parse(**fields):
    return parse_body(json.dumps({"prompt": "a"} | fields).encode(), CompletionBody)


def size_of(value):
    if not isinstance(value, dict | list):
        return 0, int(isinstance(value, str))
    keys, members = (len(value), value.values()) if isinstance(value, dict) else (0, value)
    sizes = [(max(len(value) - 1, 0), 1 + keys), *map(size_of, members)]
    return tuple(map(sum, zip(*sizes, strict=True)))


@given(VALUES, st.integers(1, 9))
def test_the_quick_count_is_exact_wherever_the_slices_fall(monkeypatch, value, size):
    monkeypatch.setattr(limits, "_SLICE", size)
    assert limits._measure(json.dumps(value).encode()) == (*size_of(value), 0)


def test_the_limits_on_values_and_token_ids_are_exact():
    parse(other=[0] * (limits.MAX_VALUES - 2))
    assert len(parse(prompt=[0] * limits.MAX_TOKEN_IDS).prompt) == 1 << 20
    for fields in ({"other": [0] * (limits.MAX_VALUES - 1)}, {"prompt": [0] * (9 << 17)}):
        with pytest.raises(RequestError, match="131072 values, and 1048576 token ids"):
            parse(**fields)


@pytest.mark.parametrize(
    ("member", "count", "words"),
    [
        (b"[],", 300_000, "values"),
        (b"1,", 3_000_000, "values"),
        (b"7", 401, "400 digits"),
        (b"1E9,", 140_000, "not integers"),
    ],
)
def test_a_body_that_is_slow_to_parse_is_refused_unparsed(member, count, words):
    with pytest.raises(RequestError, match=words):
        parse_body(b"not JSON" + member * count, CompletionBody)


def test_floats_have_a_lower_limit_except_as_biases():
    parse(other=[0.5] * limits.MAX_FLOATS, logit_bias=dict.fromkeys(range(20_000), 0.5))
    with pytest.raises(RequestError, match="16384 numbers that are not integers"):
        parse(other=[0.5] * (limits.MAX_FLOATS + 1))
    with pytest.raises(RequestError, match="16384 numbers that are not integers"):
        limits.check_arguments([json.dumps([1e300] * 9000)] * 2)


def test_punctuation_and_digits_in_a_string_count_for_nothing():
    text = '[{",' * 300_000 + "7" * 500
    assert parse(prompt=text).prompt == text


def test_validation_stops_at_the_first_bad_keys():
    biases = dict.fromkeys(map(str, range(1000)), 1)
    assert parse(logit_bias=biases).logit_bias == dict.fromkeys(range(1000), 1)
    with pytest.raises(ValidationError) as raised:
        CompletionBody(prompt="a", logit_bias={f"x{n}": 1 for n in range(10_000)})
    assert raised.value.error_count() == 256


def test_json_inside_past_calls_is_counted_too():
    call = {"function": {"name": "f", "arguments": json.dumps([0] * 70_000)}}
    body = ChatBody(messages=[{"role": "assistant", "tool_calls": [call, call]}])
    with pytest.raises(RequestError, match="arguments of past calls"):
        body.requests(MagicMock(), "id")


@pytest.mark.parametrize(
    ("tokens", "fields", "param"),
    [
        (8192, {}, "prompt"),
        (256, {"prompt_logprobs": 15}, "prompt_logprobs"),
        (1, {"logit_bias": dict.fromkeys(range(2048), 1)}, "logit_bias"),
    ],
)
def test_what_each_sequence_copies_is_limited_over_them_all(tokens, fields, param):
    requests = fan_out("id", [[1] * tokens], SamplingParams(n=1024, **fields))
    limits.check_sequences(requests)
    with pytest.raises(RequestError, match="the limit is") as raised:
        limits.check_sequences([*requests, requests[0]])
    assert raised.value.param == param


@given(VALUES)
def test_the_pieces_of_a_reply_join_to_its_json(monkeypatch, value):
    monkeypatch.setattr(encoding, "_SLICE", 2)
    assert json.loads(b"".join(encoding.encode_in_pieces(value))) == value


def generation_with_backlog(tokens):
    """A completion all of whose outputs are ready at once."""
    service = MagicMock()
    service.processor_for().completion_requests.return_value = fan_out(
        "id", [[1]], SamplingParams()
    )
    generation = CompletionGeneration(service, CompletionBody(model="m", prompt=[1]))
    outputs = [EngineOutput("id", 0, TokenEvent(1), "a")] * tokens
    generation.answer, generation.fingerprint = MagicMock(), "fp"
    generation.answer.__aiter__.return_value = [outputs]
    return generation


async def turns_during(work):
    task, turns = asyncio.ensure_future(work), 0
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    return turns, task.result()


def test_others_get_turns_while_a_backlog_is_folded():
    turns, reply = asyncio.run(turns_during(generation_with_backlog(5000).reply()))
    assert turns > 100 and reply["choices"][0]["text"] == "a" * 5000


def test_others_get_turns_while_a_backlog_is_streamed():
    async def read():
        events = routing._events(generation_with_backlog(5000), None, sse.Framing())
        return "".join([text async for text in events])

    turns, text = asyncio.run(turns_during(read()))
    assert turns > 20 and text.count('"text":"a"') == 5000


def test_a_whole_answer_past_its_limit_says_to_stream(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WHOLE_ANSWER_BYTES", 99)
    with pytest.raises(RequestError, match="stream must be true"):
        asyncio.run(generation_with_backlog(100).reply())
