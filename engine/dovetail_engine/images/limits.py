"""The limits on images. They are checked before any pixel is decoded."""

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.images import Size

MAX_FILE_BYTES = 32 << 20
MAX_REQUEST_BYTES = 128 << 20
MAX_IMAGE_PIXELS = 120_000_000
MAX_REQUEST_PIXELS = 1_200_000_000
MAX_SIDE = 65_535
"""Resizing takes memory in proportion to a side's length, however few the pixels are."""

IMAGE_TOO_LARGE = "image_too_large"
"""The code of a `RequestError` for an image that is past a limit, or takes its request past one."""


def _too_large(param: str, problem: str) -> RequestError:
    return RequestError.for_field(param, problem, IMAGE_TOO_LARGE)


def check_file_bytes(count: int, param: str) -> None:
    if count > MAX_FILE_BYTES:
        problem = f"is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for one image's file."
        raise _too_large(param, problem)


def check_request_bytes(count: int, param: str) -> None:
    """`count` is the sum over the request's images up to the one that `param` names."""
    if count > MAX_REQUEST_BYTES:
        problem = (
            f"takes the request's images past {MAX_REQUEST_BYTES >> 20} MiB, which is the limit."
        )
        raise _too_large(param, problem)


def check_size(size: Size, param: str) -> None:
    shape = f"is {size.width} × {size.height} pixels"
    if size.width * size.height > MAX_IMAGE_PIXELS:
        raise _too_large(param, f"{shape}, but an image can have at most {MAX_IMAGE_PIXELS:,}.")
    if max(size.width, size.height) > MAX_SIDE:
        raise _too_large(param, f"{shape}, but a side can have at most {MAX_SIDE:,}.")


def check_request_pixels(count: int, param: str) -> None:
    """`count` is the sum over the request's images up to the one that `param` names."""
    if count > MAX_REQUEST_PIXELS:
        problem = (
            f"takes the request's images past {MAX_REQUEST_PIXELS:,} pixels, which is the limit."
        )
        raise _too_large(param, problem)


def check_image_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise RequestError(
            f"The request has {count} images, but max_images allows at most {max_images}.",
            "messages",
            "too_many_images",
        )
