"""The doctor's checks pass on sound kernels, and each catches its own kernel when that is wrong."""

import inspect
from dataclasses import fields, replace

import pytest
import torch

from dovetail_kernels import checks
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.lora import LoraPair
from dovetail_kernels.quantised import SCHEMES

BY_NAME = {check.name: check for check in checks.CHECKS}
QUANTISED = [f"{name} weights" for name in SCHEMES]
METHODS = {
    f"{part.name}.{name}"
    for part in fields(Kernels)
    for name, _ in inspect.getmembers(part.type, inspect.isfunction)
    if part.name != "precision" and not name.startswith("_")
}

# For each method: its check, and the argument in which one value is made wrong after the call.
# With None, that is the method's result.
OUTPUTS = {
    "runtime.upload": ("copies", None),
    "runtime.upload_into": ("copies", "buffer"),
    "runtime.download": ("copies", None),
    "runtime.start_download": ("copies", None),
    "runtime.copy_to_host": ("copies", "host"),
    "runtime.copy_rows": ("copies", None),
    "comparisons.count_above": ("comparisons", None),
    "comparisons.flag_above": ("comparisons", None),
    "linear.embed": ("embed", "out"),
    "linear.matmul": ("matmul", "out"),
    "attention.rope_and_cache": ("rope_and_cache", "qkv"),
    "attention.attend": ("attention", "out"),
    "experts.mix": ("experts", "out"),
    "recurrent.delta_net": ("delta_net", "out"),
    "recurrent.shift": ("shift", "out"),
    "rowwise.rms_norm": ("rms_norm", "out"),
    "rowwise.layer_norm": ("layer_norm", "x"),
    "rowwise.scale": ("scale", "x"),
    "rowwise.softcap": ("softcap", "x"),
    "rowwise.glu": ("glu", "out"),
    "rowwise.sigmoid_gate": ("sigmoid_gate", "out"),
    "rowwise.gelu": ("gelu", "x"),
    "rowwise.clamp": ("clamp", "out"),
    "rowwise.affine": ("affine", "x"),
    "rowwise.take_rows": ("take_rows", "out"),
    "rowwise.pool": ("pool", "out"),
    "lora.add": ("lora", "totals"),
    "blocks.project": ("project", "out"),
    "blocks.norm_project": ("norm_project", "out"),
    "blocks.gated_mlp": ("gated_mlp", "out"),
    "sampling.head_topk": ("head_topk", None),
    "sampling.bound_logits": ("bound_logits", "low"),
    "sampling.contenders": ("contenders", None),
    "sampling.linear_marked": ("linear_marked", "out"),
    "sampling.summarise": ("summarise", None),
    "sampling.top_k": ("top_k", None),
    "sampling.mask": ("mask", "logits"),
    "sampling.change": ("change", "logits"),
    "sampling.penalise": ("penalise", "logits"),
    "sampling.sample": ("sample", None),
    "sampling.truncate": ("truncate", "logits"),
}

# These store an argument in a layout of their own, so they are given one with a wrong value.
INPUTS = {
    "linear.pack": ("matmul", "matrix"),
    "linear.pack_stack": ("experts", "matrices"),
    "linear.overwrite": ("overwrite", "matrix"),
    "linear.overwrite_stack": ("experts", "matrices"),
    "lora.fill": ("lora", "pairs"),
    "sampling.pack_screen": ("bound_logits", "matrix"),
}

COMPUTE_NOTHING = {
    "runtime.activation_dtype",
    "runtime.pin",
    "runtime.mark",
    "runtime.seconds",
    "linear.part_of",
    "attention.token_bytes",
    "attention.new_cache",
    "attention.view_cache",
    "attention.plan",
    "recurrent.new_states",
    "lora.new_stack",
}


def target_with(method, before=None, after=None):
    """CPU kernels, in which a method's arguments go to `before`, and with its result to `after`."""
    kernels = cpu_kernels(1)
    part_name, name = method.split(".")
    part = getattr(kernels, part_name)
    sound = getattr(part, name)

    def faulty(*given):
        bound = inspect.signature(sound).bind(*given)
        if before:
            before(bound.arguments)
        result = sound(*bound.args)
        if after:
            after(bound.arguments, result)
        return result

    setattr(part, name, faulty)
    return checks.CheckTarget(kernels, torch.bfloat16)


def nudge_output(argument):
    def after(arguments, result):
        output = arguments[argument] if argument else result
        output = output() if callable(output) else output
        while isinstance(output, tuple | list):
            output = output[0]
        output = torch.as_tensor(output)
        first = tuple(output.isfinite().nonzero()[0])
        output[first] += 0.02 if output.is_floating_point() else 1

    return after


def with_one_wrong_value(given):
    if isinstance(given, list):
        return [*given[:-1], with_one_wrong_value(given[-1])]
    if isinstance(given, LoraPair):
        return given._replace(up=with_one_wrong_value(given.up))
    changed = given.clone()
    changed[7, 0] += 0.25
    return changed


def changing(argument, change):
    def before(arguments):
        if argument in arguments:
            arguments[argument] = change(arguments[argument])

    return before


def assert_wrong_value_is_caught(check, target):
    assert checks.run(check, checks.CheckTarget(cpu_kernels(1), torch.bfloat16)).passed
    outcome = checks.run(check, target)
    assert not outcome.passed
    assert outcome.detail.startswith(("error ", "wrong ids")), "the kernel must not raise"


def failures(kernels, dtype, names=BY_NAME):
    target = checks.CheckTarget(kernels, dtype)
    outcomes = {name: checks.run(BY_NAME[name], target) for name in names}
    return {name: outcome for name, outcome in outcomes.items() if not outcome.passed}


def test_sound_kernels_pass(kernels):
    assert failures(kernels, torch.bfloat16) == {}


def test_sound_kernels_pass_under_precise():
    names = ["matmul", "overwrite", "norm_project", "gated_mlp", "Q8_0 weights"]
    assert failures(cpu_kernels(2, "precise"), torch.bfloat16, names) == {}


@pytest.mark.slow
def test_sound_kernels_pass_in_every_type(kernels, backend, dtype):
    assert failures(kernels, dtype) == {}
    if backend == "numba":
        assert failures(cpu_kernels(2, "precise"), dtype) == {}


def test_every_method_of_every_protocol_is_accounted_for():
    assert {*OUTPUTS, *INPUTS, *COMPUTE_NOTHING, "runtime.capture", "runtime.start"} == METHODS


@pytest.mark.parametrize("method", OUTPUTS)
def test_one_wrong_value_from_any_method_is_caught(method):
    name, argument = OUTPUTS[method]
    assert_wrong_value_is_caught(BY_NAME[name], target_with(method, after=nudge_output(argument)))


@pytest.mark.parametrize("method", INPUTS)
def test_one_value_that_is_stored_wrongly_is_caught(method):
    name, argument = INPUTS[method]
    target = target_with(method, before=changing(argument, with_one_wrong_value))
    assert_wrong_value_is_caught(BY_NAME[name], target)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("bidirectional attention", "attention.attend"),
        ("two-way runs", "attention.attend"),
        ("norm_project", "rowwise.rms_norm"),
        *((name, "linear.matmul") for name in QUANTISED),
        ("Q4_K weights", "linear.embed"),
    ],
)
def test_the_other_checks_of_a_method_catch_one_wrong_value_too(name, method):
    _, argument = OUTPUTS[method]
    assert_wrong_value_is_caught(BY_NAME[name], target_with(method, after=nudge_output(argument)))


def swap_halves(x):
    return torch.cat(x.chunk(2, dim=1)[::-1], dim=1)


def without_eps(norm):
    return replace(norm, eps=0.0)


# For each fault: its check, the method at fault, and which of its arguments is changed and how.
FAULTS = {
    "no bias": ("matmul", "linear.pack", "bias", lambda _: None),
    "no new bias": ("overwrite", "linear.overwrite", "bias", lambda _: None),
    "no eps": ("rms_norm", "rowwise.rms_norm", "norm", without_eps),
    "no residual": ("rms_norm", "rowwise.rms_norm", "add", lambda _: None),
    "no residual scale": ("rms_norm", "rowwise.rms_norm", "add_scale", lambda _: 1.0),
    "no factor": ("scale", "rowwise.scale", "factor", lambda _: 1.0),
    "gate and up swapped": ("glu", "rowwise.glu", "gate_up", swap_halves),
    "sines and cosines swapped": (
        "rope_and_cache",
        "attention.rope_and_cache",
        "rotary",
        lambda r: replace(r, table=swap_halves(r.table)),
    ),
    "no eps in head norms": (
        "rope_and_cache",
        "attention.rope_and_cache",
        "rotary",
        lambda r: replace(r, query_norm=without_eps(r.query_norm)),
    ),
    "keys get the query norm": (
        "attention",
        "attention.rope_and_cache",
        "rotary",
        lambda r: replace(r, key_norm=r.query_norm),
    ),
    "window one too long": ("attention", "attention.attend", "window", lambda w: w and w + 1),
    "no horizons": (
        "two-way runs",
        "attention.attend",
        "batch",
        lambda b: replace(b, last_positions=None),
    ),
    "the window counts from the horizon": (
        "two-way runs",
        "attention.attend",
        "batch",
        lambda b: replace(b, positions=b.last_positions),
    ),
    "no rope positions": (
        "rope_and_cache",
        "attention.rope_and_cache",
        "batch",
        lambda b: replace(b, rope_positions=None),
    ),
    "no attention scale": ("attention", "attention.attend", "scale", lambda _: None),
    "no sinks": ("attention", "attention.attend", "sinks", lambda _: None),
    "no residual scale before a product": (
        "norm_project",
        "blocks.norm_project",
        "x",
        lambda x: x._replace(add_scale=1.0),
    ),
    "no residual before an MLP": (
        "gated_mlp",
        "blocks.gated_mlp",
        "x",
        lambda x: x._replace(add=None),
    ),
    "no expert scales": ("experts", "experts.mix", "gate", lambda g: g._replace(scales=None)),
    "always renormalised": (
        "experts",
        "experts.mix",
        "gate",
        lambda g: g._replace(renormalise=True),
    ),
    "no mins": ("Q4_K weights", "linear.pack", "matrix", lambda m: replace(m, mins=m.mins * 0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_or_swapped_term_is_ten_times_over_the_widest_limit(fault):
    name, method, argument, change = FAULTS[fault]
    # Triton keeps its activations in bf16, so it has the widest limits.
    in_bf16 = checks.CheckTarget(triton_kernels(torch.device("cpu")), torch.bfloat16)
    limit = 10 * BY_NAME[name].tolerance(in_bf16)
    lenient = BY_NAME[name]._replace(tolerance=lambda _: limit)
    assert_wrong_value_is_caught(lenient, target_with(method, before=changing(argument, change)))


@pytest.mark.parametrize("name", ["matmul", "Q8_0 weights"])
def test_inputs_that_are_not_rounded_as_the_precision_says_are_caught(name):
    mislabelled = replace(cpu_kernels(1, "precise"), precision="fast")
    assert_wrong_value_is_caught(BY_NAME[name], checks.CheckTarget(mislabelled, torch.bfloat16))


def test_a_nan_is_caught():
    def after(arguments, _):
        arguments["out"][-1, -1] = torch.nan

    assert_wrong_value_is_caught(BY_NAME["matmul"], target_with("linear.matmul", after=after))


def test_a_replay_of_stale_inputs_is_caught():
    kernels = cpu_kernels(threads=1)
    kernels.runtime.capture = lambda operations: operations() or (lambda: None)
    assert_wrong_value_is_caught(BY_NAME["capture"], checks.CheckTarget(kernels, torch.bfloat16))
