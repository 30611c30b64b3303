"""Images' files, as cameras and editors save them and as they get damaged."""

import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from transformers.image_transforms import convert_to_rgb

from dovetail_engine import RequestError
from dovetail_engine.images.files import decode, encode, read_size
from tests.engine.images.pictures import exif, picture, png, png_chunk, saved

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

FRAMES = {"save_all": True, "append_images": [picture(seed=1)]}
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
ORDINARY = {
    "JPEG": saved(picture(), "JPEG"),
    "progressive JPEG": saved(picture(), "JPEG", progressive=True, comment=b"Hello"),
    "grey JPEG": saved(picture(mode="L"), "JPEG"),
    "CMYK JPEG": saved(picture(mode="CMYK"), "JPEG"),
    "RGB JPEG": saved(picture(), "JPEG", keep_rgb=True),
    "JPEG with a profile": saved(picture(), "JPEG", icc_profile=bytes(200_000)),
    "JPEG turned by XMP": saved(picture(), "JPEG", xmp=XMP),
    "JPEG with a video after it": saved(picture(), "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(999),
    "padded JPEG": saved(picture(), "JPEG").replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
    "MPO": saved(picture(), "MPO", exif=exif(6), **FRAMES),
    **{f"{mode} PNG": saved(picture(mode=mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    "palette with one clear colour": saved(picture().quantize(4), transparency=1),
    "grey with a clear level": saved(
        picture(mode="L"), transparency=picture(mode="L").getpixel((0, 0))
    ),
    "RGB with a clear colour": saved(picture(), transparency=picture().getpixel((0, 0))),
    "animated PNG": saved(picture(), **FRAMES),
    "16-bit RGB PNG": png(2, 1, b"\0" + bytes(range(10, 250, 20)), depth=16, colour_type=2),
    "PNG of several strips": saved(picture(1100, 1000, "LA"), compress_level=0),
    "1 x 1": saved(picture(1, 1)),
    "1 x 9": saved(picture(1, 9, "RGBA")),
    "lossy WebP": saved(picture(), "WebP"),
    "lossless WebP": saved(picture(), "WebP", lossless=True),
    "WebP with alpha": saved(picture(mode="RGBA"), "WebP"),
    "animated WebP": saved(picture(), "WebP", **FRAMES),
    "GIF": saved(picture(), "GIF", comment=b"long " * 200),
    "animated GIF": saved(
        picture().quantize(4), "GIF", transparency=2, disposal=2, loop=0, **FRAMES
    ),
    "GIF past its screen": b"GIF87a\1\0\1\0" + saved(picture(), "GIF")[10:],
}
SMALL = [data for data in ORDINARY.values() if len(data) < 5000]


def as_transformers_sees(data):
    return convert_to_rgb(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), return_numpy=True)


def pixels(data):
    image = decode(data, "the part")
    assert image.mode == "RGB"
    assert image.size == read_size(data, "the part")
    return np.asarray(image)


def refusal(function, data):
    with pytest.raises(RequestError) as caught:
        function(data, "the part")
    assert caught.value.param == "the part"
    assert str(caught.value).startswith("the part ")
    return str(caught.value)


@pytest.mark.parametrize("name", ORDINARY)
def test_a_file_gives_the_pixels_that_transformers_gets(name):
    assert np.array_equal(pixels(ORDINARY[name]), as_transformers_sees(ORDINARY[name]))


@pytest.mark.parametrize("name", ORDINARY)
def test_a_pil_image_gives_the_pixels_of_its_file(name):
    data, size = encode(Image.open(io.BytesIO(ORDINARY[name])), "the part")
    assert size == read_size(ORDINARY[name], "the part")
    assert np.array_equal(pixels(data), pixels(ORDINARY[name]))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WebP"])
@pytest.mark.parametrize("endian", "<>")
def test_every_orientation_is_turned_upright(file_format, endian):
    seen = set()
    for orientation in range(1, 9):
        tags = exif(orientation)
        tags.endian = endian
        data = saved(picture(), file_format, exif=tags.tobytes())
        assert np.array_equal(pixels(data), as_transformers_sees(data))
        seen.add(pixels(data).tobytes())
    assert len(seen) == 8


def test_an_orientation_after_a_pngs_pixels_counts():
    data = png(2, 1, b"\0\1\2", after=png_chunk(b"eXIf", exif(6).tobytes()[6:]))
    assert pixels(data)[..., 0].tolist() == [[1], [2]]


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WebP"])
@pytest.mark.parametrize(
    "tags", [b"junk", b"II*\0\xff\xff\xff\x7f", exif(6).tobytes()[6:24], exif(9).tobytes()[6:]]
)
def test_broken_exif_leaves_an_image_as_it_is_stored(file_format, tags):
    data = saved(picture(), file_format, exif=b"Exif\0\0" + tags)
    assert np.array_equal(pixels(data), pixels(saved(picture(), file_format)))


def test_metadata_that_pillow_would_refuse_is_passed_over():
    profile = png_chunk(b"iCCP", b"name\0\0" + zlib.compress(bytes(2 << 20)))
    bad_checksum = png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)
    data = png(1, 1, b"\0\7", before=profile + bad_checksum, after=profile)
    assert pixels(data).tolist() == [[[7, 7, 7]]]


def test_transparency_in_a_palette_is_blended_onto_white():
    palette = png_chunk(b"PLTE", bytes(9)) + png_chunk(b"tRNS", bytes([0, 51, 255]))
    data = png(3, 1, b"\0\0\1\2", colour_type=3, before=palette)
    assert pixels(data)[0, :, 0].tolist() == [255, 204, 0]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "clear", "expected"),
    [
        (16, 0, "1234 1235 8000", "", [0x12, 0x12, 0x80]),
        (16, 0, "1234 1235 8000", "1234", [255, 0x12, 0x80]),
        (16, 2, "123456789abc 000100020003 800080008000", "123456789abc", [255, 0, 0x80]),
        (4, 0, "1230", "0002", [17, 255, 51]),
        (2, 0, "18", "0001", [0, 255, 170]),
        (1, 0, "40", "0000", [255, 255, 255]),
    ],
)
def test_other_depths_are_scaled_with_their_clear_colour(depth, colour_type, row, clear, expected):
    before = png_chunk(b"tRNS", bytes.fromhex(clear)) if clear else b""
    data = png(3, 1, b"\0" + bytes.fromhex(row), depth, colour_type, before)
    assert pixels(data)[0, :, 0].tolist() == expected


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WebP", "GIF"])
@pytest.mark.parametrize("share", [0.005, 0.5, 0.95])
def test_a_file_that_is_cut_off_is_refused(file_format, share):
    data = saved(picture(64, 64), file_format)
    message = refusal(decode, data[: max(int(len(data) * share), 13)])
    assert f"{file_format} file that is cut off" in message


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0", "a HEIC image"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "an AVIF image"),
        (b'<?xml version="1.0"?>\n<svg xmlns="x"/>', "an SVG image"),
        (saved(picture(), "TIFF"), "a TIFF image"),
        (saved(picture(), "BMP"), "a BMP image"),
        (b"<!DOCTYPE html>", "a web page"),
        (saved(picture(), "EPS"), "in an unknown format"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_told_which_are_taken(data, what):
    expected = f"the part is {what}, but an image must be JPEG, PNG, WebP or GIF."
    assert refusal(read_size, data) == refusal(decode, data) == expected


def claiming(file_format, width, height):
    """A small file whose header claims a size."""
    data = saved(picture(), file_format, exif=exif(1))
    if file_format == "JPEG":
        return data.replace(struct.pack(">HH", 16, 24), struct.pack(">HH", height, width), 1)
    if file_format == "WebP":
        sides = b"".join((side - 1).to_bytes(3, "little") for side in (width, height))
        return data[:24] + sides + data[30:]
    if file_format == "GIF":
        return data.replace(
            b",\0\0\0\0\x18\0\x10\0", b",\0\0\0\0" + struct.pack("<HH", width, height)
        )
    return png(width, height)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WebP", "GIF"])
def test_a_size_is_read_and_a_bomb_refused_before_pillow_sees_the_file(file_format, monkeypatch):
    largest = claiming(file_format, 12_000, 10_000)
    bomb = claiming(file_format, 12_001, 10_000)
    monkeypatch.delattr(ImageFile.ImageFile, "__init__")
    assert read_size(largest, "the part") == (12_000, 10_000)
    for function in (read_size, decode):
        assert "12001 × 10000 pixels, but an image can have at most" in refusal(function, bomb)


def test_pillows_own_limit_neither_warns_nor_changes(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 24 * 16 - 1)
    assert pixels(ORDINARY["JPEG"]).shape == pixels(ORDINARY["RGB PNG"]).shape == (16, 24, 3)
    assert Image.MAX_IMAGE_PIXELS == 24 * 16 - 1


def test_a_long_side_a_long_file_and_no_pixels_are_refused():
    assert read_size(png(1, 65_535), "the part") == (1, 65_535)
    assert "a side can have at most 65,535" in refusal(read_size, png(1, 100_000_000))
    assert "32 MiB" in refusal(read_size, png(1, 1).ljust((32 << 20) + 1))
    assert "damaged" in refusal(read_size, png(0, 1))


@pytest.mark.parametrize(
    ("function", "name", "mark", "filler"),
    [
        (read_size, "JPEG", b"\xff\xdb", b"\xff\xfe\0\2"),
        (read_size, "RGB PNG", b"IDAT", None),
        (read_size, "GIF", b"!\xfe", b"!\xfe\0"),
        (decode, "progressive JPEG", b"\xff\xd9", b"\xff\xda\0\x08\1\1\0\1\x3f\0"),
    ],
)
def test_a_file_of_endless_empty_parts_is_refused(function, name, mark, filler):
    data = ORDINARY[name]
    at = data.index(mark) if filler else data.index(mark) - 4
    filler = filler or png_chunk(b"tEXt", b"")
    assert "damaged" in refusal(function, data[:at] + filler * 5000 + data[at:])


@given(st.sampled_from(SMALL), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255))))
def test_a_damaged_file_is_refused_or_has_the_size_of_its_header(data, changes):
    damaged = bytearray(data)
    for at, value in changes:
        damaged[at % len(damaged)] = value
    with contextlib.suppress(RequestError):
        size = read_size(bytes(damaged), "the part")
        if size.width * size.height < 1 << 20:
            assert decode(bytes(damaged), "the part").size == size
