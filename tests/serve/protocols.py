"""Strict clients, scripted answers, and raw answers checked against the server's description."""

import functools
import json

import anthropic
import jsonschema
import openai

STRICT = {"max_retries": 0, "_strict_response_validation": True}
"""The clients check each answer and event against their own types."""


def anthropic_client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, timeout=180, **STRICT)


def openai_client(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **STRICT)


def script(server, text, end=True):
    """The fields that make the model write this text."""
    text += server.http.get("/tokenizer_info").json()["eos_token"] * end
    tokens = server.post("/tokenize", prompt=text, add_special_tokens=False).json()["tokens"]
    return {"logits_processor_args": {"spell": tokens}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


FAIL_IN_MID_STREAM = {"logits_processor_args": {"misbehave": {"how": "raise"}}, "min_tokens": 4}


@functools.cache
def _description(server):
    return server.http.get("/openapi.json").json()


def described(server, path, status=200, **body):
    """The answer to a POST, or its events, once they are seen to be as described."""
    response, description = server.post(path, **body), _description(server)
    assert response.status_code == status, response.text
    media = response.headers["content-type"].partition(";")[0]
    content = description["paths"][path]["post"]["responses"][str(status)]["content"][media]

    def checked(value, schema):
        root = schema | {"components": description["components"]}
        jsonschema.Draft202012Validator(root).validate(value)
        return value

    if media == "application/json":
        return checked(response.json(), content["schema"])
    item, events = content["itemSchema"], []
    schema = item.get("anyOf", [item])[-1]["properties"]["data"]["contentSchema"]
    for lines in map(str.splitlines, response.text.removesuffix("\n\n").split("\n\n")):
        assert max(map(len, lines)) < 65536
        name = lines.pop(0).removeprefix("event: ") if lines[0].startswith("event: ") else None
        data = "\n".join(line.removeprefix("data: ") for line in lines)
        checked({"data": data} | ({"event": name} if name else {}), item)
        if data != "[DONE]":
            events.append(checked(json.loads(data), schema))
            assert name == events[-1].get("type")
    return events


def same_prompt(server, path, body, **chat):
    """Whether a request gets the prompt of this chat: so its length, and a seeded answer."""
    draw = {"seed": 3, "temperature": 1.5, "min_tokens": 12}
    limit = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 12}
    expected = described(server, "/v1/chat/completions", **chat, **draw, max_tokens=12)
    answer = described(server, path, **body | draw | limit)
    usage = answer["usage"]
    (block,) = answer.get("content") or answer["output"][0]["content"]
    return (block["text"], usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)) == (
        expected["choices"][0]["message"]["content"],
        expected["usage"]["prompt_tokens"],
    )
