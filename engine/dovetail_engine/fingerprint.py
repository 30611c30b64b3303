"""An engine's parts of the fingerprint. A chat template and an adapter add their own."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dovetail_engine import machine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.fingerprint_parts import checkpoint_parts
from dovetail_engine.loader.gguf.files import GGUFFiles
from dovetail_engine.protocol.fingerprint import IMAGE_VERSION, Parts, digest_of
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.text.vocabulary import NO_BANS

ANSWER_SETTINGS = (
    *("quantize", "thinking_budget", "confidence_stop", "thinking_watchdogs"),
    *("adaptive_sampling", "logits_processors", "logprobs_mode"),
)
"""These go in as they are. Other settings change no answer, or go in by what they resolve to."""

_PIECE = 64 << 20  # Pieces are hashed side by side.
_READ = 1 << 20
_PROVENANCE = ("_name_or_path", "transformers_version")


def _digest_piece(path: Path, copy: Path | None, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file, open(copy or os.devnull, "r+b") as out:  # noqa: PTH123
        out.seek(start)
        for offset in range(start, start + _PIECE, _READ):
            data = os.pread(file.fileno(), _READ, offset)
            digest.update(data)
            out.write(data)
    return digest.digest()


def digest_files(paths: Sequence[Path], copies: Sequence[Path] = ()) -> str:
    """With `copies`, which are empty files, the bytes that are hashed are also written there."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(machine.available_cores()) as threads:
        for path, copy in itertools.zip_longest(paths, copies):
            starts = range(0, path.stat().st_size, _PIECE)
            pieces = threads.map(functools.partial(_digest_piece, path, copy), starts)
            digest.update(b"".join(pieces))
    return digest.hexdigest()


def _unusual_parts(checkpoint: Checkpoint, options: EngineOptions) -> dict[str, str]:
    """Each of these is a part only where it is in use, so it moves no other model's fingerprint."""
    tokenizer = checkpoint.tokenizer
    parts = {}
    if tokenizer.backend.encode_special_tokens:  # The tokenizer's JSON does not record this.
        parts["split_special_tokens"] = "true"
    if tokenizer.vocabulary.bans != NO_BANS:
        parts["banned_tokens"] = digest_of(dataclasses.asdict(tokenizer.vocabulary.bans))
    if checkpoint.dtype != checkpoint.config.dtype:  # Gemma rounds a scale to this type.
        parts["stored_dtype"] = str(checkpoint.dtype).removeprefix("torch.")
    if overrides := options.override_generation_config:
        parts["override_generation_config"] = json.dumps(dict(overrides), sort_keys=True)
    return parts


def image_part(checkpoint: Checkpoint, options: EngineOptions, tower_weights: str) -> str:
    """`tower_weights` is the digest of the files that the tower came from."""
    pillow = machine.package_version("pillow")
    preprocessing = checkpoint.vision_digest, pillow, options.max_image_tokens
    return digest_of([IMAGE_VERSION, *preprocessing, tower_weights])


def engine_parts(
    checkpoint: Checkpoint,
    options: EngineOptions,
    max_model_len: int,
    device_parts: Parts,
    weights_digest: str | None = None,
) -> dict[str, str]:
    """The engine gives `max_model_len` and `device_parts`.

    This reads all of the weights, unless it is given their `digest_files`.
    """
    files = checkpoint.files
    tokenizer = checkpoint.tokenizer
    config = {} if isinstance(files, GGUFFiles) else files.config  # GGUF has it with the weights.
    config = {name: value for name, value in config.items() if name not in _PROVENANCE}
    pooling = checkpoint.pooling and dataclasses.asdict(checkpoint.pooling)
    ends = sorted(tokenizer.vocabulary.end_tokens)
    return {
        "weights": weights_digest or digest_files(checkpoint.weight_files()),
        "config": digest_of([config, checkpoint.sampling_defaults, pooling]),
        "tokenizer": digest_of([tokenizer.backend.to_str(), ends, tokenizer.wrapped.bos_token]),
        "grammars": machine.package_version("llguidance"),
        "max_model_len": str(max_model_len),
        **device_parts,
        **{name: json.dumps(getattr(options, name)).strip('"') for name in ANSWER_SETTINGS},
        **_unusual_parts(checkpoint, options),
        **checkpoint_parts(checkpoint, max_model_len),
    }
