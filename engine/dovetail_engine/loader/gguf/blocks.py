"""GGUF's rows of bytes, as floats or as `Quantised` matrices that hold the very same values."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels.quantised import SCHEMES, Quantised

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_SLICE_BYTES = 1 << 18  # What is made from a slice stays in the cache.

Fields = dict[str, np.ndarray]
"""The tensors of a `Quantised` by their names, each `[blocks, ...]`."""


def _spread(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """A byte for each field of `bits`: the lowest fields of a run of bytes, then the next ones."""
    words = np.ascontiguousarray(packed).view(np.uint64)
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    planes = [((words >> np.uint64(shift)) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-1).view(np.uint8).reshape(len(packed), -1)


def _q8_0(blocks: np.ndarray) -> Fields:
    return {"scales": blocks[:, :2], "codes": blocks[:, 2:]}


def _q4_0(blocks: np.ndarray) -> Fields:
    return {"scales": blocks[:, :2], "codes": _spread(blocks[:, 2:], 4, 16) - 8}


def _q5_0(blocks: np.ndarray) -> Fields:
    high = np.unpackbits(blocks[:, 2:6].ravel(), bitorder="little").reshape(-1, 32)
    return {"scales": blocks[:, :2], "codes": _spread(blocks[:, 6:], 4, 16) + high * 16 - 16}


def _q4_k(blocks: np.ndarray) -> Fields:
    # Steps have six bits. Four groups' lie in a byte each, whose spare bits top up the other four.
    sub_scales, sub_mins, rest = np.ascontiguousarray(blocks[:, 4:16]).view(np.uint32).T

    def joined(first: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        second = (nibbles & 0x0F0F0F0F) | ((first >> 2) & 0x30303030)
        return np.stack([first & 0x3F3F3F3F, second], axis=1).view(np.uint8)

    return {
        "scales": blocks[:, :2],
        "mins": blocks[:, 2:4],
        "sub_scales": joined(sub_scales, rest),
        "sub_mins": joined(sub_mins, rest >> 4),
        "codes": _spread(blocks[:, -128:], 4, 32),
    }


def _q5_k(blocks: np.ndarray) -> Fields:
    fields = _q4_k(blocks)
    fields["codes"] += _spread(blocks[:, 16:48], 1, 32) * 16
    return fields


def _q6_k(blocks: np.ndarray) -> Fields:
    codes = _spread(blocks[:, :128], 4, 64) + _spread(blocks[:, 128:192], 2, 32) * 16 - 32
    return {"scales": blocks[:, 208:], "sub_scales": blocks[:, 192:208], "codes": codes}


def _mxfp4(blocks: np.ndarray) -> Fields:
    return {"scales": blocks[:, :1], "codes": _spread(blocks[:, 1:], 4, 16)}


_LAYOUTS: dict[str, tuple[int, Callable[[np.ndarray], Fields]]] = {
    "Q8_0": (34, _q8_0),
    "Q4_0": (18, _q4_0),
    "Q5_0": (22, _q5_0),
    "Q4_K": (144, _q4_k),
    "Q5_K": (176, _q5_k),
    "Q6_K": (210, _q6_k),
    "MXFP4": (17, _mxfp4),
}
GGUF_SCHEMES = {kind: SCHEMES[kind] for kind in _LAYOUTS}


def to_quantised(kind: str, rows: np.ndarray) -> Quantised:
    block_bytes, unpack = _LAYOUTS[kind]
    blocks = rows.reshape(-1, block_bytes)
    step = _SLICE_BYTES // block_bytes
    widths = {name: field.shape[1] for name, field in unpack(blocks[:1]).items()}
    fields = {name: np.empty((len(blocks), width), np.uint8) for name, width in widths.items()}
    for first in range(0, len(blocks), step):
        for name, field in unpack(blocks[first : first + step]).items():
            fields[name][first : first + step] = field
    tensors = {
        name: torch.from_numpy(field.reshape(len(rows), -1)).view(
            SCHEMES[kind].scale_dtype if name in ("scales", "mins") else torch.int8
        )
        for name, field in fields.items()
    }
    return Quantised(SCHEMES[kind], **tensors)


def to_floats(kind: str, rows: np.ndarray) -> Tensor:
    """Floats are a view of `rows`, and all else is widened to fp32."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    import gguf

    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]))


def can_widen(kind: str) -> bool:
    import gguf

    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    try:
        to_floats(kind, np.zeros((1, block_bytes), np.uint8))
    except NotImplementedError:
        return False
    return True
