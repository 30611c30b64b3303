"""An image in Anthropic's Messages protocol."""

import functools
import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from dovetail_engine.images.files import read_size
from dovetail_engine.images.limits import IMAGE_TOO_LARGE
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.images import PromptImage
from dovetail_serve.ingress.images import SentImage
from dovetail_serve.ingress.schema import DescribedAs, RequestObject


class Base64Source(BaseModel):
    type: Literal["base64"]
    media_type: str = ""
    """The file's own bytes decide its format."""
    data: str


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class Transformations(RequestObject):
    oversized_image: Literal["downsize", "error"] = "downsize"
    """With error, an image gets a 400 if the model would read fewer pixels than it has."""


class ImageBlock(RequestObject):
    type: Literal["image"]
    source: Annotated[Any, DescribedAs(Base64Source | UrlSource)] = None
    transformations: Transformations = Transformations()

    @functools.cached_property
    def url(self) -> str | None:
        match self.source:
            case {"type": "base64", "data": str(data)}:
                return f"data:;base64,{data}"
            case {"type": "url", "url": str(url)}:
                return url
        return None

    def sent_at(self, path: str) -> SentImage:
        if self.url is not None:
            keeps_size = self.transformations.oversized_image == "error"
            detail = "high" if keeps_size else None
            return SentImage(path=path, url=self.url, detail=detail, keeps_size=keeps_size)
        if isinstance(self.source, dict) and self.source.get("type") == "file":
            return SentImage.stored(path, "source.file_id")
        problem = "must have the type base64 and a string as data, or the type url and a url."
        return SentImage(path=path, fault=RequestError.for_field(f"{path}.source", problem))


def check_not_scaled_down(image: PromptImage, pixels_per_token: int) -> None:
    """Rounding each side to a whole number of tokens does not count as scaling."""
    width, height = read_size(image.data, image.param)
    pixels_read = pixels_per_token * sum(run.grid.tokens for run in image.runs)
    rounding = math.sqrt(pixels_per_token) / 2
    if max(width - rounding, 0) * max(height - rounding, 0) > pixels_read:
        scale = math.sqrt(pixels_read / (width * height))
        problem = (
            f"is {width} × {height} pixels, which this model would scale down to about "
            f"{int(width * scale)} × {int(height * scale)}, and its oversized_image is error."
        )
        raise RequestError.for_field(image.param, problem, IMAGE_TOO_LARGE)
