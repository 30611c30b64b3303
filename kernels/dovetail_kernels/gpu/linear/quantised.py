"""Quantised matrices: their layout on the device, and how kernels read it.

A row of a matrix is one run of bytes, as many as in a GGUF file and a few more for the sub-scales:

    low bits | high bits | scales | mins | sub_scales | sub_mins

Codes are stored unsigned: the four low bits of each (or all eight) in one section, and the one or
two remaining bits in another. One function dequantises a tile in registers, for every scheme.
"""

import functools
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from dovetail_kernels.quantised import Quantised, Scheme

_BLOCK_N = 32
_BLOCK_K = 128

# The kinds of code.
_SIGNED = tl.constexpr(0)
_UNSIGNED = tl.constexpr(1)
_E4M3 = tl.constexpr(2)
_E2M1 = tl.constexpr(3)


def _code_type(scheme: Scheme) -> int:
    if scheme.code == "e4m3":
        return _E4M3.value
    if scheme.code == "e2m1":
        return _E2M1.value
    return _UNSIGNED.value if scheme.offset else _SIGNED.value


def _pack_bits(fields: Tensor, bits: int) -> Tensor:
    """Pack neighbouring fields of `bits` bits into bytes, with the first in the lowest bits."""
    while bits < 8:
        fields = fields[:, ::2] | (fields[:, 1::2] << bits)
        bits = 2 * bits
    return fields


def pack(matrix: Quantised, device: torch.device) -> Tensor:
    """Pack a matrix into `[out_features, bytes]`, with every row aligned to 16 bytes."""
    bits = matrix.scheme.bits
    codes = matrix.codes.to(device).view(torch.uint8)
    if _code_type(matrix.scheme) == _SIGNED.value:
        codes = codes + 2 ** (bits - 1)
    sections = [codes if bits == 8 else _pack_bits(codes & 15, 4)]
    if 4 < bits < 8:
        sections.append(_pack_bits(codes >> 4, bits - 4))
    for factors in (matrix.scales, matrix.mins, matrix.sub_scales, matrix.sub_mins):
        if factors is not None:
            factor_bytes = factors.to(device).flatten().view(torch.uint8)
            sections.append(factor_bytes.view(len(codes), -1))
    rows = torch.cat(sections, dim=1)
    return functional.pad(rows, (0, -rows.shape[1] % 16))


@functools.cache
def scheme_constexprs(scheme: Scheme | None) -> Mapping[str, int]:
    """A scheme as the keyword arguments of a kernel. Float weights have a `BITS` of 0."""
    scheme = scheme or Scheme(bits=0, group=0, block=0)
    return {
        "BITS": scheme.bits,
        "GROUP_SIZE": scheme.group,
        "SUPER_BLOCK": scheme.block,
        "CODE_TYPE": _code_type(scheme),
        "SCALE_BYTES": scheme.scale_bytes,
    }


@triton.jit
def _unpack_bits(
    section_ptrs: tl.tensor,
    mask_n: tl.tensor,
    start_k: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Undo `_pack_bits`. Each byte is loaded once, and split in halves down to single fields."""
    offs_byte = start_k // (8 // BITS) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    fields = tl.load(section_ptrs + offs_byte, mask=mask_n & (offs_byte < K * BITS // 8), other=0)
    if BITS <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if BITS <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if BITS == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@triton.jit
def _bits_as_fp16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(codes: tl.tensor, BITS: tl.constexpr, CODE_TYPE: tl.constexpr) -> tl.tensor:
    """The values of int32 codes, in fp32."""
    # A small float's bits, moved into an fp16, are its value over a power of 2.
    if CODE_TYPE == _E4M3:
        values = _bits_as_fp16((codes & 0x80) << 8 | (codes & 0x7F) << 7) * 256.0
    elif CODE_TYPE == _E2M1:
        values = _bits_as_fp16((codes & 8) << 12 | (codes & 7) << 9) * 16384.0
    else:
        # These are the bits of the float 2²³ + code, which spares a conversion for each weight.
        biased = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        ZERO_POINT: tl.constexpr = 1 << (BITS - 1) if CODE_TYPE == _SIGNED else 0
        values = biased - ((1 << 23) + ZERO_POINT)
    return values


@triton.jit
def _load_scales(
    scale_ptrs: tl.tensor,
    sub_scale_ptrs: tl.tensor,
    mask: tl.tensor,
    offs_group: tl.tensor,
    GROUPS_PER_BLOCK: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> tl.tensor:
    """`scale * sub_scale` of each group, as fp32 `[BLOCK_N, groups, 1]`. It reads mins too."""
    if SCALE_BYTES == 1:
        exponents = tl.load(scale_ptrs + offs_group, mask=mask, other=0).to(tl.int32)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
    else:
        float_ptrs = scale_ptrs.to(tl.pointer_type(tl.float16 if SCALE_BYTES == 2 else tl.float32))
        offs_block = offs_group // GROUPS_PER_BLOCK
        scales = tl.load(float_ptrs + offs_block, mask=mask, other=0.0).to(tl.float32)
    if GROUPS_PER_BLOCK > 1:
        sub_scales = tl.load(sub_scale_ptrs + offs_group, mask=mask, other=0)
        scales *= sub_scales.to(tl.int8, bitcast=True).to(tl.float32)
    return scales[:, :, None]


@triton.jit
def dequantise_tile(
    w_ptrs: tl.tensor,
    mask_n: tl.tensor,
    start_k: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> tl.tensor:
    """`scale * sub_scale * code - min * sub_min`, as fp32 `[BLOCK_N, BLOCK_K]` from `start_k` on.

    `w_ptrs` is `[BLOCK_N, 1]`, and points to packed rows. The tile is zero past `K` and in masked
    rows. `GROUP_SIZE` weights share a sub-scale, and `SUPER_BLOCK` weights share a scale.
    """
    BLOCK_N: tl.constexpr = w_ptrs.shape[0]
    GROUP_K: tl.constexpr = GROUP_SIZE if GROUP_SIZE < BLOCK_K else BLOCK_K
    GROUPS_PER_BLOCK: tl.constexpr = SUPER_BLOCK // GROUP_SIZE
    SCALES_SIZE: tl.constexpr = K // SUPER_BLOCK * SCALE_BYTES

    codes = _unpack_bits(w_ptrs, mask_n, start_k, K, BLOCK_K, 8 if BITS == 8 else 4)
    if BITS == 5 or BITS == 6:
        high_bits = _unpack_bits(w_ptrs + K // 2, mask_n, start_k, K, BLOCK_K, BITS - 4)
        codes |= high_bits << 4
    w = _decode(codes.to(tl.int32), BITS, CODE_TYPE)
    w = tl.reshape(w, [BLOCK_N, BLOCK_K // GROUP_K, GROUP_K])

    offs_group = start_k // GROUP_SIZE + tl.arange(0, BLOCK_K // GROUP_K)[None, :]
    mask = mask_n & (offs_group < K // GROUP_SIZE)
    scale_ptrs = w_ptrs + K * BITS // 8
    min_ptrs = scale_ptrs + SCALES_SIZE
    sub_scale_ptrs = min_ptrs + (SCALES_SIZE if CODE_TYPE == _UNSIGNED else 0)
    w *= _load_scales(scale_ptrs, sub_scale_ptrs, mask, offs_group, GROUPS_PER_BLOCK, SCALE_BYTES)
    if CODE_TYPE == _UNSIGNED:
        sub_min_ptrs = sub_scale_ptrs + K // GROUP_SIZE
        w -= _load_scales(min_ptrs, sub_min_ptrs, mask, offs_group, GROUPS_PER_BLOCK, SCALE_BYTES)
    return tl.reshape(w, [BLOCK_N, BLOCK_K])


@triton.jit(do_not_specialize=["N"])
def _dequantise_kernel(
    w_ptr: tl.tensor,
    stride_wn: int,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: int,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUPER_BLOCK: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
) -> None:
    """`out[n] = w[ids[n]]`, or `w[n]` without ids. `out` is `[N, K]`."""
    offs_n = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    start_k = tl.program_id(1) * BLOCK_K
    mask_n = offs_n < N
    if ids_ptr is None:
        rows = offs_n
    else:
        rows = tl.load(ids_ptr + offs_n, mask=mask_n, other=0).to(tl.int64)
    w_ptrs = w_ptr + rows * stride_wn
    w = dequantise_tile(
        w_ptrs, mask_n, start_k, K, BLOCK_K, BITS, GROUP_SIZE, SUPER_BLOCK, CODE_TYPE, SCALE_BYTES
    )
    offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
    mask = mask_n & (offs_k < K)
    tl.store(out_ptr + offs_n * K + offs_k, w.to(out_ptr.dtype.element_ty), mask=mask)


def dequantise(data: Tensor, scheme: Scheme, ids: Tensor | None, out: Tensor) -> None:
    """Dequantise the rows `ids` of a packed matrix, or its first rows if `ids` is None."""
    N, K = out.shape
    grid = (triton.cdiv(N, _BLOCK_N), triton.cdiv(K, _BLOCK_K))
    _dequantise_kernel[grid](
        data,
        data.stride(0),
        ids,
        out,
        N,
        K=K,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        **scheme_constexprs(scheme),
    )
