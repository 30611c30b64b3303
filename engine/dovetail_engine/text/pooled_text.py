"""Tokenises the inputs of embedders and cross-encoders, as sentence-transformers does."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.pooling import Pooling
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.tokenizer import Tokenizer


class PooledInput(NamedTuple):
    ids: list[int]
    second_segment: int = 0


class Window(NamedTuple):
    """How long an input may be, and how to name one that is not."""

    size: int
    truncate: int | None
    """The field `truncate_prompt_tokens`, where -1 stands for `size`."""
    param: str = ""
    """The field that lists the inputs, if there is one."""

    def room(self, markers: int) -> int | None:
        """How many of a text's own tokens are kept, if it is to be cut."""
        if self.truncate is None:
            return None
        length = self.size if self.truncate == -1 else self.truncate
        if not (isinstance(length, int) and markers < length <= self.size):
            problem = f"must be -1, or from {markers + 1} to {self.size} for this model."
            raise RequestError.for_field("truncate_prompt_tokens", problem)
        return length - markers

    def check(self, inputs: Sequence[PooledInput], vocab_size: int) -> None:
        for index, (ids, _) in enumerate(inputs):
            where = f"{self.param}[{index}]" if self.param else "prompt"
            if not ids:
                raise RequestError.for_field(where, "is empty.")
            if min(ids) < 0 or max(ids) >= vocab_size:
                raise RequestError.for_field(
                    where,
                    f"holds a token id outside this model's, which run from 0 to {vocab_size - 1}. "
                    "LangChain sends tiktoken's ids unless check_embedding_ctx_length is False.",
                )
            if len(ids) > self.size:
                raise RequestError(
                    f"This model's maximum context length is {self.size} tokens. However, {where} "
                    f"comes to {len(ids)}. Please shorten it, or set truncate_prompt_tokens.",
                    where,
                    "context_length_exceeded",
                )


class PooledText:
    """Only the tokenizer's template adds special tokens. Their spellings in a text stay text."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling) -> None:
        self._pooling, self._size = pooling, tokenizer.vocabulary.size
        self._backend = copy.deepcopy(tokenizer.backend)
        self._backend.encode_special_tokens = True
        self._unknown = tokenizer.wrapped.unk_token_id
        self._special = {token for token, added in tokenizer.added.items() if added.special}
        probe = self._backend.encode("a", "a" if pooling.task == "score" else None)
        self._markers: list[list[int]] = [[]]
        """The special tokens before, between and after the texts."""
        for token, text in zip(probe.ids, probe.sequence_ids, strict=True):
            if text is None:
                self._markers[-1].append(token)
            elif len(self._markers) == text + 1:
                self._markers.append([])
        self._second_length = probe.type_ids.count(1) - probe.sequence_ids.count(1)
        self._has_types = any(probe.type_ids)

    def encode(self, text: str) -> list[int]:
        """The ids of one text, however long it is."""
        return self._markers[0] + self._encode([self._pooling.prompt + text])[0] + self._markers[-1]

    def texts(self, given: Sequence[str | Sequence[int]], window: Window) -> list[PooledInput]:
        """Token ids are used as they are, apart from truncation."""
        before, after = self._markers[0], self._markers[-1]
        room = window.room(len(before) + len(after))
        texts = [self._pooling.prompt + text for text in given if isinstance(text, str)]
        encoded, inputs = iter(self._encode(texts)), []
        for each in given:
            if isinstance(each, str):
                inputs.append(PooledInput(before + next(encoded)[:room] + after))
            elif room and len(each) > (kept := len(before) + room) + len(after):
                inputs.append(PooledInput([*each[:kept], *each[len(each) - len(after) :]]))
            else:
                inputs.append(PooledInput(list(each)))
        window.check(inputs, self._size)
        return inputs

    def pairs(self, pairs: Sequence[tuple[str, str]], window: Window) -> list[PooledInput]:
        before, between, after = self._markers
        room = window.room(sum(map(len, self._markers)))
        pairs = [(self._pooling.prompt + first, second) for first, second in pairs]
        texts = [*dict.fromkeys(text for pair in pairs for text in pair)]
        encoded, inputs = dict(zip(texts, self._encode(texts), strict=True)), []
        for pair in pairs:
            first, second = _within(encoded[pair[0]], encoded[pair[1]], room)
            ids = before + first + between + second + after
            boundary = len(ids) - len(second) - self._second_length
            inputs.append(PooledInput(ids, boundary * self._has_types))
            if len(ids) > window.size:  # A long query is not copied for each document.
                break
        window.check(inputs, self._size)
        return inputs

    def _encode(self, texts: list[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._pooling.lowercase else texts
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._without_special(encoding.ids) for encoding in encodings]

    def _without_special(self, ids: list[int]) -> list[int]:
        """A Unigram model finds a special token's spelling among its ordinary pieces."""
        if self._unknown is None or self._special.isdisjoint(ids):
            return ids
        return [self._unknown if token in self._special else token for token in ids]


def _within(first: list[int], second: list[int], room: int | None) -> tuple[list[int], list[int]]:
    """The longer text is cut first."""
    if room is None or len(first) + len(second) <= room:
        return first, second
    shorter = min(len(first), len(second), room // 2)
    kept = shorter if len(first) <= len(second) else room - shorter
    return first[:kept], second[: room - kept]


def pooled_requests(
    request_id: str, inputs: Sequence[PooledInput], priority: int = 0, cache_salt: str | None = None
) -> list[Request]:
    shared = SamplingParams(max_tokens=0, priority=priority, cache_salt=cache_salt)
    return [
        Request(request_id, index, ids, shared, 0, pooled=True, second_segment=boundary)
        for index, (ids, boundary) in enumerate(inputs)
    ]
