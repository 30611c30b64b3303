"""Reads weights from safetensors files, so that each is checked and none goes unused."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dovetail_engine.layers.linear_methods import FloatMethod, Matrix
from dovetail_engine.loader.files import read_json
from dovetail_engine.protocol.errors import ModelError

_TEXT_MODEL = re.compile(r"^(model\.language_model|language_model\.model)\.")
_OUTSIDE = re.compile(r"^(language_model\.(?=lm_head\.)|model\.(?=mtp\.))")
_OTHER_MODALITIES = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


class _Stored(NamedTuple):
    path: Path
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_open(self.path).get_slice(self.name).get_shape())

    def read(self) -> Tensor:
        # Mapped anew for each tensor, so that the file's pages leave memory as loading goes.
        return _open(self.path).get_tensor(self.name)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path}; it may be cut short: {error}") from error


class Safetensors:
    """A multimodal checkpoint's text model has the names that it would have alone."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        # As in transformers, the single file comes first: an earlier save may have left the index.
        if (folder / "model.safetensors").exists():
            files = ["model.safetensors"]
        elif index.exists():
            files = sorted(set(read_json(index).get("weight_map", {}).values()))
        else:
            raise ModelError(f"{folder} has no model.safetensors. Pickled weights are not read.")
        self._unread = {
            _OUTSIDE.sub("", _TEXT_MODEL.sub("model.", name)): _Stored(folder / file, name)
            for file in files
            for name in _open(folder / file).keys()  # noqa: SIM118
            if not _OTHER_MODALITIES.match(name)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise ModelError(f"The checkpoint lacks the tensor {name}.")
        tensor = self._unread.pop(name).read()
        if tensor.shape != shape:
            raise ModelError(f"{name} is {tuple(tensor.shape)}, but config.json implies {shape}.")
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ModelError(f"{name} is {tensor.dtype}: FP8 and integer weights are not read.")
        return tensor

    def take_matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return Matrix(FloatMethod(), self.take(name, rows, columns))

    def take_stack(self, name: str, count: int, rows: int, columns: int) -> list[Matrix]:
        return [Matrix(FloatMethod(), each) for each in self.take(name, count, rows, columns)]

    def float_shapes(self, prefix: str) -> list[tuple[int, ...]]:
        return [stored.shape for name, stored in self._unread.items() if name.startswith(prefix)]

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        return sum(map(math.prod, self.float_shapes(prefix))) * dtype.itemsize

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        # Older checkpoints stored the rotary frequencies, which follow from the config.
        named = (name for name in self._unread if not name.startswith(ignored))
        left = sorted(name for name in named if not name.endswith("rotary_emb.inv_freq"))
        if left:
            raise ModelError(
                f"The checkpoint has {len(left)} tensors that config.json has no place for, "
                f"such as {left[0]}."
            )
