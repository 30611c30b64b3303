"""Reads an image's file, for its size alone or for its pixels, and makes one of a PIL image."""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np
from PIL import (
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from dovetail_engine.images.headers import Format, ImageHeader, find_format, read_header
from dovetail_engine.images.limits import check_file_bytes, check_size
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.images import Size

INVALID_IMAGE = "invalid_image"
"""The code of a `RequestError` for data that is no image, or a damaged one."""

# `Image.open` would warn of a bomb at a size that the limits allow.
_READERS: dict[Format, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_OTHER_FORMATS = {
    "an AVIF image": rb"....ftypavi[fs]",
    "a HEIC image": rb"....ftyp(hei|hev|mif1|msf1)",
    "an SVG image": rb".{0,500}<svg",
    "a TIFF image": rb"II\*\0|MM\0\*",
    "a BMP image": rb"BM....\0\0\0\0",
    "a JPEG XL image": rb"\xff\x0a|....JXL ",
    "a PDF file": rb"%PDF",
    "a web page": rb"(?i).{0,500}<(!doctype )?html",
    "empty": rb"\Z",
}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_STRIP_PIXELS = 1 << 20


def read_size(data: bytes, param: str) -> Size:
    """Gives the upright size from the header alone, and checks the limits for one image."""
    check_file_bytes(len(data), param)
    return _upright_size(data, param)


def decode(data: bytes, param: str) -> Image.Image:
    """Gives the first frame: upright, in RGB, on white, and of the size that `read_size` gives.

    At most two copies of the pixels exist at a time, besides what the format's decoder keeps.
    """
    file_format, header = _checked_header(data, param)
    with _blaming_the_file(file_format, param):
        image = _in_rgb(_load(file_format, header))
        turn = _TO_UPRIGHT.get(header.orientation)
        return image if turn is None else image.transpose(turn)


def encode(image: Image.Image, param: str) -> tuple[bytes, Size]:
    """Gives a lossless file with a PIL image's pixels and orientation, and its upright size."""
    check_size(Size(*image.size), param)
    file = io.BytesIO()
    try:
        image.load()
        _in_rgb(image).save(file, "PNG", compress_level=1, exif=_orientation_alone(image))
    except Exception as error:  # Pillow raises many kinds of error on a damaged or closed file.
        problem = f"is a PIL image that cannot be read ({type(error).__name__})."
        raise RequestError.for_field(param, problem, INVALID_IMAGE) from error
    data = file.getvalue()
    return data, _upright_size(data, param)


def _orientation_alone(image: Image.Image) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    with contextlib.suppress(Exception):  # Broken EXIF leaves an image as it is stored.
        if (orientation := image.getexif()[ExifTags.Base.Orientation]) in _TO_UPRIGHT:
            exif[ExifTags.Base.Orientation] = int(orientation)
    return exif


def _upright_size(data: bytes, param: str) -> Size:
    _, header = _checked_header(data, param)
    size = header.size
    return Size(size.height, size.width) if header.orientation in _SIDEWAYS else size


def _checked_header(data: bytes, param: str) -> tuple[Format, ImageHeader]:
    file_format = find_format(data)
    if file_format is None:
        known = (name for name, start in _OTHER_FORMATS.items() if re.match(start, data, re.DOTALL))
        what = next(known, "in an unknown format")
        problem = f"is {what}, but an image must be JPEG, PNG, WebP or GIF."
        raise RequestError.for_field(param, problem, INVALID_IMAGE)
    with _blaming_the_file(file_format, param):
        header = read_header(data, file_format)
        if not (header.size.width and header.size.height):
            raise ValueError("It has no pixels.")
    check_size(header.size, param)
    return file_format, header


@contextlib.contextmanager
def _blaming_the_file(file_format: Format, param: str) -> Iterator[None]:
    """Pillow's errors are dropped, since they can quote the file."""
    try:
        yield
    except MemoryError:
        problem = "is too large for the memory that is free to decode it."
        raise RequestError.for_field(param, problem) from None
    except Exception:  # Pillow raises many kinds of error on a damaged file.
        problem = f"is a {file_format} file that is cut off or damaged."
        raise RequestError.for_field(param, problem, INVALID_IMAGE) from None


def _load(file_format: Format, header: ImageHeader) -> Image.Image:
    with io.BytesIO(header.bare_file()) as file:
        image = _READERS[file_format](file)
        if image.size != (header.size.width, header.size.height):
            raise ValueError("Its sizes disagree.")
        if file_format == "PNG" and "transparency" in image.info:
            _scale_transparent_colour(image)
        image.load()
    return image


def _scale_transparent_colour(png: ImageFile.ImageFile) -> None:
    """Pillow scales these pixels to 8 bits, but not the colour that stands for transparency."""
    colour = png.info["transparency"]
    stored_as = png.tile[0].args
    if stored_as == "RGB;16B":
        png.info["transparency"] = tuple(channel >> 8 for channel in colour)
    elif stored_as in ("L;2", "L;4"):
        white = 3 if stored_as == "L;2" else 15
        png.info["transparency"] = (colour & white) * 255 // white


def _in_rgb(image: Image.Image) -> Image.Image:
    """Converts strip by strip, since blending makes several copies of what it is given."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    result = Image.new("RGB", image.size, None)
    rows = _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(_on_white(_in_8_bits(strip)), (0, top))
    return result


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey, which turns nearly all of it white."""
    if not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
