"""The CPU kernels behind the shared interface."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import screening, shapes
from dovetail_kernels.cpu.gemm import codes, linear, lora, tiles
from dovetail_kernels.cpu.ops import attention, delta_net, encoder, paging, rowwise, shift
from dovetail_kernels.cpu.ops import routing as router
from dovetail_kernels.cpu.runtime.memory import Arena, Scratch
from dovetail_kernels.cpu.runtime.thread_pool import Launch, Program, ThreadPool
from dovetail_kernels.cpu.sampling import edits, head, ranking, sampler, summary, truncation
from dovetail_kernels.cpu.sampling import screen as screener
from dovetail_kernels.draw import Candidates, Changes, DrawSettings, Masks, PenaltyCounts, Summary
from dovetail_kernels.interface import (
    SILU,
    Gating,
    Heads,
    KVCache,
    Norm,
    PagedBatch,
    Precision,
    Rotary,
    Routing,
    Screen,
    Weight,
)
from dovetail_kernels.lora import LoraPair, LoraShape, LoraStack
from dovetail_kernels.quantised import Quantised, to_q8_0
from dovetail_kernels.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch


class CpuKernels:
    """The Numba back end. Weights and KV pages keep their dtype. Activations and sums are fp32."""

    device = torch.device("cpu")
    page_size = paging.PAGE
    pads_decode_steps = False

    def __init__(self, threads: int, precision: Precision = "precise") -> None:
        self.precision = precision
        self._pool = ThreadPool(threads)
        self._arena = Arena()
        self._captured: list[Launch] | None = None
        self._scratch = Scratch()

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, matrix: Tensor | Quantised, bias: Tensor | None = None) -> Weight:
        weight = linear.new_weight(self._arena, matrix, bias, self._tile_for(matrix))
        self._run(*linear.pack(matrix, weight))
        return weight

    def pack_stack(
        self, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> Weight:
        tile = self._tile_for(matrices[0])
        stack = linear.new_weight(self._arena, matrices[0], biases, tile, len(matrices))
        for matrix, data in zip(matrices, stack.data, strict=True):
            self._run(*linear.pack(matrix, replace(stack, data=data)))
        return stack

    def pack_screen(self, matrix: Tensor) -> Screen:
        # The copy takes the int16 tile, whose rounding of the inputs hardly widens the bounds.
        coded = to_q8_0(matrix)
        depth = matrix.shape[1]
        copy = linear.new_weight(self._arena, coded, None, "")
        self._run(*linear.pack(coded, copy))
        rounding = depth**0.5 / 65000 + depth * 2.0**-23
        return Screen(copy, screening.radii(matrix, coded, torch.float32, rounding))

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        paired = self.precision == "fast" and heads.dim % 2 == 0
        cache = paging.new_cache(self._arena, pages, heads, dtype)
        return replace(cache, tile=tiles.fast_tile(dtype)) if paired else cache

    def new_states(self, count: int, shape: DeltaShape) -> DeltaStates:
        return delta_net.new_states(self._arena, count, shape)

    def new_lora(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        return lora.new_stack(self._arena, shape, dtype)

    def fill_lora(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        shapes.lora_pairs(stack, pairs)
        self._run(*lora.fill(stack, slot, pairs))

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        shapes.embed(ids, table, out)
        scheme = table.scheme
        self._run(codes.embed(ids, table, scheme, out) if scheme else linear.embed(ids, table, out))

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        shapes.linear(x, weight, out)
        rounding, inputs = linear.round_inputs(x, weight, self._scratch)
        self._run(*rounding, linear.linear(inputs, weight, out, self._pool.threads))

    def lora(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        shapes.lora(x, stack, slots, totals)
        self._run(lora.lora(x, stack, slots, totals, self._scratch))

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> None:
        shapes.layer_norm(x, norm, bias, add)
        self._run(encoder.layer_norm(x, norm, bias, add))

    def gelu(self, x: Tensor) -> None:
        self._run(encoder.gelu(x))

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        shapes.pool(x, spans, out)
        self._run(encoder.pool(x, spans, out))

    def rms_norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, add_scale: float = 1.0
    ) -> None:
        shapes.rms_norm(x, norm, out, add)
        self._run(rowwise.rms_norm(x, norm, out, add, add_scale))

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> None:
        shapes.scale(x, add)
        self._run(rowwise.scale(x, factor, add))

    def softcap(self, x: Tensor, cap: float) -> None:
        self._run(rowwise.softcap(x, cap))

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.paged_rows(qkv, batch, cache)
        self._run(paging.rope_and_cache(qkv, rotary, batch, cache))

    def attention(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        cache: KVCache,
        window: int | None,
        out: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        shapes.attention(qkv, batch, cache, out)
        schedule = attention.Schedule(self._pool.threads, self._scratch, self.precision == "fast")
        self._run(*attention.attention(qkv, batch, cache, window, out, scale, sinks, schedule))

    def glu(
        self, gate_up: Tensor, out: Tensor, gating: Gating = SILU, up: Tensor | None = None
    ) -> None:
        self._run(rowwise.glu(*shapes.glu(gate_up, out, up), out, gating))

    def sigmoid_gate(
        self, x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None = None
    ) -> None:
        shapes.sigmoid_gate(x, gates, out, add)
        self._run(rowwise.sigmoid_gate(x, gates, out, add))

    def delta_net(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        batch: StateBatch,
        states: DeltaStates,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        shapes.delta_net(projected, weights, batch, states.shape, scratch, out)
        self._run(*delta_net.delta_net(projected, weights, batch, states, scratch, out))

    def shift(self, x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
        shapes.shift(x, batch, history, out)
        self._run(shift.shift(x, batch, history, out))

    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        renormalise: bool,
        out: Routing,
        scales: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> None:
        shapes.route(logits, positions, out, adapters)
        self._run(*router.route(logits, positions, renormalise, out, scales, adapters))

    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        shapes.permuted(x, routing, out)
        self._run(router.permute(x, routing, out))

    def grouped_linear(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        shapes.grouped_linear(x, stack, routing, out)
        rounding, inputs = linear.round_inputs(x, stack, self._scratch)
        threads = self._pool.threads
        self._run(*rounding, linear.grouped_linear(inputs, stack, routing.starts, out, threads))

    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        shapes.permuted(out, routing, x)
        self._run(router.combine(x, routing, out))

    def head_topk(
        self, hidden: Tensor, weight: Weight | Tensor, size: int, k: int, masks: Masks | None
    ) -> tuple[Candidates, Summary]:
        shapes.masks(masks, hidden.shape[0], size)
        best = Candidates.empty(len(hidden), k, self.device)
        figures = Summary.empty(len(hidden), self.device)
        rounding: list[Launch] = []
        inputs = hidden
        threads = self._pool.threads
        if isinstance(weight, Weight):
            rounding, inputs = linear.round_inputs(hidden, weight, self._scratch)
        launches = head.head_topk(hidden, inputs, weight, size, masks, best, figures, threads)
        self._run(*rounding, *launches)
        return best, figures

    def bound_logits(
        self, hidden: Tensor, head: Weight, screen: Screen, low: Tensor, high: Tensor
    ) -> None:
        shapes.linear(hidden, screen.copy, low)
        shapes.bounds(low, high)
        taken = torch.empty_like(hidden)
        norms = hidden.new_empty(len(hidden))
        rounding, inputs = linear.round_inputs(taken, screen.copy, self._scratch)
        self._run(
            screener.measure(hidden, head, taken, norms),
            *rounding,
            linear.linear(inputs, screen.copy, low, self._pool.threads),
            screener.spread(low, high, screen.radii, norms),
        )

    def contenders(self, low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
        shapes.bounds(low, high)
        shapes.settings(settings, low.shape[0])
        marks = torch.empty(len(low), -(-low.shape[1] // screening.GROUP), dtype=torch.uint8)
        self._run(screener.contenders(low, high, settings, marks))
        return marks

    def linear_marked(self, hidden: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
        shapes.marked(hidden, head, marks, out)
        rounding, inputs = linear.round_inputs(hidden, head, self._scratch)
        self._run(*rounding, screener.linear_marked(inputs, head, marks, out))

    def summarise(self, logits: Tensor) -> Summary:
        figures = Summary.empty(len(logits), self.device)
        self._run(summary.summarise(logits, figures))
        return figures

    def top_k(self, logits: Tensor, k: int) -> Candidates:
        best = Candidates.empty(len(logits), k, self.device)
        self._run(ranking.top_k(logits, best))
        return best

    def mask(self, logits: Tensor, masks: Masks) -> None:
        shapes.masks(masks, *logits.shape)
        self._run(edits.mask(logits, masks))

    def change(self, logits: Tensor, changes: Changes) -> None:
        self._run(edits.change(logits, changes))

    def penalise(self, logits: Tensor, penalties: PenaltyCounts) -> None:
        shapes.penalties(penalties, *logits.shape)
        self._run(edits.penalise(logits, penalties))

    def sample(self, logits: Tensor, settings: DrawSettings, probs: bool = False) -> Tensor:
        shapes.settings(settings, logits.shape[0])
        tokens = torch.empty(len(logits), dtype=torch.int64)
        self._run(sampler.sample(logits, settings, probs, tokens))
        return tokens

    def sample_candidates(self, candidates: Candidates, settings: DrawSettings) -> Tensor:
        shapes.settings(settings, candidates.ids.shape[0])
        tokens = torch.empty(len(candidates.ids), dtype=torch.int64)
        self._run(sampler.sample_candidates(candidates, settings, tokens))
        return tokens

    def truncate(self, logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
        shapes.settings(settings, logits.shape[0])
        shapes.expect("The tokens", tokens, logits.shape[0])
        self._run(truncation.truncate(logits, settings, tokens))

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in tensors]

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        return functools.partial(self.download, tensors)

    def pin(self, host: Tensor) -> None:
        pass

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        shapes.expect("The host's buffer", host, *rows.shape)
        # NumPy makes the copy, since torch's threads would go on spinning on the kernels' cores.
        np.copyto(host.numpy(), rows.numpy())

    def mark(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        self._captured = []
        try:
            operations()
            return functools.partial(
                self._pool.run, Program(self._captured).keep_alive(self._captured)
            )
        finally:
            self._captured = None

    def _tile_for(self, matrix: Tensor | Quantised) -> str:
        stored = matrix.scheme if isinstance(matrix, Quantised) else matrix.dtype
        return tiles.fast_tile(stored) if self.precision == "fast" else ""

    def _run(self, *launches: Launch) -> None:
        if self._captured is None:
            self._pool.run(Program(launches))
        else:
            self._captured += launches
