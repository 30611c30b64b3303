"""Answers made of blocks of reasoning, text and tool calls, which are open one at a time.

Anthropic's Messages and OpenAI's Responses both have this form.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from dovetail_engine.protocol.errors import PAUSED
from dovetail_engine.protocol.outputs import EngineOutput, ToolCallDelta
from dovetail_serve.ingress.encoding import HOLE, Template
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import (
    BodyT,
    Encode,
    EventT,
    Generation,
    ReplyT,
    pieces,
    plain_text,
)
from dovetail_serve.ingress.service import Service

BlockKind = Literal["reasoning", "text", "call"]

ONE_CHOICE: dict[str, tuple[object, ...]] = {
    "logprobs": (False,),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "top_logprobs": (0,),
}
"""Fields of the chat route for which an answer in blocks has no place."""


@dataclass
class OutputBlock:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False
    """Whether the token limit ended it."""
    template: Template | None = None

    @property
    def text(self) -> str:
        """The block's text so far. For a tool call, that is its arguments."""
        return "".join(self.parts)


def _in_order(output: EngineOutput) -> Iterator[tuple[BlockKind, str, ToolCallDelta | None]]:
    """Yield an output's parts as kind, text, and the tool call that the part begins, if any.

    The order matters, because one token can end a call, add text and begin another call.
    """
    if output.reasoning:
        yield "reasoning", output.reasoning, None
    yield from (("call", call.arguments, None) for call in output.calls if not call.id)
    if output.text:
        yield "text", output.text, None
    yield from (("call", call.arguments, call) for call in output.calls if call.id)


class BlockGeneration(Generation[BodyT, EventT, ReplyT]):
    def __init__(self, service: Service, body: BodyT) -> None:
        super().__init__(service, body)
        self.blocks: list[OutputBlock] = []

    @abstractmethod
    def opened(self, block: OutputBlock) -> Iterator[EventT]: ...

    @abstractmethod
    def added(self, block: OutputBlock, text: str) -> EventT | None:
        """Give the event for more of a block's text, or None if that is held back."""

    @abstractmethod
    def closed(self, block: OutputBlock) -> Iterator[EventT]: ...

    @abstractmethod
    def finished(self, last: EngineOutput) -> Iterator[EventT]: ...

    def template_event(self, block: OutputBlock) -> EventT | None:
        """Give the event from which the template of a block of text or reasoning is made."""
        return self.added(block, HOLE)

    def shortcut(self, output: EngineOutput, encode: Encode) -> str | None:
        if not (text := plain_text(output)) or not self.blocks:
            return None
        block = self.blocks[-1]
        if block.kind != ("text" if output.text else "reasoning"):
            return None
        if block.template is None:
            event = self.template_event(block)
            block.template = Template(encode(event) if event else "")
        block.parts.append(text)
        return block.template.fill(text)

    def events(self, output: EngineOutput) -> Iterator[EventT]:
        blocks = self.blocks
        for kind, text, call in _in_order(output):
            if call or not blocks or blocks[-1].kind != kind:
                if blocks:
                    yield from self.closed(blocks[-1])
                call_id = (call and call.id) or ""
                name = (call and call.name) or ""
                blocks.append(OutputBlock(kind, len(blocks), call_id, name))
                yield from self.opened(blocks[-1])
            blocks[-1].parts.append(text)
            for piece in pieces(text):
                if event := self.added(blocks[-1], piece):
                    yield event
        if output.finish_reason == "abort":  # These protocols have no such reason.
            raise ApiError(
                503, "A trainer paused generation, which ended this answer.", code=PAUSED
            )
        if output.finish_reason:
            if blocks:
                blocks[-1].cut_off = output.finish_reason == "length"
                yield from self.closed(blocks[-1])
            yield from self.finished(output)
