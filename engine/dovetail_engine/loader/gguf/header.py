"""A GGUF file's header: its metadata, and where each tensor lies.

`gguf.GGUFReader` takes seconds over a large vocabulary, and believes every size that it reads.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from dovetail_engine.protocol.errors import ModelError

# A vocabulary of 262,144 tokens with its merges takes 16 MiB and 1.3 million values.
_MAX_BYTES = 128 << 20
_MAX_VALUES = 1 << 22
_MAX_ENTRIES = 1 << 16

_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_FLOAT32 = 6
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class GGUFTensor:
    """A tensor in a file."""

    path: Path
    kind: str
    """Its type's name, such as F16 or Q4_K."""
    shape: tuple[int, ...]
    start: int
    size: int

    def map(self) -> np.ndarray:
        """Its bytes, `[rows, bytes in a row]`. Their pages leave memory with the array."""
        try:
            data = np.memmap(self.path, np.uint8, "c", self.start, (self.size,))
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.path}; it may be cut short: {error}") from error
        return np.asarray(data).reshape(math.prod(self.shape[:-1]), -1)


@dataclass(frozen=True)
class GGUFMetadata:
    path: Path
    values: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise ModelError(f"{self.path} lacks the key {key}.")
            return default
        if type(value := self.values[key]) is not kind:
            self.refuse(key, f"of type {kind.__name__}")
        return value

    def positive(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.get(key, kind, default)
        if key in self.values and not 0 < value < math.inf:
            self.refuse(key, "above zero")
        return value

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items = self.get(key, list)
        if items and type(items[0]) is not kind:
            self.refuse(key, f"an array of {kind.__name__}")
        if length not in (None, len(items)):
            self.refuse(key, f"{length} long")
        return items

    def refuse(self, key: str, wanted: str) -> NoReturn:
        value = self.values[key]
        found = f"an array of {len(value)}" if isinstance(value, list) else repr(value)[:60]
        raise ModelError(f"In {self.path}, {key} is {found}, but it must be {wanted}.")


class _HeaderReader:
    """Every count is checked against what is left of the file before anything is made for it."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.at = 0
        self.size = len(data)
        self._data = data
        self._end = min(len(data), _MAX_BYTES)
        self._values_left = _MAX_VALUES

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.path} is cut short or damaged: {reason}.")

    def expect(self, size: int, what: str) -> None:
        if self.at + size > self.size:
            self.refuse(f"{what} would end at byte {self.at + size:,}, of {self.size:,}")
        if self.at + size > self._end:
            self.refuse(f"{what} would make the header larger than {_MAX_BYTES >> 20} MiB")

    def numbers(self, code: str, count: int, what: str) -> list[Any]:
        size = count * struct.calcsize(f"<{code}")
        self.expect(size, what)
        self.at += size
        return list(struct.unpack_from(f"<{count}{code}", self._data, self.at - size))

    def number(self, code: str, what: str) -> Any:
        return self.numbers(code, 1, what)[0]

    def strings(self, count: int, what: str) -> list[str]:
        data = self._data
        at = self.at
        end = self._end
        found = []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0] if start <= end else start
            if at > end:
                self.expect(at - self.at, what)
            found.append(data[start:at].decode(errors="replace"))
        self.at = at
        return found

    def name(self, what: str) -> str:
        (name,) = self.strings(1, what)
        if len(name) > 256 or not name.isprintable():
            self.refuse(f"{what} before byte {self.at:,} is not a short text")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I", key)
        if kind != _ARRAY:
            (value,) = self._items(kind, 1, key)
            # The shortest decimal with these bits is the one that was meant: 0.6, not 0.60000002.
            return float(str(np.float32(value))) if kind == _FLOAT32 else value
        kind = self.number("I", key)
        count = self.number("Q", key)
        self.expect(count, f"the {count:,} values of {key}")
        self._values_left -= count
        if self._values_left < 0:
            self.refuse(f"with {key}, the header has more than {_MAX_VALUES:,} values")
        return self._items(kind, count, key)

    def _items(self, kind: int, count: int, key: str) -> list[Any]:
        if kind == _STRING:
            return self.strings(count, key)
        if kind not in _NUMBERS:
            self.refuse(f"{key} holds the unknown type {kind}")
        return self.numbers(_NUMBERS[kind], count, key)


def _read_tensor(reader: _HeaderReader, name: str) -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's type, shape, offset and size."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    rank = reader.number("I", name)
    if not 1 <= rank <= 4:
        reader.refuse(f"{name} has {rank} dimensions")
    shape = tuple(reversed(reader.numbers("Q", rank, name)))
    number = reader.number("I", name)
    offset = reader.number("Q", name)
    if number not in GGML_QUANT_SIZES:
        raise ModelError(
            f"In {reader.path}, {name} has the type {number}, which the gguf package does not know."
        )
    kind = GGMLQuantizationType(number)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block:
        reader.refuse(f"{name} is {shape}, which {kind.name} cannot hold")
    return kind.name, shape, offset, math.prod(shape) // block * block_bytes


def _parse(reader: _HeaderReader) -> tuple[GGUFMetadata, dict[str, GGUFTensor]]:
    version = reader.numbers("I", 2, "the version")[1]
    if version not in (2, 3):
        raise ModelError(
            f"{reader.path} has GGUF version {version}. Only little-endian files of versions 2 "
            "and 3 are read."
        )
    tensor_count, key_count = reader.numbers("Q", 2, "the counts")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        reader.refuse(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = GGUFMetadata(reader.path, {})
    for _ in range(key_count):
        key = reader.name("a key")
        metadata.values[key] = reader.value(key)
    names = (reader.name("a tensor's name") for _ in range(tensor_count))
    entries = [(name, *_read_tensor(reader, name)) for name in names]

    alignment = metadata.positive("general.alignment", int, 32)
    if alignment % 8:
        metadata.refuse("general.alignment", "a multiple of 8")
    first = end = -(-reader.at // alignment) * alignment
    tensors: dict[str, GGUFTensor] = {}
    for name, kind, shape, offset, size in sorted(entries, key=lambda entry: entry[3]):
        if name in tensors or offset % alignment or first + offset < end:
            reader.refuse(f"{name} is repeated, misaligned or on top of another tensor")
        end = first + offset + size
        if end > reader.size:
            reader.refuse(f"{name} would end at byte {end:,}, of {reader.size:,}")
        tensors[name] = GGUFTensor(reader.path, kind, shape, first + offset, size)
    return metadata, tensors


def read_header(path: Path) -> tuple[GGUFMetadata, dict[str, GGUFTensor]]:
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise ModelError(
                    f"{path} is not a GGUF file: it starts with {magic!r}. Give a .gguf file, "
                    "a model's folder, or its id on the hub."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(_HeaderReader(path, data))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
