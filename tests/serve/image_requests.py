"""Pictures, and the same chat about them in each of the three protocols."""

import base64
import io

import numpy as np
from PIL import Image

from tests.serve.protocols import anthropic_client, openai_client

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PROTOCOLS = (CHAT, RESPONSES, MESSAGES)
QUESTION = "What is this?"


def picture(seed=0, width=40, height=30, file_format="PNG", **options):
    """Noise, which no format can compress."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(path, image, **extra):
    """`image` is a file's bytes, or a URL."""
    url = image if isinstance(image, str) else data_url(image)
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url, **extra}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, **extra}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    if isinstance(image, str):
        source = {"type": "url", "url": url}
    return {"type": "image", "source": source, **extra}


def _parts(path, images, text):
    parts = [each if isinstance(each, dict) else image_part(path, each) for each in images]
    return [*parts, {"type": "input_text" if path == RESPONSES else "text", "text": text}]


def asking(path, *images, text=QUESTION):
    """A body in which the user sends these images or parts."""
    turns = [{"role": "user", "content": _parts(path, images, text)}]
    return {"input" if path == RESPONSES else "messages": turns}


def reporting(path, *images):
    """A body in which a tool's result holds these images or parts."""
    parts = _parts(path, images, "The screen.")
    opening = {"role": "user", "content": "Look."}
    if path == CHAT:
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c", "content": parts}
        return {"messages": [opening, {"role": "assistant", "tool_calls": [call]}, result]}
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": parts}
        return {"input": [opening, call, result]}
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": parts}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": [opening, *turns]}


def limited(path, tokens):
    return {"max_output_tokens" if path == RESPONSES else "max_tokens": tokens}


def answer(server, path, body, tokens=12, **extra):
    """The greedy text and the prompt's length, through the protocol's official client."""
    fields = body | limited(path, tokens) | {"model": "m", "extra_body": {"temperature": 0} | extra}
    if path == CHAT:
        reply = openai_client(server).chat.completions.create(**fields)
        return reply.choices[0].message.content, reply.usage.prompt_tokens
    if path == RESPONSES:
        reply = openai_client(server).responses.create(**fields)
        return reply.output_text, reply.usage.input_tokens
    reply = anthropic_client(server).messages.create(**fields)
    return reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens
