"""How much an engine can hold at once: sequences, tokens in a step, and KV pages."""

import bisect
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from dovetail_engine.cache.specs import CacheSpec
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.images import ImageSpec

log = logging.getLogger(__name__)

GIB = 2**30
_MIN_DRAFT_ROWS = 32  # Even a full batch has room for so many draft tokens.


@dataclass(frozen=True, kw_only=True)
class Capacity:
    max_model_len: int
    max_batch_size: int
    max_batch_tokens: int
    page_size: int
    groups: tuple[CacheSpec, ...]
    """The spec of each group of layers. A sequence has a page table for each."""
    pages: int = 0
    states: int = 0
    """Recurrent states, if the model has any: one for each running sequence, and the snapshots."""
    max_loras: int = 0
    expert_lora_rank: int = 0
    """The highest rank that an adapter may have on experts."""
    encoder_tokens: int = 0
    """An encoder's step packs whole texts up to this many tokens, or has one longer text alone."""
    short_window: int = 0
    """Under longrope, a longer sequence than this has other factors. It is 0 if none can be."""
    images: ImageSpec | None = None
    """None unless steps may have the rows of images."""

    def with_images(self, spec: ImageSpec) -> Self:
        """A step has room for a two-way run beside a full batch, since such a run cannot be cut."""
        spec = replace(spec, longest_run=min(spec.longest_run, self.max_model_len))
        needed = 0 if spec.two_way == "none" else spec.longest_run + self.max_batch_size
        return replace(self, images=spec, max_batch_tokens=max(self.max_batch_tokens, needed))

    @property
    def longest_chunk(self) -> int:
        return min(self.max_batch_tokens, self.max_model_len)

    @property
    def max_sampled_rows(self) -> int:
        """The rows of logits that exist at once: a batch and its drafts, or part of a prompt."""
        return self.max_batch_size + max(_MIN_DRAFT_ROWS, self.max_batch_size // 4)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def group_pages(self, spec: CacheSpec, length: int) -> int:
        """The most pages that a group holds at once for a sequence of this length."""
        span = length - spec.first_needed(max(length - self.max_batch_tokens, 0))
        # A span that starts in the middle of a page can touch one more.
        return min(self.pages_for(span) + 1, self.pages_for(length))

    def sequence_pages(self, length: int) -> int:
        return sum(self.group_pages(spec, length) for spec in self.groups)

    @property
    def batch_pages(self) -> int:
        """What a full batch of the longest sequences holds."""
        return self.max_batch_size * self.sequence_pages(self.max_model_len)

    def longest_within(self, pages: int) -> int:
        return bisect.bisect(range(1, self.max_model_len + 1), pages, key=self.sequence_pages)

    def within(
        self,
        kv_bytes: int,
        token_bytes: int,
        length_is_explicit: bool,
        state_bytes: int = 0,
        memory_varies: bool = False,
    ) -> Self:
        """This capacity with as many pages as fit. They must hold a sequence of `max_model_len`.

        Recurrent states take up to half of the memory, or what a full batch's pages leave.

        The window is part of the fingerprint. So if `memory_varies` between starts, a window that
        has to be lowered is rounded down to a power of two, or to one and a half times one.
        """
        page_bytes = token_bytes * self.page_size
        states = self.states
        if state_bytes:
            if state_bytes > kv_bytes:
                raise ModelError(
                    f"A sequence's recurrent state needs {state_bytes / GIB:.3g} GiB, and the KV "
                    f"cache has {max(kv_bytes, 0) / GIB:.3g} GiB. Raise kv_cache_gb."
                )
            room = max(kv_bytes // 2, kv_bytes - self.batch_pages * page_bytes, state_bytes)
            states = min(states, room // state_bytes)
        # A pipeline stage may have no paged layer, and then it leaves the count to the others.
        spare = max(kv_bytes - states * state_bytes, 0)
        pages = spare // page_bytes if page_bytes else sys.maxsize
        length = self.longest_within(pages)
        if length < self.max_model_len:
            needed = self.sequence_pages(self.max_model_len) * page_bytes
            shortage = (
                f"A sequence of {self.max_model_len} tokens needs {needed / GIB:.3g} GiB of KV "
                f"cache, and there is memory for {length} tokens"
            )
            if length_is_explicit or length == 0:
                raise ModelError(f"{shortage}. Lower max_model_len, or raise kv_cache_gb.")
            if memory_varies:
                length -= length % (1 << max(length.bit_length() - 2, 0))
            log.warning("%s, so max_model_len is lowered to %d.", shortage, length)
        return replace(self, max_model_len=length, pages=pages, states=states)

    def shared_with(self, others: Sequence[Self]) -> Self:
        """A page or a state has the same number in every stage, so all get the fewest."""
        every = [self, *others]
        return replace(
            min(every, key=lambda each: each.pages),
            states=min(each.states for each in every),
            expert_lora_rank=min(each.expert_lora_rank for each in every),
        )
