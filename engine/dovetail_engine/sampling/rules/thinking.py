"""Ends a thought when its budget runs out, when the model is confident, or when it loops."""

import logging
import re
from collections import deque
from typing import NamedTuple, Self

from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import EFFORTS, ConfidenceStop, SamplingParams
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.spelling import Speller

log = logging.getLogger(__name__)

PATIENCE = 64
"""The number of tokens that an armed close waits for a sentence to end."""

_LOOP_FROM = 48
_LOOP_SIZES = range(4, 21)
_BOUNDARY = re.compile(r"(\n|(?<!\d)\.|[!?。！？])[\"'”’»)\]}）」』】]*\Z")


class ThinkingLimits(NamedTuple):
    budget: int | None
    confidence: ConfidenceStop | None
    loop: bool

    @classmethod
    def of(cls, params: SamplingParams, options: EngineOptions) -> Self | None:
        """Returns None if no limit applies, which leaves the model's distribution unchanged."""
        budget = params.thinking_token_budget
        if budget is None and params.reasoning_effort:
            budget = int(EFFORTS[params.reasoning_effort] * options.thinking_budget)
        asked = (
            options.confidence_stop if params.confidence_stop is None else params.confidence_stop
        )
        confidence = asked if isinstance(asked, ConfidenceStop) else ConfidenceStop()
        watching = options.thinking_watchdogs
        limits = cls(
            budget, confidence if asked and watching else None, params.loop_stop and watching
        )
        return None if limits == (None, None, False) else limits


class ThinkingControl(Rule):
    """A limit arms the close, which is then forced at the end of the next sentence."""

    def __init__(
        self,
        limits: ThinkingLimits,
        parser: OutputParser,
        speller: Speller,
        max_tokens: int,
        name: str,
    ) -> None:
        self._limits = limits
        self._parser = parser
        self._thought = parser.thought
        self._name = name
        self._newline = speller.spell("\n")
        self._close = speller.spell(self._thought.closer)
        self.budget = limits.budget
        if self.budget is not None:
            opener = (
                speller.spell(parser.thought.opener) if parser.thought.phase == "before" else ()
            )
            room = max_tokens * 9 // 10 - len(opener + self._newline + self._close)
            self.budget = max(0, min(self.budget, room))
        self.armed: tuple[str, int] | None = None
        """The reason that the close was armed, and the count of reasoning tokens at that time."""
        self._forced: deque[int] = deque()
        self._recent: list[int] = []
        self._run = 0
        self._tail = ""
        self._ticks = 0
        self._in_fence = False
        self._review()

    def edit(self, metadata: SamplingMetadata) -> None:
        if self._forced:
            metadata.forced = self._forced[0]
        elif self._thought.phase == "inside" and self._limits.confidence and not self.armed:
            metadata.figures = True

    def observe(self, event: TokenEvent) -> None:
        if self._forced:
            self._forced.popleft()
        elif self._thought.phase == "inside":
            self._follow_text(self._parser.last_text)
            if self._thought.tokens and not self.armed:
                self._watch(event)
            self._review()

    def _follow_text(self, text: str) -> None:
        self._tail = (self._tail + text)[-16:]
        for char in text:
            self._ticks = self._ticks + 1 if char == "`" else 0
            self._in_fence ^= self._ticks == 3

    def _watch(self, event: TokenEvent) -> None:
        count = self._thought.tokens
        stop = self._limits.confidence
        if stop and count > stop.min_thinking_tokens:
            sure = 0 if event.forced else event.top1_probability or 0
            self._run = self._run + 1 if sure >= stop.threshold else 0
            if self._run >= stop.run_length:
                self._arm("confidence")
        if self._limits.loop:
            self._recent = recent = [*self._recent[-3 * _LOOP_SIZES[-1] :], event.token]
            if count >= _LOOP_FROM and any(
                recent[-3 * n :] == recent[-n:] * 3 for n in _LOOP_SIZES
            ):
                self._arm("loop")

    def _arm(self, reason: str) -> None:
        if not self.armed:
            self.armed = reason, self._thought.tokens
            message = "%s: close armed by %s at %d thinking tokens (budget %s, confident run %d)."
            log.info(message, self._name, reason, self._thought.tokens, self.budget, self._run)

    def _review(self) -> None:
        if self._thought.phase != "inside":
            return
        count = self._thought.tokens
        budget = self.budget
        if budget is not None and count >= budget - min(PATIENCE, budget // 4):
            self._arm("budget")
        if self.armed:
            reason, armed_at = self.armed
            overdue = count - armed_at >= PATIENCE or (budget is not None and count >= budget)
            at_rest = self._parser.last_text and _BOUNDARY.search(self._tail) and not self._in_fence
            if overdue or at_rest:
                self._forced += self._newline * (not self._tail.endswith("\n")) + self._close
                self._thought.forcing = reason
