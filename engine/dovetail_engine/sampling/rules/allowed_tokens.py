"""Limits the draw to a request's `allowed_token_ids`."""

from collections.abc import Collection

import numpy as np

from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule


class AllowedTokens(Rule):
    stateful = False

    def __init__(self, ids: Collection[int], vocab_size: int) -> None:
        self._only = next(iter(ids)) if len(ids) == 1 else None
        flags = np.zeros(-(-vocab_size // 32) * 32, bool)
        flags[list(ids)] = True
        self._mask = np.packbits(flags, bitorder="little").view(np.int32)

    def edit(self, metadata: SamplingMetadata) -> None:
        if metadata.forced is None and metadata.mask is None and "bans" not in metadata.changes:
            metadata.forced = self._only
        metadata.allow_only(self._mask)
