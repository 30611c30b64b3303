"""Finds the images among the parts of a chat's messages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from PIL import Image

from dovetail_engine.protocol.errors import RequestError

Detail = Literal["auto", "low", "high", "original"]

_SOURCE_KEYS = {
    "image_url": ("image_url",),  # OpenAI's part.
    "image_pil": ("image_pil",),  # vLLM's.
    "image": ("image", "url", "path"),  # That of transformers.
}


@dataclass(frozen=True)
class ImagePart:
    """One image of a chat, with the indices of its message and of its part."""

    message: int
    part: int
    role: str
    source: Any = field(repr=False)
    """As it was sent: a URL, a PIL image, or the bytes of a file."""
    detail: Any = None

    @property
    def param(self) -> str:
        return f"messages[{self.message}].content[{self.part}]"

    @property
    def is_remote(self) -> bool:
        source = self.source
        return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))

    def check(self) -> None:
        if self.role not in ("user", "tool"):
            problem = "is an image, but only a user's message or a tool's result can hold one."
            raise RequestError.for_field(self.param, problem)
        if not isinstance(self.source, str | bytes | Image.Image):
            raise RequestError.for_field(self.param, "must give its image's URL as a string.")
        if self.detail not in (None, *get_args(Detail)):
            problem = f"must have one of these as its detail: {', '.join(get_args(Detail))}."
            raise RequestError.for_field(self.param, problem)


def find_images(messages: Sequence[object]) -> Iterator[ImagePart]:
    """This passes over whatever is malformed, which the chat's template then reports."""
    for message_index, message in enumerate(messages or ()):
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
            continue
        role = str(message.get("role"))
        for part_index, part in enumerate(message["content"]):
            if isinstance(part, Mapping) and (key := _source_key(part, role)):
                source = part.get(key)
                detail = part.get("detail")
                if isinstance(source, Mapping):
                    detail = source.get("detail") or detail
                    source = source.get("url")
                yield ImagePart(message_index, part_index, role, source, detail)


def with_parts(
    messages: Sequence[Any], replacements: Iterable[tuple[ImagePart, object]]
) -> list[object]:
    """Gives a copy in which each of these images has given its place to what is paired with it."""
    contents: dict[int, list[object]] = {}
    for image, replacement in replacements:
        if image.message not in contents:
            contents[image.message] = [*messages[image.message]["content"]]
        contents[image.message][image.part] = replacement
    return [
        {**message, "content": contents[index]} if index in contents else message
        for index, message in enumerate(messages)
    ]


def _source_key(part: Mapping[str, Any], role: str) -> str | None:
    """In a tool's result, an image in any other form counts as a part that cannot be read."""
    if "type" not in part:  # vLLM lets the key stand for the type.
        return next((key for key in _SOURCE_KEYS if key in part), None)
    keys = _SOURCE_KEYS.get(str(part["type"]), ())
    missing = keys[0] if keys and role != "tool" else None
    return next((key for key in keys if key in part), missing)
