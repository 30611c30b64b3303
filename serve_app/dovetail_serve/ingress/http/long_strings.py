"""Takes images' data out of a large body before it is parsed, and puts it back afterwards.

One call that parsed the whole would hold the GIL for too long. What is left has the limits of any
other body.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import pydantic_core

from dovetail_engine.images.limits import MAX_FILE_BYTES, MAX_REQUEST_BYTES
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.errors import ApiError

_MAX_STRING_BYTES = MAX_FILE_BYTES * 7 // 4
"""Base64 adds a third, and line breaks and escapes add less than a quarter to that."""

_PROBE_BYTES = 512
"""Any string that is twice as long is found."""

# In valid JSON, a quote after a letter ends a string. So the last quote here opens a value.
_KEY_OF_AN_IMAGE = re.compile(rb'(?:url|data|image)"\s*:\s*"\Z')
_KEY_BYTES = 64
_PREFIX_BYTES = 512
"""More than a data URL has besides its base64."""


def too_much_text() -> ApiError:
    limit = f"{limits.MAX_BODY_BYTES >> 20} MiB"
    return ApiError(413, f"Apart from its images, the body is over the limit of {limit}.")


def _spans(body: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each long string that may be an image, with its quotes."""
    at = 0
    taken = 0
    while at + _PROBE_BYTES < len(body):
        if at - taken > limits.MAX_BODY_BYTES:
            raise too_much_text()
        if body.find(b'"', at, at + _PROBE_BYTES) >= 0:
            at += _PROBE_BYTES
            continue
        start = body.rfind(b'"', 0, at)
        end = body.find(b'"', at, at + _MAX_STRING_BYTES) + 1
        has_key = _KEY_OF_AN_IMAGE.search(body, max(start - _KEY_BYTES, 0), start + 1)
        if not end:
            if has_key and at + _MAX_STRING_BYTES < len(body):
                limit = f"{MAX_FILE_BYTES >> 20} MiB"
                raise ApiError(413, f"An image is larger than {limit}, the limit for one file.")
            return
        if has_key and not body.endswith(b'\\"', 0, end):
            yield start, end
            taken += end - start
        at = end


def _check_total(body: bytes, spans: list[tuple[int, int]]) -> None:
    """Plain base64 shows its file's size, so it is refused without being parsed."""
    plain = (span for span in spans if body.find(b"\\", *span) < 0 and body.find(b" ", *span) < 0)
    if sum(end - start - _PREFIX_BYTES for start, end in plain) * 3 // 4 > MAX_REQUEST_BYTES:
        limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
        raise ApiError(413, f"The images are larger than {limit} together, which is the limit.")


class LongStrings:
    def __init__(self, body: bytes) -> None:
        """A `ValueError` is the parser's, for a string that is not valid."""
        spans = [*_spans(body)]
        self.length = len(body) - sum(end - start for start, end in spans)
        """That of the whole body, with each long string at the length of its text."""
        if self.length > limits.MAX_BODY_BYTES:
            raise too_much_text()
        _check_total(body, spans)
        self._by_tag: dict[str, str] = {}
        prefix = secrets.token_hex(16)
        kept = []
        done = 0
        for number, (start, end) in enumerate(spans):
            tag = f"{prefix}{number}"
            text = self._by_tag[tag] = pydantic_core.from_json(body[start:end])
            self.length += len(text) if text.isascii() else end - start
            kept += [body[done:start], f'"{tag}"'.encode()]
            done = end
        self.rest = b"".join([*kept, body[done:]])
        """The body, with a tag in the place of each long string."""

    def put_back(self, parsed: Any) -> None:
        """`parsed` is the JSON of `rest`, whose size and depth have been checked."""
        if type(parsed) is list:
            for member in parsed:
                self.put_back(member)
        elif type(parsed) is dict:
            for key, value in parsed.items():
                if type(value) is str:
                    parsed[key] = self._by_tag.get(value, value)
                else:
                    self.put_back(value)
