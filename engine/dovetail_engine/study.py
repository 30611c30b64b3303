"""Running the same questions under several ways to end a thought, on paired seeds.

Every arm has the guards on, so all think alike until one forces its close. The thought is generated
once; an arm that forces nothing shares that whole answer, and one that does resumes from there.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dovetail_engine.builder import load_engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import ConfidenceStop, SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.chat import Chat, ChatTemplate

_NEVER = ConfidenceStop(0, 1.0, 2**62)  # Turns on the guards and the figures, and stops nothing.


class Trial(NamedTuple):
    """One question under one arm."""

    answer: str
    thinking_tokens: int
    closed_by: str | None
    stopped: bool
    """Whether this arm cut the shared thought short."""


def _trial(outputs: list[EngineOutput], stopped: bool) -> Trial:
    last = outputs[-1]
    return Trial(
        "".join(o.text for o in outputs), last.reasoning_tokens, last.thinking_closed_by, stopped
    )


class Study:
    def __init__(
        self,
        model: str,
        chats: Sequence[Sequence[Any]],
        params: SamplingParams,
        on_step: Callable[[int], object],
    ) -> None:
        """`params` has the budget that bounds every arm, and the first question's seed."""
        checkpoint = Checkpoint(model)
        template = ChatTemplate(checkpoint.tokenizer)
        if not template.thinks:
            raise ModelError(f"{model} does not think, so there is nothing to stop.")
        # `prepare` is used to fold a thought's first events, so it must not replay the rest.
        self._engine = load_engine(checkpoint, EngineOptions(replay_cache_mb=0))
        self._on_step = on_step
        params = replace(params, confidence_stop=_NEVER)
        self._requests = []
        for index, messages in enumerate(chats):
            ids, turn = template.prompt(
                Chat(messages, {}), params, self._engine.capacity.max_model_len
            )
            self._requests.append(
                Request(str(index), 0, ids, params, (params.seed or 0) + index, turn)
            )
        self._shared = self._generate(self._requests)

    def without_a_stop(self) -> list[Trial]:
        return [_trial(self._shared[request.id], False) for request in self._requests]

    def arm(self, **changes: Any) -> list[Trial]:
        forks = [fork for request in self._requests if (fork := self._fork(request, changes))]
        forked = self._generate(forks)
        return [_trial((self._shared | forked)[r.id], r.id in forked) for r in self._requests]

    def budget_for(self, mean_tokens: float) -> int:
        """The least budget whose thoughts are this long on average. Nothing is generated."""

        def mean(budget: int) -> float:
            return statistics.fmean(
                self._closing_point(r, {"thinking_token_budget": budget})[1] for r in self._requests
            )

        low = 0
        high = self._requests[0].params.thinking_token_budget or 0
        while low < high:
            middle = (low + high) // 2
            if mean(middle) < mean_tokens:
                low = middle + 1
            else:
                high = middle
        return low

    def _closing_point(self, request: Request, changes: dict[str, Any]) -> tuple[int, int]:
        """How many shared events an arm takes before its thought ends, and its tokens by then."""
        sequence, _ = self._engine.prepare(
            replace(request, params=replace(request.params, **changes))
        )
        thought = sequence.answer.parser.thought
        for output in self._shared[request.id]:
            if thought.forcing or thought.phase == "after" or output.event is None:
                break
            sequence.answer.advance(output.event)
        return sequence.generated, thought.tokens

    def _fork(self, request: Request, changes: dict[str, Any]) -> Request | None:
        taken, tokens = self._closing_point(request, changes)
        if tokens >= self._shared[request.id][-1].reasoning_tokens:
            return None
        events = [output.event for output in self._shared[request.id][:taken] if output.event]
        return replace(request, params=replace(request.params, **changes), events=events)

    def _generate(self, requests: list[Request]) -> dict[str, list[EngineOutput]]:
        prepared = [self._engine.prepare(request) for request in requests]
        results = {sequence.request.id: outputs for sequence, outputs in prepared}
        self._engine.add(sequence for sequence, _ in prepared)
        while self._engine.load:
            outputs = self._engine.step()
            for output in outputs:
                results[output.request_id].append(output)
            self._on_step(len(outputs))
        return results
