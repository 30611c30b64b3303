"""Whether shares of GPUs fit, when each must lie on one card."""

import itertools
from collections.abc import Iterator, Sequence

_WHOLE = 10_000
"""Ray counts a resource in ten-thousandths."""

_MOST_ORDERS = 720
"""These are all the orders of six models."""

Shares = Sequence[float]
"""The share of a GPU that each of one model's actors asks for."""


def fits(models: Sequence[Shares], cards: int) -> bool:
    """Place the shares in this order as Ray does: each on the fullest card that has room for it."""
    free = [_WHOLE] * cards
    for share in itertools.chain.from_iterable(models):
        needed = int(share * _WHOLE)
        room = min((left for left in free if left >= needed), default=None)
        if room is None:
            return False
        free[free.index(room)] -= needed
    return True


def fits_in_any_order(models: Sequence[Shares], cards: int) -> bool:
    """Ray places actors as they come, and never moves one to make room for the next."""
    return all(fits(order, cards) for order in _orders(models))


def _orders(models: Sequence[Shares]) -> Iterator[Sequence[Shares]]:
    yield sorted(models, key=max)  # The small shares first is the order that most often fails.
    yield from itertools.islice(itertools.permutations(models), _MOST_ORDERS)
