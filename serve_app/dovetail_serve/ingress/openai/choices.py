"""Answering in OpenAI's choices. The whole answer is the fold of the streamed one's deltas."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import ClassVar

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.fields import ChoicesBody
from dovetail_serve.ingress.generation import PIECE, Generation, pieces
from dovetail_serve.ingress.openai.logprobs import Entry, Ledger, prompt_entries
from dovetail_serve.ingress.schema import Json
from dovetail_serve.ingress.service import Service

ENTRIES = 2
"""With at most this many logprobs in a delta, an SSE line stays under 64 KiB."""


def fold(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            fold(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


class ChoiceGeneration(Generation):
    named_events, last_line = False, "data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: ChoicesBody

    def __init__(self, service: Service, raw: bytes) -> None:
        super().__init__(service, raw)
        self._ledgers: dict[int, Ledger | None] = {}
        """Of the choices that have begun."""

    @abstractmethod
    def text_delta(self, text: str) -> Json:
        """A choice's fields for some of its text."""

    @abstractmethod
    def logprobs(self, entries: list[Entry]) -> Json: ...

    def asides(self, output: EngineOutput) -> Iterator[Json]:
        """Deltas for what an output holds besides text."""
        return iter(())

    def greet(self, delta: Json) -> None:
        """Add to the delta of a choice's first token."""

    def ending(self, output: EngineOutput) -> Json:
        """More fields for the delta that finishes a choice."""
        return {}

    def echoed(self, request: Request) -> str:
        """The text that goes before a choice's own."""
        return ""

    def _preamble(self, request: Request, first: EngineOutput) -> Iterator[Json]:
        """Deltas that go before a choice's first token."""
        if self.body.return_token_ids:
            for ids in pieces(request.prompt):
                yield self.text_delta("") | {"prompt_token_ids": ids}
        echoed = self.echoed(request)
        yield from (self.text_delta(text) for text in pieces(echoed))
        if first.prompt_scores is not None:
            entries = [*prompt_entries(self.tokenizer, request.prompt, first.prompt_scores)]
            for some in pieces(entries, ENTRIES):
                yield self.text_delta("") | {"logprobs": self.logprobs(some)}
        plain = request.params.logprobs is None
        self._ledgers[request.index] = (
            None if plain else Ledger(self.tokenizer, request, len(echoed))
        )

    def finish(self, choice: Json) -> Json:
        """A choice of the whole answer, from its folded deltas."""
        return choice

    def _deltas(self, output: EngineOutput) -> Iterator[Json]:
        first = output.sequence not in self._ledgers
        deltas = list(self._preamble(self.requests[output.sequence], output)) if first else []
        ledger = self._ledgers[output.sequence]
        entries = ledger.release(output) if ledger else []
        own = [*map(self.text_delta, pieces(output.text)), *self.asides(output)]
        needed = first or output.finish_reason or self.body.return_token_ids
        for number, some in enumerate(pieces(entries, ENTRIES) or [[]] * bool(own or needed)):
            own += [self.text_delta("")] if number == len(own) else []
            own[number]["logprobs"] = self.logprobs(some) if ledger else None
        if not own:
            return
        if first:
            self.greet(own[0])
        deltas += own
        if self.body.return_token_ids:
            deltas[-1]["token_ids"] = [output.event.token] if output.event else []
        if output.finish_reason:
            cause = output.stop_reason
            deltas[-1] |= self.ending(output)
            deltas[-1]["finish_reason"] = output.finish_reason
            deltas[-1]["stop_reason"] = cause[:PIECE] if isinstance(cause, str) else cause
        for delta in deltas:
            yield {"index": output.sequence, "logprobs": None, "finish_reason": None} | delta

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created}
        return head | {"model": self.model, "choices": choices}

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }

    def events(self, output: EngineOutput) -> Iterator[Json]:
        return (self._envelope(self.chunk_object, [delta]) for delta in self._deltas(output))

    def closing(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._usage()}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.body()

    async def fold(self, events: AsyncIterator[Json]) -> Json:
        choices: list[Json] = [{} for _ in self.requests]
        async for chunk in events:
            for delta in chunk["choices"]:
                fold(choices[delta["index"]], delta)
        whole = self._envelope(self.whole_object, [*map(self.finish, choices)])
        return whole | {"usage": self._usage()}
