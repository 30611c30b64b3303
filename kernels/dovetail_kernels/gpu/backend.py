"""The GPU kernels behind the shared interface."""

import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dovetail_kernels import screening, shapes
from dovetail_kernels.draw import Candidates, Changes, DrawSettings, Masks, PenaltyCounts, Summary
from dovetail_kernels.gpu.gemm import linear, lora, quantised
from dovetail_kernels.gpu.ops import (
    attention,
    delta_net,
    encoder,
    paging,
    rowwise,
    shift,
    work_list,
)
from dovetail_kernels.gpu.ops import routing as router
from dovetail_kernels.gpu.sampling import edits, head, ranking, sampler, summary, truncation
from dovetail_kernels.gpu.sampling import screen as screener
from dovetail_kernels.interface import (
    SILU,
    Gating,
    Heads,
    KVCache,
    Norm,
    PagedBatch,
    Rotary,
    Routing,
    Screen,
    StepShape,
    Weight,
)
from dovetail_kernels.lora import LoraPair, LoraShape, LoraStack
from dovetail_kernels.quantised import Quantised, to_q8_0
from dovetail_kernels.recurrent import DeltaShape, DeltaStates, DeltaWeights, StateBatch

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned to less.
_PROGRAMS_PER_MULTIPROCESSOR = 8  # Two run at once, and a few rounds even out their lengths.


class TritonKernels:
    """The Triton back end. Activations have the weights' dtype. A CPU needs the interpreter."""

    page_size = paging.PAGE.value
    pads_decode_steps = True

    def __init__(self, device: torch.device, batch_invariant: bool = False) -> None:
        self.device = device
        self.batch_invariant = batch_invariant
        """Whether a row's results must have the same bits whatever else is in its step."""
        self._dispatch = linear.LinearDispatch(batch_invariant)
        self._on_gpu = device.type == "cuda"
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._side = torch.cuda.Stream(device) if self._on_gpu else None
        self.attention_programs = _PROGRAMS_PER_MULTIPROCESSOR
        """How many programs of attention keep the device busy."""
        if self._on_gpu:
            properties = torch.cuda.get_device_properties(device)
            self.attention_programs *= properties.multi_processor_count

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def pack(self, matrix: Tensor | Quantised, bias: Tensor | None = None) -> Weight:
        if isinstance(matrix, Quantised):
            bias = None if bias is None else bias.to(self.device, copy=True)
            rows, depth = matrix.shape
            order = None if matrix.order is None else matrix.order.to(self.device)
            data = quantised.pack(matrix, self.device)
            return Weight(data, bias, rows, depth, matrix.scheme, order)
        data = matrix.to(self.device, memory_format=torch.contiguous_format, copy=True)
        bias = None if bias is None else bias.to(data, copy=True)
        return Weight(data, bias, data.shape[0], data.shape[1])

    def pack_stack(
        self, matrices: Sequence[Tensor | Quantised], biases: Tensor | None = None
    ) -> Weight:
        first = self.pack(matrices[0])
        data = first.data.new_empty(len(matrices), *first.data.shape)
        for expert, matrix in enumerate(matrices):
            data[expert] = self.pack(matrix).data
        return replace(
            first, data=data, bias=None if biases is None else biases.to(self.device).contiguous()
        )

    def pack_screen(self, matrix: Tensor) -> Screen:
        # Tensor cores may cut their sums short instead of rounding them.
        coded = to_q8_0(matrix)
        rounding = matrix.shape[1] * 2.0**-21
        radii = screening.radii(matrix, coded, matrix.dtype, rounding)
        return Screen(self.pack(coded), radii.to(self.device))

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        return paging.new_cache(pages, heads, dtype, self.device)

    def new_states(self, count: int, shape: DeltaShape) -> DeltaStates:
        return delta_net.new_states(count, shape, self.device)

    def new_lora(self, shape: LoraShape, dtype: torch.dtype) -> LoraStack:
        return lora.new_stack(shape, dtype, self.device)

    def fill_lora(self, stack: LoraStack, slot: int, pairs: list[LoraPair | None]) -> None:
        shapes.lora_pairs(stack, pairs)
        lora.fill(stack, slot, pairs)

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        shapes.embed(ids, table, out)
        if table.scheme:
            quantised.widen(table.data, table.scheme, ids, out)
        else:
            torch.index_select(table.data, 0, ids, out=out)

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        shapes.linear(x, weight, out)
        self._dispatch.linear(
            x if weight.order is None else x.index_select(1, weight.order), weight, out
        )

    def lora(self, x: Tensor, stack: LoraStack, slots: Tensor, totals: Tensor) -> None:
        shapes.lora(x, stack, slots, totals)
        lora.lora(x, stack, slots, totals)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, add: Tensor) -> None:
        shapes.layer_norm(x, norm, bias, add)
        encoder.layer_norm(x, norm, bias, add)

    def gelu(self, x: Tensor) -> None:
        encoder.gelu(x)

    def pool(self, x: Tensor, spans: Tensor, out: Tensor) -> None:
        shapes.pool(x, spans, out)
        encoder.pool(x, spans, out)

    def rms_norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, add_scale: float = 1.0
    ) -> None:
        shapes.rms_norm(x, norm, out, add)
        rowwise.rms_norm(x, norm, out, add, add_scale)

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> None:
        shapes.scale(x, add)
        rowwise.scale(x, factor, add)

    def softcap(self, x: Tensor, cap: float) -> None:
        rowwise.softcap(x, cap)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        shapes.paged_rows(qkv, batch, cache)
        paging.rope_and_cache(qkv, rotary, batch, cache)

    def plan_attention(self, step: StepShape, cache: KVCache, window: int | None) -> np.ndarray:
        return work_list.plan(self._tiling(cache), step, window)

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
        attention.attention(qkv, batch, cache, window, out, scale, sinks, self._tiling(cache))

    def _tiling(self, cache: KVCache) -> work_list.Tiling:
        return work_list.Tiling(
            cache.heads, cache.keys.itemsize, self.attention_programs, self.batch_invariant
        )

    def glu(
        self, gate_up: Tensor, out: Tensor, gating: Gating = SILU, up: Tensor | None = None
    ) -> None:
        rowwise.glu(*shapes.glu(gate_up, out, up), out, gating)

    def sigmoid_gate(
        self, x: Tensor, gates: Tensor, out: Tensor, add: Tensor | None = None
    ) -> None:
        shapes.sigmoid_gate(x, gates, out, add)
        rowwise.sigmoid_gate(x, gates, out, add)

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
        delta_net.delta_net(projected, weights, batch, states, scratch, out)

    def shift(self, x: Tensor, batch: StateBatch, history: Tensor, out: Tensor) -> None:
        shapes.shift(x, batch, history, out)
        shift.shift(x, batch, history, out)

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
        router.route(logits, positions, renormalise, out, scales, adapters)

    def permute(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        shapes.permuted(x, routing, out)
        router.permute(x, routing, out)

    def grouped_linear(self, x: Tensor, stack: Weight, routing: Routing, out: Tensor) -> None:
        shapes.grouped_linear(x, stack, routing, out)
        self._dispatch.grouped_linear(x, stack, routing.starts, out)

    def combine(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        shapes.permuted(out, routing, x)
        router.combine(x, routing, out)

    def head_topk(
        self, hidden: Tensor, weight: Weight | Tensor, size: int, k: int, masks: Masks | None
    ) -> tuple[Candidates, Summary]:
        shapes.masks(masks, hidden.shape[0], size)
        if isinstance(weight, Weight):
            return head.head_topk(hidden, weight.data, weight.scheme, size, k, masks)
        return head.head_topk(hidden, weight, None, size, k, masks)

    def bound_logits(
        self, hidden: Tensor, head: Weight, screen: Screen, low: Tensor, high: Tensor
    ) -> None:
        shapes.bounds(low, high)
        self.linear(hidden, screen.copy, low)
        screener.spread(hidden, screen.radii, low, high)

    def contenders(self, low: Tensor, high: Tensor, settings: DrawSettings) -> Tensor:
        shapes.bounds(low, high)
        shapes.settings(settings, low.shape[0])
        marks = low.new_empty(len(low), -(-low.shape[1] // screening.GROUP), dtype=torch.uint8)
        screener.contenders(low, high, settings, marks)
        return marks

    def linear_marked(self, hidden: Tensor, head: Weight, marks: Tensor, out: Tensor) -> None:
        shapes.marked(hidden, head, marks, out)
        linear.linear_marked(hidden, head, marks, out)

    def summarise(self, logits: Tensor) -> Summary:
        return summary.summarise(logits)

    def top_k(self, logits: Tensor, k: int) -> Candidates:
        return ranking.top_k(logits, k)

    def mask(self, logits: Tensor, masks: Masks) -> None:
        shapes.masks(masks, *logits.shape)
        edits.mask(logits, masks)

    def change(self, logits: Tensor, changes: Changes) -> None:
        edits.change(logits, changes)

    def penalise(self, logits: Tensor, penalties: PenaltyCounts) -> None:
        shapes.penalties(penalties, *logits.shape)
        edits.penalise(logits, penalties)

    def sample(self, logits: Tensor, settings: DrawSettings, probs: bool = False) -> Tensor:
        shapes.settings(settings, logits.shape[0])
        return sampler.sample(logits, settings, probs)

    def sample_candidates(self, candidates: Candidates, settings: DrawSettings) -> Tensor:
        shapes.settings(settings, candidates.ids.shape[0])
        return sampler.sample_candidates(candidates, settings)

    def truncate(self, logits: Tensor, settings: DrawSettings, tokens: Tensor) -> None:
        shapes.settings(settings, logits.shape[0])
        shapes.expect("The tokens", tokens, logits.shape[0])
        truncation.truncate(logits, settings, tokens)

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
        starts = [0, *itertools.accumulate(sizes)]
        # torch reuses a pinned block only once the copy that reads it has finished.
        staged = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=self._on_gpu)
        for array, start in zip(arrays, starts, strict=True):
            staged.numpy()[start : start + array.nbytes] = array.ravel().view(np.uint8)
        moved = staged.to(self.device, non_blocking=True)
        return [
            moved[start : start + a.nbytes].view(getattr(torch, a.dtype.name)).view(a.shape)
            for a, start in zip(arrays, starts, strict=True)
        ]

    def download(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        return self.start_download(tensors)()

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        joined = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
        staged = torch.empty(len(joined), dtype=torch.uint8, pin_memory=self._on_gpu)
        staged.copy_(joined, non_blocking=True)
        copied = self.mark()

        def finish() -> list[np.ndarray]:
            if self._on_gpu:
                copied.synchronize()
            parts = np.split(staged.numpy(), np.cumsum([each.nbytes for each in tensors])[:-1])
            return [
                part.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
                for part, tensor in zip(parts, tensors, strict=True)
            ]

        return finish

    def pin(self, host: Tensor) -> None:
        if self._on_gpu:
            runtime = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0:
                weakref.finalize(host, runtime.cudaHostUnregister, host.data_ptr()).atexit = False
                return
            # CUDA reports the failure again at the next launch, so a dummy launch clears it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self.device)
            log.warning("The staging buffer could not be pinned, so copies to it will be slower.")

    def copy_to_host(self, rows: Tensor, host: Tensor) -> None:
        shapes.expect("The host's buffer", host, *rows.shape)
        host.copy_(rows, non_blocking=True)

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        if (side := self._side) is None:
            return operations
        # A warm-up run compiles the kernels and initialises cuBLAS. Neither can be captured.
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                operations()
        finally:
            torch.cuda.current_stream().wait_stream(side)
        # Graphs never run at once and leave nothing in their scratch memory, so they share it.
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else None
        # If ending the capture fails, torch leaves `side` current. The outer context undoes that.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"),
        ):
            operations()
        self._graphs.add(graph)
        return graph.replay
