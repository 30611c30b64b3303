"""The base class of a generation route, which a protocol fills in. It knows nothing of HTTP."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, get_args, get_type_hints

from typing_extensions import get_original_bases

from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.engine_call import EngineCall, ReplyT, WireTypes
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.fields import StreamableBody
from dovetail_serve.ingress.service import Service

MAX_PIECE = 1024
"""With at most this many characters or ids in a delta, an SSE line stays under 64 KiB."""

_EVENTS_PER_TURN = 32
"""After folding this many events at once, other requests get a turn."""

BodyT = TypeVar("BodyT", bound=StreamableBody)
EventT = TypeVar("EventT", bound=Mapping[str, object])

Encode = Callable[[Mapping[str, object]], str]
"""A function that writes an event as a stream has it."""


def plain_text(output: EngineOutput) -> str | None:
    """Give an output's text or its reasoning, if that is all it has and it fits in one delta."""
    if output.finish_reason or output.calls or (output.text and output.reasoning):
        return None
    text = output.text or output.reasoning
    return text if len(text) <= MAX_PIECE else None


def pieces(whole: Any, size: int = MAX_PIECE) -> list[Any]:
    """Split a string or a list into slices of at most `size`. An empty one gives no slice."""
    return [whole[start : start + size] for start in range(0, len(whole), size)]


class Generation(EngineCall[BodyT, ReplyT], Generic[BodyT, EventT, ReplyT]):
    """The answer is a series of events.

    They are `opening`, then `events` for each output of the engine, then `closing` or `failure`. A
    streamed call sends these events, and any other call gets their fold.
    """

    task = "generate"

    def __init__(self, service: Service, body: BodyT) -> None:
        super().__init__(service, body)
        with body.errors_in_protocol_terms():
            limits.check_alternatives(self.requests, self.processor.max_model_len)

    @property
    def streamed(self) -> bool:
        return self.body.stream

    @classmethod
    def wire_types(cls) -> WireTypes:
        """Read the types from the subclass's own declarations, which mypy holds its methods to.

        They are the first three type arguments of its base class, and what `failure` yields.
        """
        body, event, reply, *_ = get_args(get_original_bases(cls)[0])
        (failure,) = get_args(get_type_hints(cls.failure)["return"])
        return WireTypes(body, reply, event | failure)

    def opening(self) -> Iterable[EventT]:
        return ()

    @abstractmethod
    def events(self, output: EngineOutput) -> Iterable[EventT]:
        """Turn one output into the protocol's events."""

    @abstractmethod
    def shortcut(self, output: EngineOutput, encode: Encode) -> str | None:
        """Do the work of `events` and `encode` with a template, or give None and do nothing.

        A stream tries this first for every token. Most tokens only add to a text.
        """

    def closing(self) -> Iterable[EventT]:
        return ()

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[Mapping[str, object]]:
        """Give the events that end a stream which has failed."""

    @abstractmethod
    async def fold(self, events: AsyncIterator[EventT]) -> ReplyT:
        """Build the whole reply from the events that a stream would have sent."""

    async def reply(self) -> ReplyT:
        return await self.fold(self.each_event())

    async def _batches(self) -> AsyncIterator[Iterator[EventT]]:
        """Yield all the events that are ready at each wake-up. Read a batch before the next."""
        yield iter(self.opening())
        async for outputs in self.answer:
            yield (event for output in outputs for event in self.events(output))
        yield iter(self.closing())

    async def each_event(self) -> AsyncIterator[EventT]:
        async for events in self._batches():
            for count, event in enumerate(events, 1):
                yield event
                if count % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
