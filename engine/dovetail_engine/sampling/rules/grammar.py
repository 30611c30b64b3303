"""Holds an answer to its grammar, which starts where the thought ends."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from dovetail_engine.grammar import wording
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.spelling import Speller
from dovetail_engine.text.vocabulary import Vocabulary


def _allow(mask: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask.view(np.uint32)[token // 32] |= np.uint32(1 << token % 32)


def _forbid(mask: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)


class GrammarRule(Rule):
    """The engine calls `set_mask` before each draw, since it works out a batch's masks at once."""

    def __init__(
        self,
        compiled: Any,
        parser: OutputParser,
        speller: Speller,
        vocabulary: Vocabulary,
        end_tokens: frozenset[int],
    ) -> None:
        """`end_tokens` include an adapter's, of which the compiled grammar knows nothing."""
        self._compiled = compiled
        self.deferrals = 0
        """How many steps in a row have had no time left for its mask."""
        self.mask = np.zeros(-(-vocabulary.size // 32), np.int32)
        self.complete = False
        self._thought = parser.thought
        self._ends = end_tokens
        self._added_ends = sorted(end_tokens - vocabulary.end_tokens)
        may_think = self._thought.phase != "after"
        may_open = self._thought.phase == "before"
        self._opener = speller.spell(self._thought.opener) if may_open else ()
        self._newlines = speller.newlines if may_think else []
        # The parser sees each token first, so these keep its state from before that token.
        self._phase = self._thought.phase
        self._in_gap = False
        self._strayed = False  # True while the output so far can only be the thought's opener.

    @functools.cached_property
    def matcher(self) -> Any:
        """It is copied at first use, so a sequence that waits in the queue holds no copy."""
        return self._compiled.deep_copy()

    @property
    def wants_mask(self) -> bool:
        return self._phase != "inside" and not self._strayed

    @property
    def error(self) -> str:
        error = self.matcher.get_error()
        return error and f"{wording.explain(error)}."

    def set_mask(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.deferrals = 0

    def defer(self) -> None:
        self.deferrals += 1

    def edit(self, metadata: SamplingMetadata) -> None:
        if self._phase == "inside":
            metadata.ban(np.array(sorted(self._ends), np.int32))  # The answer is still to come.
            return
        mask = self.mask if self.wants_mask else np.zeros_like(self.mask)
        if self._added_ends and self.wants_mask:
            _forbid(mask, self._added_ends)  # To the grammar they may be ordinary text.
            _allow(mask, self._added_ends if self.matcher.is_accepting() else ())
        _allow(mask, self._newlines if self._in_gap else self._opener[:1])
        words = np.flatnonzero(mask)
        if 0 < len(words) <= max(len(self._ends), 1) and metadata.forced is None:
            bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").reshape(-1, 32)
            allowed = [int(words[word]) * 32 + int(bit) for word, bit in np.argwhere(bits)]
            if len(allowed) == 1 or self._ends.issuperset(allowed):
                metadata.forced = allowed[0]
        metadata.allow_only(mask)

    def observe(self, event: TokenEvent) -> None:
        token = event.token
        was = self._phase
        was_in_gap = self._in_gap
        self._phase = self._thought.phase
        self._in_gap = self._thought.in_gap
        opening = self._opener[:1] == (token,)
        self._opener = self._opener[1:] if opening else ()
        if self._phase == "inside":
            if was == "before":
                self._strayed = False
                self.matcher.reset()
        elif opening and (self._strayed or not self.matcher.validate_tokens([token])):
            self._strayed = True
        elif was != "inside" and not (was_in_gap and token in self._newlines):
            self.matcher.consume_token(token)
            self.complete = self.matcher.is_stopped() and not self.matcher.is_error()
