"""The two kinds of file that hold a checkpoint's tensors."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dovetail_engine.loader.weight_files import TORCH_FILE
from dovetail_engine.protocol.errors import ModelError

FLOAT_KINDS = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class TensorHeader(NamedTuple):
    kind: str
    """The type, by its name in safetensors."""
    shape: tuple[int, ...]


class TensorFile(Protocol):
    @property
    def headers(self) -> Mapping[str, TensorHeader]: ...

    def read(self, name: str) -> Tensor: ...


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        file = self._open()
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        self.headers = {
            name: TensorHeader(each.get_dtype(), tuple(each.get_shape()))
            for name, each in slices.items()
        }

    def read(self, name: str) -> Tensor:
        # Mapped anew for each tensor, so that the file's pages leave memory as loading goes.
        return self._open().get_tensor(name)

    def _open(self) -> Any:
        try:
            return safe_open(self._path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"Cannot read {self._path}; it may be cut short: {error}") from error


class TorchFile:
    """Read by torch's weights-only loader, which refuses a pickle that names any code to run."""

    def __init__(self, path: Path) -> None:
        try:
            mapped = zipfile.is_zipfile(path)  # Files from before torch 1.6 cannot be mapped.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            raise ModelError(f"{path} is damaged, or holds more than tensors.") from error
        except Exception as error:  # The loader raises several kinds.
            raise ModelError(f"Cannot read {path}; it may be cut short: {error}") from error
        if not (
            isinstance(tensors, dict)
            and all(isinstance(name, str) and torch.is_tensor(t) for name, t in tensors.items())
        ):
            raise ModelError(f"{path} does not hold just tensors by name.")
        self._tensors: dict[str, Tensor] = tensors
        kinds = {dtype: kind for kind, dtype in FLOAT_KINDS.items()}
        self.headers = {
            name: TensorHeader(kinds.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
            for name, tensor in tensors.items()
        }

    def read(self, name: str) -> Tensor:
        return self._tensors[name].detach().contiguous()


def open_tensors(path: Path) -> TensorFile:
    return TorchFile(path) if path.name == TORCH_FILE else SafetensorsFile(path)
