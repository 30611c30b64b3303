"""Gets the files of a request's images from what was sent, within the request's limits."""

import binascii
import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image

from dovetail_engine.images.files import INVALID_IMAGE, encode, read_size
from dovetail_engine.images.limits import (
    check_file_bytes,
    check_request_bytes,
    check_request_pixels,
)
from dovetail_engine.images.parts import ImagePart
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.images import Size

_DATA_URL = re.compile(r"\s{0,16}data:[^,]{0,256}base64\s?,", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_IGNORED = b" \t\r\n="
_SLICE = 1 << 18  # Base64 is decoded with the GIL held, so other threads run between slices.
_FEWEST_BYTES_PER_CHARACTER = 0.72  # It is 0.75, less the CRLF after each line of 64.


@dataclass(frozen=True)
class ImageFile:
    part: ImagePart
    data: bytes = field(repr=False)
    size: Size

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()


def check_lengths(parts: Sequence[ImagePart]) -> int:
    """Refuses what is too long by its length alone. Returns the fewest bytes that they can have."""
    total = 0
    for part in parts:
        fewest = 0
        if isinstance(part.source, bytes):
            fewest = len(part.source)
        elif isinstance(part.source, str) and not part.is_remote:
            fewest = int((len(part.source) - _payload_start(part)) * _FEWEST_BYTES_PER_CHARACTER)
        total += fewest
        check_file_bytes(fewest, part.param)
        check_request_bytes(total, part.param)
    return total


def read_files(parts: Sequence[ImagePart]) -> list[ImageFile]:
    """No part may be remote. The limits on bytes do not apply to a PIL image, which has no file."""
    check_lengths(parts)
    files = []
    total_bytes = 0
    total_pixels = 0
    for part in parts:
        if isinstance(part.source, Image.Image):
            data, size = encode(part.source, part.param)
        else:
            data = part.source if isinstance(part.source, bytes) else _decode_data_url(part)
            size = read_size(data, part.param)
            total_bytes += len(data)
        total_pixels += size.width * size.height
        check_request_bytes(total_bytes, part.param)
        check_request_pixels(total_pixels, part.param)
        files.append(ImageFile(part, data, size))
    return files


def _payload_start(part: ImagePart) -> int:
    if found := _DATA_URL.match(part.source):
        return found.end()
    problem = (
        "must give a JPEG, PNG, WebP or GIF image as a base64 data URL, which starts like "
        "data:image/png;base64, or as an http(s) URL. A file's path is never read."
    )
    raise RequestError.for_field(part.param, problem, INVALID_IMAGE)


def _decode_data_url(part: ImagePart) -> bytes:
    url: str = part.source
    pieces = []
    rest = b""
    try:
        for start in range(_payload_start(part), len(url), _SLICE):
            characters = url[start : start + _SLICE].encode("ascii")
            characters = rest + characters.translate(_STANDARD_ALPHABET, _IGNORED)
            whole = len(characters) // 4 * 4
            pieces.append(binascii.a2b_base64(characters[:whole], strict_mode=True))
            rest = characters[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except (binascii.Error, UnicodeError):
        problem = "has a data URL that is not valid base64."
        raise RequestError.for_field(part.param, problem, INVALID_IMAGE) from None
    return b"".join(pieces)
