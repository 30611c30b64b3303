"""Gets a chat's images through its template.

An image travels in its message's text as a secret tag, so it follows that text through every
rewriting. Only as the template is called does it become a part, for which the template writes what
its model was trained on. The rendered prompt then has the tag where the template put its marker.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

_SECRET = secrets.token_hex(8)
_IMAGE = re.compile(rf"{_SECRET}(\d+)z")

PART_BREAK = f"{_SECRET}b"
"""Stands between two text parts of a message that has images."""
WRITTEN_MARKER = f"{_SECRET}m"
"""A template is made to write this in place of its marker, so that no text can pass for one."""

_IMAGE_OR_BREAK = re.compile(rf"{_SECRET}(?:(\d+)z|b)")
_IMAGE_OR_MARKER = re.compile(rf"{_SECRET}(?:\d+z|m)")

_AROUND_MARKER = {"<|image_pad|>": ("<|vision_start|>", "<|vision_end|>")}
"""What a family's own template writes around its marker, for a template that takes only strings."""

_Message = dict[str, Any]


class ImageTag(NamedTuple):
    """A message's part that stands for the chat's image of this number."""

    number: int

    def __str__(self) -> str:
        return f"{_SECRET}{self.number}z"


class ImageSpelling(NamedTuple):
    """A model's tokens for images, as text."""

    marker: str
    """What its template writes for an image."""
    placeholder: str


def tagged_images(text: str) -> list[int]:
    """The numbers of the images in a text, in its order."""
    return [*map(int, _IMAGE.findall(text))]


def replace_tags(text: str, replacement: Callable[[int], str]) -> str:
    return _IMAGE.sub(lambda found: replacement(int(found[1])), text)


def has_tags(messages: Iterable[_Message]) -> bool:
    return any(_SECRET in message["content"] for message in messages)


@dataclass(frozen=True)
class TaggedRenderer:
    """Renders messages that have tags."""

    marker: str
    render: Callable[[list[_Message]], str]
    render_marking: Callable[[list[_Message]], str]
    """Writes `WRITTEN_MARKER` where `render` writes the marker."""
    count_markers: Callable[[str], int]
    """Counts the spellings of any of the tokenizer's markers in a text."""

    def __call__(self, messages: list[_Message]) -> str:
        """A rendering of strings shows which images the template keeps, and in what order.

        It is also the result if the template, given parts, does not write just those images.
        Some templates take parts from a user, but not from a tool.
        """
        as_strings = self.render([*map(self._with_string, messages)])
        tags = [found[0] for found in _IMAGE.finditer(as_strings)]
        for roles in (("user", "tool"), ("user",)):
            mixed = [
                self._with_parts(each) if each["role"] in roles else self._with_string(each)
                for each in messages
            ]
            with contextlib.suppress(Exception):  # A template can raise anything on a list.
                return _with_tags_for_markers(self.render_marking(mixed), tags)
        return as_strings

    def _with_string(self, message: _Message) -> _Message:
        before, after = _AROUND_MARKER.get(self.marker, ("", ""))
        content = message["content"].replace(PART_BREAK, "\n")
        return message | {"content": _IMAGE.sub(lambda tag: before + tag[0] + after, content)}

    def _with_parts(self, message: _Message) -> _Message:
        """Templates trim and join text parts, so a user could spell a marker across two."""
        pieces = _IMAGE_OR_BREAK.split(message["content"])
        if len(pieces) == 1:
            return message
        texts = [text.strip() for text in pieces[::2]]
        if self.count_markers("".join(texts)) > sum(map(self.count_markers, texts)):
            return self._with_string(message)
        parts = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}


def _with_tags_for_markers(rendered: str, tags: list[str]) -> str:
    written = _IMAGE_OR_MARKER.findall(rendered)
    if any(each not in (tag, WRITTEN_MARKER) for each, tag in zip(written, tags, strict=True)):
        raise ValueError("The template has put the images in another order.")
    remaining = iter(tags)
    return _IMAGE_OR_MARKER.sub(lambda _: next(remaining), rendered)
