"""A GGUF file's vocabulary, built back into the tokenizer that transformers would load."""

import re
from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from dovetail_engine.loader.gguf.header import GGUFMetadata
from dovetail_engine.loader.turn_ends import find_turn_ends
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.text.formats.registry import parsed_markers
from dovetail_engine.text.tokenizer import Tokenizer
from dovetail_engine.text.vocabulary import TokenBans

_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5

# A file names at most three end tokens, and often only one of those that its model writes.
_END_MARKERS = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}
_END_MARKERS |= {"</s>", "<|end|>", "<end_of_turn>", "<｜end▁of▁sentence｜>"}
_END_MARKERS |= {"<eos>", "<turn|>"}

_TEMPLATE_KEYS = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
_BARRED = re.compile(r"<[|｜][\w▁]+[|｜]>")
_BRACKETED = re.compile(r"<[^\s<>]{3,}>|\[/?[A-Z_]{3,}\]")


@dataclass(frozen=True)
class _PreTokenizer:
    """How text is cut into words before byte-level BPE: by each pattern in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken without merging."""
    adds_bos: bool = False
    composes: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_MARKED_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[\p{{L}}\p{{M}}]+"
_QWEN35 = rf"{_MARKED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = rf"(?:{_CASED_WORDS}){_ENDING}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"

_PRE_TOKENIZERS = {
    name: pre
    for names, pre in {
        ("gpt-2",): _PreTokenizer((_GPT2,)),
        ("smollm", "starcoder", "refact"): _PreTokenizer((r"\p{N}", _GPT2)),
        ("llama-bpe", "llama3", "llama-v3"): _PreTokenizer(
            (_LLAMA3,), whole_words=True, adds_bos=True
        ),
        ("smaug-bpe", "dbrx"): _PreTokenizer((_LLAMA3,), whole_words=True),
        ("qwen2", "deepseek-r1-qwen"): _PreTokenizer((_QWEN2,), composes=True),
        ("qwen35",): _PreTokenizer((_QWEN35,), composes=True),
        ("gpt-4o",): _PreTokenizer((_O200K,), whole_words=True),
        ("tekken",): _PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    }.items()
    for name in names
}


def _stored_merges(metadata: GGUFMetadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in metadata.array("tokenizer.ggml.merges", str))
    return [(a, b) for a, _, b in pairs if a and b and a in ids and b in ids and a + b in ids]


def _byte_level(metadata: GGUFMetadata, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    name = metadata.get("tokenizer.ggml.pre", str)
    if not (pre := _PRE_TOKENIZERS.get(name)):
        raise ModelError(
            f"The pre-tokenizer {name[:60]!r} of {metadata.path} is not supported. "
            f"These are: {', '.join(_PRE_TOKENIZERS)}."
        )
    merges = _stored_merges(metadata, ids)
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre.whole_words))
    if pre.composes:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spell])
    backend.decoder = decoders.ByteLevel()
    return backend, pre.adds_bos


def _scored_merges(
    metadata: GGUFMetadata, ids: dict[str, int], kinds: list[int]
) -> list[tuple[str, str]]:
    """Any two pieces that spell a third may merge, and the best-scored result goes first."""
    scores = metadata.array("tokenizer.ggml.scores", float, len(kinds))
    normal = {piece: scores[token] for piece, token in ids.items() if kinds[token] == _NORMAL}
    if max(map(len, normal), default=0) > 1024:
        metadata.refuse("tokenizer.ggml.tokens", "pieces of at most 1024 characters")
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=normal.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]


def _sentencepiece(
    metadata: GGUFMetadata, ids: dict[str, int], kinds: list[int], merges: list[tuple[str, str]]
) -> tuple[tokenizers.Tokenizer, bool]:
    unknown = next((piece for piece, token in ids.items() if kinds[token] == _UNKNOWN), None)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    spaced = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first" if spaced else "never", False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)
    return backend, True


def _templates(metadata: GGUFMetadata) -> str | dict[str, str] | None:
    texts = (metadata.get(key, str, None) for key in _TEMPLATE_KEYS)
    default, for_tools = (text and text.removeprefix("\ufeff") for text in texts)
    return {"default": default, "tool_use": for_tools} if default and for_tools else default


def _kinds(metadata: GGUFMetadata, pieces: list[str], override: str | None) -> list[int]:
    """Each token's type, corrected where a converter typed a marker as text or as padding.

    No merge builds a marker, so a prompt would otherwise spell it in several tokens.
    """
    templates = [override, *(metadata.get(key, str, None) for key in _TEMPLATE_KEYS)]
    written = {marker for text in templates for marker in _BRACKETED.findall(text or "")}
    kinds = list(metadata.array("tokenizer.ggml.token_type", int, len(pieces)))
    parsed = parsed_markers(set(pieces))
    for token, (piece, kind) in enumerate(zip(pieces, kinds, strict=True)):
        # Some templates build their markers from parts, so the spelling alone counts too.
        barred = kind == _NORMAL and _BARRED.fullmatch(piece)
        if barred or (kind in (_NORMAL, _UNUSED) and piece in written):
            kinds[token] = _USER_DEFINED if piece in parsed else _CONTROL
    return kinds


def _around_text(bos: int | None, eos: int | None, pieces: list[str]) -> processors.PostProcessor:
    ends = {name: token for name, token in (("BOS", bos), ("EOS", eos)) if token is not None}
    return processors.TemplateProcessing(
        single=" ".join(part for part in ("BOS", "$A", "EOS") if part == "$A" or part in ends),
        special_tokens=[
            {"id": name, "ids": [token], "tokens": [pieces[token]]} for name, token in ends.items()
        ],
    )


def _suppressed(metadata: GGUFMetadata) -> TokenBans:
    key = "tokenizer.ggml.suppress_tokens"
    tokens = metadata.array(key, int) if key in metadata.values else []
    return TokenBans(always=tuple(sorted({token for token in tokens if token >= 0})))


def read_tokenizer(
    metadata: GGUFMetadata, vocab_size: int, template: str | None = None, embeds: bool = False
) -> Tokenizer:
    """`template` is the text of a chat template that will be used in place of the file's.

    Only a model that `embeds` has an end token put after a text, since no prompt may end in one.
    """
    pieces = metadata.array("tokenizer.ggml.tokens", str, vocab_size)
    kinds = _kinds(metadata, pieces, template)
    # The vocabulary is filled up to the embedding's rows, with tokens that must never be drawn.
    size = next((n for n in range(vocab_size, 0, -1) if kinds[n - 1] != _UNUSED), 0)
    if not (ids := {piece: token for token, piece in enumerate(pieces[:size]) if piece}):
        raise ModelError(f"{metadata.path} has an empty vocabulary.")

    def named(role: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        token = metadata.get(key, int, default)
        if key in metadata.values and not (0 <= token < size and pieces[token]):
            metadata.refuse(key, "a token of the vocabulary")
        return token if token is not None and token < size else None

    match metadata.get("tokenizer.ggml.model", str):
        case "gpt2":
            backend, adds_bos = _byte_level(metadata, ids)
            bos = named("bos")
            eos = named("eos")
        case "gemma4":
            backend, adds_bos = _sentencepiece(metadata, ids, kinds, _stored_merges(metadata, ids))
            bos = named("bos")
            eos = named("eos")
        case "llama":
            merges = _scored_merges(metadata, ids, kinds)
            backend, adds_bos = _sentencepiece(metadata, ids, kinds, merges)
            bos = named("bos", 1)
            eos = named("eos", 2)
        case _:
            metadata.refuse(
                "tokenizer.ggml.model", "gpt2 (byte-level BPE) or llama (SentencePiece), or gemma4"
            )

    added = {p: kinds[t] for p, t in ids.items() if kinds[t] in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    backend.add_tokens(
        [AddedToken(p, special=k != _USER_DEFINED, normalized=False) for p, k in added.items()]
    )
    opening = bos if metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos) else None
    closing = eos if embeds and metadata.get("tokenizer.ggml.add_eos_token", bool, False) else None
    if opening is not None or closing is not None:
        backend.post_processor = _around_text(opening, closing, pieces)
    roles = {"bos_token": bos, "eos_token": eos, "unk_token": named("unknown")}
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_templates(metadata),
        **{role: pieces[token] for role, token in roles.items() if token is not None},
    )
    guessed = (ids[marker] for marker in _END_MARKERS & added.keys())
    markers = find_turn_ends(wrapped, template, guessed)
    ends = [eos, named("eot"), named("eom"), *markers]
    return Tokenizer(wrapped, vocab_size, ends, _suppressed(metadata))
