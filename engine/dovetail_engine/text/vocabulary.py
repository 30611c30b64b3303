"""The bytes of each token, and a detokenizer that streams them as whole characters."""

import codecs
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

Run = tuple[int, ...]
"""Some tokens in a row."""


@dataclass(frozen=True)
class TokenBans:
    """What a checkpoint says that its model must not write."""

    always: tuple[int, ...] = ()
    first: tuple[int, ...] = ()
    """These may not begin an answer."""
    runs: tuple[Run, ...] = ()

    def below(self, size: int) -> "TokenBans":
        """Ids past the vocabulary are never drawn anyway."""
        return TokenBans(
            always=tuple(token for token in self.always if token < size),
            first=tuple(token for token in self.first if token < size),
            runs=tuple(run for run in self.runs if max(run) < size),
        )


NO_BANS = TokenBans()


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
    encode: Callable[[str], list[int]] = lambda _: []
    """Returns the tokens of a text, with none added."""
    bans: TokenBans = NO_BANS

    @functools.cached_property
    def spelled(self) -> "Vocabulary":
        """The same vocabulary, but with special tokens spelled out."""
        return replace(self, bytes_of=self.spelling_of)

    @functools.cached_property
    def text_of(self) -> Callable[[int], str | None]:
        """Returns what a token adds to the text, or None if that is not whole characters."""
        bytes_of = self.bytes_of

        @functools.cache
        def text_of(token: int) -> str | None:
            try:
                return bytes_of(token).decode()
            except UnicodeDecodeError:
                return None

        return text_of


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, continues_text: bool) -> None:
        self._bytes_of = vocabulary.bytes_of
        self._text_of = vocabulary.text_of
        self._strip_space = vocabulary.adds_leading_space and not continues_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.pending_bytes = 0
        """How many bytes wait for the rest of their character."""

    def feed(self, token: int) -> str:
        text = None if self.pending_bytes or self._strip_space else self._text_of(token)
        return self.feed_bytes(self.bytes_for(token)) if text is None else text

    def bytes_for(self, token: int) -> bytes:
        """Returns the bytes that the next token adds to this text."""
        data = self._bytes_of(token)
        if self._strip_space and data:
            data = data.removeprefix(b" ")
            self._strip_space = False
        return data

    def feed_bytes(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        self.pending_bytes = len(self._decoder.getstate()[0])
        return text

    def flush(self) -> str:
        """Returns a replacement character if the text ends in the middle of one."""
        self.pending_bytes = 0
        return self._decoder.decode(b"", final=True)


def decode(vocabulary: Vocabulary, tokens: Iterable[int]) -> str:
    detokenizer = Detokenizer(vocabulary, continues_text=False)
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()
