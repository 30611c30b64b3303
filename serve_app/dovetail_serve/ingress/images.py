"""What the routes that take images share. The engine reads the images themselves."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from dovetail_engine.images.parts import find_images
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.text.chat import Chat
from dovetail_serve.ingress.schema import UNSUPPORTED, Json, RequestObject

_NO_FILES = "is not supported, since this server stores no files. Send the image itself, in base64."

_PLACEHOLDERS = (
    "An image's ids are placeholders, which say nothing of its content. A prompt with images "
    "cannot be sent again as ids: send its messages."
)
PromptIds = Annotated[list[int], Field(description=_PLACEHOLDERS)]


class ImageBody(RequestObject):
    """A body that may hold images, and so may be larger than others."""

    @abstractmethod
    def chat(self) -> Chat: ...

    def image_data_length(self) -> int:
        """Count the characters of its inline images."""
        parts = (part for part in find_images(self.chat().messages) if not part.is_remote)
        return sum(len(part.source) for part in parts if isinstance(part.source, str))


@dataclass(frozen=True, kw_only=True)
class SentImage:
    """An image of a protocol that is transcribed into chat messages."""

    path: str
    """Its place in the request."""
    url: object = field(default=None, repr=False)
    detail: object = None
    fault: RequestError | None = None
    """Only a model that takes images raises this. For another, a tool's image becomes a note."""
    keeps_size: bool = False
    """Whether the client would rather have an error than have it scaled down."""

    @staticmethod
    def stored(path: str, file_field: str) -> "SentImage":
        """One that names an uploaded file."""
        fault = RequestError.for_field(f"{path}.{file_field}", _NO_FILES, UNSUPPORTED)
        return SentImage(path=path, fault=fault)

    def chat_part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.url, "detail": self.detail}}
