"""Holds the name in a call to the tools on offer, where no grammar does."""

import codecs

import numpy as np

from dovetail_engine.protocol.constraints import ToolUse
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.text.formats.registry import TOOL_FORMATS
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.spelling import Speller
from dovetail_engine.text.vocabulary import Vocabulary


class ToolNameGuard:
    """A token is drawn freely, and only one that leaves every name is drawn again under a mask.

    A mask from the start would move the cuts of top-k and top-p, and so change good answers too.
    Until it rejects a token, the guard edits nothing, so the row keeps its fast paths.
    """

    def __init__(
        self, use: ToolUse, parser: OutputParser, speller: Speller, vocabulary: Vocabulary
    ) -> None:
        self._slots = TOOL_FORMATS[use.format].name_slots
        self._tools = use.tools
        self._parser = parser
        self._speller = speller
        self._vocabulary = vocabulary
        self._mask: np.ndarray | None = None

    @property
    def redrawing(self) -> bool:
        return self._mask is not None

    def edit(self, metadata: SamplingMetadata) -> None:
        if self._mask is not None:
            metadata.allow_only(self._mask)

    def rejects(self, tokens: list[int], token: int) -> bool:
        """Whether `token` must be drawn again. Whatever the second draw gives is taken."""
        if self.redrawing:
            self._mask = None
        elif opening := self._parser.call_opening:
            decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
            decoder.decode(b"".join(map(self._vocabulary.bytes_of, tokens[-3:])))
            written = opening.encode() + decoder.getstate()[0]  # A character may be half written.
            self._mask = self._correction(written, written + self._vocabulary.bytes_of(token))
        return self.redrawing

    def _correction(self, written: bytes, drawn: bytes) -> np.ndarray | None:
        """Returns the tokens that lead on to a name, if the drawn one does not."""
        for slot in self._slots:
            if not (found := slot.before.match(drawn)):
                continue
            ends = [*filter(None, (slot.after, slot.or_after))]
            heads = [found[0] + tool.name.encode() + end for tool in self._tools for end in ends]
            if any(head.startswith(drawn) or drawn.startswith(head) for head in heads):
                return None
            rests = (head[len(written) :] for head in heads if head.startswith(written))
            if allowed := [token for rest in rests for token in self._speller.starters(rest)]:
                bits = np.zeros(-(-self._vocabulary.size // 32) * 32, bool)
                bits[allowed] = True
                return np.packbits(bits, bitorder="little").view(np.int32)
        return None
