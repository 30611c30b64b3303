"""Logprobs in OpenAI's two shapes, sent in step with the text that they belong to."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import Request
from dovetail_engine.text.tokenizer import Tokenizer
from dovetail_engine.text.vocabulary import Detokenizer
from dovetail_serve.ingress.schema import ReplyObject

ITEMS_PER_DELTA = 42
"""With at most this many tokens and alternatives in a delta, an SSE line stays under 64 KiB."""


class TextLogprobs(ReplyObject):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TokenLogprob(ReplyObject):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(ReplyObject):
    content: list[ChosenToken]
    refusal: None


class PromptLogprob(ReplyObject):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, PromptLogprob] | None]
"""For each position, the prompt's own token and then its alternatives, by id."""


class LogprobEntry(NamedTuple):
    """A token's event, with its place in the text. Only a request for logprobs makes these."""

    event: TokenEvent
    data: bytes
    """The bytes that the token adds to the text that is sent."""
    offset: int
    """Where those bytes start in the text, in characters."""


class LogprobBuffer:
    """Holds a token's entry back while its text is held back, and cuts it where the text is cut.

    As a result the entries' bytes join to the text, and no part of a stop string leaks in them.
    """

    def __init__(
        self, tokenizer: Tokenizer, request: Request, offset: int = 0, every_token: bool = False
    ) -> None:
        """With `every_token`, a token that is wholly in a stop string has an entry of no bytes."""
        params = request.params
        self._every_token = every_token
        vocabulary = tokenizer.vocabulary
        ends = frozenset() if params.ignore_eos else request.all_end_tokens(vocabulary.end_tokens)
        self._silent = () if params.include_stop_str_in_output else ends | {*params.stop_token_ids}
        """The tokens that end the answer and add no text."""
        shown = vocabulary if params.skip_special_tokens else vocabulary.spelled
        self._detokenizer = Detokenizer(shown, request.continues_text)
        self._held_back: deque[tuple[LogprobEntry, int]] = deque()
        self._decoded = offset
        self._unsent = ""

    def release(self, output: EngineOutput) -> list[LogprobEntry]:
        if event := output.event:
            silent = event.token in self._silent
            data = b"" if silent else self._detokenizer.bytes_for(event.token)
            entry = LogprobEntry(event, data, self._decoded)
            text = self._detokenizer.feed_bytes(data)
            self._decoded += len(text)
            # A token that ends inside a character goes with that character.
            self._held_back.append((entry, self._decoded + bool(self._detokenizer.pending_bytes)))
            self._unsent += text
        self._unsent = self._unsent[max(0, len(self._unsent) - output.withheld) :]
        if isinstance(output.stop_reason, str):
            return self._without_last(len(self._unsent.encode()) + self._detokenizer.pending_bytes)
        released = []
        while self._held_back and (
            output.finish_reason or self._held_back[0][1] <= self._decoded - output.withheld
        ):
            released.append(self._held_back.popleft()[0])
        return released

    def _without_last(self, surplus: int) -> list[LogprobEntry]:
        entries = [entry for entry, _ in self._held_back]
        while entries and surplus >= len(entries[-1].data):
            surplus -= len(entries.pop().data)
        if entries and surplus:
            entries[-1] = entries[-1]._replace(data=entries[-1].data[:-surplus])
        if self._every_token:
            dropped = itertools.islice(self._held_back, len(entries), None)
            entries += [entry._replace(data=b"") for entry, _ in dropped]
        return entries


def prompt_entries(
    tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[TokenEvent], alternatives: int
) -> Iterator[LogprobEntry]:
    """Yield an entry for each prompt token. The first has no logprob, as nothing precedes it."""
    detokenizer = Detokenizer(tokenizer.spelled_vocabulary, continues_text=False)
    offset = 0
    for event in (TokenEvent(prompt[0]), *scores):
        data = detokenizer.bytes_for(event.token)
        yield LogprobEntry(_with_alternatives(event, alternatives), data, offset)
        offset += len(detokenizer.feed_bytes(data))


def prompt_logprob_pieces(
    tokenizer: Tokenizer, scores: Sequence[TokenEvent], alternatives: int
) -> Iterator[PromptLogprobs]:
    """Yield a prompt's positions, as many at a time as fit in a delta. The first is null."""
    spelling = functools.cache(functools.partial(_spelling, tokenizer))

    def position(event: TokenEvent) -> dict[str, PromptLogprob]:
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": spelling(token)}
            for token, logprob, rank in _with_alternatives(event, alternatives).ranked()
        }

    positions = itertools.chain([None], map(position, scores))
    while some := [*itertools.islice(positions, max(1, ITEMS_PER_DELTA // (alternatives + 1)))]:
        yield some


def _with_alternatives(event: TokenEvent, count: int) -> TokenEvent:
    """A prompt is scored once, though `echo` and `prompt_logprobs` may ask for different counts."""
    if len(event.top_logprobs) <= count:
        return event
    return event._replace(top_logprobs=event.top_logprobs[:count])


def id_spelling(token: int) -> str:
    return f"token_id:{token}"


def _spelling(tokenizer: Tokenizer, token: int, data: bytes | None = None) -> str:
    data = data or tokenizer.spelled_vocabulary.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(
    tokenizer: Tokenizer, entries: Sequence[LogprobEntry], as_ids: bool = False
) -> ChatLogprobs:
    def item(token: int, logprob: float, data: bytes) -> TokenLogprob:
        spelling = id_spelling(token) if as_ids else _spelling(tokenizer, token, data)
        return {"token": spelling, "logprob": logprob, "bytes": [*data]}

    bytes_of = tokenizer.vocabulary.bytes_of
    content: list[ChosenToken] = [
        {
            **item(event.token, cast(float, event.logprob), data),  # Chat scores no prompt token.
            "top_logprobs": [item(t, value, bytes_of(t)) for t, value in event.top_logprobs],
        }
        for event, data, _ in entries
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: Tokenizer, entries: Sequence[LogprobEntry], as_ids: bool = False
) -> TextLogprobs:
    def spelling(token: int, data: bytes | None = None) -> str:
        return id_spelling(token) if as_ids else _spelling(tokenizer, token, data)

    def alternatives(event: TokenEvent) -> dict[str, float] | None:
        if event.logprob is None:
            return None
        listed: dict[str, float] = {}
        for token, value in (*event.top_logprobs, (event.token, event.logprob)):
            listed.setdefault(spelling(token), value)
        return listed

    return {
        "tokens": [spelling(entry.event.token, entry.data) for entry in entries],
        "token_logprobs": [entry.event.logprob for entry in entries],
        "top_logprobs": [alternatives(entry.event) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }
