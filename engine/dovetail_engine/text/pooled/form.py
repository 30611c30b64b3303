"""What the two forms of a model's input have in common."""

from typing import NamedTuple, Protocol

from dovetail_engine.protocol.pooling import PooledInput, Side
from dovetail_engine.text.pooled.reader import Excerpt


class TextFrame(NamedTuple):
    """What is the same for all the texts of a request."""

    prompt: str
    task: str | None
    """Whether the texts are queries or documents, if the request says."""
    side: Side
    overhead: int = 0
    """How many tokens the form adds to a text or a pair."""
    prefix: str = ""
    """What is put before a text or a query, and tokenised with it."""
    unpooled: int = 0


class Form(Protocol):
    """Makes a model's input of a text or a pair. `length` is the most tokens that it may have."""

    def framing(self, prompt: str, task: str | None, side: Side) -> TextFrame: ...

    def single(self, text: Excerpt, framing: TextFrame, length: int | None) -> PooledInput: ...

    def pair(
        self, query: Excerpt, document: Excerpt, framing: TextFrame, length: int
    ) -> PooledInput: ...


def query_share(query: int, document: int, room: int) -> int:
    """How many of a query's tokens are kept. The longer text of a pair is cut first."""
    if query + document <= room:
        return query
    shorter = min(query, document, room // 2)
    return shorter if query <= document else room - shorter
