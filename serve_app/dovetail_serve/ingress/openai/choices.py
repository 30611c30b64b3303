"""What the chat and completions routes share: an answer that is a list of choices.

Each chunk of a stream holds one delta of one choice. The whole answer merges those deltas.
"""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from pydantic import Field

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.encoding import HOLE, EncodedList, Template
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import (
    MAX_PIECE,
    Encode,
    EventT,
    Generation,
    ReplyT,
    pieces,
    plain_text,
)
from dovetail_serve.ingress.images import PromptIds
from dovetail_serve.ingress.limits import FEW_ALTERNATIVES, check_whole_answer
from dovetail_serve.ingress.openai.logprobs import (
    LogprobBuffer,
    LogprobEntry,
    PromptLogprobs,
    prompt_entries,
    prompt_logprob_pieces,
)
from dovetail_serve.ingress.openai.replies import Error, Usage, error_body, usage_of
from dovetail_serve.ingress.openai.request import ChoicesBody
from dovetail_serve.ingress.schema import ReplyObject
from dovetail_serve.ingress.service import Service
from dovetail_serve.ingress.weight_history import VersionSpan

_USAGE = "A stream has this only where stream_options asks for it."
_STOP_REASON = "The stop string or stop token that matched."


class Envelope(ReplyObject):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Annotated[Usage, Field(description=_USAGE)]]


class Choice(ReplyObject):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    stop_reason: NotRequired[Annotated[str | int | None, Field(description=_STOP_REASON)]]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[PromptIds]
    weight_versions: NotRequired[list[VersionSpan]]
    prompt_logprobs: NotRequired[PromptLogprobs]


ChoicesBodyT = TypeVar("ChoicesBodyT", bound=ChoicesBody)
ChoiceT = TypeVar("ChoiceT", bound=Choice)


def merge(whole: Any, delta: Any) -> int:
    """Add a delta to a JSON object. Strings and lists are joined, and other values replace.

    Returns about how many bytes that adds to the JSON.
    """
    added = 0
    for key, value in delta.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            added += merge(whole[key], value)
        elif isinstance(value, list) and key != "tool_calls":  # Only calls are read again.
            added += whole.setdefault(key, EncodedList()).extend(value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
            added += len(value)
        elif value is not None or key not in whole:
            whole[key] = value
    return added


class ChoiceGeneration(
    Generation[ChoicesBodyT, EventT, ReplyT], Generic[ChoicesBodyT, EventT, ReplyT, ChoiceT]
):
    def __init__(self, service: Service, body: ChoicesBodyT) -> None:
        super().__init__(service, body)
        self._buffers: dict[int, LogprobBuffer | None] = {}
        """Each choice that has begun has an entry, which is None if it needs no logprobs."""
        self._templates: dict[tuple[int, bool], Template] = {}
        """By a choice's index, and whether the template is for its reasoning."""
        self._counted = Counter[int]() if body.stream_options.continuous_usage_stats else None
        """The tokens of each choice so far, if every chunk is to carry them."""
        many = (self.requests[0].params.logprobs or 0) > FEW_ALTERNATIVES
        self._entries_per_delta = 1 if many else 2
        """This keeps an SSE line under 64 KiB."""

    @abstractmethod
    def text_delta(self, index: int, text: str) -> ChoiceT: ...

    @abstractmethod
    def set_logprobs(self, delta: ChoiceT, entries: Sequence[LogprobEntry]) -> None: ...

    @abstractmethod
    def chunk(self, choices: list[ChoiceT], usage: Usage | None = None) -> EventT: ...

    def other_deltas(self, output: EngineOutput) -> Iterable[ChoiceT]:
        """Give the deltas for what an output holds besides text: reasoning and tool calls."""
        return ()

    def mark_first(self, delta: ChoiceT) -> None:
        """Add the route's own fields to the delta of a choice's first token."""

    def mark_last(self, delta: ChoiceT, output: EngineOutput) -> None:
        """Add the route's own fields to the delta that finishes a choice."""

    def echoed(self, request: Request) -> str:
        """Give the text that goes before a choice's own."""
        return ""

    def scores_echo(self) -> bool:
        """Tell whether the prompt's entries go before a choice's own logprobs."""
        return False

    def has_prompt_logprobs(self, index: int) -> bool:
        """Tell whether this choice carries `prompt_logprobs`, if the body asks for them."""
        return True

    def events(self, output: EngineOutput) -> Iterator[EventT]:
        index = output.sequence
        with_ids = self.body.return_token_ids
        first = index not in self._buffers
        usage = self._running_usage(output)
        if first:
            yield from (self.chunk([delta], usage) for delta in self._begin(output))
        deltas = [self.text_delta(index, text) for text in pieces(output.text)]
        if output.reasoning or output.calls:
            deltas += self.other_deltas(output)
        if not deltas and (first or with_ids):
            deltas.append(self.text_delta(index, ""))
        if buffer := self._buffers[index]:
            self._add_logprobs(index, deltas, buffer.release(output))
        if first:
            self.mark_first(deltas[0])
        if with_ids:
            deltas[-1]["token_ids"] = [output.event.token] if output.event else []
        if output.finish_reason:
            deltas.append(self._finish(output))
        for delta in deltas:
            yield self.chunk([delta], usage)

    def shortcut(self, output: EngineOutput, encode: Encode) -> str | None:
        if (text := plain_text(output)) is None or self._counted is not None:
            return None
        index = output.sequence
        thinking = not output.text
        key = index, thinking
        if (template := self._templates.get(key)) is None:
            if index not in self._buffers or self._buffers[index] or self.body.return_token_ids:
                return None
            blank = EngineOutput(
                "", index, None, text="" if thinking else HOLE, reasoning=HOLE if thinking else ""
            )
            template = self._templates[key] = Template("".join(map(encode, self.events(blank))))
        return text and template.fill(text)

    def set_fingerprint(self) -> None:
        super().set_fingerprint()
        self._templates.clear()

    def closing(self) -> Iterator[EventT]:
        if self.body.stream_options.include_usage:
            yield self.chunk([], self.usage())

    def failure(self, error: ApiError) -> Iterator[Error]:
        yield error_body(error)

    def usage(self) -> Usage:
        answer = self.answer
        return usage_of(
            answer.prompt_tokens,
            answer.completion_tokens,
            cached=answer.cached_tokens,
            reasoning=answer.reasoning_tokens,
        )

    async def merge_choices(self, chunks: AsyncIterator[list[ChoiceT]]) -> list[ChoiceT]:
        """Merge the deltas of a stream into one for each choice."""
        choices = [self.text_delta(request.index, "") for request in self.requests]
        size = 0
        async for deltas in chunks:
            for delta in deltas:
                size += merge(choices[delta["index"]], delta)
            check_whole_answer(size)
        return choices

    def _running_usage(self, output: EngineOutput) -> Usage | None:
        if self._counted is None:
            return None
        self._counted[output.sequence] += output.event is not None
        return usage_of(
            len(self.requests[output.sequence].prompt),
            self._counted[output.sequence],
            cached=output.cached_tokens,
            reasoning=output.reasoning_tokens,
        )

    def _begin(self, first: EngineOutput) -> Iterator[ChoiceT]:
        """Start a choice, and give the deltas about its prompt, which go before its first token."""
        index = first.sequence
        request = self.requests[first.sequence]
        if self.body.return_token_ids:
            for ids in pieces(request.prompt):
                delta = self.text_delta(index, "")
                delta["prompt_token_ids"] = ids
                yield delta
        echoed = self.echoed(request)
        yield from (self.text_delta(index, text) for text in pieces(echoed))
        if first.prompt_scores is not None:
            yield from self._scored_prompt(request, first.prompt_scores)
        self._buffers[index] = None
        if request.params.logprobs is not None:
            every_token = self.body.return_tokens_as_token_ids
            self._buffers[index] = LogprobBuffer(self.tokenizer, request, len(echoed), every_token)

    def _scored_prompt(self, request: Request, scores: Sequence[TokenEvent]) -> Iterator[ChoiceT]:
        index = request.index
        if self.scores_echo():
            alternatives = request.params.logprobs or 0
            entries = prompt_entries(self.tokenizer, request.prompt, scores, alternatives)
            while some := [*itertools.islice(entries, self._entries_per_delta)]:
                delta = self.text_delta(index, "")
                self.set_logprobs(delta, some)
                yield delta
        if self.body.prompt_logprobs is not None and self.has_prompt_logprobs(index):
            for piece in prompt_logprob_pieces(self.tokenizer, scores, self.body.prompt_logprobs):
                delta = self.text_delta(index, "")
                delta["prompt_logprobs"] = piece
                yield delta

    def _add_logprobs(self, index: int, deltas: list[ChoiceT], entries: list[LogprobEntry]) -> None:
        """Spread the entries over the deltas, and append empty deltas if those are too few."""
        for delta in deltas:
            self.set_logprobs(delta, [])
        for number, some in enumerate(pieces(entries, self._entries_per_delta)):
            if number == len(deltas):
                deltas.append(self.text_delta(index, ""))
            self.set_logprobs(deltas[number], some)

    def _finish(self, output: EngineOutput) -> ChoiceT:
        """Give a delta with no content, since some clients stop reading at a finish reason."""
        delta = self.text_delta(output.sequence, "")
        reason = output.finish_reason
        cause = output.stop_reason
        assert reason != "error", "An answer raises on an error, and does not pass it on."
        if self._buffers[output.sequence]:
            self.set_logprobs(delta, [])  # A client that asked for them may read every chunk's.
        self.mark_last(delta, output)
        if self.body.return_weight_versions or self.answer.weights.mixed:
            delta["weight_versions"] = self.answer.version_spans(output.sequence)
        delta["finish_reason"] = reason
        delta["stop_reason"] = cause[:MAX_PIECE] if isinstance(cause, str) else cause
        return delta
