"""Quantised matrices: their layout on the device, and how kernels read it.

A row of a matrix is one run of bytes, as many as in a GGUF file and a few for the sub_scales:

    low bits | high bits | scales | mins | sub_scales | minimum sub_scales

Codes are stored unsigned: the four low bits of each (or all eight) in one section, and the one or
two remaining bits in another. One function dequantises a tile in registers, for every scheme.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from dovetail_kernels.quantised import Quantised, Scheme

_ROWS = 32
_STEP = 128
_CODES = "signed", "unsigned", "e4m3", "e2m1"
_SIGNED, _UNSIGNED, _E4M3, _E2M1 = map(tl.constexpr, range(4))


def _code_of(scheme: Scheme) -> str:
    return _CODES[scheme.offset] if scheme.code == "integer" else scheme.code


def _squeeze(fields: Tensor, bits: int) -> Tensor:
    """Pack neighbouring fields of `bits` bits into bytes, with the first in the lowest bits."""
    while bits < 8:
        fields = fields[:, ::2] | (fields[:, 1::2] << bits)
        bits = 2 * bits
    return fields


def pack(matrix: Quantised, device: torch.device) -> Tensor:
    """Pack a matrix into `[out_features, bytes]`, with every row aligned to 16 bytes."""
    bits = matrix.scheme.bits
    codes = matrix.codes.to(device).view(torch.uint8)
    if _code_of(matrix.scheme) == "signed":
        codes = codes + 2 ** (bits - 1)
    sections = [codes if bits == 8 else _squeeze(codes & 15, 4)]
    if 4 < bits < 8:
        sections.append(_squeeze(codes >> 4, bits - 4))
    for factors in (matrix.scales, matrix.mins, matrix.sub_scales, matrix.sub_mins):
        if factors is not None:
            sections.append(factors.to(device).flatten().view(torch.uint8).view(len(codes), -1))
    rows = torch.cat(sections, dim=1)
    return functional.pad(rows, (0, -rows.shape[1] % 16))


def constants(scheme: Scheme | None) -> dict[str, int]:
    """A scheme as kernel arguments. Float weights are marked by `BITS` being 0."""
    s = scheme or Scheme(0, 0, 0)
    sizes = {"BITS": s.bits, "GROUP": s.group, "BLOCK": s.block, "SCALE_BYTES": s.scale_bytes}
    return sizes | {"CODE": _CODES.index(_code_of(s))}


@triton.jit
def _load_fields(
    section: tl.tensor,
    present: tl.tensor,
    first: int,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Undo `_squeeze`. Each byte is loaded once, and split in halves down to single fields."""
    places = first // (8 // BITS) + tl.arange(0, STEP * BITS // 8)[None, :]
    fields = tl.load(section + places, present & (places < DEPTH * BITS // 8), 0)
    if BITS <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if BITS <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if BITS == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@triton.jit
def _load_factors(
    scales: tl.tensor,
    sub_scales: tl.tensor,
    present: tl.tensor,
    groups: tl.tensor,
    GROUPS_IN_BLOCK: tl.constexpr,
    BYTES: tl.constexpr,
) -> tl.tensor:
    if BYTES == 1:
        exponents = tl.load(scales + groups, present, 0).to(tl.int32)
        factors = (exponents << 23).to(tl.float32, bitcast=True)
    else:
        stored = scales.to(tl.pointer_type(tl.float16 if BYTES == 2 else tl.float32))
        factors = tl.load(stored + groups // GROUPS_IN_BLOCK, present, 0.0).to(tl.float32)
    if GROUPS_IN_BLOCK > 1:
        factors *= tl.load(sub_scales + groups, present, 0).to(tl.int8, bitcast=True).to(tl.float32)
    return factors[:, :, None]


@triton.jit
def _as_half(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_weights(
    rows: tl.tensor,
    present: tl.tensor,
    first: int,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> tl.tensor:
    """`STEP` weights from `first` on, in fp32, of each row that `rows` `[n, 1]` points to.

    They are zero past `DEPTH`, and in rows that are not present.
    """
    codes = _load_fields(rows, present, first, DEPTH, STEP, 8 if BITS == 8 else 4)
    if BITS == 5 or BITS == 6:
        codes |= _load_fields(rows + DEPTH // 2, present, first, DEPTH, STEP, BITS - 4) << 4
    words = codes.to(tl.int32)
    if CODE == _E4M3:  # A small float's bits, moved into an fp16, are its value over a power of 2.
        values = _as_half((words & 0x80) << 8 | (words & 0x7F) << 7) * 256.0
    elif CODE == _E2M1:
        values = _as_half((words & 8) << 12 | (words & 7) << 9) * 16384.0
    else:  # These are the bits of the float 2²³ + code, which spares a conversion for each weight.
        zero: tl.constexpr = (1 << 23) + (1 << (BITS - 1) if CODE == _SIGNED else 0)
        values = (words | 0x4B000000).to(tl.float32, bitcast=True) - zero
    run: tl.constexpr = GROUP if GROUP < STEP else STEP
    values = tl.reshape(values, [rows.shape[0], STEP // run, run])

    groups = first // GROUP + tl.arange(0, STEP // run)[None, :]
    inside = present & (groups < DEPTH // GROUP)
    scales = rows + DEPTH * BITS // 8
    mins = scales + DEPTH // BLOCK * SCALE_BYTES
    sub_scales = mins + (DEPTH // BLOCK * SCALE_BYTES if CODE == _UNSIGNED else 0)
    weights = values * _load_factors(
        scales, sub_scales, inside, groups, BLOCK // GROUP, SCALE_BYTES
    )
    if CODE == _UNSIGNED:
        sub_scales += DEPTH // GROUP
        weights -= _load_factors(mins, sub_scales, inside, groups, BLOCK // GROUP, SCALE_BYTES)
    return tl.reshape(weights, [rows.shape[0], STEP])


@triton.jit(do_not_specialize=["count"])
def _widen(
    matrix: tl.tensor,
    stride: int,
    ids: tl.tensor,
    out: tl.tensor,
    count: int,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    first = tl.program_id(1) * STEP
    present = rows < count
    chosen = rows if ids is None else tl.load(ids + rows, present, 0).to(tl.int64)
    weights = load_weights(
        matrix + chosen * stride, present, first, DEPTH, STEP, BITS, GROUP, BLOCK, CODE, SCALE_BYTES
    )
    across = first + tl.arange(0, STEP)[None, :]
    inside = present & (across < DEPTH)
    tl.store(out + rows * DEPTH + across, weights.to(out.dtype.element_ty), inside)


def widen(data: Tensor, scheme: Scheme, ids: Tensor | None, out: Tensor) -> None:
    """Dequantise the rows `ids` of a packed matrix, or its first rows if `ids` is None."""
    count, depth = out.shape
    _widen[(triton.cdiv(count, _ROWS), triton.cdiv(depth, _STEP))](
        data, data.stride(0), ids, out, count, depth, _ROWS, _STEP, **constants(scheme)
    )
