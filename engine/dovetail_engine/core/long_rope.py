"""Moves sequences from a longrope model's short factors to its long ones.

As in transformers, the token after `n` tokens comes from the short factors if `n` is within the
short window. Otherwise it comes from the long ones, at every position. So a sequence that outgrows
that window starts again, as if it had been preempted, and shares no page with a short one.
"""

from collections.abc import Iterable

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.step import SchedulerOutput


class LongRope:
    def __init__(self, short_window: int) -> None:
        self._short_window = short_window

    def is_long(self, sequence: Sequence) -> bool:
        """Whether it would get the long factors, if it were admitted now."""
        return len(sequence.tokens) > self._short_window

    def choose_hashes(self, sequence: Sequence) -> None:
        """Give a waiting sequence the page hashes of its factors, before they are looked up."""
        if self.is_long(sequence):
            sequence.page_hashes.use_variant("long rope")

    def outgrowing(self, running: Iterable[Sequence]) -> list[Sequence]:
        """Those with the short factors that need the long ones, or may with what they await."""
        most = self._short_window
        return [
            s
            for s in running
            if not s.allocation.long_rope and len(s.tokens) + s.progress.awaited > most
        ]

    def cut_drafts(self, drafts: dict[Sequence, list[int]]) -> None:
        """A step cannot verify a draft token that lies past the short window."""
        for sequence, draft in drafts.items():
            if not sequence.allocation.long_rope:
                del draft[self._short_window - sequence.planned_length :]

    def announce(self, chosen: Iterable[Sequence], output: SchedulerOutput) -> None:
        output.long_rope.extend(s.allocation.table.slot for s in chosen if s.allocation.long_rope)
