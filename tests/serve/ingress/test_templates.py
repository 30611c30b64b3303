"""A stream's templates write the same bytes as its events do."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent, ToolCallDelta
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.ingress.anthropic.generation import MessagesGeneration
from dovetail_serve.ingress.generation import MAX_PIECE
from dovetail_serve.ingress.openai.chat.generation import ChatGeneration
from dovetail_serve.ingress.openai.completions import CompletionGeneration
from dovetail_serve.ingress.openai.responses.generation import ResponsesGeneration
from dovetail_serve.ingress.routes import OPERATIONS
from dovetail_serve.ingress.weight_history import WeightHistory

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 99}
ROUTES = {
    "chat": ("/v1/chat/completions", ChatGeneration, CHAT | {"n": 2}),
    "ids": ("/v1/chat/completions", ChatGeneration, CHAT | {"return_token_ids": True}),
    "completions": ("/v1/completions", CompletionGeneration, {"prompt": [1], "n": 2}),
    "responses": ("/v1/responses", ResponsesGeneration, {"input": "a"}),
    "messages": ("/v1/messages", MessagesGeneration, CHAT),
}
TEXTS = st.sampled_from(["", "", "-1", '"\\\n\n', "{0}%s", "é\u2028😀", "a" * (MAX_PIECE + 1)])
CALLS = st.sampled_from([(), (), (), (ToolCallDelta(0, "{}", "id", "f"),)])


def written(route, outputs, shortcuts):
    """Give the text for each output, and whether a template wrote it."""
    path, kind, fields = ROUTES[route]
    (operation,) = (each for each in OPERATIONS if each.path == path)
    requests = fan_out("id", [[1]], SamplingParams(n=fields.get("n", 1)))
    fixed = type("Fixed", (kind,), {"make_requests": lambda *_: requests, "_prompts": [[1]]})
    generation = fixed(MagicMock(), operation.body(model='m-1"', **fields))
    generation.fingerprint = "fp"
    counts = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")
    generation.answer = SimpleNamespace(weights=WeightHistory([]), **dict.fromkeys(counts, 0))
    generation.created = 1
    encode, texts, short = operation.framing.encode, [], []
    for output in outputs:
        output = output._replace(sequence=output.sequence % len(requests))
        text = generation.shortcut(output, encode) if shortcuts else None
        short.append(text is not None)
        texts.append("".join(map(encode, generation.events(output))) if text is None else text)
    return texts, short


def token(*fields, sequence=0, **named):
    return EngineOutput("id", sequence, TokenEvent(7), *fields, **named)


@pytest.mark.parametrize("route", ROUTES)
@given(st.lists(st.builds(token, TEXTS, TEXTS, CALLS, sequence=st.integers(0, 1)), max_size=12))
def test_a_stream_is_the_same_with_templates_and_without(route, outputs):
    outputs = [*outputs, token("end", finish_reason="stop")]
    assert written(route, outputs, True)[0] == written(route, outputs, False)[0]


@pytest.mark.parametrize("route", sorted(ROUTES.keys() - {"ids"}))
def test_plain_tokens_of_a_thought_and_of_a_text_take_the_templates(route):
    outputs = [token("", "a"), token("", "b"), token("c"), token("d"), token(finish_reason="stop")]
    _, short = written(route, outputs, True)
    assert (short[:2], short[3:]) == ([False, True], [True, False])
