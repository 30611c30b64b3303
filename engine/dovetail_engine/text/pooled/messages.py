"""The message form of an input: the texts, written into the model's chat template."""

import functools
import os
from typing import Any

from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.pooling import PooledInput, Pooling, Side
from dovetail_engine.text.markers import Markers
from dovetail_engine.text.pooled.form import TextFrame, query_share
from dovetail_engine.text.pooled.reader import Excerpt, Reader, keep
from dovetail_engine.text.tokenizer import Tokenizer, encode_with

_PROBES = ("Xq7", "1 2 3 4")
"""Two texts that share no token, to show which tokens are the template's own."""


def _common_length(first: list[int], second: list[int]) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class MessageForm:
    """A reranker reads turns, so a marker that a user spells stays text. An embedder has none."""

    def __init__(self, tokenizer: Tokenizer, backend: Any, pooling: Pooling) -> None:
        assert pooling.template
        self._wrapped = tokenizer.wrapped
        self._backend = backend
        self._reader = Reader(backend)
        self._template = pooling.template
        self._roles = ("query", "document") if pooling.task == "score" else ("user",)
        self._markers = Markers(tokenizer) if pooling.task == "score" else None
        self._own_tokens = functools.lru_cache(4)(self._find_own_tokens)
        self._structured = self._template.format == "structured"
        if self._template.format == "auto" and not self._shows_texts():
            self._structured = True
        if not self._shows_texts():
            raise ModelError(
                f"The model takes its input as {' and '.join(self._roles)} messages, but its chat "
                "template does not write them. Give one that does as chat_template."
            )
        if self._markers:
            self._markers.warm_up()

    def framing(self, prompt: str, task: str | None, side: Side) -> TextFrame:
        framing = TextFrame(prompt, task, side)
        return framing._replace(overhead=len(self._encode(("",) * len(self._roles), framing)))

    def single(self, text: Excerpt, framing: TextFrame, length: int | None) -> PooledInput:
        """A cut on the left takes the template's opening too, as in sentence-transformers."""
        ids = self._encode((text.text,), framing)
        if length is not None and len(ids) > length:
            _, closing = self._own_tokens((), framing)
            ids = _cut(ids, 0, closing, length, framing.side)
        return PooledInput(ids)

    def pair(
        self, query: Excerpt, document: Excerpt, framing: TextFrame, length: int
    ) -> PooledInput:
        share = query_share(len(query.ids), len(document.ids), length - framing.overhead)
        first = self._reader.shorten(query, share, framing.side)
        second = document.text
        if len(document.ids) < min(document.length, length):
            second = self._reader.shorten(document, len(document.ids), framing.side)
        ids = self._encode((first, second), framing)
        if len(ids) > length:
            opening, closing = self._own_tokens((first,), framing)
            ids = _cut(ids, opening, closing, length, framing.side)
        return PooledInput(ids)

    def _find_own_tokens(self, earlier: tuple[str, ...], framing: TextFrame) -> tuple[int, int]:
        """How many tokens come before the last text, and how many after it."""
        first, second = (self._encode((*earlier, probe), framing) for probe in _PROBES)
        return _common_length(first, second), _common_length(first[::-1], second[::-1])

    def _shows_texts(self) -> bool:
        probes = _PROBES[: len(self._roles)]
        try:
            rendered = self._render(probes, TextFrame("", None, "right"))
        except RequestError:
            return False
        return all(probe in rendered for probe in probes)

    def _encode(self, texts: tuple[str, ...], framing: TextFrame) -> list[int]:
        if self._markers is None:
            return encode_with(self._backend, self._render(texts, framing))
        hidden = tuple(map(self._markers.hide, texts))
        framing = framing._replace(prompt=self._markers.hide(framing.prompt))
        return self._markers.encode(self._render(hidden, framing))

    def _render(self, texts: tuple[str, ...], framing: TextFrame) -> str:
        turns = [("system", framing.prompt)] if framing.prompt else []
        turns += zip(self._roles, texts, strict=True)
        messages = [{"role": role, "content": self._content(text)} for role, text in turns]
        variables = {"task": framing.task} if framing.task else {}
        variables |= self._template.variables
        try:
            rendered = self._wrapped.apply_chat_template(
                messages, chat_template=self._template.source, tokenize=False, **variables
            )
        except Exception as error:  # A template can raise anything.
            problem = f"cannot be written in the model's chat template: {error}"
            raise RequestError.for_field("prompt", problem) from error
        return str(rendered)

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._structured else text


def _cut(ids: list[int], opening: int, closing: int, length: int, side: Side) -> list[int]:
    """Cuts what lies between the first `opening` tokens and the last `closing`."""
    closing = min(closing, length)
    opening = min(opening, length - closing)
    stop = len(ids) - closing
    return ids[:opening] + keep(ids[opening:stop], length - opening - closing, side) + ids[stop:]
