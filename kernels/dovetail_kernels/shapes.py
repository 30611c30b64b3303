"""Checks the shapes of each operation's tensors.

Kernels write through raw pointers, so a wrong shape would corrupt memory that other requests use.
"""

from typing import TypeVar

import torch
from torch import Tensor

from dovetail_kernels.interface.attention import KVCache, PagedBatch, Rotary
from dovetail_kernels.interface.blocks import GatedWeights
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.interface.lora import LoraPair, LoraStack
from dovetail_kernels.interface.recurrent import (
    COLUMNS,
    INPUTS_KEPT,
    TAPS,
    DeltaShape,
    DeltaWeights,
    StateBatch,
)
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.runtime import Bounds, ForwardBatch
from dovetail_kernels.interface.sampling import DrawSettings, Masks, PenaltyCounts
from dovetail_kernels.interface.step import Draws, OutputHead
from dovetail_kernels.quantised import Quantised, Scheme, format_of

Own = TypeVar("Own")


def expect(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} is {tuple(tensor.shape)}, but it must be {shape}.")


def narrow(value: object, kind: type[Own]) -> Own:
    """A weight or a cache as its back end's own type. Another's would have another layout."""
    if not isinstance(value, kind):
        raise TypeError(f"This back end takes a {kind.__name__}, not a {type(value).__name__}.")
    return value


def with_padding(matrix: Tensor) -> Tensor:
    """A view whose rows are as wide as they are far apart."""
    stride = matrix.stride(0)
    return matrix.as_strided((len(matrix), stride), (stride, 1))


def replacement(
    weight: Weight,
    stored: Scheme | torch.dtype,
    order: Tensor | None,
    matrix: Tensor | Quantised,
    bias: Tensor | None,
) -> None:
    """`stored` and `order` are the weight's format, and the order of its columns."""
    shape = weight.out_features, weight.in_features
    if matrix.shape != shape:
        raise ValueError(f"The new matrix is {tuple(matrix.shape)}, but it must be {shape}.")
    if format_of(matrix) != stored:
        raise ValueError(f"The new matrix is in {format_of(matrix)}, but it must be in {stored}.")
    new_order = matrix.order if isinstance(matrix, Quantised) else None
    orders = [None if each is None else each.tolist() for each in (order, new_order)]
    if orders[0] != orders[1]:
        raise ValueError("The new matrix has its columns in another order.")
    if bias is not None:
        expect("The new bias", bias, weight.out_features)


def embed(ids: Tensor, table: Weight, out: Tensor) -> None:
    expect("The output of embed", out, ids.shape[0], table.in_features)


def matmul(x: Tensor, weight: Weight, out: Tensor) -> None:
    rows = x.shape[0]
    expect("The input of matmul", x, rows, weight.in_features)
    expect("The output of matmul", out, rows, weight.out_features)


def mix(
    x: Tensor, logits: Tensor, gate: Gate, experts: GatedWeights, batch: ForwardBatch, out: Tensor
) -> None:
    rows = len(batch.positions)
    num_experts = logits.shape[1]
    expect("The logits", logits, rows, num_experts)
    if gate.top_k > num_experts:
        raise ValueError(f"A row cannot choose {gate.top_k} of {num_experts} experts.")
    if gate.scales is not None:
        expect("The experts' scales", gate.scales, num_experts)
    if batch.adapters is not None:
        expect("The rows' adapters", batch.adapters, rows)
    for stack in experts.gate_up.weights:
        expect("The input of mix", x, rows, stack.in_features)
    expect("The output of mix", out, rows, sum(experts.down.widths))
    if experts.gather:  # One rank's rows are only part of each width. The products check theirs.
        return
    gates_and_ups = sum(experts.gate_up.widths)
    if any(2 * stack.in_features != gates_and_ups for stack in experts.down.weights):
        raise ValueError(f"The down projection must take half of {gates_and_ups} features.")
    expect("The output of mix", out, *x.shape)


def _alike(part: Tensor, out: Tensor) -> None:
    if part.dtype != out.dtype:
        raise ValueError(f"A part of {part.dtype} cannot be gathered into {out.dtype}.")


def gather(part: Tensor, bounds: Bounds, rank: int, out: Tensor) -> None:
    expect("The part to gather", part, out.shape[0], bounds[rank + 1] - bounds[rank])
    expect("The output of gather", out, part.shape[0], bounds[-1])
    _alike(part, out)


def gather_rows(part: Tensor, ids: Tensor, out: Tensor) -> None:
    expect("The ids", ids, out.shape[0])
    expect("The rows to gather", part, *out.shape)
    _alike(part, out)


def lora_pairs(stack: LoraStack, pairs: list[LoraPair | None]) -> None:
    shape = stack.shape
    for pair, width in zip(pairs, shape.widths, strict=True):
        if pair:
            rank = min(pair.rank, shape.max_rank)
            expect("An adapter's down matrix", pair.down, rank, shape.in_features)
            expect("An adapter's up matrix", pair.up, width, rank)


def lora(x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor) -> None:
    expect("The input of lora", x, slots.shape[0], stack.shape.in_features)
    expect("The output of lora", out, slots.shape[0], sum(stack.shape.widths))


def _expect_layout(name: str, tensor: Tensor, dtype: torch.dtype, strided: bool = False) -> None:
    """The rows of a `strided` tensor may be at any distance from each other."""
    if tensor.dtype != dtype:
        raise ValueError(f"{name} is of {tensor.dtype}, but it must be of {dtype}.")
    if not (tensor[:1] if strided else tensor).is_contiguous():
        raise ValueError(f"{name} has gaps between its values: its strides are {tensor.stride()}.")


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, add: Tensor | None, out: Tensor | None) -> None:
    expect("The weight of layer_norm", norm.weight, x.shape[1])
    expect("The bias of layer_norm", bias, x.shape[1])
    if add is not None:
        expect("The addend of layer_norm", add, *x.shape)
    if out is not None:
        expect("The output of layer_norm", out, *x.shape)
        _expect_layout("The output of layer_norm", out, x.dtype)


def clamp(x: Tensor, out: Tensor) -> None:
    expect("The output of clamp", out, *x.shape)
    _expect_layout("The input of clamp", x, x.dtype, strided=True)
    _expect_layout("The output of clamp", out, x.dtype, strided=True)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> None:
    _expect_layout("The input of affine", x, x.dtype)
    for name, vector in (("The weight of affine", weight), ("The bias of affine", bias)):
        expect(name, vector, x.shape[1])
        _expect_layout(name, vector, torch.float32)


def take_rows(table: Tensor, ids: Tensor, out: Tensor, axes: Tensor | None) -> None:
    rows, width = out.shape
    expect("The table of take_rows", table, len(table), width)
    _expect_layout("The table of take_rows", table, out.dtype)
    _expect_layout("The output of take_rows", out, out.dtype)
    if axes is None:
        expect("The index of take_rows", ids, rows)
    else:
        expect("The index of take_rows", ids, len(ids), rows)
        expect("The list of axes", axes, width)
        _expect_layout("The list of axes", axes, torch.int32)
    _expect_layout("The index of take_rows", ids, torch.int32, strided=axes is not None)


def pool(x: Tensor, spans: Tensor, out: Tensor) -> None:
    expect("The spans", spans, out.shape[0], 2)
    expect("The output of pool", out, spans.shape[0], x.shape[1])


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None) -> None:
    expect("The weight of rms_norm", norm.weight, x.shape[1])
    expect("The output of rms_norm", out, *x.shape)
    if add is not None:
        expect("The addend of rms_norm", add, *x.shape)


def paged_rows(qkv: Tensor, batch: PagedBatch, cache: KVCache) -> None:
    rows = batch.positions.shape[0]
    expect("first_page", batch.first_page, rows)
    expect("last_positions", batch.horizons, rows)
    expect("qkv", qkv, rows, cache.heads.fused_width)


def rope_and_cache(qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache) -> None:
    paged_rows(qkv, batch, cache)
    if batch.rope_positions is not None:
        expect("rope_positions", batch.rope_positions, qkv.shape[0])
    for scales in (rotary.key_scales, rotary.value_scales):
        if scales is not None:
            expect("A layer's FP8 scales", scales, cache.heads.kv)


def attention(qkv: Tensor, batch: PagedBatch, cache: KVCache, out: Tensor) -> None:
    paged_rows(qkv, batch, cache)
    expect("The output of attention", out, qkv.shape[0], cache.heads.query * cache.heads.dim)


def scale(x: Tensor, add: Tensor | None) -> None:
    if add is not None:
        expect("The addend of scale", add, *x.shape)


def glu(gate_up: Tensor, out: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the gates and `up`."""
    rows, width = out.shape
    expect("The input of glu", gate_up, rows, 2 * width if up is None else width)
    expect("The up projection of glu", up := gate_up[:, width:] if up is None else up, rows, width)
    return gate_up[:, :width], up


def sigmoid_gate(x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None) -> None:
    expect("The gates", gates, x.shape[0], 1 if gates.shape[1] == 1 else x.shape[1])
    expect("The output of sigmoid_gate", out, *x.shape)
    if add is not None:
        expect("The addend of sigmoid_gate", add, *x.shape)


def delta_net(
    projected: Tensor,
    weights: DeltaWeights,
    batch: StateBatch,
    shape: DeltaShape,
    scratch: Tensor,
    out: Tensor,
) -> None:
    rows = batch.snapshots.shape[0]
    expect("The sequences", batch.sequences, batch.sequences.shape[0], COLUMNS)
    expect("The taps", weights.taps, TAPS, shape.channels)
    expect("The input of delta_net", projected, rows, shape.fused_width)
    expect("The scratch of delta_net", scratch, rows, shape.scratch_width)
    expect("The output of delta_net", out, rows, shape.out_width)


def shift(x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
    expect("The sequences", batch.sequences, batch.sequences.shape[0], COLUMNS)
    expect("The snapshots", batch.snapshots, x.shape[0])
    expect("The history", history, history.shape[0], INPUTS_KEPT, x.shape[1])
    expect("The output of shift", out, *x.shape)


def bounds(low: Tensor, high: Tensor) -> None:
    expect("The upper bounds", high, *low.shape)
    if low.stride(0) != high.stride(0):
        raise ValueError("The rows of both bounds must be equally far apart.")


def marked(x: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
    matmul(x, head, out)
    expect("The marks", marks, x.shape[0], marks.shape[1])


def masks(given: Masks | None, rows: int, size: int) -> None:
    if given:
        expect("The masks' row index", given.of_row, rows)
        if given.bits.shape[1] * 32 < size:
            raise ValueError(f"A mask has {given.bits.shape[1]} words, too few for {size} tokens.")


def draws(hidden: Tensor, positions: Tensor, head: OutputHead, draws: Draws, count: int) -> None:
    out_features = head.weight.out_features
    expect("The final states", hidden, len(positions), head.weight.in_features)
    expect("The room for logits", head.logits[:count], count, out_features)
    expect("The rows to draw from", draws.rows, count)
    expect("The cells of the draws", draws.cells, count)
    settings(draws.settings, count)
    if not 0 < head.size <= out_features:
        raise ValueError(f"A head of {out_features} rows cannot give {head.size} logits.")
    if head.allowed is not None:
        expect("The bitmask", head.allowed, -(-head.size // 32))


def penalties(given: PenaltyCounts, rows: int, size: int) -> None:
    expect("The table of counts", given.counts, given.counts.shape[0], size)
    for name, column in zip(PenaltyCounts._fields[1:], given[1:], strict=True):
        expect(name, column, rows)


def settings(given: DrawSettings, rows: int) -> None:
    for name, column in zip(DrawSettings._fields, given, strict=True):
        expect(name, column, rows)
