"""The base class of a route that an engine answers. It knows nothing of HTTP."""

import contextlib
import datetime
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

from typing_extensions import get_original_bases

from dovetail_engine.protocol.pooling import Task
from dovetail_engine.protocol.request import Request
from dovetail_serve.ingress.fields import EngineBody
from dovetail_serve.ingress.service import Service

CallBodyT = TypeVar("CallBodyT", bound=EngineBody)
ReplyT = TypeVar("ReplyT", bound=Mapping[str, object])


class WireTypes(NamedTuple):
    """The types of a route's request body, its whole reply, and the events of its stream."""

    body: Any
    reply: Any
    event: Any


class EngineCall(ABC, Generic[CallBodyT, ReplyT]):
    """One call of such a route. Constructing it tokenises, so do that off the event loop."""

    task: Task
    other_tasks: ClassVar[tuple[Task, ...]] = ()
    """Those of the other kinds of model that can answer it."""
    fingerprint: str
    """This is set by `start`, before any of the reply is asked for."""

    def __init__(self, service: Service, body: CallBodyT) -> None:
        self.service = service
        self.body = body
        self.model = body.model or service.settings.model_names[0]
        service.check_task(self.task)
        self.processor = service.processor_for(body.model)
        self.tokenizer = self.processor.tokenizer
        with body.errors_in_protocol_terms():
            self.requests = self.make_requests()
            service.check(self.requests)
        body.forget_prompt()
        self.image_bytes = sum(len(image.data) for image in self.requests[0].images)
        """Only a chat has images, and its choices share them."""
        self.id = self.requests[0].id
        self.created = int(time.time())
        self.answer = service.new_answer(self.requests, self.streamed)

    @classmethod
    def wire_types(cls) -> WireTypes:
        """Read the types from the subclass's declaration, which mypy holds its methods to."""
        body, reply = get_args(get_original_bases(cls)[0])
        return WireTypes(body, reply, None)

    @property
    def streamed(self) -> bool:
        return False

    async def start(self, cleanup: contextlib.AsyncExitStack) -> None:
        """Wait for admission. Closing `cleanup` aborts whatever is unfinished by then."""
        with self.body.errors_in_protocol_terms():
            await cleanup.enter_async_context(self.answer)
        self.set_fingerprint()
        self.answer.weights.watch(self.set_fingerprint)

    def set_fingerprint(self) -> None:
        """This is called again if a pause carries the answer over to new weights."""
        rendered_on = datetime.date.fromtimestamp(self.created)  # Admission can pass midnight.
        self.fingerprint = self.processor.fingerprint(
            self.answer.weights.reported_parts, rendered_on, images=self.image_bytes > 0
        )

    @abstractmethod
    def make_requests(self) -> list[Request]: ...

    @abstractmethod
    async def reply(self) -> ReplyT:
        """Wait for the whole reply."""
