"""The layers' kernels, each beside torch on the same shapes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import options
from benchmarks.options import Run
from benchmarks.shapes import SHAPES
from benchmarks.timing import ms, print_table
from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.loader.config import model_from_config
from dovetail_kernels.backends import new_kernels
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.attention import Heads, Rotary, plan_batch
from dovetail_kernels.interface.blocks import GatedWeights, PackedLinear, PendingNorm
from dovetail_kernels.interface.experts import Gate
from dovetail_kernels.interface.lora import LoraPair, LoraShape
from dovetail_kernels.interface.recurrent import (
    INPUTS_KEPT,
    TAPS,
    DeltaShape,
    DeltaWeights,
    StateBatch,
)
from dovetail_kernels.interface.rowwise import SILU, Norm
from dovetail_kernels.quantised import SCHEMES, dequantise
from dovetail_kernels.random_weights import random_quantised

Contest = tuple[str, Callable[[], object], Callable[[], object], int]
"""A name, our call, torch's, and the bytes that must move."""


def dense(kernels: Kernels, config: ModelConfig, rows: int) -> Iterator[Contest]:
    like = {"device": kernels.device, "dtype": kernels.runtime.activation_dtype(config.dtype)}
    width = config.hidden_size
    inner = config.intermediate_size
    x, add, normed = (torch.randn(rows, width, **like) for _ in range(3))
    gate_up = torch.randn(rows, 2 * inner, **like)
    gated = torch.empty(rows, inner, **like)
    matrix = torch.randn(2 * inner, width, device=kernels.device, dtype=config.dtype)
    norm = Norm(torch.ones(width, device=kernels.device), 1e-6)
    scale = torch.ones(width, **like)
    yield (
        "matmul",
        partial(kernels.linear.matmul, x, kernels.linear.pack(matrix), torch.empty_like(gate_up)),
        partial(functional.linear, x.to(config.dtype), matrix),
        matrix.nbytes,
    )
    yield (
        "rms_norm",
        partial(kernels.rowwise.rms_norm, x, norm, normed, add),
        lambda: torch.rms_norm(x + add, (width,), scale, 1e-6),
        4 * x.nbytes,
    )
    # A factor of -1 keeps the values finite however often it is applied.
    yield (
        "scale",
        partial(kernels.rowwise.scale, add, -1.0),
        partial(add.mul_, -1.0),
        2 * add.nbytes,
    )
    yield (
        "glu",
        partial(kernels.rowwise.glu, gate_up, gated),
        lambda: functional.silu(gate_up[:, :inner]) * gate_up[:, inner:],
        3 * gated.nbytes,
    )
    logits = torch.randn(rows, config.vocab_size, device=kernels.device)
    ours = partial(kernels.rowwise.softcap, logits, 30.0)
    yield "softcap", ours, lambda: logits.div_(30).tanh_().mul_(30), 2 * logits.nbytes
    ours = partial(kernels.rowwise.sigmoid_gate, x, add, normed)
    yield "sigmoid_gate", ours, lambda: x * add.sigmoid(), 3 * x.nbytes
    ours = partial(kernels.rowwise.layer_norm, normed, norm, norm.weight, add)
    yield (
        "layer_norm",
        ours,
        lambda: torch.layer_norm(x + add, (width,), scale, scale),
        3 * x.nbytes,
    )
    yield (
        "gelu",
        partial(kernels.rowwise.gelu, gated),
        partial(functional.gelu, gated),
        2 * gated.nbytes,
    )
    yield (
        "gelu, tanh",
        partial(kernels.rowwise.gelu, gated, tanh=True),
        partial(functional.gelu, gated, approximate="tanh"),
        2 * gated.nbytes,
    )
    spans = torch.tensor([[0, rows]], dtype=torch.int32, device=kernels.device)
    yield "pool", partial(kernels.rowwise.pool, x, spans, normed[:1]), partial(x.mean, 0), x.nbytes
    yield adapted(kernels, x, 2 * inner, config.dtype)


def tower_rows(kernels: Kernels, config: ModelConfig, rows: int) -> Iterator[Contest]:
    """The row-wise operations that only images need. The angles are a head wide, on three axes."""
    device = kernels.device
    rowwise = kernels.rowwise
    width = config.hidden_size
    dtype = kernels.runtime.activation_dtype(config.dtype)
    x, out = torch.randn(2, rows, width, device=device, dtype=dtype)
    yield (
        "clamp",
        partial(rowwise.clamp, x, -1.0, 1.0, out),
        partial(torch.clamp, x, -1.0, 1.0, out=out),
        2 * x.nbytes,
    )
    weight = torch.full((width,), -1.0, device=device)
    bias = torch.randn(width, device=device)
    yield (
        "affine",
        partial(rowwise.affine, x, weight, bias),
        partial(torch.addcmul, bias.to(dtype), x, weight.to(dtype), out=x),
        2 * x.nbytes,
    )
    ids = torch.randint(rows, (3, rows), dtype=torch.int32, device=device)
    yield (
        "take_rows",
        partial(rowwise.take_rows, x, ids[0], out),
        partial(torch.index_select, x, 0, ids[0], out=out),
        2 * x.nbytes,
    )
    table, angles = torch.randn(2, rows, config.heads.dim, device=device)
    axes = torch.arange(config.heads.dim, dtype=torch.int32, device=device) % 3
    yield (
        "take_rows, by axes",
        partial(rowwise.take_rows, table, ids, angles, axes),
        partial(torch.gather, table, 0, ids[axes].T.long(), out=angles),
        2 * angles.nbytes,
    )


def tower_attention(
    kernels: Kernels, dtype: torch.dtype, rows: int, keys: int
) -> Iterator[Contest]:
    """A block of a tile's rows sees all of its keys, with the heads of SmolVLM's tower."""
    attention = kernels.attention
    device = kernels.device
    heads = Heads(12, 12, 64)
    pages = torch.arange(-(-keys // attention.page_size), dtype=torch.int32, device=device)
    cache = attention.new_cache(len(pages), heads, dtype, quantised=False)
    activation_dtype = kernels.runtime.activation_dtype(dtype)
    qkv = torch.randn(keys, heads.fused_width, device=device, dtype=activation_dtype)
    whole = plan_batch(attention, cache, pages, [(0, range(keys))])
    attention.rope_and_cache(qkv, Rotary(None), whole, cache)
    batch = plan_batch(attention, cache, pages, [(0, range(rows))], horizon=keys - 1)
    out = qkv.new_empty(rows, heads.query * heads.dim)
    q, k, v = torch.randn(3, 1, heads.query, keys, heads.dim, device=device, dtype=dtype)
    yield (
        f"attention, tower of {keys}",
        partial(attention.attend, qkv[:rows], batch, cache, None, out),
        partial(functional.scaled_dot_product_attention, q[:, :, :rows], k, v),
        k.nbytes + v.nbytes,
    )


def adapted(kernels: Kernels, x: Tensor, width: int, dtype: torch.dtype) -> Contest:
    """Rows take turns among eight adapters of rank 16."""
    rows, depth = x.shape
    count = 8
    downs, ups = (torch.randn(count, *sizes).to(dtype) for sizes in [(16, depth), (width, 16)])
    stack = kernels.lora.new_stack(LoraShape(count, 16, depth, (width,)), dtype)
    for slot in range(count):
        kernels.lora.fill(stack, slot, [LoraPair(downs[slot], ups[slot], 1e-3)])
    slots = (torch.arange(rows) % count).int().to(x.device)
    out = x.new_zeros(rows, width)
    inputs = x.to(dtype)
    downs = downs.to(x.device)
    ups = ups.to(x.device)

    def in_torch() -> None:
        for slot in range(min(count, rows)):
            out[slot::count] += inputs[slot::count] @ downs[slot].T @ ups[slot].T * 1e-3

    read = (downs[0].nbytes + ups[0].nbytes) * min(count, rows)
    return "lora", partial(kernels.lora.add, x, stack, slots, out), in_torch, read


def quantised(kernels: Kernels, config: ModelConfig, name: str, rows: int) -> Iterator[Contest]:
    """torch has the same weights as floats. The head is as wide as the gate and up projections."""
    like = {"device": kernels.device, "dtype": kernels.runtime.activation_dtype(config.dtype)}
    scheme = SCHEMES[name]
    size = 2 * config.intermediate_size
    width = max(config.hidden_size, scheme.block)
    matrix = random_quantised(scheme, size, width, kernels.device)
    weight = kernels.linear.pack(matrix)
    floats = dequantise(matrix).to(config.dtype)
    x = torch.randn(rows, width, **like)
    out = torch.empty(rows, size, **like)
    product = partial(functional.linear, x.to(config.dtype), floats)
    yield (
        f"matmul, {name}",
        partial(kernels.linear.matmul, x, weight, out),
        product,
        weight.data.nbytes,
    )
    if name == "Q6_K":  # The type of the embedding and the head in most K-quant files.
        ids = torch.randint(size, (rows,), dtype=torch.int32, device=kernels.device)
        ours = partial(kernels.linear.embed, ids, weight, torch.empty_like(x))
        yield f"embed, {name}", ours, partial(functional.embedding, ids, floats), x.nbytes
        ours = partial(kernels.sampling.head_topk, x, weight, size, 20, None)
        yield f"head_topk, {name}", ours, lambda: product().topk(20), weight.data.nbytes


def _torch_mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = functional.linear(x, gate_up).chunk(2, dim=1)
    return functional.linear(functional.silu(gate) * up, down)


def _forward_context(kernels: Kernels, dtype: torch.dtype, rows: int) -> ForwardContext:
    positions = torch.arange(rows, dtype=torch.int32, device=kernels.device)
    return ForwardContext(Workspace(kernels, dtype, rows), positions, positions)


def gated_mlp(kernels: Kernels, config: ModelConfig, rows: int) -> Iterator[Contest]:
    width = config.hidden_size
    inner = config.intermediate_size
    gate_up = torch.randn(2 * inner, width, device=kernels.device, dtype=config.dtype)
    down = torch.randn(width, inner, device=kernels.device, dtype=config.dtype)
    weights = GatedWeights(
        gate_up=PackedLinear((kernels.linear.pack(gate_up),)),
        down=PackedLinear((kernels.linear.pack(down),)),
        gating=SILU,
    )
    context = _forward_context(kernels, config.dtype, rows)
    x = context.buffer("x", width).normal_()
    norm = Norm(torch.ones(width, device=kernels.device), 1e-6)
    pending = PendingNorm(x, norm, context.buffer("out", width))
    inputs = x.to(config.dtype)
    yield (
        "gated_mlp",
        partial(kernels.blocks.gated_mlp, pending, weights, context, pending.out),
        lambda: _torch_mlp(torch.rms_norm(inputs, (width,), eps=1e-6), gate_up, down),
        gate_up.nbytes + down.nbytes,
    )


def experts(kernels: Kernels, config: ModelConfig, rows: int) -> Iterator[Contest]:
    """Each row chooses 8 of 32 experts, which together are four times the dense block."""
    count = 32
    top_k = 8
    width = config.hidden_size
    inner = config.intermediate_size // 8
    gate_ups = torch.randn(count, 2 * inner, width, device=kernels.device, dtype=config.dtype)
    downs = torch.randn(count, width, inner, device=kernels.device, dtype=config.dtype)
    weights = GatedWeights(
        gate_up=PackedLinear((kernels.linear.pack_stack([*gate_ups]),)),
        down=PackedLinear((kernels.linear.pack_stack([*downs]),)),
        gating=SILU,
    )
    context = _forward_context(kernels, config.dtype, rows)
    x = context.buffer("x", width).normal_()
    out = context.buffer("out", width)
    logits = torch.randn(rows, count, device=kernels.device)
    inputs = x.to(config.dtype)

    def in_torch() -> Tensor:
        best, chosen = logits.topk(top_k)
        shares = best.softmax(1).to(config.dtype)
        total = torch.zeros_like(inputs)
        for expert in chosen.unique().tolist():
            row, choice = torch.where(chosen == expert)
            result = _torch_mlp(inputs[row], gate_ups[expert], downs[expert])
            total.index_add_(0, row, result * shares[row, choice, None])
        return total

    used = len(logits.topk(top_k).indices.unique())
    yield (
        "experts",
        partial(kernels.experts.mix, x, logits, Gate(top_k), weights, context, out),
        in_torch,
        used * (gate_ups[0].nbytes + downs[0].nbytes),
    )


def delta_net(
    kernels: Kernels, config: ModelConfig, sequences: int, chunk: int, heads: int
) -> Iterator[Contest]:
    """torch runs only the recurrence, with no convolution or norms."""
    shape = DeltaShape(heads, heads, 128, 128)
    device = kernels.device
    rows = sequences * chunk
    like = {"device": device, "dtype": kernels.runtime.activation_dtype(config.dtype)}
    sizes = (TAPS, shape.channels), (heads,), (heads,), (128,)
    taps, rates, biases, norm = (-torch.rand(size, device=device) for size in sizes)
    weights = DeltaWeights(taps, rates, biases, norm, 1e-6)
    states = kernels.recurrent.new_states(sequences, shape)
    for tensor in (states.matrices, states.log, states.inputs):
        tensor.uniform_(0, 0.1)
    table = [[i * chunk, chunk, 9, 8, 8 + chunk, i, i, 0] for i in range(sequences)]
    batch = StateBatch(*(torch.tensor(x, device=device).int() for x in (table, [-1] * rows)))
    projected, out = (torch.randn(rows, n, **like) for n in (shape.fused_width, shape.out_width))
    scratch = torch.empty(rows, shape.scratch_width, device=device)
    state = torch.zeros(sequences * heads, 128, 128, device=device)
    q, k, v = functional.normalize(torch.randn(3, len(state), 1, 128, device=device), dim=-1)

    def in_torch() -> None:
        for _ in range(chunk):
            state.mul_(0.9).baddbmm_(k.mT, (v - k @ state) * 0.5)
            torch.bmm(q, state)

    ours = partial(kernels.recurrent.delta_net, projected, weights, batch, states, scratch, out)
    yield f"delta_net, {'decode' if chunk == 1 else 'prompt'}", ours, in_torch, 2 * state.nbytes
    history = torch.zeros(sequences, INPUTS_KEPT, out.shape[1], device=device)
    shifted = out.clone()
    ours = partial(kernels.recurrent.shift, out, batch, history, shifted)
    yield "shift", ours, lambda: out.roll(1, 0), 2 * out.nbytes


def paged(
    kernels: Kernels, config: ModelConfig, sequences: int, chunk: int, context: int
) -> Iterator[Contest]:
    """Each sequence's last `chunk` tokens of `context`. torch's are contiguous, not paged."""
    heads = config.heads
    device = kernels.device
    rows = sequences * chunk
    pages_each = -(-context // kernels.attention.page_size)
    cache = kernels.attention.new_cache(sequences * pages_each, heads, config.dtype)
    chunks = [(index * pages_each, range(context - chunk, context)) for index in range(sequences)]
    pages = torch.randperm(sequences * pages_each, device=device).int()
    activation_dtype = kernels.runtime.activation_dtype(config.dtype)
    earlier = torch.randn(context, heads.fused_width, device=device, dtype=activation_dtype)
    for first_page, _ in chunks:
        whole = plan_batch(kernels.attention, cache, pages, [(first_page, range(context))])
        kernels.attention.rope_and_cache(earlier, Rotary(None), whole, cache)
    batch = plan_batch(kernels.attention, cache, pages, chunks)
    qkv = torch.randn(rows, heads.fused_width, device=device, dtype=activation_dtype)
    table = config.rope.table(context, heads.dim).to(device)
    q, k, v = (
        torch.randn(sequences, count, length, heads.dim, device=device, dtype=config.dtype)
        for count, length in [(heads.query, chunk), (heads.kv, context), (heads.kv, context)]
    )

    def rope_in_torch() -> Tensor:
        cos, sin = table[batch.positions, None].to(qkv.dtype).chunk(2, -1)
        low, high = qkv.view(rows, -1, heads.dim)[:, : -heads.kv].chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    kind = ", FP8 cache" if kernels.kv_cache_dtype == "fp8" else ""
    if chunk == 1:
        ours = partial(kernels.attention.rope_and_cache, qkv, Rotary(table), batch, cache)
        yield f"rope_and_cache{kind}", ours, rope_in_torch, 2 * qkv.nbytes
    out = qkv.new_empty(rows, heads.query * heads.dim)
    yield (
        f"attention, {'decode at' if chunk == 1 else 'prompt of'} {context}{kind}",
        partial(kernels.attention.attend, qkv, batch, cache, None, out),
        partial(
            functional.scaled_dot_product_attention, q, k, v, is_causal=chunk > 1, enable_gqa=True
        ),
        sequences * context * kernels.attention.token_bytes(heads, config.dtype),
    )


def measure(run: Run, config: ModelConfig) -> Iterator[list[object]]:
    kernels = new_kernels(run.device, torch.get_num_threads())
    context = 20 if run.toy else 1024
    groups = [(n, dense(kernels, config, n)) for n in run.batches]
    groups += [(n, tower_rows(kernels, config, n)) for n in run.batches]
    schemes = ["Q6_K"] if run.toy else SCHEMES
    groups += [(n, quantised(kernels, config, name, n)) for name in schemes for n in run.batches]
    groups += [(n, gated_mlp(kernels, config, n)) for n in run.batches]
    groups += [(n, experts(kernels, config, n)) for n in run.batches]
    groups += [(n, paged(kernels, config, n, 1, context)) for n in run.batches]
    groups += [(1, paged(kernels, config, 1, 1, 16 * context))]
    groups += [(context, paged(kernels, config, 1, context, context))]
    groups += [(8 * context, paged(kernels, config, 1, 8 * context, 8 * context))]
    groups += [(context // 2, tower_attention(kernels, config.dtype, context // 2, context))]
    fp8 = new_kernels(run.device, torch.get_num_threads(), kv_cache_dtype="fp8")
    groups += [(n, paged(fp8, config, n, 1, context)) for n in run.batches]
    groups += [(1, paged(fp8, config, 1, 1, 16 * context))]
    groups += [(context, paged(fp8, config, 1, context, context))]
    heads = 1 if run.toy else 16
    groups += [(n, delta_net(kernels, config, n, 1, heads)) for n in run.batches]
    groups += [(context // 4, delta_net(kernels, config, 1, context // 4, heads))]
    for rows, contests in groups:
        for name, *calls, moved in contests:
            ours, theirs = map(run.seconds, calls)
            speed = f"{moved / ours / 1e9:.0f}"
            yield [name, rows, ms(ours), ms(theirs), f"{theirs / ours:.1f}×", speed]


def main() -> None:
    run = options.parse(__doc__, batches=[1, 32, 256], shapes=["Qwen3-0.6B"])
    for shape in run.shapes:
        columns = ["kernel", "rows", "ms", "torch ms", "speed-up", "GB/s"]
        print_table(
            f"Kernels at {shape}'s sizes",
            columns,
            measure(run, model_from_config(SHAPES[shape]).config),
        )


if __name__ == "__main__":
    main()
