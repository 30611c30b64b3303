"""How much an engine can hold at once, and how that follows from settings and memory."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from dovetail_engine.protocol.errors import ModelError

log = logging.getLogger(__name__)

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Capacity:
    max_model_len: int
    max_batch_size: int
    max_batch_tokens: int
    page_size: int
    pages: int = 0

    @property
    def longest_chunk(self) -> int:
        return min(self.max_batch_tokens, self.max_model_len)

    @property
    def draws(self) -> int:
        """Rows that the tail takes at once: a batch and its drafts, or a slice of a prompt."""
        return max(self.max_batch_size, 32)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def within(self, kv_bytes: int, token_bytes: int, length_is_explicit: bool) -> Self:
        """As many pages as fit, which must hold one sequence of `max_model_len`."""
        pages = max(kv_bytes, 0) // (token_bytes * self.page_size)
        length = min(self.max_model_len, pages * self.page_size)
        if length < self.max_model_len:
            shortage = (
                f"A sequence of {self.max_model_len} tokens needs "
                f"{self.max_model_len * token_bytes / GIB:.3g} GiB of KV cache, "
                f"and there is memory for {length} tokens"
            )
            if length_is_explicit or length == 0:
                raise ModelError(f"{shortage}. Lower max_model_len, or raise kv_cache_gb.")
            log.warning("%s, so max_model_len is lowered to that.", shortage)
        return replace(self, max_model_len=length, pages=pages)
