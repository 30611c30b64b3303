"""`min_tokens`."""

from collections.abc import Iterable

import numpy as np

from dovetail_engine.decoding.plan import RowPlan
from dovetail_engine.decoding.rules import Rule
from dovetail_engine.request import TokenEvent


class MinTokens(Rule):
    def __init__(self, count: int, end_tokens: Iterable[int]) -> None:
        self._left = count
        self._end_tokens = np.array(sorted(end_tokens), np.int32)

    def edit(self, plan: RowPlan) -> None:
        if self._left > 0:
            plan.ban(self._end_tokens)

    def observe(self, event: TokenEvent) -> None:
        self._left -= 1
