"""Bans the end tokens until `min_tokens` tokens have been generated."""

from collections.abc import Iterable

import numpy as np

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule


class MinTokens(Rule):
    def __init__(self, count: int, end_tokens: Iterable[int]) -> None:
        self._left = count
        self._end_tokens = np.array(sorted(end_tokens), np.int32)

    def edit(self, metadata: SamplingMetadata) -> None:
        if self._left > 0:
            metadata.ban(self._end_tokens)

    def observe(self, event: TokenEvent) -> None:
        self._left -= 1
