"""Makes pictures, their files, and the parts of a chat that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image


def picture(width=24, height=16, mode="RGB", seed=0):
    """Noise, so that any turn or swap of channels shows."""
    channels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(channels).convert(mode)


def saved(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Make] = "A camera"
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def png_chunk(kind, content):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def png(width, height, rows=b"", depth=8, colour_type=0, before=b"", after=b""):
    """Without `rows` it is only a header, which claims any size in a few bytes."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = png_chunk(b"IDAT", zlib.compress(rows))
    chunks = [png_chunk(b"IHDR", header), before, pixels, after, png_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(source, detail=None):
    """`source` is a picture, a file or a URL."""
    source = saved(source) if isinstance(source, Image.Image) else source
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def say(role, *parts):
    """A string is a text part, and a picture is an image part."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    content = [image_part(part) if isinstance(part, Image.Image) else part for part in content]
    return {"role": role, "content": content}
