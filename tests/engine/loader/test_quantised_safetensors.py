"""Quantised safetensors stay quantised, and hold the values that their own libraries decode."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.fingerprint_parts import checkpoint_parts
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.reference.linear import round_to_bf16, round_to_int8
from tests import backends, tiny
from tests.engine.driving import engine_for
from tests.engine.models.oracle import (
    SMALL,
    assert_gives_rounded_logits,
    assert_gives_transformers_logits,
)

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
SHAPE |= {"head_dim": 64, "initializer_range": 0.05}
DOWN = "model.layers.0.mlp.down_proj.weight"


def fp8_blocks(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    scales = (torch.rand(len(weight) // 128, weight.shape[1] // 128) + 1) / 3000
    codes = (weight * 2000).clamp(-448, 448).to(torch.float8_e4m3fn)
    codes[0, :3] = torch.tensor([2**-9, -(2**-7), 448])  # Two are below the smallest normal number.
    values = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return {"weight": codes, "weight_scale_inv": scales}, values


def compressed(layout, **arguments):
    def quantise(weight):
        library = pytest.importorskip("compressed_tensors")
        settings = library.quantization.QuantizationArgs(**arguments)
        scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=settings)
        groups = weight.shape[1] // arguments.get("group_size", weight.shape[1])
        shape = (1,) if arguments["strategy"] == "tensor" else (len(weight), groups)
        largest = 400 if settings.type == "float" else 2 ** (settings.num_bits - 1)
        scales = ((torch.rand(shape) + 1) * 0.1 / largest).bfloat16().float()
        state = {"weight": weight, "weight_scale": scales}
        if not settings.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
        compressor = library.compressors.BaseCompressor.get_value_from_registry(layout)
        stored = compressor.compress(state, scheme)
        values = compressor.decompress(dict(stored), scheme)["weight"]
        return stored | {"weight_scale": scales.bfloat16(), "input_scale": torch.ones(1)}, values

    return {"quant_method": "compressed-tensors", "format": layout}, quantise


def words(fields, bits=4, order=range(8)):
    """Pack along the last dimension. Place `i` of a word holds its field `order[i]`."""
    grouped = fields.long().unflatten(-1, (-1, 32 // bits))
    return sum(grouped[..., field] << place * bits for place, field in enumerate(order)).int()


def integers(weight, bits, group, symmetric=False):
    """Random codes, zero points and scales, with the inputs along the first dimension."""
    shape = (weight.shape[1] // group, len(weight))
    levels = 2**bits
    zeros = torch.randint(levels // 2 - 2, levels // 2 + 2, shape)
    scales = ((torch.rand(shape) + 1) * 0.1 / levels).half()
    return (
        torch.randint(levels, weight.T.shape),
        zeros.fill_(levels // 2) if symmetric else zeros,
        scales,
    )


def awq(weight):
    (codes, zeros, scales) = integers(weight, 4, 128)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    stored = {"qweight": words(codes, order=order), "qzeros": words(zeros, order=order)}
    groups = torch.arange(len(codes)) // 128
    return stored | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(bits=4, group=128, symmetric=False, stored_zero=None, **settings):
    def quantise(weight):
        codes, zeros, scales = integers(weight, bits, group, symmetric)
        groups = torch.arange(len(codes)) // group
        places = range(32 // bits)
        groups = groups[torch.randperm(len(codes))] if settings.get("desc_act") else groups
        less = 0 if settings.get("checkpoint_format") == "gptq_v2" else 1
        stored_zeros = zeros - less if stored_zero is None else torch.full_like(zeros, stored_zero)
        stored = {
            "qweight": words(codes.T, bits, places).T,
            "qzeros": words(stored_zeros, bits, places),
            "scales": scales,
            "g_idx": groups.int(),
            "bias": torch.zeros(len(weight)).half(),
        }
        return stored, ((codes - zeros[groups]) * scales[groups].float()).T

    return {"quant_method": "gptq", "bits": bits, "group_size": group} | settings, quantise


FLOAT8 = {"type": "float", "num_bits": 8}
INT4 = {"num_bits": 4, "strategy": "group"}
FORMATS = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_blocks),
    "compressed-fp8-tensor": compressed("float-quantized", **FLOAT8, strategy="tensor"),
    "compressed-fp8-channel": compressed("float-quantized", **FLOAT8, strategy="channel"),
    "compressed-int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "compressed-int4": compressed("pack-quantized", **INT4, group_size=128),
    "compressed-int4-zeros": compressed("pack-quantized", **INT4, group_size=32, symmetric=False),
    "awq": ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, awq),
    "gptq": gptq(symmetric=True),
    "gptq-v2": gptq(group=32, checkpoint_format="gptq_v2"),
    "gptq-8-bits": gptq(bits=8, group=64),
    "gptq-act-order": gptq(desc_act=True),
}


def save_pair(source, target, name, skipped="k_proj"):
    """A quantised checkpoint in which one projection stays in floats, and its decoded twin."""
    torch.manual_seed(0)
    config, quantise = FORMATS[name] if isinstance(name, str) else name
    floats = load_file(source / "model.safetensors")
    packed = dict(floats)
    for key in [key for key in floats if key.endswith("_proj.weight") and skipped not in key]:
        stored, floats[key] = quantise(packed.pop(key).float())
        packed |= {key.removesuffix("weight") + part: value for part, value in stored.items()}
    for folder, tensors in [(target / "packed", packed), (target / "floats", floats)]:
        shutil.copytree(source, folder)
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (target / "packed/config.json").write_text(json.dumps(settings))
    return target / "packed", target / "floats"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("dense"), "qwen3", SHAPE, torch.bfloat16)


def rounding_of(packed):
    """What rounds the inputs of each quantised matrix. Those of FP8 stay as they are."""

    def in_order(order):
        return lambda x: round_to_int8(x[..., order])[..., order.argsort()]

    tensors = load_file(packed / "model.safetensors")
    rounding = {}
    for key, tensor in sorted(tensors.items()):
        module = key.rpartition(".")[0]
        if key.endswith("g_idx"):  # The runs are those of the columns after they are sorted.
            rounding[module] = in_order(tensor.argsort(stable=True))
        elif tensor.dtype == torch.float8_e4m3fn:
            rounding[module] = lambda x: x
        elif not tensor.is_floating_point():
            rounding.setdefault(module, round_to_int8)
    return rounding


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values_and_its_size_and_gives_their_logits(dense, tmp_path, name):
    packed, floats = save_pair(dense, tmp_path, name)
    read = Checkpoint(str(packed)).open_weights().take(DOWN, 256, 384)
    assert torch.equal(read, load_file(floats / "model.safetensors")[DOWN])
    (weight,) = engine_for(packed).executor.worker.model.layers[0].mlp.down.weights
    stored = load_file(packed / "model.safetensors")
    assert weight.data.nbytes <= 1.35 * sum(v.nbytes for k, v in stored.items() if "down_" in k)
    assert_gives_rounded_logits(packed, floats, rounding=rounding_of(packed))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "gptq-act-order" else pytest.mark.slow)
        for name in FORMATS
    ],
)
def test_under_precise_it_gives_the_logits_of_unrounded_activations(dense, tmp_path, name):
    packed, floats = save_pair(dense, tmp_path, name)
    engine = engine_for(packed, dtype="float32", precision="precise")
    assert_gives_transformers_logits(engine, floats, 1e-3)


ONE_ASYMMETRIC = {"+:.*up_proj": {"sym": False}}


@pytest.mark.parametrize(
    ("layout", "overridden"),
    [
        (gptq(symmetric=True, sym=True), False),
        (gptq(symmetric=True, sym=True, stored_zero=8), True),
        (gptq(symmetric=True, sym=True, stored_zero=7, checkpoint_format="gptq_v2"), True),
        (gptq(symmetric=True, sym=True, checkpoint_format="gptq_v2"), False),
        (gptq(bits=8, symmetric=True, sym=True), False),
        (gptq(bits=8, symmetric=True, sym=True, stored_zero=128), True),
        (gptq(bits=8, symmetric=True, sym=True, stored_zero=0, checkpoint_format="gptq_v2"), True),
        (gptq(sym=False), False),
        (gptq(), False),
        (gptq(symmetric=True), False),
        (gptq(symmetric=True, stored_zero=8), True),
        (gptq(sym=True, dynamic=ONE_ASYMMETRIC), False),
        (gptq(symmetric=True, sym=True, stored_zero=8, dynamic=ONE_ASYMMETRIC), True),
    ],
)
def test_a_symmetric_gptq_zero_is_the_middle_whatever_is_stored(
    dense, tmp_path, layout, overridden
):
    packed, floats = save_pair(dense, tmp_path, layout)
    checkpoint = Checkpoint(str(packed))
    read = checkpoint.open_weights().take(DOWN, 256, 384)
    assert torch.equal(read, load_file(floats / "model.safetensors")[DOWN])
    assert checkpoint_parts(checkpoint, 512) == ({"zero_points": "middle"} if overridden else {})


def test_scales_of_activations_and_of_a_16_bit_kv_cache_are_left_unread(dense, tmp_path):
    packed, floats = save_pair(dense, tmp_path, "fp8")
    names = ["q_scale", "k_zero_point", "attn.v_scale", "kv_scale", "prob_output_scale"]
    names += ["k_proj.output_scale", "o_proj.input_scale_ub", "q_proj.input_global_scale"]
    scales = {f"model.layers.0.self_attn.{name}": torch.full([1], 3.0) for name in names}
    save_file(load_file(packed / "model.safetensors") | scales, packed / "model.safetensors")
    assert_gives_rounded_logits(packed, floats, rounding=rounding_of(packed))


@pytest.mark.parametrize("name", ["fp8", "gptq-act-order"])
def test_so_does_it_on_the_triton_back_end(dense, tmp_path, monkeypatch, name):
    packed, floats = save_pair(dense, tmp_path, name)
    device = backends.select("triton", monkeypatch)
    engine = engine_for(packed, device=device, dtype="float32", **SMALL)
    assert_gives_transformers_logits(engine, floats, 1e-3)


@pytest.mark.parametrize("name", ["fp8", "gptq"])
def test_a_hybrid_with_quantised_experts_gives_their_logits(tmp_path, name):
    kind, options = tiny.HYBRIDS["qwen3_5_moe"]
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    sizes |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    source = tiny.save_random(tmp_path / "source", kind, options | SHAPE | sizes, torch.bfloat16)
    packed, floats = save_pair(source, tmp_path, name, skipped="linear_attn")
    assert engine_for(packed).executor.worker.model.layers[0].mlp.routed._down[0].scheme
    rounding = {"linear_attn|_gate.weight|mlp.gate.weight|lm_head": round_to_bf16}
    rounding[""] = round_to_int8 if name == "gptq" else lambda x: x
    assert_gives_rounded_logits(packed, floats, rounding=rounding)


def test_a_width_that_the_kernels_groups_do_not_divide_is_held_as_floats(tiny_model, tmp_path):
    packed, floats = save_pair(tiny_model("llama"), tmp_path, "compressed-fp8-channel")
    assert_gives_transformers_logits(engine_for(packed), floats)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, r"lacks the tensor .*down_proj\.qzeros"),
        ("fp8", "weight_scale_inv", None, "has no scales for it"),
        ("fp8", "weight_scale_inv", lambda s: s[:, :2].clone(), r"\(2, 2\) scales for blocks"),
        ("gptq", "qweight", lambda words: words[:-1], "47 words do not hold 384 codes"),
        ("gptq", "g_idx", lambda groups: groups * 0, "groups of inputs differ in size"),
        ("gptq", "bias", lambda bias: bias + 1, r"no place for, such as .*down_proj\.bias"),
    ],
)
def test_a_damaged_module_is_refused_by_name(dense, tmp_path, name, part, change, message):
    packed, _ = save_pair(dense, tmp_path, name)
    tensors = load_file(packed / "model.safetensors")
    key = DOWN.removesuffix("weight") + part
    sound = tensors.pop(key)
    save_file(tensors | ({key: change(sound)} if change else {}), packed / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        engine_for(packed)
