"""Tells an embedder's GGUF file from a chat model's. Importing this does not import torch."""

import re

from dovetail_engine.loader.gguf.header import GGUFMetadata
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.pooling import Pooling

_POOLING_TYPES = dict(enumerate(("none", "mean", "cls", "last", "rank")))
_RETRIEVAL_NAME = re.compile(r"(?<![a-z])(embed(dings?|der)?|rerank(er)?)(?![a-z])", re.IGNORECASE)


def read_pooling(metadata: GGUFMetadata, architecture: str) -> Pooling | None:
    """Its vectors are normalised, as those of llama.cpp's server are."""
    key = f"{architecture}.pooling_type"
    number = metadata.get(key, int, 0)
    kind = _POOLING_TYPES.get(number, str(number))
    if kind == "last":
        return Pooling(task="embed", mode="lasttoken", normalise=True)
    if kind != "none":
        raise ModelError(
            f"{metadata.path} is an embedding model or a reranker whose pooling is {kind}. In a "
            "GGUF file only last-token pooling is supported. Serve the model's safetensors."
        )
    for part in ("name", "basename", "finetune"):
        name = metadata.values.get(f"general.{part}")
        if isinstance(name, str) and _RETRIEVAL_NAME.search(name):
            raise ModelError(
                f"{metadata.path} is named {name!r:.80}, as an embedding model or a reranker is, "
                f"but has no {key} to say how it pools. Convert it anew, or serve its safetensors."
            )
    return None
