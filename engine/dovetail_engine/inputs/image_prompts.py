"""Lays out a chat's images in its prompt: their detail, their tokens and their runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dovetail_engine.images.files import INVALID_IMAGE
from dovetail_engine.images.layout import ImageLayout
from dovetail_engine.images.sources import ImageFile
from dovetail_engine.protocol.errors import ContextLengthError, RequestError
from dovetail_engine.protocol.images import Grid, ImageRun, PromptImage
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.image_tags import replace_tags, tagged_images
from dovetail_engine.text.tokenizer import Tokenizer

_REDUCED_SHARE = 7 / 8
"""A prompt whose images must be reduced is made to leave the rest of the window for its answer."""
_ALWAYS_LAID_OUT = 1 << 20
"""The routes that count tokens get a prompt of up to this many, even if it is past the window."""


class ImagePrompt(NamedTuple):
    ids: list[int]
    images: tuple[PromptImage, ...] = ()

    def truncated(self, params: SamplingParams, max_model_len: int) -> "ImagePrompt":
        """Gives what `truncate_prompt_tokens` keeps. An image is kept whole or left out whole."""
        ids = params.truncated(self.ids, max_model_len)
        first = len(self.ids) - len(ids) if params.truncation_side == "left" else 0
        end = first + len(ids)
        kept = []
        for image in self.images:
            if first <= image.runs[0].start and image.runs[-1].end <= end:
                runs = tuple(ImageRun(run.start - first, run.grid) for run in image.runs)
                kept.append(replace(image, runs=runs))
            elif first < image.runs[-1].end and image.runs[0].start < end:
                problem = f"would cut through the image in {image.param}."
                raise RequestError.for_field("truncate_prompt_tokens", problem)
        return ImagePrompt(ids, tuple(kept))


class _PlannedImage(NamedTuple):
    file: ImageFile
    reduction: int
    grids: list[Grid]


@dataclass(frozen=True, kw_only=True)
class ImagePrompter:
    """Makes the prompt of one rendered chat, whose tags number the `files`."""

    layout: ImageLayout
    max_image_tokens: int | None
    tokenizer: Tokenizer
    tokenise: Callable[[str], list[int]]
    rendered: str
    files: Sequence[ImageFile]

    def prompt(self, max_model_len: int, truncates: bool) -> ImagePrompt:
        """Images whose detail is `auto` are reduced only if the prompt would not fit otherwise."""
        has_auto = any(file.part.detail in (None, "auto") for file in self.files)
        for reduction in range(self.layout.max_reduction + 1 if has_auto else 1):
            plan = {number: self._plan(number, reduction) for number in range(len(self.files))}
            images = [plan[number] for number in tagged_images(self.rendered)]
            ids = self._with_one_token_a_run(plan)
            length = len(ids) + sum(grid.tokens - 1 for image in images for grid in image.grids)
            if length <= (max_model_len * _REDUCED_SHARE if reduction else max_model_len - 1):
                break
        if length > max(max_model_len, _ALWAYS_LAID_OUT) and not truncates:
            raise ContextLengthError(max_model_len, length)
        return self._expanded(ids, images)

    def _plan(self, number: int, auto_reduction: int) -> _PlannedImage:
        file = self.files[number]
        reductions = {"low": self.layout.max_reduction, "high": 0, "original": 0}
        reduction = reductions.get(file.part.detail, auto_reduction)
        try:
            while reduction < self.layout.max_reduction and self._is_too_long(file, reduction):
                reduction += 1
            return _PlannedImage(file, reduction, self.layout.grids(file.size, reduction))
        except ValueError as error:
            problem = f"{error}, so this model cannot read it."
            raise RequestError.for_field(file.part.param, problem, INVALID_IMAGE) from None

    def _is_too_long(self, file: ImageFile, reduction: int) -> bool:
        if self.max_image_tokens is None:
            return False
        grids = self.layout.grids(file.size, reduction)
        return sum(grid.tokens for grid in grids) > self.max_image_tokens

    def _with_one_token_a_run(self, plan: dict[int, _PlannedImage]) -> list[int]:
        """The text is tokenised as a whole, since an image's newlines can merge with others."""

        def text(number: int) -> str:
            image = plan[number]
            spell = self.tokenizer.backend.id_to_token
            return self.layout.text(image.file.size, image.reduction, spell)

        return self.tokenise(replace_tags(self.rendered, text))

    def _expanded(self, short_ids: list[int], images: list[_PlannedImage]) -> ImagePrompt:
        token = self.layout.token
        if short_ids.count(token) != sum(len(image.grids) for image in images):
            problem = "cannot have images, since the tokenizer does not keep their placeholder."
            raise RequestError.for_field("messages", problem)
        # Features take the placeholder's place, so it needs no row in the embedding table.
        placeholder = token if token < self.tokenizer.vocabulary.size else 0
        texts = _split(short_ids, token)
        ids = next(texts)
        prompt_images = []
        for file, reduction, grids in images:
            runs = []
            for grid in grids:
                runs.append(ImageRun(len(ids), grid))
                ids += [placeholder] * grid.tokens
                ids += next(texts)
            prompt_images.append(
                PromptImage(file.data, file.digest, reduction, tuple(runs), file.part.param)
            )
        return ImagePrompt(ids, tuple(prompt_images))


def _split(ids: list[int], separator: int) -> Iterator[list[int]]:
    start = 0
    for _ in range(ids.count(separator)):
        end = ids.index(separator, start)
        yield ids[start:end]
        start = end + 1
    yield ids[start:]
