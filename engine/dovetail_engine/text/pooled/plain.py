"""The usual form of an input: the texts, between the special tokens that the tokenizer adds."""

import tokenizers

from dovetail_engine.protocol.pooling import PooledInput, Pooling, Side
from dovetail_engine.text.pooled.form import TextFrame, query_share
from dovetail_engine.text.pooled.reader import Excerpt, keep


class PlainForm:
    def __init__(self, backend: tokenizers.Tokenizer, pooling: Pooling) -> None:
        self._backend = backend
        self._include_prompt = pooling.include_prompt
        probe = backend.encode("a", "a" if pooling.task == "score" else None)
        self._markers: list[list[int]] = [[]]
        """The special tokens before, between and after the texts."""
        for token, text in zip(probe.ids, probe.sequence_ids, strict=True):
            if text is None:
                self._markers[-1].append(token)
            elif len(self._markers) == text + 1:
                self._markers.append([])
        self._second_type_markers = probe.type_ids.count(1) - probe.sequence_ids.count(1)
        self._has_types = pooling.token_types and any(probe.type_ids)

    def framing(self, prompt: str, task: str | None, side: Side) -> TextFrame:
        unpooled = 0
        if prompt and not self._include_prompt:
            unpooled = len(self._backend.encode(prompt).ids) - bool(self._markers[-1])
        overhead = sum(map(len, self._markers))
        return TextFrame(prompt, task, side, overhead=overhead, prefix=prompt, unpooled=unpooled)

    def single(self, text: Excerpt, framing: TextFrame, length: int | None) -> PooledInput:
        text_ids = text.ids
        if length is not None:
            text_ids = keep(text_ids, length - framing.overhead, framing.side)
        ids = self._markers[0] + text_ids + self._markers[-1]
        return PooledInput(ids, unpooled=min(framing.unpooled, len(ids) - 1))

    def pair(
        self, query: Excerpt, document: Excerpt, framing: TextFrame, length: int
    ) -> PooledInput:
        before, between, after = self._markers
        room = length - framing.overhead
        share = query_share(len(query.ids), len(document.ids), room)
        first = keep(query.ids, share, framing.side)
        second = keep(document.ids, room - share, framing.side)
        ids = before + first + between + second + after
        boundary = len(ids) - len(second) - self._second_type_markers
        return PooledInput(ids, second_segment=boundary if self._has_types else 0)

    def cut_ids(self, ids: list[int], length: int, side: Side) -> list[int]:
        """Cuts the ids that a caller made, and keeps the special tokens at their ends."""
        if len(ids) <= length:
            return ids
        start = len(self._markers[0])
        stop = len(ids) - len(self._markers[-1])
        room = max(length - sum(map(len, self._markers)), 0)
        return ids[:start] + keep(ids[start:stop], room, side) + ids[stop:]
