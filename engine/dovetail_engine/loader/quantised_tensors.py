"""The tensors of FP8, compressed-tensors, AWQ, GPTQ and MXFP4, as matrices with the same values.

Fields fill a packed word from its lowest bits. An integer weight is `(code - zero) * scale`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dovetail_engine.layers.linear_methods import BlockMethod, FloatMethod, Matrix
from dovetail_engine.loader.quantisation_config import QuantisationConfig
from dovetail_kernels.quantised import GROUPS, SCHEMES, Quantised, Scheme

PACKED = "qweight", "weight_packed"
"""A module has one of these in place of its `weight`."""
COMPANIONS = (
    *("qzeros", "scales", "g_idx", "weight_scale", "weight_scale_inv", "weight_shape"),
    *("weight_zero_point", "weight_g_idx"),
)
ACTIVATION_SCALES = tuple(
    f"{activation}_{factor}"
    for activation in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for factor in ("scale", "scale_ub", "global_scale", "zero_point")
)
"""These are left unread, except for those that `kv_scales.py` names."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # A word holds outputs 0 2 4 6 1 3 5 7.


def _fields(words: Tensor, bits: int) -> Tensor:
    """A byte for each field, along the last dimension."""
    fields = words.flatten().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1)
    return fields.view(*words.shape[:-1], -1)


def _bits(words: int, fields: int) -> int:
    for bits in (4, 8):
        if words == -(-fields * bits // 32):
            return bits
    raise ValueError(f"{words} words do not hold {fields} codes of 4 or 8 bits")


def _is_symmetric(qzeros: Tensor, config: QuantisationConfig) -> bool:
    """Where modules differ, a symmetric one is known by having a single zero point."""
    if config.symmetric == "by module":
        return len(qzeros.flatten().view(torch.uint8).unique()) == 1
    return config.symmetric == "yes"


def _gptq_zeros(
    tensors: Mapping[str, Tensor], bits: int, config: QuantisationConfig
) -> Tensor | None:
    """None for a symmetric module, since quantisers disagree on what to store for its zero."""
    if config.symmetric == "yes" or _is_symmetric(tensors["qzeros"], config):
        return None
    return (_fields(tensors["qzeros"], bits).T + config.zeros_lack_one) & (2**bits - 1)


def overrides_zeros(qzeros: Tensor, config: QuantisationConfig) -> bool:
    """Whether a GPTQ module is symmetric, and yet its stored zeros are not the middle."""
    stored_as_middle = (
        bool((_fields(qzeros, bits) == 2 ** (bits - 1) - config.zeros_lack_one).all())
        for bits in (4, 8)
    )
    return _is_symmetric(qzeros, config) and not any(stored_as_middle)


def mxfp4(blocks: Tensor, scales: Tensor) -> Matrix:
    """From `[rows, columns / 32, 16]` bytes, and an exponent for each 32 columns."""
    codes = _fields(blocks.flatten(1), 4).view(torch.int8)
    scheme = SCHEMES["MXFP4"]
    return Matrix(BlockMethod(scheme), Quantised(scheme, codes, scales))


def read_module(
    tensors: Mapping[str, Tensor], rows: int, columns: int, config: QuantisationConfig
) -> Matrix:
    """`tensors` are one module's, by the last parts of their names."""
    if "qweight" in tensors and config.method == "awq":
        codes, zeros = (
            _fields(tensors[name], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return _integers(codes, 4, tensors["scales"].T, zeros, None, (rows, columns))
    if "qweight" in tensors:
        if config.method != "gptq":
            raise ValueError("config.json names neither AWQ nor GPTQ")
        bits = _bits(len(tensors["qweight"]), columns)
        zeros = _gptq_zeros(tensors, bits, config)
        codes = _fields(tensors["qweight"].T, bits)
        scales = tensors["scales"].T
        return _integers(codes, bits, scales, zeros, tensors.get("g_idx"), (rows, columns))
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    points = tensors.get("weight_zero_point")
    if "weight_packed" in tensors:
        bits = _bits(tensors["weight_packed"].shape[1], columns)
        codes = _fields(tensors["weight_packed"], bits)[:, :columns]
        points = points if points is None else _fields(points.T, bits).T[:rows]
        order = tensors.get("weight_g_idx")
        return _integers(
            codes, bits, scales.reshape(-1, _last(scales)), points, order, (rows, columns)
        )
    weight = tensors["weight"]
    scales, group = _by_row(scales, rows, columns, config.block)
    if weight.dtype == torch.int8:
        points = points if points is None else points.reshape(-1, _last(points)).int() + 128
        return _integers(weight.view(torch.uint8) ^ 128, 8, scales, points, None, (rows, columns))
    if weight.dtype != torch.float8_e4m3fn or weight.shape != (rows, columns):
        raise ValueError(f"its weight is {weight.dtype}, and {tuple(weight.shape)}")
    if not (size := _kernel_group(group, columns)):
        return Matrix(FloatMethod(), weight.float() * _spread(scales, group, 1, columns))
    scheme = Scheme(8, size, size, code="e4m3", scale_bytes=4)
    spread = _spread(scales, group, size, columns)
    return Matrix(BlockMethod(scheme), Quantised(scheme, weight.view(torch.int8), spread))


def _last(factors: Tensor) -> int:
    return factors.shape[1] if factors.ndim > 1 else 1


def _by_row(scales: Tensor, rows: int, columns: int, block: tuple[int, int]) -> tuple[Tensor, int]:
    """Scales of a tensor, of rows or of blocks, as `[rows, groups]`, and the length of a group."""
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}")
    scales = scales.float().reshape(-1, _last(scales))
    if len(scales) not in (1, rows) or scales.shape[1] > len(scales) == 1:
        if scales.shape != (-(-rows // block[0]), -(-columns // block[1])):
            raise ValueError(f"it has {tuple(scales.shape)} scales for blocks of {block}")
        return scales.repeat_interleave(block[0], dim=0)[:rows], block[1]
    return scales.expand(rows, -1), -(-columns // scales.shape[1])


def _kernel_group(group: int, columns: int) -> int | None:
    """The longest of the kernels' groups that has one scale, if the rows divide into any."""
    return next((size for size in GROUPS if math.gcd(group, columns) % size == 0), None)


def _spread(factors: Tensor, group: int, size: int, columns: int) -> Tensor:
    """Factors of each `group` columns, as those of each `size` columns."""
    return factors[:, torch.arange(0, columns, size) // group]


def _integers(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    group_of: Tensor | None,
    shape: tuple[int, int],
) -> Matrix:
    """The codes are unsigned. With no `zeros`, zero is in the middle of their range."""
    rows, columns = shape
    middle = 2 ** (bits - 1)
    order = None
    if codes.shape != shape or len(scales) not in (1, rows) or columns % scales.shape[1]:
        raise ValueError(f"it has {tuple(codes.shape)} codes and {tuple(scales.shape)} scales")
    group = columns // scales.shape[1]
    scales = scales.float().expand(rows, -1)
    zeros = torch.full_like(scales, middle) if zeros is None else zeros.float().expand_as(scales)
    in_turn = torch.arange(columns) // group
    if group_of is not None and not torch.equal(group_of.long(), in_turn):
        sorted_groups, order = group_of.long().sort(stable=True)
        if not torch.equal(sorted_groups, in_turn):
            raise ValueError("its groups of inputs differ in size")
        codes = codes[:, order]
    if not (size := _kernel_group(group, columns)):
        floats = (codes - zeros[:, in_turn]) * scales[:, in_turn]
        return Matrix(FloatMethod(), floats if order is None else floats[:, order.argsort()])
    offset = bool((zeros != middle).any())
    scheme = Scheme(bits, size, size, offset, scale_bytes=4)
    scales, mins = (_spread(x, group, size, columns) for x in (scales, scales * zeros))
    matrix = Quantised(
        scheme,
        (codes if offset else codes - middle).view(torch.int8),
        scales,
        mins=mins if offset else None,
        order=None if order is None else order.int(),
    )
    return Matrix(BlockMethod(scheme, b"" if order is None else order.numpy().tobytes()), matrix)
