"""Finds a GGUF model's files, and reads their headers. Importing this does not import torch."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from dovetail_engine.loader import hub
from dovetail_engine.loader.gguf.header import read_header
from dovetail_engine.loader.gguf.pooling import read_pooling
from dovetail_engine.models.registry import BY_GGUF_ARCHITECTURE, Family
from dovetail_engine.protocol.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0{3}(.)\0{7}([\w.-]+)", re.DOTALL)
"""A file's first key: its name, the type of a string, the length and the text."""


def _shard_names(name: str) -> list[str]:
    """The names of all the files of a split model, from that of any."""
    if not (part := _PART.search(name)):
        return [name]
    stem = name[: part.start()]
    count = part[2]
    return [f"{stem}-{n:05}-of-{count}.gguf" for n in range(1, int(count) + 1)] or [name]


def _by_stem(files: Iterable[str]) -> dict[str, str]:
    """One file of each model. A vision projector is not a model."""
    models = (name for name in sorted(files) if name.endswith(".gguf") and "mmproj" not in name)
    return {_PART.sub("", name).removesuffix(".gguf"): name for name in models}


def _matches(stems: Iterable[str], tag: str) -> list[str]:
    ending = re.compile(rf"(^|[-_./]){re.escape(tag)}$", re.IGNORECASE)
    return [tag] if tag in stems else [stem for stem in stems if ending.search(stem)]


def tags(files: Iterable[str]) -> list[str]:
    """What chooses each model among these files: the end of its name, or else all of it."""
    stems = _by_stem(files)
    endings = {stem: re.split(r"[-./]", stem)[-1] for stem in stems}
    return [tag if _matches(stems, tag) == [stem] else stem for stem, tag in endings.items()]


def fetch_tagged(model: str, tag: str, revision: str | None) -> Path:
    """Download the model in a repository whose file's name ends in `tag`, and nothing else."""
    files = hub.list_files(model, revision)
    if not (stems := _by_stem(files)):
        raise ModelError(f"{model} has no GGUF files. Leave out :{tag} to use its safetensors.")
    found = _matches(stems, _PART.sub("", tag).removesuffix(".gguf"))
    if len(found) != 1:
        problem = "several GGUF files" if found else "no GGUF file"
        raise ModelError(f"{model} has {problem} for {tag}. Choose from: {', '.join(tags(files))}.")
    names = _shard_names(stems[found[0]])
    first_key = _ARCHITECTURE.search(hub.first_bytes(model, revision, names[0], 1024))
    supported = dict.fromkeys(name for name, _ in BY_GGUF_ARCHITECTURE)
    if first_key and (kind := first_key[2][: ord(first_key[1])].decode()) not in supported:
        raise ModelError(
            f"The architecture {kind!r} of {model}:{tag} is not supported. "
            f"These are: {', '.join(supported)}."
        )
    return hub.fetch(model, revision, [*map(glob.escape, names)], nested=True) / names[0]


class GGUFFiles:
    """The metadata and tensors of one file, or of all the parts of a split one."""

    def __init__(self, path: Path) -> None:
        self.metadata, self.tensors = read_header(path)
        self.paths = [path]
        count = self.metadata.get("split.count", int, 1)
        if count > 1:
            self._join_parts(path, count)
        self.path = self.metadata.path
        self.architecture: str = self.metadata.get("general.architecture", str)
        self._refuse_unsupported()
        self.family = self._find_family()
        self.pooling = read_pooling(self.metadata, self.architecture)

    def fetch_weights(self) -> Path:
        """The weights came with the header."""
        return self.path

    @property
    def num_layers(self) -> int:
        """The blocks of a multi-token head follow these."""
        blocks = self.count("block_count")
        key = f"{self.architecture}.nextn_predict_layers"
        if not 0 <= (extra := self.metadata.get(key, int, 0)) < blocks:
            self.metadata.refuse(key, "fewer than the blocks")
        return blocks - extra

    def has_tensor(self, name: str) -> bool:
        return name in self.tensors

    def number(self, key: str, default: float | None = None) -> float:
        defaults = [] if default is None else [default]
        return self.metadata.positive(f"{self.architecture}.{key}", float, *defaults)

    def count(self, key: str) -> int:
        return self.metadata.positive(f"{self.architecture}.{key}", int)

    def optional_count(self, key: str) -> int:
        return self.count(key) if self.metadata.get(f"{self.architecture}.{key}", int, 0) else 0

    def counts(self, key: str, length: int) -> list[int]:
        whole_key = f"{self.architecture}.{key}"
        if isinstance(self.metadata.values.get(whole_key, 0), int | float | str):
            return [self.count(key)] * length
        if min(counts := [*self.metadata.array(whole_key, int, length)]) < 1:
            self.metadata.refuse(whole_key, "above zero")
        return counts

    def flags(self, key: str, length: int) -> list[bool] | None:
        key = f"{self.architecture}.{key}"
        return self.metadata.array(key, bool, length) if key in self.metadata.values else None

    def _join_parts(self, path: Path, count: int) -> None:
        self.paths = paths = [path.with_name(name) for name in _shard_names(path.name)]
        if len(paths) != count:
            raise ModelError(
                f"{path} is one of {count} parts, so its name must end like "
                f"-00001-of-{count:05}.gguf."
            )
        headers = [read_header(part) for part in paths]
        self.metadata = headers[0][0]
        self.tensors = {name: stored for _, part in headers for name, stored in part.items()}
        if len(self.tensors) != self.metadata.get("split.tensors.count", int):
            raise ModelError(f"The {count} parts of {path} do not belong together.")

    def _refuse_unsupported(self) -> None:
        kind = self.architecture
        if self.metadata.get("general.type", str, "model") == "adapter":
            raise ModelError(f"{self.path} is a LoRA adapter. Merge it into its base model first.")
        if not self.metadata.get(f"{kind}.attention.causal", bool, True):
            raise ModelError(
                f"{self.path} is not a causal model, so it cannot generate text. To embed or "
                "rerank with an encoder, serve its safetensors."
            )

    def _find_family(self) -> Family:
        kind = self.architecture
        has_experts = bool(self.metadata.get(f"{kind}.expert_count", int, 0))
        if family := BY_GGUF_ARCHITECTURE.get((kind, has_experts)):
            return family
        supported = [name for name, sparse in BY_GGUF_ARCHITECTURE if sparse == has_experts]
        sort = "as a mixture of experts (MoE)" if has_experts else "as a dense model"
        raise ModelError(
            f"The architecture {kind[:60]!r} of {self.path} is not supported {sort}. "
            f"These are: {', '.join(supported)}."
        )
