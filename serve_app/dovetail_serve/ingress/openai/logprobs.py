"""Logprobs in OpenAI's two shapes, sent in step with the text that they belong to."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.tokenizer import Tokenizer
from dovetail_engine.text.vocabulary import Detokenizer
from dovetail_serve.ingress.schema import Json


class Entry(NamedTuple):
    event: TokenEvent
    data: bytes
    """What the token adds to the text that was sent."""
    offset: int
    """Where that starts, in characters."""


class Ledger:
    """Holds a token's entry back while its text is held back, and cuts it where the text is cut.

    So the entries' bytes join to the text, and no part of a stop string leaks through them.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request, offset: int = 0) -> None:
        self._detokenizer = Detokenizer(tokenizer.vocabulary, request.turn is None)
        self._held: deque[tuple[Entry, int]] = deque()
        self._decoded = offset
        self._unsent = ""

    def release(self, output: EngineOutput) -> list[Entry]:
        if event := output.event:
            silent = output.stop_reason == event.token  # The caller's stop token adds no text.
            data = b"" if silent else self._detokenizer.bytes_for(event.token)
            entry, text = Entry(event, data, self._decoded), self._detokenizer.feed_bytes(data)
            self._decoded += len(text)
            # A token that ends inside a character goes with that character.
            self._held.append((entry, self._decoded + bool(self._detokenizer.pending_bytes)))
            self._unsent += text
        self._unsent = self._unsent[max(0, len(self._unsent) - output.withheld) :]
        if isinstance(output.stop_reason, str):
            return self._without_last(len(self._unsent.encode()) + self._detokenizer.pending_bytes)
        released = []
        while self._held and (
            output.finish_reason or self._held[0][1] <= self._decoded - output.withheld
        ):
            released.append(self._held.popleft()[0])
        return released

    def _without_last(self, surplus: int) -> list[Entry]:
        entries = [entry for entry, _ in self._held]
        while entries and surplus >= len(entries[-1].data):
            surplus -= len(entries.pop().data)
        if entries and surplus:
            entries[-1] = entries[-1]._replace(data=entries[-1].data[:-surplus])
        return entries


def prompt_entries(
    tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[TokenEvent]
) -> Iterator[Entry]:
    """The first token has nothing before it, and so no logprob."""
    detokenizer, offset = Detokenizer(tokenizer.spelled_vocabulary, continues_text=False), 0
    for event in (TokenEvent(prompt[0]), *scores):
        data = detokenizer.bytes_for(event.token)
        yield Entry(event, data, offset)
        offset += len(detokenizer.feed_bytes(data))


def _spelling(tokenizer: Tokenizer, token: int, data: bytes | None = None) -> str:
    data = data or tokenizer.spelled_vocabulary.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, entries: Sequence[Entry]) -> Json:
    def item(token: int, logprob: float | None, data: bytes) -> Json:
        return {"token": _spelling(tokenizer, token, data), "logprob": logprob, "bytes": [*data]}

    bytes_of = tokenizer.vocabulary.bytes_of
    content = [
        item(event.token, event.logprob, data)
        | {"top_logprobs": [item(t, value, bytes_of(t)) for t, value in event.top_logprobs]}
        for event, data, _ in entries
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(tokenizer: Tokenizer, entries: Sequence[Entry]) -> Json:
    def alternatives(event: TokenEvent) -> Json | None:
        if event.logprob is None:
            return None
        listed: Json = {}
        for token, value in (*event.top_logprobs, (event.token, event.logprob)):
            listed.setdefault(_spelling(tokenizer, token), value)
        return listed

    return {
        "tokens": [_spelling(tokenizer, entry.event.token, entry.data) for entry in entries],
        "token_logprobs": [entry.event.logprob for entry in entries],
        "top_logprobs": [alternatives(entry.event) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }
