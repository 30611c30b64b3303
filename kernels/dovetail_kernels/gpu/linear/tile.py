"""One tile of a product, for every format of weights. Dense layers, experts and the head share it.

A tile is `[BLOCK_N, BLOCK_M]`, the transpose of its part of the result, because tensor cores take
their left operand from registers and a narrow right one costs them little.

The order of each sum is fixed. Tensor cores add steps of 16 along K in turn, whatever the tile.
FP8 sums each group by itself, and adds it to a true fp32 sum with its scales. A `SPAN` starts a new
sum, and the spans' sums are added in order. Launch with `enable_fp_fusion=False`, so that the
compiler rounds each operation as it is written.
"""

import triton
import triton.language as tl

from dovetail_kernels.gpu.linear.dequantise import dequantise_tile, weight_unit, widen_e4m3
from dovetail_kernels.gpu.rowwise.gating import apply_gating

GROUP_ROWS = 2048


@triton.jit
def tile_position(
    tile: int, M: int, num_pid_n: int, BLOCK_M: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple:
    """Tiles go down `GROUP_M` blocks of rows and then across, so that L2 serves most reads."""
    first_m = tile // (GROUP_M * num_pid_n) * GROUP_M
    group_m = tl.minimum(tl.cdiv(M, BLOCK_M) - first_m, GROUP_M)
    in_group = tile % (GROUP_M * num_pid_n)
    return first_m + in_group % group_m, in_group // group_m


@triton.jit
def weight_rows(pid_n: int, N: int, BLOCK_N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The `[BLOCK_N]` rows of the weight for a block of `N` outputs. None is past the last.

    A gated weight has `N` rows of gates and then `N` of values. A tile takes eight of each in turn,
    which puts an output's gate and value in the registers of one thread.
    """
    offs = tl.arange(0, BLOCK_N)
    if GATED:
        columns = pid_n * (BLOCK_N // 2) + offs // 16 * 8 + offs % 8
        rows = tl.minimum(columns, N - 1) + offs // 8 % 2 * N
    else:
        rows = tl.minimum(pid_n * BLOCK_N + offs, N - 1)
    return rows.to(tl.int64)


@triton.jit
def _load_x(
    x_ptrs: tl.tensor, mask_m: tl.tensor, start_k: int, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    offs_k = start_k + tl.arange(0, BLOCK_K)[:, None]
    if K % BLOCK_K != 0:
        mask_m &= offs_k < K
    return tl.load(x_ptrs + offs_k, mask=mask_m, other=0.0)


@triton.jit
def _add_fp8_group(
    acc: tl.tensor,
    x_ptrs: tl.tensor,
    x_scale_ptrs: tl.tensor,
    mask_m: tl.tensor,
    w_ptrs: tl.tensor,
    start_k: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    GROUP: tl.constexpr = LAYOUT.scheme.group
    inside = True if K % BLOCK_K == 0 else start_k < K
    x = _load_x(x_ptrs, mask_m & inside, start_k, K, GROUP)
    scale_ptrs = (w_ptrs + LAYOUT.scales).to(tl.pointer_type(tl.float32))
    scales = tl.load(scale_ptrs + start_k // GROUP)
    if x_scale_ptrs is None:
        w = widen_e4m3(w_ptrs, start_k, x.dtype, K, GROUP, PLAIN)
    else:
        code_ptrs = w_ptrs.to(tl.pointer_type(tl.float8e4nv)) + tl.arange(0, GROUP)[None, :]
        w = tl.load(code_ptrs + start_k, mask=inside, other=0.0)
        scales *= tl.load(x_scale_ptrs + start_k // GROUP, mask=mask_m & inside, other=0.0)
    return tl.fma(tl.dot(w, x, input_precision="ieee"), scales, acc)


@triton.jit
def matmul_tile(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    rows_m: tl.tensor,
    mask_m: tl.tensor,
    w_ptr: tl.tensor,
    rows_n: tl.tensor,
    start_k: int,
    end_k: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPAN: tl.constexpr,
    LAYOUT: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PLAIN: tl.constexpr,
) -> tl.tensor:
    """`w[rows_n, start_k:end_k] @ x[rows_m, start_k:end_k].T`, as fp32 `[BLOCK_N, BLOCK_M]`.

    The rows are int64. `x` and its scales are those of a `MatmulInput`. `LAYOUT` is None for float
    weights, and `SPAN` is None if the range lies in one span.
    """
    mask_m = mask_m[None, :]
    x_ptrs = x_ptr + rows_m[None, :] * K
    if x_scales_ptr is None:
        x_scale_ptrs: tl.constexpr = None
    else:
        x_scale_ptrs = x_scales_ptr + rows_m[None, :] * (K // LAYOUT.scheme.group)
    w_ptrs = w_ptr + rows_n[:, None] * (K if LAYOUT is None else LAYOUT.row_bytes)
    dtype: tl.constexpr = x_ptr.dtype.element_ty

    acc = tl.zeros([rows_n.shape[0], rows_m.shape[0]], tl.float32)
    earlier_spans = tl.zeros_like(acc)
    tl.assume(start_k < end_k)  # If the loop might not run, ptxas waits after each `wgmma`.
    # A launch's own `num_stages` would not reach FP8's scales, which feed no dot.
    for k in tl.range(start_k, end_k, BLOCK_K, num_stages=NUM_STAGES):
        if LAYOUT is None:
            offs_k = k + tl.arange(0, BLOCK_K)[None, :]
            inside = True if K % BLOCK_K == 0 else offs_k < K
            w = tl.load(w_ptrs + offs_k, mask=inside, other=0.0)
            x = _load_x(x_ptrs, mask_m, k, K, BLOCK_K)
            acc = tl.dot(w.to(dtype), x, acc, input_precision="ieee")
        elif LAYOUT.scheme.code == "e4m3":
            for group in tl.static_range(BLOCK_K // LAYOUT.scheme.group):
                group_k = k + group * LAYOUT.scheme.group
                acc = _add_fp8_group(
                    acc, x_ptrs, x_scale_ptrs, mask_m, w_ptrs, group_k, K, BLOCK_K, LAYOUT, PLAIN
                )
        else:
            w = dequantise_tile(w_ptrs, k, dtype, K, BLOCK_K, LAYOUT, PLAIN)
            acc = tl.dot(w, _load_x(x_ptrs, mask_m, k, K, BLOCK_K), acc, input_precision="ieee")
        if SPAN is not None:  # noqa: SIM102  # Only the outer test is made by the compiler.
            if (k + BLOCK_K) % SPAN == 0:
                earlier_spans += acc
                acc = tl.zeros_like(acc)

    if SPAN is not None:
        acc += earlier_spans
    if LAYOUT is not None and LAYOUT.scheme.code != "e4m3":
        acc *= weight_unit(dtype)
    return acc


@triton.jit
def add_bias(acc: tl.tensor, bias_ptrs: tl.tensor) -> tl.tensor:
    """After a loop of one step, Triton would make a plain addend the start of the dot's sum."""
    return tl.fma(acc, 1.0, tl.load(bias_ptrs).to(tl.float32))


@triton.jit
def finish_tile(
    acc: tl.tensor,
    bias_ptr: tl.tensor,
    rows_n: tl.tensor,
    dtype: tl.constexpr,
    GATING: tl.constexpr,
) -> tl.tensor:
    """Add the bias and round to `dtype`. With a `GATING`, apply it, which halves the tile's rows.

    The gate and the value are rounded first, so the result has the bits of a separate `glu`.
    """
    if bias_ptr is not None:
        acc = add_bias(acc, bias_ptr + rows_n[:, None])
    out = acc.to(dtype)
    if GATING is not None:
        BLOCK_N: tl.constexpr = acc.shape[0]
        BLOCK_M: tl.constexpr = acc.shape[1]
        by_eights = tl.reshape(out, [BLOCK_N // 16, 2, 8, BLOCK_M])
        gate, up = tl.split(tl.permute(by_eights, (0, 2, 3, 1)))
        out = tl.reshape(apply_gating(gate, up, GATING), [BLOCK_N // 2, BLOCK_M]).to(dtype)
    return out
