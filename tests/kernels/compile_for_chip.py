"""Compile every Triton kernel for a chip that is not here: `python -m` this with 80, 90 or 100.

The back end is called just as the engine calls it, on tensors without memory, and each launch is
turned into a compilation. So constants, types and alignments are those of production. Prints what
each variant uses of the chip, as JSON. A second argument is one of the `COVERAGES`.
"""

import importlib
import inspect
import itertools
import json
import pkgutil
import sys
from dataclasses import replace
from unittest import mock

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
from dovetail_kernels.gpu.chip import current_chip
from dovetail_kernels.gpu.collectives import add_clock
from dovetail_kernels.gpu.tuning.tiles import tile_for
from dovetail_kernels.interface.attention import Heads, Rotary, plan_batch
from dovetail_kernels.interface.lora import LoraShape
from dovetail_kernels.interface.recurrent import COLUMNS, INPUTS_KEPT, StateBatch
from dovetail_kernels.interface.rowwise import Norm
from dovetail_kernels.interface.sampling import Changes, DrawSettings, Masks, PenaltyCounts, Screen
from dovetail_kernels.interface.step import Draws, OutputHead
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised
from tests.kernels.resources import resources_of

META = torch.device("meta")
PAGES = 64
POSITIONS = 64

COVERAGES = {
    "tiles": "a variant of each kernel for each BLOCK_M, with floats and with quantised values",
    "usual": "every variant of a few common models",
    "everything": "also every scheme, and the other families, types and heads",
}


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def two_layers(name, **changes):
    # The head is tied, because tensors without memory cannot be compared.
    small = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    return model_from_config(SHAPES[name] | small | changes)


def load(model, kernels, source=None):
    source = source or RandomWeights(META, model)
    model.load(model.stage(0, 1), WeightLoader(source, kernels, model.config.dtype, POSITIONS))


def new_context(kernels, dtype, rows):
    return ForwardContext(Workspace(kernels, dtype, rows), empty(rows), empty(rows))


def new_cache(kernels, heads, dtype, rows, causal=True):
    """A layer's pages, and a batch of one sequence."""
    cache = kernels.attention.new_cache(PAGES, heads, dtype)
    batch = plan_batch(kernels.attention, cache, empty(PAGES), [(0, range(rows))], causal=causal)
    return cache, batch


def call_decoder(model, head_variants):
    """`head_variants` has a row count and a top-k for each call of the fused head."""
    kernels = triton_kernels(META)
    config = model.config
    rows = 48
    load(model, kernels)
    cache, batch = new_cache(kernels, config.heads, config.dtype, rows)
    caches = [LayerCache(cache, batch)] * len(model.layers)
    model.forward(new_context(kernels, config.dtype, rows), caches)
    hidden = empty(rows, config.hidden_size, dtype=config.dtype)
    kernels.rowwise.scale(hidden, 12.0)
    call_tail(kernels, hidden, model.head, config.vocab_size)
    for count, k in head_variants:
        masks = Masks(empty(2, config.vocab_size // 32), empty(count))
        kernels.sampling.head_topk(hidden[:count], model.head, config.vocab_size, k, masks)


def call_tail(kernels, hidden, head, vocab_size):
    sampling = kernels.sampling
    rows, hidden_size = hidden.shape
    logits = empty(rows, vocab_size, dtype=torch.float32)
    floats = empty(rows, dtype=torch.float32)
    doubles = empty(rows, dtype=torch.float64)
    longs = empty(rows, dtype=torch.int64)
    settings = DrawSettings(
        temperature=doubles, top_p=doubles, min_p=doubles, top_k=longs, seed=longs, counter=longs
    )
    kernels.rowwise.softcap(logits, 30.0)
    sampling.mask(logits, Masks(empty(2, vocab_size // 32), empty(rows)))
    sampling.change(logits, Changes(empty(rows), empty(rows), floats, floats))
    sampling.penalise(logits, PenaltyCounts(logits, longs, floats, doubles, doubles))
    sampling.summarise(logits)
    sampling.top_k(logits, 20)
    for probs in (False, True):
        sampling.sample(logits, settings, probs)
    sampling.truncate(logits, settings, longs)
    int8_copy = random_quantised(SCHEMES["Q8_0"], vocab_size, hidden_size, META)
    screen = Screen(kernels.linear.pack(int8_copy), radii=logits[0])
    sampling.bound_logits(hidden, head, screen, logits, logits)
    marks = sampling.contenders(logits, logits, settings)
    sampling.linear_marked(hidden, head, marks, logits)


def call_step(rows, scheme=None, cap=None):
    """Both ends of a step of Qwen3-8B, with only the tile for so many rows."""
    kernels = triton_kernels(META)
    N = 151_936
    K = 4096
    hidden = empty(rows, K, dtype=torch.bfloat16)
    matrix = random_quantised(SCHEMES[scheme], N, K, META) if scheme else hidden.new_empty(N, K)
    head = OutputHead(
        weight=kernels.linear.pack(matrix),
        size=151_669,
        cap=cap,
        allowed=empty(4740) if cap else None,
        logits=empty(rows, N, dtype=torch.float32),
    )
    doubles = empty(rows, dtype=torch.float64)
    longs = empty(rows, dtype=torch.int64)
    integers = empty(rows)
    draws = Draws(integers, integers, DrawSettings(doubles, doubles, doubles, longs, longs, longs))
    kernels.step.begin(integers, integers, integers, empty(2, rows))
    kernels.tuning.tuner.tile = lambda problem, rows: tile_for(problem.default_tiles, rows)
    kernels.step.draw(hidden, integers, head, draws, integers, longs)


def call_quantised(config, scheme, head_variants, biases=(False,)):
    kernels = triton_kernels(META)
    matrix = random_quantised(SCHEMES[scheme], config.vocab_size, config.hidden_size, META)
    x = empty(300, config.hidden_size, dtype=config.dtype)
    out = empty(300, config.vocab_size, dtype=config.dtype)
    for biased in biases:
        weight = kernels.linear.pack(matrix, out[0] if biased else None)
        kernels.linear.matmul(x[:8], weight, out[:8])
    kernels.linear.embed(empty(300), weight, x)
    for count, k in head_variants:
        kernels.sampling.head_topk(x[:count], weight, config.vocab_size, k, None)


def call_matmul(config, scheme, precision="fast"):
    """The projection back to the residual stream, which is narrow enough for K to be split."""
    kernels = triton_kernels(META, precision=precision)
    N = config.hidden_size
    K = 12_288
    x = empty(8, K, dtype=config.dtype)
    out = empty(8, N, dtype=config.dtype)
    matrix = random_quantised(SCHEMES[scheme], N, K, META) if scheme else x.new_empty(N, K)
    # The first call compiles every tile.
    kernels.linear.matmul(x, kernels.linear.pack(matrix), out)


def call_experts(scheme):
    kernels = triton_kernels(META)
    model = two_layers("Qwen3-30B-A3B")
    block = model.layers[0].mlp
    dtype = model.config.dtype
    block.load(WeightLoader(RandomWeights(META, model, scheme), kernels, dtype, POSITIONS))
    context = new_context(kernels, dtype, rows=8)
    x = empty(8, model.config.hidden_size, dtype=dtype)
    block.mix(context, x, block.route(context, x))
    if scheme is None:
        for lora in block.loras():
            lora.allocate(kernels, LoraLimits(slots=8, rank=64, expert_rank=16), dtype)
        context.adapters = empty(8)
        block.mix(context, x, block.route(context, x))


def call_hybrid():
    """A delta net with three value heads to a key head, gated attention and a shared expert."""
    kernels = triton_kernels(META)
    model = two_layers(
        "Qwen3.5-0.8B",
        model_type="qwen3_5_moe_text",
        num_experts=16,
        layer_types=["linear_attention", "full_attention"],
        linear_num_value_heads=48,
    )
    config = model.config
    rows = 8
    load(model, kernels)
    states = kernels.recurrent.new_states(4, model.cache_specs[0].shape)
    history = empty(4, INPUTS_KEPT, config.hidden_size, dtype=torch.float32)
    state_batch = StateBatch(empty(4, COLUMNS), empty(rows))
    cache, batch = new_cache(kernels, config.heads, config.dtype, rows)
    caches = [
        LayerState(states, state_batch),
        LayerCache(cache, batch),
        # The multi-token head has these two.
        LayerCache(cache, batch),
        LayerState(history, state_batch),
    ]
    model.forward(new_context(kernels, config.dtype, rows), caches)


def call_lora(max_rank):
    kernels = triton_kernels(META)
    shape = LoraShape(slots=8, max_rank=max_rank, in_features=4096, widths=(4096, 1024, 1024))
    x = empty(48, 4096, dtype=torch.bfloat16)
    out = empty(48, 6144, dtype=torch.bfloat16)
    kernels.lora.add(x, kernels.lora.new_stack(shape, x.dtype), empty(48), out)


def call_encoder(dtype):
    kernels = triton_kernels(META)
    heads = Heads(12, 12, 64)
    rows = 48
    x = empty(rows, 768, dtype=dtype)
    qkv = empty(rows, heads.fused_width, dtype=dtype)
    vector = empty(768, dtype=torch.float32)
    cache, batch = new_cache(kernels, heads, dtype, rows, causal=False)
    kernels.attention.attend(qkv, batch, cache, None, x)
    kernels.rowwise.layer_norm(x, Norm(vector, 1e-12), vector, x)
    kernels.rowwise.gelu(x)
    kernels.rowwise.pool(x, empty(rows, 2), x.float())


def call_tower(heads, inner, dtype=torch.bfloat16, norms=False):
    """A block of a vision tower's rows, which are slices of an image's."""
    kernels = triton_kernels(META, kv_cache_dtype="fp8")
    rowwise = kernels.rowwise
    rows = 48
    width = heads.query * heads.dim
    x = empty(rows, width, dtype=dtype)
    qkv = empty(rows, heads.fused_width, dtype=dtype)
    vector = empty(width, dtype=torch.float32)
    table = empty(POSITIONS, heads.dim, dtype=torch.float32)
    ids = empty(3, rows + 1)[:, 1:]
    rowwise.take_rows(x, ids[0], x)
    rowwise.take_rows(table, ids, table[:rows], empty(heads.dim))
    for add in (None, x):
        rowwise.layer_norm(x, Norm(vector, 1e-6), vector, add, x)
    rowwise.clamp(qkv[:, width : 2 * width], -3.0, torch.inf, x)
    rowwise.gelu(empty(rows, inner, dtype=dtype), tanh=True)
    rowwise.affine(x, vector, vector)
    attention = kernels.attention
    cache = attention.new_cache(PAGES, heads, dtype, quantised=False)
    batch = plan_batch(attention, cache, empty(PAGES), [(0, range(rows))], horizon=1000)
    head_norms = [Norm(table[0], 1e-6)] * 3 if norms else []
    rotary = Rotary(table, *head_norms)
    attention.rope_and_cache(qkv, rotary, replace(batch, rope_positions=ids[0]), cache)
    attention.attend(qkv, batch, cache, None, x)


def call_other_towers():
    """Those of Gemma and of the larger Qwens, and the widest norms of patches and mergers."""
    call_tower(Heads(16, 16, 72), 4304)
    call_tower(Heads(16, 16, 72), 4304, torch.float16, norms=True)
    call_tower(Heads(12, 12, 64), 3072, torch.float32, norms=True)
    kernels = triton_kernels(META)
    for width, dtype in itertools.product((3840, 4608, 6912), (torch.bfloat16, torch.float32)):
        x = empty(48, width, dtype=dtype)
        vector = empty(width, dtype=torch.float32)
        for add, out in itertools.product((None, x), repeat=2):
            kernels.rowwise.layer_norm(x, Norm(vector, 1e-6), vector, add, out)


def call_fp8_cache(heads, dtype=torch.bfloat16):
    """With a checkpoint's scales, and without."""
    kernels = triton_kernels(META, kv_cache_dtype="fp8")
    rows = 48
    qkv = empty(rows, heads.fused_width, dtype=dtype)
    cache, batch = new_cache(kernels, heads, dtype, rows)
    table = empty(POSITIONS, heads.dim, dtype=torch.float32)
    norm = Norm(table[0], 1e-6)
    for scales in (None, empty(heads.kv, dtype=torch.float32)):
        rotary = Rotary(table, norm, norm, key_scales=scales, value_scales=scales)
        kernels.attention.rope_and_cache(qkv, rotary, batch, cache)
    out = empty(rows, heads.query * heads.dim, dtype=dtype)
    kernels.attention.attend(qkv, batch, cache, None, out)


def call_family(name, scheme):
    """A sliding layer and a full one, with their experts."""
    kernels = triton_kernels(META)
    model = two_layers(name)
    dtype = model.config.dtype
    rows = 8
    source = RandomWeights(META, model, scheme)
    # A tensor without memory has no value, so Gemma's scalars are made on the host.
    take = source.take
    source.take = lambda name, *shape: torch.ones(1) if shape == (1,) else take(name, *shape)
    load(model, kernels, source)
    caches = []
    for spec in model.cache_specs:
        cache, batch = new_cache(kernels, spec.heads, dtype, rows)
        caches.append(LayerCache(cache, batch))
    model.forward(new_context(kernels, dtype, rows), caches)


def call_usual():
    large = two_layers("Qwen3-8B")
    call_decoder(large, [(32, 64)])
    call_decoder(two_layers("Qwen3-0.6B", dtype="float16"), [(1, 1)])
    call_quantised(large.config, "Q5_K", [(1, 1)])  # It has high bits, sub-scales and mins.
    call_matmul(large.config, "FP8")
    call_experts(None)
    call_hybrid()
    call_step(256)
    call_lora(64)
    add_clock(empty(1, dtype=torch.int64), sign=-1)
    call_encoder(torch.bfloat16)
    call_tower(Heads(12, 12, 64), 3072)
    call_fp8_cache(large.config.heads)


def call_the_rest():
    large = two_layers("Qwen3-8B").config
    small = two_layers("Qwen3-0.6B").config
    call_decoder(two_layers("Qwen3-8B"), itertools.product((1, 32), (1, 32, 64)))
    call_lora(MAX_LORA_RANK)
    for rows, scheme in itertools.product((1, 32, 64, 256), (None, "Q6_K", "Q8_0", "FP8")):
        call_step(rows, scheme, cap=30.0)
    call_encoder(torch.float32)
    call_other_towers()
    call_family("gpt-oss-20b", "MXFP4")
    call_family("Gemma4-26B-A4B", "FP8")
    call_matmul(large, "FP8", precision="precise")
    for scheme in SCHEMES:
        call_matmul(large, scheme)
        call_quantised(large, scheme, [(1, 1), (32, 64)], biases=(False, True))
        call_experts(scheme)
    call_quantised(replace(small, dtype=torch.float16, hidden_size=576), "Q5_0", [(32, 64)])
    call_quantised(replace(small, dtype=torch.float32), "Q6_K", [(32, 64)])
    call_decoder(two_layers("Qwen3-0.6B", dtype="float32"), [(32, 64)])
    for heads in (Heads(9, 3, 64), Heads(28, 4, 128), Heads(8, 8, 256), Heads(32, 8, 80)):
        call_decoder(llama.build(replace(large, heads=heads), Biases(), [None] * 2), [])
        call_fp8_cache(heads)
    for dtype in (torch.float16, torch.float32):
        call_fp8_cache(small.heads, dtype)


def launched_kernels():
    """Every kernel that the back end launches. Each launch is written `name[grid](...)`."""
    kernels = []
    for module in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        loaded = importlib.import_module(module.name)
        source = inspect.getsource(loaded)
        for name, value in vars(loaded).items():
            if isinstance(value, triton.JITFunction) and f" {name}[" in source:
                kernels.append(value)
    return kernels


def compile_kernels(capability, coverage="usual"):
    """What each variant uses of the chip. Triton's interpreter must be off."""
    if coverage not in COVERAGES:
        raise ValueError(f"The coverage must be one of {', '.join(COVERAGES)}.")
    triton.runtime.driver.set_active(AbsentChip(capability))
    kernels = launched_kernels()
    for kernel in kernels:
        kernel.device_caches.clear()  # They are for the chip of an earlier call.
    run = triton.JITFunction.run
    variants = {}
    tiles = set()

    def compile_only(kernel, *arguments, **options):
        quantised = bool(options.get("LAYOUT") or options.get("SCALE_PITCH"))
        tile = (kernel, options.get("BLOCK_M"), quantised)
        if coverage == "tiles" and tile in tiles:
            return
        tiles.add(tile)
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        variants[compiled.hash] = compiled

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call_usual()
        if coverage == "everything":
            call_the_rest()

    names = {compiled.name for compiled in variants.values()}
    missed = names ^ {kernel.__name__ for kernel in kernels}
    chip = current_chip()
    if not chip.has_tma:
        missed ^= {"_matmul_tma_kernel"}
    if not chip.has_fp8:
        missed ^= {"_quantise_fp8_kernel"}
    assert not missed, f"These were not both found and compiled: {missed}"
    return [resources_of(compiled) for compiled in variants.values()]


if __name__ == "__main__":
    print(json.dumps(compile_kernels(int(sys.argv[1]), *sys.argv[2:])))
