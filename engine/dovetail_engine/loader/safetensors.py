"""Reads weights from safetensors files, so that each is checked and none goes unused."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import FloatMethod, Matrix
from dovetail_engine.loader.kv_scales import KV_SCALES, for_each_head, kv_scale_names
from dovetail_engine.loader.quantisation_config import QuantisationConfig
from dovetail_engine.loader.quantised_tensors import (
    ACTIVATION_SCALES,
    COMPANIONS,
    PACKED,
    mxfp4,
    read_module,
)
from dovetail_engine.loader.tensor_files import FLOAT_KINDS, TensorFile, TensorHeader, open_tensors
from dovetail_engine.loader.tensor_names import text_model_name
from dovetail_engine.loader.weight_files import weight_files
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.quantised import dequantise

_CLIPPING_BOUNDS = ".input_min", ".input_max", ".output_min", ".output_max"
"""These may be infinite. An update cannot change them."""


def _packed_bytes(kind: str) -> float:
    """What an element of packed codes takes in memory, with its share of the widened scales."""
    return 4.25 if kind == "I32" else 1.04


class _Stored(NamedTuple):
    file: TensorFile
    name: str

    def read(self) -> Tensor:
        return self.file.read(self.name)


class Safetensors:
    """A multimodal checkpoint's text model has the names that it would have alone."""

    def __init__(
        self,
        folder: Path,
        config: QuantisationConfig | None = None,
        finite_only: bool = False,
        rename: Callable[[str], str | None] = text_model_name,
    ) -> None:
        """With `finite_only`, a float tensor that holds a NaN or an infinity is refused.

        It has only the tensors to which `rename` gives a name.
        """
        self._finite_only = finite_only
        self._unread = {
            plain: _Stored(file, name)
            for file in map(open_tensors, weight_files(folder))
            for name in file.headers
            if (plain := rename(name))
        }

        self._config = config or QuantisationConfig()
        kv_scales: dict[str, _Stored] = {}
        for name in [*filter(kv_scale_names, self._unread)]:
            kv_scales |= dict.fromkeys(kv_scale_names(name), self._unread.pop(name))
        if self._config.method:
            self._unread = {
                n: s for n, s in self._unread.items() if not n.endswith(ACTIVATION_SCALES)
            }
        self._unread |= kv_scales
        self._packed_modules: set[str] = set()

    def __len__(self) -> int:
        return len(self._unread)

    def __contains__(self, name: str) -> bool:
        module = name.removesuffix("weight")
        return name in self._unread or any(module + part in self._unread for part in PACKED)

    def take(self, name: str, *shape: int) -> Tensor:
        if name.endswith(KV_SCALES) and name in self._unread:
            stored = self._unread.pop(name)
            return for_each_head(stored.name, stored.read(), *shape)
        if len(shape) == 2 and self._is_quantised(name):
            data = self.take_matrix(name, shape[0], shape[1]).data
            return data if isinstance(data, Tensor) else dequantise(data)
        tensor = self._take_raw(name, shape)
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ModelError(f"{name} is {tensor.dtype}, and the checkpoint has no scales for it.")
        self._check_finite(name, tensor)
        return tensor

    def take_matrix(
        self, name: str, rows: int, columns: int, selected: Tensor | None = None
    ) -> Matrix:
        if not self._is_quantised(name):
            return Matrix(FloatMethod(), self.take(name, rows, columns)).select(selected)
        self._packed_modules.add(module := name.removesuffix("weight"))
        parts = (part for part in ("weight", *PACKED, *COMPANIONS) if module + part in self._unread)
        tensors = {part: self._unread.pop(module + part).read() for part in parts}
        return self._read_module(name, tensors, rows, columns).select(selected)

    def take_stack(
        self,
        name: str,
        count: int,
        rows: int,
        columns: int,
        transposed: bool = False,
        selected: Tensor | None = None,
    ) -> list[Matrix]:
        if f"{name}_blocks" in self._unread:
            blocks = self._take_raw(f"{name}_blocks", (count, rows, columns // 32, 16), torch.uint8)
            scales = self._take_raw(f"{name}_scales", blocks.shape[:3], torch.uint8)
            if selected is not None:
                blocks = blocks[:, selected]
                scales = scales[:, selected]
            return [*map(mxfp4, blocks, scales)]
        if f"{name}_scale_inv" in self._unread and not transposed:
            stack = self._take_raw(name, (count, rows, columns))
            pairs = zip(stack, self._unread.pop(f"{name}_scale_inv").read(), strict=True)
            modules = ({"weight": weight, "weight_scale": scales} for weight, scales in pairs)
            return [
                self._read_module(name, each, rows, columns).select(selected) for each in modules
            ]
        stack = (
            self.take(name, count, columns, rows).mT
            if transposed
            else self.take(name, count, rows, columns)
        )
        return [Matrix(FloatMethod(), each).select(selected) for each in stack]

    def discard(self, *prefixes: str) -> None:
        self._unread = {n: s for n, s in self._unread.items() if not n.startswith(prefixes)}

    def float_shapes(self, prefix: str) -> list[tuple[int, ...]]:
        return [shape for kind, shape in self._headers(prefix) if kind in FLOAT_KINDS]

    def float_dtype(self) -> torch.dtype | None:
        """The type that most of the float weights are stored in."""
        counts = Counter[torch.dtype]()
        for kind, shape in self._headers(""):
            if kind in FLOAT_KINDS:
                counts[FLOAT_KINDS[kind]] += math.prod(shape)
        return max(counts, key=counts.__getitem__, default=None)

    def bytes_of(self, prefix: str, dtype: torch.dtype) -> int:
        sizes = ((kind, math.prod(shape)) for kind, shape in self._headers(prefix))
        return int(
            sum(n * (dtype.itemsize if k in FLOAT_KINDS else _packed_bytes(k)) for k, n in sizes)
        )

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        named = (name for name in self._unread if not name.startswith(ignored))
        if left := sorted(name for name in named if not self._is_idle(name)):
            raise ModelError(
                f"The checkpoint has {len(left)} tensors that config.json has no place for, "
                f"such as {left[0]}."
            )

    def _check_finite(self, name: str, tensor: Tensor) -> None:
        if name.endswith(_CLIPPING_BOUNDS):
            return
        if self._finite_only and tensor.is_floating_point() and tensor.numel():
            values = tensor if tensor.itemsize > 1 else tensor.bfloat16()  # FP8 has no `aminmax`.
            if not all(map(math.isfinite, values.aminmax())):
                raise ModelError(f"{name} holds values that are not finite.")

    def _is_idle(self, name: str) -> bool:
        """Older checkpoints hold the rotary frequencies, and older GPTQ a zero for each bias.

        Only an FP8 cache takes the scales of keys and values.
        """
        if name.removesuffix("bias") in self._packed_modules:
            return not self._unread[name].read().any()
        return name.endswith(("rotary_emb.inv_freq", *KV_SCALES))

    def _is_quantised(self, name: str) -> bool:
        module = name.removesuffix("weight")
        signs = (*PACKED, "weight_scale", "weight_scale_inv")
        return any(module + part in self._unread for part in signs)

    def _headers(self, prefix: str) -> Iterator[TensorHeader]:
        under = (stored for name, stored in self._unread.items() if name.startswith(prefix))
        return (stored.file.headers[stored.name] for stored in under)

    def _take_raw(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Tensor:
        if name not in self._unread:
            raise ModelError(f"The checkpoint lacks the tensor {name}.")
        tensor = self._unread.pop(name).read()
        if tensor.shape != shape:
            raise ModelError(f"{name} is {tuple(tensor.shape)}, but config.json implies {shape}.")
        if dtype not in (None, tensor.dtype):
            raise ModelError(f"{name} is {tensor.dtype}, but it must be {dtype}.")
        return tensor

    def _read_module(
        self, name: str, tensors: dict[str, Tensor], rows: int, columns: int
    ) -> Matrix:
        for part, tensor in tensors.items():
            self._check_finite(name.removesuffix("weight") + part, tensor)
        try:
            return read_module(tensors, rows, columns, self._config)
        except KeyError as error:
            module = name.removesuffix("weight")
            raise ModelError(f"The checkpoint lacks the tensor {module}{error.args[0]}.") from error
        except (ValueError, RuntimeError, IndexError) as error:
            raise ModelError(
                f"Cannot read {name} as {rows} by {columns} weights: {error}."
            ) from error
