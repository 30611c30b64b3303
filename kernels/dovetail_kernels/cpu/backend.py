"""The CPU kernels behind the shared interface."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dovetail_kernels.cpu import attention, linear, paging, rowwise, sampling
from dovetail_kernels.cpu.memory import Arena
from dovetail_kernels.cpu.team import Launch, Program, Team
from dovetail_kernels.draw import DrawSettings
from dovetail_kernels.interface import Heads, KVCache, Norm, PagedBatch, Rotary, Weight


class CpuKernels:
    """Weights and pages keep their type; activations and sums are fp32."""

    device = torch.device("cpu")
    page_size = paging.PAGE

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)
        self._arena = Arena()
        self._captured: list[Launch] | None = None

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        return linear.pack(self._arena, matrix, bias)

    def new_cache(self, pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        return paging.new_cache(self._arena, pages, heads, dtype)

    def embed(self, ids: Tensor, table: Weight, out: Tensor) -> None:
        self._run(linear.embed(ids, table, out))

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        self._run(linear.linear(x, weight, out, self._team.threads))

    def rms_norm(self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None) -> None:
        self._run(rowwise.rms_norm(x, norm, out, add))

    def rope_and_cache(
        self, qkv: Tensor, rotary: Rotary, batch: PagedBatch, cache: KVCache
    ) -> None:
        self._run(paging.rope_and_cache(qkv, rotary, batch, cache))

    def attention(
        self, qkv: Tensor, batch: PagedBatch, cache: KVCache, window: int | None, out: Tensor
    ) -> None:
        self._run(attention.attention(qkv, batch, cache, window, out, self._team.threads))

    def silu_gate(self, gate_up: Tensor, out: Tensor) -> None:
        self._run(rowwise.silu_gate(gate_up, out))

    def sample(self, logits: Tensor, settings: DrawSettings) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int64)
        self._run(sampling.sample(logits, settings, tokens))
        return tokens

    def capture(self, operations: Callable[[], object]) -> Callable[[], None]:
        self._captured = []
        try:
            operations()
            return functools.partial(self._team.run, Program(self._captured))
        finally:
            self._captured = None

    def _run(self, launch: Launch) -> None:
        if self._captured is None:
            self._team.run(Program([launch]))
        else:
            self._captured.append(launch)
