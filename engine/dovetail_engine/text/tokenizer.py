"""A model's tokenizer, in transformers' wrapper."""

import copy
import functools
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dovetail_engine.protocol.errors import ContextLengthError, ModelError
from dovetail_engine.text.formats.registry import parsed_markers
from dovetail_engine.text.vocabulary import NO_BANS, TokenBans, Vocabulary

_ALWAYS_COUNTED = 1 << 20  # A text of up to this many characters is always tokenised.
_SLICE = 1 << 16
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others as letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), start=0x100))


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_UNPRINTABLE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _wordpiece_bytes(piece: str) -> bytes:
    return (piece[2:] if piece.startswith("##") else f" {piece}").encode()


def encode_with(backend: Any, text: str) -> list[int]:
    # Only the batch call releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _restore_byte_level(backend: Any, file: Path) -> None:
    """Restores the saved steps of byte-level BPE, which a named tokenizer class replaces.

    For example, `GPT2Tokenizer` drops SmolLM2's splitting of digits, and in transformers 5.17
    `LlamaTokenizer` gives DeepSeek-R1-Distill-Llama the decoder of SentencePiece.
    """
    saved = json.loads(file.read_bytes())
    if (saved.get("decoder") or {}).get("type") == "ByteLevel":
        steps = {name: saved.get(name) for name in ("normalizer", "pre_tokenizer", "decoder")}
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        saved_backend = tokenizers.Tokenizer.from_str(json.dumps(steps | {"model": empty}))
        for name in steps:
            setattr(backend, name, getattr(saved_backend, name))
        if saved["model"].get("ignore_merges"):
            backend.model.ignore_merges = True


def _opening_tokens(backend: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text, such as BOS."""
    probe = backend.encode("a")
    return probe.ids[: len([*itertools.takewhile(bool, probe.special_tokens_mask)])]


def _reason(error: Exception, folder: Path) -> str:
    """transformers does not say which file it could not parse, so they are parsed again here."""
    for file in sorted([*folder.glob("config.json"), *folder.glob("*token*.json")]):
        try:
            json.loads(file.read_text("utf-8"))
        except (OSError, ValueError) as cause:
            return f"{file.name} must be JSON in UTF-8, with no byte order mark: {cause}"
    return " ".join(str(error).split())


def _without_bom(template: Any) -> Any:
    """transformers keeps a template file's byte order mark, which would start every prompt."""
    if isinstance(template, dict):
        return {name: _without_bom(text) for name, text in template.items()}
    return template and template.removeprefix("\ufeff")


def load_wrapped(folder: Path) -> PreTrainedTokenizerFast:
    try:
        # With mistral-common installed, a tekken.json would give a wrapper with no backend.
        wrapped = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
        wrapped.chat_template = _without_bom(wrapped.chat_template)
        backend = wrapped.backend_tokenizer
        file = folder / "tokenizer.json"
        if type(wrapped) is not PreTrainedTokenizerFast and file.exists():
            _restore_byte_level(backend, file)
    except Exception as error:  # The loaders of transformers raise several kinds of error.
        raise ModelError(
            f"Cannot load the tokenizer in {folder}: {_reason(error, folder)}"
        ) from error
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise ModelError(f"{folder} has no tokenizer.json or tokenizer.model.")
    return wrapped


class Tokenizer:
    def __init__(
        self,
        wrapped: PreTrainedTokenizerFast,
        vocab_size: int,
        end_tokens: Iterable[int | None],
        bans: TokenBans = NO_BANS,
    ) -> None:
        self.wrapped = wrapped
        self.backend = self.wrapped.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.added = self.backend.get_added_tokens_decoder()
        self._parsed = parsed_markers({added.content for added in self.added.values()})
        self._opening = _opening_tokens(self.backend)
        pieces = self.backend.get_vocab()
        self._longest_piece = max(map(len, pieces))

        decoder = json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        if "ByteLevel" in steps:
            self._piece_bytes = _byte_level_bytes
            spaced = False
        elif steps.keys() & {"Metaspace", "ByteFallback"}:
            prefix = steps.get("Metaspace", {}).get("prepend_scheme", "never")
            self._piece_bytes = _sentencepiece_bytes
            spaced = "Strip" in steps or prefix != "never"
        elif "WordPiece" in steps:
            self._piece_bytes = _wordpiece_bytes
            spaced = True
        else:
            raise ModelError(
                "The tokenizer is neither byte-level BPE, SentencePiece nor WordPiece."
            )

        size = min(vocab_size, max(pieces.values()) + 1)
        ends = [*end_tokens, self.wrapped.eos_token_id]
        known_ends = frozenset(token for token in ends if token is not None and 0 <= token < size)
        bytes_of = functools.cache(self._bytes_of)
        spelling = functools.cache(self._spelling)
        self.vocabulary = Vocabulary(
            size,
            known_ends,
            bytes_of,
            adds_leading_space=spaced,
            serialise=self.backend.to_str,
            spelling_of=spelling,
            encode=functools.partial(encode_with, self.backend),
            bans=bans.below(size),
        )
        self.spelled_vocabulary = self.vocabulary.spelled

    def with_chat_template(self, template: str | dict[str, str] | None) -> Self:
        """Returns a copy that shares this one's vocabulary, so it takes no memory."""
        tokenizer = copy.copy(self)
        tokenizer.wrapped = copy.copy(self.wrapped)
        tokenizer.wrapped.chat_template = template
        return tokenizer

    def encode(self, text: str, max_model_len: int) -> list[int]:
        """Tokenises a raw prompt, adding BOS if the tokenizer does and the text has none.

        The model is to continue the prompt, so no EOS is added even if the tokenizer would.
        """
        self.refuse_if_hopeless(text, max_model_len)
        ids = self._opening + encode_with(self.backend, text)
        bos = self.wrapped.bos_token
        doubled = ids[:2] == [self.wrapped.bos_token_id] * 2 and not text.startswith(2 * bos)
        return ids[doubled:]

    def refuse_if_hopeless(self, text: str, max_model_len: int) -> None:
        """Refuses a huge text that cannot fit, without spending seconds on tokenising all of it."""
        if len(text) <= _ALWAYS_COUNTED:
            return
        fewest = len(text) // self._longest_piece
        counted = 0
        for start in range(0, len(text), _SLICE):
            if fewest > max_model_len:
                break
            counted += len(encode_with(self.backend, text[start : start + _SLICE]))
            fewest = max(fewest, counted // 2)  # Cutting a text adds far fewer tokens than that.
        if fewest > max_model_len:
            raise ContextLengthError(max_model_len, fewest, exact=False)

    def _bytes_of(self, token: int) -> bytes:
        added = self.added.get(token)
        hidden = added and added.special and added.content not in self._parsed
        return b"" if hidden else self._spelling(token)

    def _spelling(self, token: int) -> bytes:
        if added := self.added.get(token):
            return added.content.encode()
        return self._piece_bytes(self.backend.id_to_token(token) or "")
