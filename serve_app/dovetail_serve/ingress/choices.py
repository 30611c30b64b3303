"""Answering in OpenAI's shape. The whole answer is the fold of the streamed one's deltas."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from dovetail_engine.request import Output, Request
from dovetail_serve.ingress import sse
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.body import read_body
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.exchange import EXCHANGE, Exchange
from dovetail_serve.ingress.fields import GenerationBody
from dovetail_serve.ingress.logprobs import Entry, Ledger, prompt_entries
from dovetail_serve.ingress.service import Service

Json = dict[str, Any]

# With at most this much in a delta, an SSE line stays under 64 KiB.
PIECE = 1024  # characters or ids
ENTRIES = 2  # of logprobs


def pieces(whole: Any, size: int = PIECE) -> list[Any]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def fold(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            fold(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


class Generation(ABC):
    """One call of a generation route. It is constructed off the event loop."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: GenerationBody) -> None:
        self.body = body
        self.tokenizer = service.tokenizer
        self._model = service.model_name(body.model)
        self.requests = self.make_requests(service)
        service.check(self.requests)
        self._created = int(time.time())
        self._ledgers: dict[int, Ledger | None] = {}
        """Of the choices that have begun."""

    @abstractmethod
    def make_requests(self, service: Service) -> list[Request]: ...

    @abstractmethod
    def text_delta(self, text: str) -> Json:
        """A choice's fields for some of its text."""

    @abstractmethod
    def logprobs(self, entries: list[Entry]) -> Json: ...

    def asides(self, output: Output) -> Iterator[Json]:
        """Deltas for what an output holds besides text."""
        return iter(())

    def greet(self, delta: Json) -> None:  # noqa: B027
        """Add to the delta of a choice's first token."""

    def ending(self, output: Output) -> Json:
        """More fields for the delta that finishes a choice."""
        return {}

    def echoed(self, request: Request) -> str:
        """The text that goes before a choice's own."""
        return ""

    def _opening(self, request: Request, first: Output) -> Iterator[Json]:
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

    def _deltas(self, output: Output) -> Iterator[Json]:
        first = output.sequence not in self._ledgers
        deltas = list(self._opening(self.requests[output.sequence], output)) if first else []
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

    def _envelope(self, kind: str, choices: list[Json], answer: Answer | None = None) -> Json:
        head = {"id": self.requests[0].id, "object": kind, "created": self._created}
        envelope = head | {"model": self._model, "choices": choices}
        if answer:
            envelope["usage"] = {
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": answer.completion_tokens,
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            }
        return envelope

    async def events(self, answer: Answer, exchange: Exchange) -> AsyncIterator[str]:
        try:
            async for outputs in answer:
                deltas = [delta for output in outputs for delta in self._deltas(output)]
                yield "".join(sse.event(self._envelope(self.chunk_object, [d])) for d in deltas)
        except Exception as error:
            exchange.error = ApiError.of(error)
            yield sse.event(exchange.error.body())
        else:
            if self.body.stream_options.include_usage:
                yield sse.event(self._envelope(self.chunk_object, [], answer))
        yield "data: [DONE]\n\n"

    async def whole(self, answer: Answer) -> Json:
        choices: list[Json] = [{} for _ in self.requests]
        async for outputs in answer:
            for output in outputs:
                for delta in self._deltas(output):
                    fold(choices[output.sequence], delta)
        return self._envelope(self.whole_object, [self.finish(c) for c in choices], answer)


async def respond(http: HttpRequest, prepare: Callable[[Service, bytes], Generation]) -> Response:
    service: Service = http.app.state.service
    generation = await asyncio.to_thread(prepare, service, await read_body(http))
    exchange: Exchange = http.scope[EXCHANGE]
    answer = await service.start(exchange, generation.requests, generation.body.stream)
    headers = {"X-Seed": str(generation.requests[0].seed)}
    if generation.body.stream:
        return sse.stream(generation.events(answer, exchange), headers)
    return JSONResponse(await generation.whole(answer), headers=headers)
