"""An adapter's files, and the errors that reading them can give."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.utils import disable_progress_bars

from dovetail_engine.loader import hub
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.lora import ADAPTER_CHANGING, BAD_ADAPTER

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
TEXT_FILES = (
    "*_LogitScore/config.json",
    "*_Normalize/config.json",
    "*_Pooling/config.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "sentence_*_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
"""Trainers save these beside an adapter. They can give it a template, an end token or prompts."""

STALLED_S = 60.0
"""Files that are still incomplete this long after their last change are taken to be broken."""

_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


def refusal(name: str, cause: object) -> RequestError:
    return RequestError(f"The adapter {name} cannot be loaded: {cause}", "model", BAD_ADAPTER)


def changing(name: str) -> RequestError:
    message = f"The files of the adapter {name} have changed since the request arrived."
    return RequestError(f"{message} Send it again.", "model", ADAPTER_CHANGING)


def unreadable(error: OSError) -> ModelError:
    file = Path(error.filename or WEIGHTS).name
    return ModelError(f"{file} cannot be read: {error.strerror or 'it is missing'}.")


def fetch_adapter(source: str, revision: str | None, with_text: bool = False) -> Path:
    patterns = [CONFIG, WEIGHTS, *TEXT_FILES] if with_text else [CONFIG, WEIGHTS]
    with disable_progress_bars():
        return hub.fetch(source, revision, patterns, nested=with_text)


def text_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in TEXT_FILES for path in folder.glob(pattern))


def content_digest(config: bytes, weights: Path) -> str:
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(hashlib.sha256(config).digest())
    return digest.hexdigest()


def check_json(contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        try:
            if name.endswith(".json"):
                json.loads(content)
        except ValueError as error:
            raise ModelError(f"{name} is not valid JSON: {error}.") from None


def check_complete(folder: Path) -> None:
    """Raise a `ModelError` if the config or the weights may be half written. This is quick."""
    try:
        check_json({CONFIG: (folder / CONFIG).read_bytes()})
        if _is_cut_short(folder / WEIGHTS):
            raise ModelError(f"{WEIGHTS} is cut short.")
    except OSError as error:
        raise unreadable(error) from None


class Header(NamedTuple):
    tensors: dict[str, Any]
    """Each tensor's entry, by its name."""
    data_bytes: int
    """How many bytes follow the header."""


def read_header(weights: Path) -> Header:
    """A safetensors file's header, which has no tensor if the file can never be a valid one.

    The library would map the file, and a writer that truncates a mapped file kills its reader.
    """
    with weights.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            return Header({}, 0)
        tensors = dict(json.loads(file.read(header_bytes)))
        tensors.pop("__metadata__", None)
        return Header(tensors, os.fstat(file.fileno()).st_size - file.tell())


def _is_cut_short(weights: Path) -> bool:
    """Whether this is only the start of a safetensors file, which further writing may mend."""
    try:
        tensors, data_bytes = read_header(weights)
        return any(tensor["data_offsets"][1] > data_bytes for tensor in tensors.values())
    except (ValueError, LookupError, TypeError):
        return True
