"""The images in the tools' results of a request's body."""

import copy
from collections.abc import Iterator
from typing import Any

from dovetail_engine.text.messages import UNREADABLE_PART_NOTE
from dovetail_serve.cli.batching.lines import Json

_IMAGE_TYPES = ("image_url", "image_pil", "input_image", "image")


def _results(items: object) -> Iterator[list[Any]]:
    """Yield the parts of each tool's result, in any of the three protocols."""
    for item in items if isinstance(items, list) else ():
        match item:
            case {"role": "tool", "content": list(parts)}:
                yield parts
            case {"type": "tool_result", "content": list(parts)}:
                yield parts
            case {"call_id": _, "output": list(parts)}:
                yield parts
            case {"content": blocks}:
                yield from _results(blocks)


def _images(body: Json) -> Iterator[Json]:
    for parts in (*_results(body.get("messages")), *_results(body.get("input"))):
        yield from (part for part in parts if type(part) is dict and _is_image(part))


def _is_image(part: Json) -> bool:
    return part.get("type") in _IMAGE_TYPES


def with_notes_for_images(body: Json) -> Json | None:
    """Give the body as a model without a tower reads it, or None if it has no such images."""
    if not any(_images(body)):
        return None
    noted = copy.deepcopy(body)
    for part in _images(noted):
        part.clear()
        part.update(type="text", text=UNREADABLE_PART_NOTE)
    return noted
