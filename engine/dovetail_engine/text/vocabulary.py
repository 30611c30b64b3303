"""The bytes of each token, and a detokenizer that streams them as whole characters."""

import codecs
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """All that the engine needs of a tokenizer."""

    size: int
    """Ids from here on are padding in the model's head, and are never drawn."""
    end_tokens: frozenset[int]
    bytes_of: Callable[[int], bytes]
    """Returns what a token adds to the text. A special token adds nothing."""
    adds_leading_space: bool = False
    """Whether encoding puts a space before the text, as SentencePiece does."""
    serialise: Callable[[], str] = str
    """Returns the tokenizer in the form of `tokenizer.json`. Grammars are compiled against it."""
    spelling_of: Callable[[int], bytes] = lambda _: b""
    """Returns how a token is spelled, even if it is special."""


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, continues_text: bool) -> None:
        self._bytes_of = vocabulary.bytes_of
        self._strip_space = vocabulary.adds_leading_space and not continues_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def pending_bytes(self) -> int:
        """How many bytes wait for the rest of their character."""
        return len(self._decoder.getstate()[0])

    def feed(self, token: int) -> str:
        return self.feed_bytes(self.bytes_for(token))

    def bytes_for(self, token: int) -> bytes:
        """Returns the bytes that the next token adds to this text."""
        data = self._bytes_of(token)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        return data

    def feed_bytes(self, data: bytes) -> str:
        return self._decoder.decode(data)

    def flush(self) -> str:
        """Returns a replacement character if the text ends in the middle of one."""
        return self._decoder.decode(b"", final=True)


def decode(vocabulary: Vocabulary, tokens: Iterable[int]) -> str:
    detokenizer = Detokenizer(vocabulary, continues_text=False)
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()
