"""Compile every Triton kernel for a chip that is not here: `python -m` this with 80, 90 or 100.

The back end is called just as the engine calls it, on tensors without memory, and each launch is
turned into a compilation. So constants, types and alignments are those of production. Prints what
each variant uses of the chip, as JSON.
"""

import importlib
import inspect
import itertools
import json
import pkgutil
import sys
from dataclasses import replace

import torch
import triton

from benchmarks.no_ops import AbsentChip
from benchmarks.shapes import SHAPES, RandomWeights
from dovetail_engine.layers.attention import LayerCache
from dovetail_engine.layers.delta_net import LayerState
from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.layers.module import ForwardContext, Workspace
from dovetail_engine.layers.weights import WeightLoader
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.models import llama
from dovetail_engine.models.common import Biases
from dovetail_engine.protocol.options import MAX_LORA_RANK
from dovetail_kernels import gpu
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.interface.attention import Heads, plan_batch
from dovetail_kernels.interface.lora import LoraShape
from dovetail_kernels.interface.recurrent import COLUMNS, INPUTS_KEPT, StateBatch
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.sampling import Changes, DrawSettings, Masks, PenaltyCounts, Screen
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from tests.kernels.resources import resources_of

META = torch.device("meta")


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def qwen3(name, **changes):
    # The head is tied, because tensors without memory cannot be compared.
    small = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    return model_from_config(SHAPES[name] | small | changes)


def call_everything(model, fused_variants):
    kernels, rows, config = triton_kernels(META), 48, model.config
    size = config.vocab_size
    weights = WeightLoader(RandomWeights(META, model), kernels, config.dtype, 64)
    model.load(model.stage(0, 1), weights)
    buffer = kernels.attention.new_cache(64, config.heads, config.dtype)
    cache = LayerCache(buffer, plan_batch(kernels.attention, buffer, empty(64), [(0, range(rows))]))
    context = ForwardContext(Workspace(kernels, config.dtype, rows), empty(rows), empty(rows))
    model.forward(context, [cache] * len(model.layers))
    kernels.rowwise.scale(empty(rows, config.hidden_size, dtype=config.dtype), 12.0)

    logits = empty(rows, size, dtype=torch.float32)
    masks = Masks(empty(2, size // 32), empty(rows))
    kinds = [torch.float64] * 3 + [torch.int64] * 3
    settings = DrawSettings(*(empty(rows, dtype=kind) for kind in kinds))
    kernels.rowwise.softcap(logits, 30.0)
    kernels.sampling.mask(logits, masks)
    kernels.sampling.change(logits, Changes(empty(9), empty(9), logits[0, :9], logits[0, :9]))
    shifts = empty(len(logits)).double()
    kernels.sampling.penalise(
        logits, PenaltyCounts(logits, shifts.long(), shifts.float(), shifts, shifts)
    )
    kernels.sampling.summarise(logits)
    kernels.sample_candidates(kernels.sampling.top_k(logits, 20), settings)
    for probs in (False, True):
        kernels.sampling.sample(logits, settings, probs)
    kernels.sampling.truncate(logits, settings, settings.seed)
    screen = Screen(
        kernels.linear.pack(random_quantised(SCHEMES["Q8_0"], size, config.hidden_size, META)),
        logits[0],
    )
    hidden = empty(rows, config.hidden_size, dtype=config.dtype)
    kernels.sampling.bound_logits(hidden, model.head, screen, logits, logits)
    kernels.sampling.linear_marked(
        hidden, model.head, kernels.sampling.contenders(logits, logits, settings), logits
    )
    for count, k in fused_variants:
        hidden = empty(count, config.hidden_size, dtype=config.dtype)
        kernels.sampling.head_topk(hidden, model.head, size, k, masks._replace(of_row=empty(count)))


def call_quantised(config, name, fused_variants, biases=(False,)):
    kernels, size, depth = triton_kernels(META), config.vocab_size, config.hidden_size
    matrix = random_quantised(SCHEMES[name], size, depth, META)
    x, out = (empty(300, width, dtype=config.dtype) for width in (depth, size))
    for biased in biases:
        weight = kernels.linear.pack(matrix, out[0] if biased else None)
        kernels.linear.matmul(x[:8], weight, out[:8])
    kernels.linear.embed(empty(300), weight, x)
    for count, k in fused_variants:
        kernels.sampling.head_topk(x[:count], weight, size, k, None)


def call_matmul(config, name, batch_invariant):
    """The projection back to the residual stream, which is narrow enough for K to be split."""
    kernels, shape = triton_kernels(META, batch_invariant), (config.hidden_size, 12_288)
    x, out = (empty(8, width, dtype=config.dtype) for width in reversed(shape))
    matrix = random_quantised(SCHEMES[name], *shape, META) if name else x.new_empty(shape)
    kernels.linear.matmul(
        x, kernels.linear.pack(matrix), out
    )  # The first call compiles every tile.


def call_experts(scheme):
    model, kernels = qwen3("Qwen3-30B-A3B"), triton_kernels(META)
    block, config = model.layers[0].mlp, model.config
    block.load(WeightLoader(RandomWeights(META, model, scheme), kernels, config.dtype, 64))
    context = ForwardContext(Workspace(kernels, config.dtype, 8), empty(8), empty(8))
    block.forward(context, empty(8, config.hidden_size, dtype=config.dtype))
    if scheme is None:
        for lora in block.loras():
            lora.allocate(kernels, LoraLimits(slots=8, rank=64, expert_rank=16), config.dtype)
        context.adapters = empty(8)
        block.forward(context, empty(8, config.hidden_size, dtype=config.dtype))


def call_hybrid():
    """A delta net with three value heads to a key head, gated attention and a shared expert."""
    layers = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 48}
    model = qwen3("Qwen3.5-0.8B", model_type="qwen3_5_moe_text", num_experts=16, **layers)
    kernels, config, rows = triton_kernels(META), model.config, 8
    model.load(
        model.stage(0, 1), WeightLoader(RandomWeights(META, model), kernels, config.dtype, 64)
    )
    states = kernels.recurrent.new_states(4, model.cache_specs[0].shape)
    buffer = kernels.attention.new_cache(64, config.heads, config.dtype)
    caches = [
        LayerState(states, StateBatch(empty(4, COLUMNS), empty(rows))),
        LayerCache(buffer, plan_batch(kernels.attention, buffer, empty(64), [(0, range(rows))])),
    ]
    history = empty(4, INPUTS_KEPT, config.hidden_size, dtype=torch.float32)
    caches += [caches[1], caches[0]._replace(states=history)]
    workspace = Workspace(kernels, config.dtype, rows)
    model.forward(ForwardContext(workspace, empty(rows), empty(rows)), caches)


def call_lora(max_rank):
    kernels, shape = triton_kernels(META), LoraShape(8, max_rank, 4096, (4096, 1024, 1024))
    x, out = (empty(48, width, dtype=torch.bfloat16) for width in (4096, 6144))
    kernels.lora.add(x, kernels.lora.new_stack(shape, x.dtype), empty(48), out)


def call_encoder(dtype):
    kernels, heads, rows = triton_kernels(META), Heads(12, 12, 64), 48
    x, qkv = (empty(rows, width, dtype=dtype) for width in (768, heads.fused_width))
    vector, cache = empty(768, dtype=torch.float32), kernels.attention.new_cache(64, heads, dtype)
    batch = plan_batch(kernels.attention, cache, empty(64), [(0, range(rows))], causal=False)
    kernels.attention.attend(qkv, batch, cache, None, x)
    kernels.rowwise.layer_norm(x, Norm(vector, 1e-12), vector, x)
    kernels.rowwise.gelu(x)
    kernels.rowwise.pool(x, empty(rows, 2), x.float())


def call_family(name, scheme):
    """A sliding layer and a full one, with their experts."""
    kernels, rows, model = triton_kernels(META), 8, qwen3(name)
    source, dtype = RandomWeights(META, model, scheme), model.config.dtype
    # A tensor without memory has no value, so Gemma's scalars are made on the host.
    take = source.take
    source.take = lambda name, *shape: torch.ones(1) if shape == (1,) else take(name, *shape)
    model.load(model.stage(0, 1), WeightLoader(source, kernels, dtype, 64))
    buffers = [kernels.attention.new_cache(64, spec.heads, dtype) for spec in model.cache_specs]
    batches = [
        plan_batch(kernels.attention, each, empty(64), [(0, range(rows))]) for each in buffers
    ]
    context = ForwardContext(Workspace(kernels, dtype, rows), empty(rows), empty(rows))
    model.forward(context, [*map(LayerCache, buffers, batches)])


def main(capability, everything):
    triton.runtime.driver.set_active(AbsentChip(capability))
    variants_used, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        variants_used[compiled.hash] = compiled

    triton.JITFunction.run = compile_only
    large, small = (qwen3(name).config for name in ("Qwen3-8B", "Qwen3-0.6B"))
    variants = itertools.product((1, 32), (1, 32, 64)) if everything else [(32, 64)]
    call_everything(qwen3("Qwen3-8B"), variants)
    call_everything(qwen3("Qwen3-0.6B", dtype="float16"), [(1, 1)])
    call_quantised(large, "Q5_K", [(1, 1)])  # It has high bits, steps and minima.
    call_matmul(large, None, batch_invariant=True)
    call_experts(None)
    call_hybrid()
    call_lora(64)
    call_encoder(torch.bfloat16)
    if everything:
        call_lora(MAX_LORA_RANK)
        call_encoder(torch.float32)
        call_family("gpt-oss-20b", "MXFP4")
        call_family("Gemma4-26B-A4B", "FP8")
        for name in SCHEMES:
            for batch_invariant in (False, True):
                call_matmul(large, name, batch_invariant)
            call_quantised(large, name, [(1, 1), (32, 64)], biases=(False, True))
            call_experts(name)
        call_quantised(replace(small, dtype=torch.float16, hidden_size=576), "Q5_0", [(32, 64)])
        call_quantised(replace(small, dtype=torch.float32), "Q6_K", [(32, 64)])
        call_everything(qwen3("Qwen3-0.6B", dtype="float32"), [(32, 64)])
        for heads in (Heads(9, 3, 64), Heads(28, 4, 128), Heads(8, 8, 256), Heads(32, 8, 80)):
            call_everything(llama.build(replace(large, heads=heads), Biases(), [None] * 2), [])

    launched = {compiled.name for compiled in variants_used.values()}
    # Every kernel that a wrapper launches is written `name[grid](...)`.
    for module in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        loaded = importlib.import_module(module.name)
        if module.ispkg:
            continue
        source = inspect.getsource(loaded)
        for name, value in vars(loaded).items():
            if isinstance(value, triton.JITFunction) and f" {name}[" in source:
                assert name in launched, f"{name} was never launched"
    print(json.dumps([resources_of(compiled) for compiled in variants_used.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--everything" in sys.argv)
