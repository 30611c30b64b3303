"""An engine's error reaches each protocol in that protocol's terms, by its data alone."""

import pickle

import pytest

from dovetail_engine import RequestError, SamplingParams
from dovetail_engine.protocol.errors import ContextLengthError
from dovetail_serve.ingress.anthropic.request import MessagesBody
from dovetail_serve.ingress.openai.responses.request import ResponsesBody

MESSAGES = MessagesBody.model_validate({"messages": [{"role": "user", "content": "Hello"}]})
RESPONSES = ResponsesBody.model_validate({"input": "Hello"})


def from_a_replica(error):
    return pickle.loads(pickle.dumps(error))


def test_an_errors_arguments_work_and_survive_pickling():
    error = from_a_replica(RequestError(message="No.", param="seed", code="bad"))
    assert (type(error), str(error)) == (RequestError, "No.")
    assert (error.message, error.param, error.code) == ("No.", "seed", "bad")


def test_a_message_about_a_field_takes_the_protocols_name_for_it():
    with pytest.raises(RequestError) as raised:
        SamplingParams(stop=[str(number) for number in range(65)])
    error = MESSAGES.in_protocol_terms(from_a_replica(raised.value))
    assert error.param == "stop_sequences"
    assert str(error) == "stop_sequences can hold at most 64 strings."


def test_a_message_that_only_happens_to_begin_like_its_field_is_kept():
    error = RESPONSES.in_protocol_terms(RequestError("prompts like this fail.", "prompt", "bad"))
    assert (str(error), error.param, error.code) == ("prompts like this fail.", "input", "bad")


@pytest.mark.parametrize(
    ("count", "exact", "openai_words", "anthropic_words"),
    [
        (300, True, "has 300 tokens", "300 tokens > 256 maximum"),
        (256, True, "has 256 tokens", "256 tokens > 255 maximum"),
        (9000, False, "has at least 9000 tokens", "9000 tokens > 256 maximum"),
    ],
)
def test_a_prompt_that_is_too_long_carries_its_counts(count, exact, openai_words, anthropic_words):
    error = from_a_replica(ContextLengthError(256, count, exact))
    assert "maximum context length is 256 tokens" in str(error) and openai_words in str(error)
    error.message = "Other words, with the numbers 1, 2 and 3."
    reworded = MESSAGES.in_protocol_terms(error)
    assert str(reworded) == f"prompt is too long: {anthropic_words}"
    assert (reworded.param, reworded.code) == ("messages", "context_length_exceeded")
