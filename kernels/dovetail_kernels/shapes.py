"""Checks the shapes of each operation's tensors.

Kernels write through raw pointers, so a wrong shape would corrupt memory that other requests use.
"""

from torch import Tensor

from dovetail_kernels.draw import DrawSettings, Masks, PenaltyCounts
from dovetail_kernels.interface import KVCache, Norm, PagedBatch, Routing, Weight
from dovetail_kernels.lora import LoraPair, LoraStack
from dovetail_kernels.recurrent import (
    COLUMNS,
    INPUTS_KEPT,
    TAPS,
    DeltaShape,
    DeltaWeights,
    StateBatch,
)


def expect(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} is {tuple(tensor.shape)}, but it must be {shape}.")


def embed(ids: Tensor, table: Weight, out: Tensor) -> None:
    expect("The output of embed", out, ids.shape[0], table.in_features)


def linear(x: Tensor, weight: Weight, out: Tensor) -> None:
    rows = x.shape[0]
    expect("The input of linear", x, rows, weight.in_features)
    expect("The output of linear", out, rows, weight.out_features)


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


def layer_norm(x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> None:
    expect("The weight of layer_norm", norm.weight, x.shape[1])
    expect("The bias of layer_norm", bias, x.shape[1])
    expect("The addend of layer_norm", add, *x.shape)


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


def _routing(given: Routing, rows: int) -> int:
    """Returns the number of copies that the rows can have."""
    top_k = given.experts.shape[1]
    for name in ("experts", "weights", "places"):
        expect(f"The routing's {name}", getattr(given, name), rows, top_k)
    return rows * top_k


def route(logits: Tensor, positions: Tensor, out: Routing, adapters: Tensor | None) -> None:
    rows, experts = logits.shape
    expect("positions", positions, rows)
    expect("The routing's starts", out.starts, experts + 1)
    if _routing(out, rows) > rows * experts:
        raise ValueError(f"A row cannot choose {out.experts.shape[1]} of {experts} experts.")
    if adapters is not None:
        if out.lora_entries is None:
            raise ValueError("Routing rows that have adapters needs lora_entries.")
        expect("The rows' adapters", adapters, rows)
        expect("The routing's lora_entries", out.lora_entries, out.places.numel())


def permuted(rows: Tensor, routing: Routing, copies: Tensor) -> None:
    expect("The permuted rows", copies, _routing(routing, rows.shape[0]), rows.shape[1])


def grouped_linear(x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
    expect("The routing's starts", routing.starts, stack.data.shape[0] + 1)
    expect("The input of grouped_linear", x, routing.places.numel(), stack.in_features)
    expect("The output of grouped_linear", out, x.shape[0], stack.out_features)


def bounds(low: Tensor, high: Tensor) -> None:
    expect("The upper bounds", high, *low.shape)
    if low.stride(0) != high.stride(0):
        raise ValueError("The rows of both bounds must be equally far apart.")


def marked(x: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
    linear(x, head, out)
    expect("The marks", marks, x.shape[0], marks.shape[1])


def masks(given: Masks | None, rows: int, size: int) -> None:
    if given:
        expect("The masks' row index", given.of_row, rows)
        if given.bits.shape[1] * 32 < size:
            raise ValueError(f"A mask has {given.bits.shape[1]} words, too few for {size} tokens.")


def penalties(given: PenaltyCounts, rows: int, size: int) -> None:
    expect("The table of counts", given.counts, given.counts.shape[0], size)
    for name, column in zip(PenaltyCounts._fields[1:], given[1:], strict=True):
        expect(name, column, rows)


def settings(given: DrawSettings, rows: int) -> None:
    for name, column in zip(DrawSettings._fields, given, strict=True):
        expect(name, column, rows)
