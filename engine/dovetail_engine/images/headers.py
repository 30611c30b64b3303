"""Finds an image's size and orientation in its file, in a time that no file can stretch.

Pillow's own readers cannot serve for this. They inflate a PNG's texts, copy every EXIF entry, and
allocate a GIF's or a WebP's canvas before the size can be checked, and they refuse some pictures
for their metadata alone. So Pillow is given only the parts of a file that its pixels need.
"""

import contextlib
import itertools
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from dovetail_engine.protocol.images import Size

Format = Literal["JPEG", "PNG", "WebP", "GIF"]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_ORIENTATION_TAG = 0x0112
_MAX_EXIF_ENTRIES = 256
_MAX_METADATA_BYTES = 1 << 18  # An orientation is sought in no more than this of EXIF or XMP.

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # It finds those that have a length.
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN = 0xDA
_JPEG_APP1 = 0xE1
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 name the colour space.
_MAX_JPEG_PADDING = 1 << 16  # Some editors leave stray bytes between segments.
_MAX_JPEG_TABLE_BYTES = 1 << 18
_MAX_JPEG_SCANS = 100  # Each is a pass over all pixels. Encoders write about ten.


@dataclass(frozen=True)
class ImageHeader:
    size: Size
    """As the pixels are stored, before they are turned."""
    orientation: int
    """EXIF's number. 1 is upright."""
    bare_file: Callable[[], bytes] = field(repr=False)
    """Gives a file with the same first picture, and with no metadata that Pillow would parse."""


def find_format(data: bytes) -> Format | None:
    if data.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if data.startswith(_PNG_SIGNATURE):
        return "PNG"
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return "WebP"
    return "GIF" if data.startswith((b"GIF87a", b"GIF89a")) else None


def read_header(data: bytes, file_format: Format) -> ImageHeader:
    """A damaged file raises `ValueError`, `IndexError` or `struct.error`."""
    return {"JPEG": _jpeg, "PNG": _png, "WebP": _webp, "GIF": _gif}[file_format](data)


def _max_parts(data: bytes) -> int:
    """Real files have far fewer segments, chunks or blocks before their pixels."""
    return 1024 + len(data) // 256


def _metadata(data: bytes, start: int, end: int) -> bytes:
    return data[start : min(end, start + _MAX_METADATA_BYTES)]


def _exif_orientation(exif: bytes) -> int | None:
    tiff = exif.removeprefix(_EXIF_PREFIX).removeprefix(_EXIF_PREFIX)  # Some tools write it twice.
    with contextlib.suppress(KeyError, struct.error):
        order = {b"II": "<", b"MM": ">"}[tiff[:2]]
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(min(entries, _MAX_EXIF_ENTRIES)):
            tag, kind, _, value = struct.unpack_from(
                f"{order}HHI4s", tiff, directory + 2 + 12 * entry
            )
            if tag == _ORIENTATION_TAG:
                integer = {3: "H", 4: "I", 8: "h", 9: "i"}[kind]
                return struct.unpack_from(order + integer, value)[0]
    return None


def _orientation(exif: bytes, xmp: bytes) -> int:
    """Broken metadata leaves an image as it is stored."""
    if (orientation := _exif_orientation(exif)) is not None:
        return orientation
    found = _XMP_ORIENTATION.search(xmp)
    return int(found[1]) if found else 1


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields each segment's marker, start and end."""
    end = 2
    padding_left = _MAX_JPEG_PADDING
    while found := _JPEG_MARKER.search(data, end, end + padding_left + 2):
        padding_left -= found.start() - end
        (length,) = struct.unpack_from(">H", data, found.end())
        end = found.end() + max(length, 2)
        yield found[0][1], found.start(), end


def _jpeg(data: bytes) -> ImageHeader:
    size = None
    exif = xmp = b""
    tables = bytearray(data[:2])
    for marker, start, end in itertools.islice(_jpeg_segments(data), _max_parts(data)):
        if marker == _JPEG_SCAN and size:
            break
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, start + 5)
            size = Size(width, height)
        elif marker == _JPEG_APP1 and data.startswith(_EXIF_PREFIX, start + 4):
            exif = exif or data[start + 4 : end]
        elif marker == _JPEG_APP1 and data.startswith(_XMP_PREFIX, start + 4):
            xmp = data[start + 4 : end]
        if marker not in _JPEG_METADATA:
            tables += data[start:end]
        if len(tables) > _MAX_JPEG_TABLE_BYTES:
            raise ValueError("Its tables are too long.")
    else:
        raise ValueError("It has no scan.")

    def bare_file() -> bytes:
        if data.count(b"\xff\xda\0", start) > _MAX_JPEG_SCANS:
            raise ValueError("It has too many scans.")
        return b"".join([tables, memoryview(data)[start:]])

    return ImageHeader(size, _orientation(exif, xmp), bare_file)


def _png_chunks(data: bytes, start: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's type, start and end. Its content is from `start + 8` to `end - 4`."""
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, start, start + length + 12
        start += length + 12


def _last_png_exif(data: bytes) -> bytes:
    """Finds EXIF that follows the pixels, without a walk through their many chunks."""
    kind = data.rfind(b"eXIf", max(len(data) - _MAX_METADATA_BYTES, len(_PNG_SIGNATURE) + 4))
    if kind < 0:
        return b""
    end = kind + 4 + int.from_bytes(data[kind - 4 : kind])
    is_chunk = data[end : end + 4] == zlib.crc32(data[kind:end]).to_bytes(4)
    return data[kind + 4 : end] if is_chunk else b""


def _png(data: bytes) -> ImageHeader:
    first_kind, width, height = struct.unpack_from(">4sII", data, len(_PNG_SIGNATURE) + 4)
    if first_kind != b"IHDR":
        raise ValueError("It has no header.")
    exif = xmp = b""
    needed: dict[bytes, memoryview] = {}
    chunks = _png_chunks(data, len(_PNG_SIGNATURE))
    for kind, start, end in itertools.islice(chunks, _max_parts(data)):
        if kind == b"IDAT":
            break
        if kind in (b"IHDR", b"PLTE", b"tRNS"):
            needed.setdefault(kind, memoryview(data)[start:end])
        elif kind == b"eXIf":
            exif = _metadata(data, start + 8, end - 4)
        elif kind == b"iTXt" and data.startswith(b"XML:com.adobe.xmp\0", start + 8):
            xmp = _metadata(data, start + 8, end - 4)
    else:
        raise ValueError("It has no pixels.")

    def bare_file() -> bytes:
        # An encoder may write a chunk for each row, and interlacing nearly doubles the rows.
        chunks = itertools.islice(_png_chunks(data, start), _max_parts(data) + 2 * height)
        pixels = itertools.takewhile(lambda chunk: chunk[0] == b"IDAT", chunks)
        last_end = max(end for _, _, end in pixels)
        ending = _PNG_END if last_end <= len(data) else b""
        return b"".join(
            [_PNG_SIGNATURE, *needed.values(), memoryview(data)[start:last_end], ending]
        )

    return ImageHeader(
        Size(width, height), _orientation(exif or _last_png_exif(data), xmp), bare_file
    )


def _webp_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's type, and the start and end of its content."""
    start = 12
    while start + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, start)
        yield kind, start + 8, start + 8 + length
        start += 8 + length + length % 2


def _webp_size(data: bytes) -> Size:
    kind = data[12:16]
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return Size(width & 0x3FFF, height & 0x3FFF)
    if kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return Size((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
    if kind == b"VP8X":
        sides = struct.unpack_from("3s3s", data, 24)
        return Size(*(int.from_bytes(side, "little") + 1 for side in sides))
    raise ValueError("It has no header.")


def _webp(data: bytes) -> ImageHeader:
    metadata = {b"EXIF": b"", b"XMP ": b""}
    for kind, start, end in itertools.islice(_webp_chunks(data), _max_parts(data)):
        if kind in metadata:
            metadata[kind] = _metadata(data, start, end)
    return ImageHeader(
        _webp_size(data), _orientation(metadata[b"EXIF"], metadata[b"XMP "]), lambda: data
    )


def _gif(data: bytes) -> ImageHeader:
    screen_width, screen_height, flags = struct.unpack_from("<HHB", data, 6)
    palette_end = 13 + (3 << (flags & 7) + 1 if flags & 0x80 else 0)
    control = b""
    in_extension = False
    at = palette_end
    for _ in range(_max_parts(data)):
        if in_extension:
            in_extension = data[at] != 0
            at += 1 + data[at]
        elif data[at] == ord(","):
            break
        elif data[at] == ord("!"):
            if data.startswith(b"\xf9\x04", at + 1):  # Of a frame's control, transparency is kept.
                control = b"!\xf9\x04" + bytes([data[at + 3] & 1, 0, 0, data[at + 6], 0])
            in_extension = True
            at += 2
        else:
            at += 1
    else:
        raise ValueError("It has no frame.")
    left, top, width, height = struct.unpack_from("<4H", data, at + 1)
    size = Size(max(screen_width, left + width), max(screen_height, top + height))

    def bare_file() -> bytes:
        screen = struct.pack("<HH", size.width, size.height)
        return b"".join([data[:6], screen, data[10:palette_end], control, memoryview(data)[at:]])

    return ImageHeader(size, 1, bare_file)
