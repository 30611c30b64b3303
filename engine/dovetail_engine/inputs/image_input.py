"""Decides whether a model takes a chat's images, and gets their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dovetail_engine.images.fetching import Fetcher
from dovetail_engine.images.layout import ImageLayout
from dovetail_engine.images.limits import check_image_count
from dovetail_engine.images.parts import ImagePart, find_images
from dovetail_engine.images.sources import ImageFile, read_files
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    layout: ImageLayout | None
    why_none: str
    """If there is no layout, a sentence that tells a client why."""
    max_images: int
    max_image_tokens: int | None
    fetcher: Fetcher

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: EngineOptions, has_tokens: bool) -> Self:
        """`has_tokens` says whether the tokenizer has those that stand for an image."""
        layout = None
        why_none = ""
        if checkpoint.vision is None:
            why_none = checkpoint.why_no_images
        elif options.language_model_only:
            why_none = "This model reads only text, because language_model_only is set."
        elif not has_tokens:
            why_none = "This model reads only text, because its tokenizer has no image token."
        else:
            layout = checkpoint.vision.layout
        return cls(
            layout=layout,
            why_none=why_none,
            max_images=options.max_images,
            max_image_tokens=options.max_image_tokens,
            fetcher=Fetcher(options.allowed_media_domains or ()),
        )

    def needs_fetching(self, messages: Sequence[object]) -> bool:
        can_fetch = self.layout is not None and self.fetcher.has_hosts
        return can_fetch and any(part.is_remote for part in find_images(messages))

    def read(self, messages: Sequence[object]) -> list[ImageFile]:
        parts = self._checked_parts(messages)
        if any(part.is_remote for part in parts):
            parts = self.fetcher.fetch(parts)
        return read_files(parts)

    def _checked_parts(self, messages: Sequence[object]) -> list[ImagePart]:
        """With no layout, an image in a tool's result is left where it is, and becomes a note."""
        parts = [*find_images(messages)]
        if self.layout is None:
            if refused := next((part for part in parts if part.role != "tool"), None):
                raise RequestError.for_field(refused.param, f"is an image. {self.why_none}")
            return []
        check_image_count(len(parts), self.max_images)
        for part in parts:
            part.check()
        return parts
