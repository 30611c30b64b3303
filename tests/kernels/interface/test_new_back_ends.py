"""The engine runs unchanged on a back end that has one part replaced."""

import sys
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch

from dovetail_engine import LLM, SamplingParams
from dovetail_kernels.backends import host_kernels
from dovetail_kernels.composed.blocks import ComposedBlocks
from dovetail_kernels.cpu.linear.weight import PanelWeight
from dovetail_kernels.interface.attention import KVCache
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.reference import attention, experts, linear, rowwise

PROMPTS = [list(range(5, 30)), [7, 8, 9]]


def eager_kernels():
    """A CPU's captures record only its own launches, and the parts below are plain torch."""
    kernels = host_kernels(threads=1)
    kernels.runtime.capture = lambda operations: operations
    return kernels


def load(folder, kernels, **settings):
    with mock.patch("dovetail_kernels.backends.host_kernels", return_value=kernels):
        return LLM(folder, device="cpu", dtype="float32", **settings)


def logprobs(llm):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    steps = [
        step for result in llm.generate(PROMPTS, params) for step in result.outputs[0].logprobs
    ]
    return torch.tensor([entry.logprob for step in steps for entry in step.values()])


def test_only_a_back_end_reads_its_weights_layout(tiny_model, monkeypatch):
    readers = set()

    def spy(weight, name):
        if name in ("data", "tile", "order"):
            readers.add(sys._getframe(1).f_globals["__name__"])
        return object.__getattribute__(weight, name)

    monkeypatch.setattr(PanelWeight, "__getattribute__", spy)
    logprobs(LLM(tiny_model("qwen3_moe"), device="cpu", screened_head=True))
    assert "dovetail_kernels.cpu.linear.matmul" in readers
    assert [
        name for name in readers if not name.startswith(("dovetail_kernels.cpu", "dataclasses"))
    ] == []


@dataclass(frozen=True)
class HalfCache(KVCache):
    entries: torch.Tensor  # fp16 [positions, keys or values, heads, dim]


class HalfAttention:
    """It has pages of its own size and layout, and keeps an fp32 model's keys in fp16."""

    page_size = 5

    def token_bytes(self, heads, dtype):
        return 4 * heads.kv * heads.dim

    def new_cache(self, pages, heads, dtype):
        shape = pages * self.page_size, 2, heads.kv, heads.dim
        return HalfCache(heads, torch.zeros(shape, dtype=torch.float16))

    def view_cache(self, cache, heads, first_page):
        assert heads == cache.heads
        return cache

    def plan(self, step, cache, window):
        return np.zeros(0, np.int32)

    def places(self, batch, row):
        positions = torch.arange(int(batch.positions[row]) + 1)
        pages = batch.pages[batch.first_page[row] + positions // self.page_size]
        return pages * self.page_size + positions % self.page_size

    def rope_and_cache(self, qkv, rotary, batch, cache):
        at_rows = replace(rotary, table=rotary.table[batch.positions])
        queries, keys, values = attention.rope(qkv, cache.heads, at_rows)
        qkv[:, : queries[0].numel()] = queries.flatten(1)
        for row in range(len(qkv)):
            cache.entries[self.places(batch, row)[-1]] = torch.stack([keys[row], values[row]])

    def attend(self, qkv, batch, cache, window, out, scale=None, sinks=None):
        queries = qkv.unflatten(1, (-1, cache.heads.dim))[:, : cache.heads.query]
        for row in range(len(qkv)):
            keys, values = cache.entries[self.places(batch, row)].unbind(1)
            out[row] = attention.bidirectional(queries[row : row + 1], keys, values)[0]


def test_a_new_type_of_cache_changes_no_layer_and_is_sized_by_its_back_end(tiny_model):
    kernels = replace(eager_kernels(), attention=HalfAttention())
    halved = load(tiny_model(), kernels, kv_cache_gb=1e-4)
    usual = load(tiny_model(), host_kernels(threads=1), kv_cache_gb=1e-4)
    assert 0 < (logprobs(halved) - logprobs(usual)).abs().max() < 5e-3
    long_prompt = [5] * 300
    assert halved.generate(long_prompt, SamplingParams(max_tokens=1))[0].outputs[0].token_ids
    with pytest.raises(ValueError, match="256"):
        usual.generate(long_prompt, SamplingParams(max_tokens=1))


@dataclass(frozen=True)
class PlainStack(Weight):
    matrices: torch.Tensor


def pack_plain_stack(matrices, biases):
    return PlainStack(*matrices[0].shape, torch.stack(matrices))


class RowByRowExperts:
    """It permutes nothing."""

    def mix(self, x, logits, gate, weights, batch, out):
        (gate_up,) = weights.gate_up.weights
        (down,) = weights.down.weights
        chosen, shares = experts.route(logits, gate.top_k, gate.renormalise)
        for row in range(len(x)):
            gated = rowwise.glu(gate_up.matrices[chosen[row]] @ x[row], weights.gating)
            results = down.matrices[chosen[row]].double() @ gated[:, :, None]
            out[row] = shares[row] @ results[:, :, 0]


def test_a_back_end_may_skip_the_permute(tiny_model):
    kernels = replace(eager_kernels(), experts=RowByRowExperts())
    kernels.linear.pack_stack = pack_plain_stack
    usual = load(tiny_model("qwen3_moe"), host_kernels(threads=1))
    ours = logprobs(load(tiny_model("qwen3_moe"), kernels))
    torch.testing.assert_close(ours, logprobs(usual), rtol=0, atol=1e-4)


class FusedMlpBlocks(ComposedBlocks):
    def gated_mlp(self, x, mlp, batch, out):
        x.x.add_(x.add, alpha=x.add_scale)
        gate_up = linear.matmul(rowwise.rms_norm(x.x, x.norm), self.unpacked(mlp.gate_up))
        out.copy_(linear.matmul(rowwise.glu(gate_up, mlp.gating), self.unpacked(mlp.down)))

    def unpacked(self, packed):
        (weight,) = packed.weights
        matrix = torch.empty(weight.out_features, weight.in_features)
        self.linear.embed(torch.arange(len(matrix), dtype=torch.int32), weight, matrix)
        return matrix


def test_a_back_end_fuses_a_block_by_overriding_one_method(tiny_model):
    kernels = eager_kernels()
    kernels = replace(kernels, blocks=FusedMlpBlocks(kernels.linear, kernels.rowwise, kernels.lora))
    kernels.rowwise.glu = lambda *_: pytest.fail("The activation was launched by itself.")
    usual = load(tiny_model(), host_kernels(threads=1))
    ours = logprobs(load(tiny_model(), kernels))
    torch.testing.assert_close(ours, logprobs(usual), rtol=0, atol=1e-4)
