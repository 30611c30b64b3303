"""Limits the draw to a request's `allowed_token_ids`."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule


def check_some_allowed(allowed: Collection[int], bans: Mapping[str, Iterable[int]]) -> None:
    """Refuses a request whose first draw would have no token. `bans` are keyed by their cause."""
    left = set(allowed)
    causes = []
    for cause, tokens in bans.items():
        if banned := left.intersection(tokens):
            left -= banned
            causes.append(cause)
    if not left:
        problem = f"holds no token that can be drawn: each is banned by {' or '.join(causes)}."
        raise RequestError.for_field("allowed_token_ids", problem)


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
