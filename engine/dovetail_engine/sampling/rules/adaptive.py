"""Adaptive sampling: cooler where the answer must be exact, warmer where it has gone rote."""

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.text.output_parser import OutputParser

_LOW_ENTROPY = 0.5
_WARMING = {32: 0.3, 16: 0.2, 8: 0.1, 0: 0.0}  # by the run of steps with low entropy


class AdaptiveSampling(Rule):
    def __init__(self, reader: OutputParser, under_grammar: bool) -> None:
        self._reader, self._under_grammar = reader, under_grammar
        self._run = 0

    def edit(self, plan: SamplingMetadata) -> None:
        if plan.greedy or plan.forced is not None:
            return
        plan.figures = True
        if self._reader.calls and self._reader.calls.in_call:
            plan.temperature, plan.greedy_from = min(plan.temperature, 0.3), 0.80
            return
        if self._reader.thought.phase == "inside":
            plan.greedy_from = 0.95
        elif self._under_grammar:
            plan.temperature, plan.greedy_from = 0.6 * plan.temperature, 0.85
        else:
            plan.greedy_from = 0.90
        plan.temperature += next(extra for run, extra in _WARMING.items() if self._run >= run)

    def observe(self, event: TokenEvent) -> None:
        if event.entropy is not None:
            self._run = self._run + 1 if event.entropy < _LOW_ENTROPY else 0
