"""Adaptive sampling lowers the temperature where the answer must be exact.

It raises the temperature after a run of predictable tokens.
"""

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.text.output_parser import OutputParser

_LOW_ENTROPY = 0.5
# This maps the length of a run of low-entropy steps to the temperature that it adds.
_WARMING = {32: 0.3, 16: 0.2, 8: 0.1, 0: 0.0}


class AdaptiveSampling(Rule):
    def __init__(self, parser: OutputParser, under_grammar: bool) -> None:
        self._parser = parser
        self._under_grammar = under_grammar
        self._run = 0

    def edit(self, metadata: SamplingMetadata) -> None:
        if metadata.greedy or metadata.forced is not None:
            return
        metadata.figures = True
        if self._parser.in_call:
            metadata.temperature = min(metadata.temperature, 0.3)
            metadata.greedy_from = 0.80
            return
        if self._parser.thought.phase == "inside":
            metadata.greedy_from = 0.95
        elif self._under_grammar:
            metadata.temperature = 0.6 * metadata.temperature
            metadata.greedy_from = 0.85
        else:
            metadata.greedy_from = 0.90
        metadata.temperature += next(extra for run, extra in _WARMING.items() if self._run >= run)

    def observe(self, event: TokenEvent) -> None:
        if event.entropy is not None and not event.forced:
            self._run = self._run + 1 if event.entropy < _LOW_ENTROPY else 0
