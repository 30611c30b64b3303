"""Answering in blocks of reasoning, text and calls, which open and close one at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from dovetail_engine.protocol.outputs import EngineOutput, ToolCallDelta
from dovetail_serve.ingress.generation import Generation, pieces
from dovetail_serve.ingress.schema import Json
from dovetail_serve.ingress.service import Service

Kind = Literal["reasoning", "text", "call"]

ONE_CHOICE = {"n": (1,), "logprobs": (False,), "return_token_ids": (False,), "top_logprobs": (0,)}
"""Fields of the chat route for which an answer in blocks has no place."""


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False
    """Whether the token limit ended it."""

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


def _in_order(output: EngineOutput) -> Iterator[tuple[Kind, str, ToolCallDelta | None]]:
    """One token can end a call, add text and begin another call. A call that begins is given."""
    if output.reasoning:
        yield "reasoning", output.reasoning, None
    yield from (("call", call.arguments, None) for call in output.calls if not call.id)
    if output.text:
        yield "text", output.text, None
    yield from (("call", call.arguments, call) for call in output.calls if call.id)


class BlockGeneration(Generation):
    named_events = True

    def __init__(self, service: Service, raw: bytes) -> None:
        super().__init__(service, raw)
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def finished(self, last: EngineOutput) -> Iterator[Json]: ...

    def events(self, output: EngineOutput) -> Iterator[Json]:
        blocks = self.blocks
        for kind, text, call in _in_order(output):
            if call or not blocks or blocks[-1].kind != kind:
                if blocks:
                    yield from self.closed(blocks[-1])
                call_id, name = (call.id or "", call.name or "") if call else ("", "")
                blocks.append(Block(kind, len(blocks), call_id, name))
                yield from self.opened(blocks[-1])
            blocks[-1].parts.append(text)
            yield from (self.added(blocks[-1], piece) for piece in pieces(text))
        if output.finish_reason:
            if blocks:
                blocks[-1].cut_off = output.finish_reason == "length"
                yield from self.closed(blocks[-1])
            yield from self.finished(output)
