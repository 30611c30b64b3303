"""A special token's spelling is a stop string on every route."""

import pytest

from tests.serve.protocols import anthropic_client, script

ASK = [{"role": "user", "content": "Go."}]


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_end|>"], ids=["in the text", "end token"])
def test_a_special_token_stops_the_answer_and_is_named(server, client, stop):
    says = script(server, f"One{stop}two")
    asked = {"model": "smol", "max_tokens": 9, "extra_body": says}

    (plain,) = client.completions.create(prompt="Go.", stop=stop, logprobs=0, **asked).choices
    assert (plain.text, plain.finish_reason, plain.stop_reason) == ("One", "stop", stop)
    assert plain.logprobs.tokens == ["One"]

    stream = client.chat.completions.create(messages=ASK, stop=stop, stream=True, **asked)
    chunks = [choice for chunk in stream for choice in chunk.choices]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "One"
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", stop)

    message = anthropic_client(server).messages.create(messages=ASK, stop_sequences=[stop], **asked)
    assert message.content[0].text == "One"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)

    response = client.responses.create(model="smol", input="Go.", extra_body=says | {"stop": stop})
    assert response.output_text == "One"
