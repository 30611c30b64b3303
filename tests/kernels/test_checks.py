"""The doctor's checks pass on sound kernels, and each catches its own kernel when that is wrong."""

import inspect
from dataclasses import replace

import pytest
import torch

from dovetail_kernels import checks
from dovetail_kernels.cpu.backend import cpu_kernels
from dovetail_kernels.interface import Kernels
from dovetail_kernels.quantised import SCHEMES
from tests import backends

BY_NAME = {check.name: check for check in checks.CHECKS}
COPIES = {"upload", "download", "start_download", "copy_to_host"}
NOT_KERNELS = {"activation_dtype", "pack", "pack_stack", "pack_screen", "new_cache", "new_states"}
NOT_KERNELS |= {"new_lora", "fill_lora", "pin", "mark", "seconds"}
OPERATIONS = {name for name, _ in inspect.getmembers(Kernels, inspect.isfunction) if name[0] != "_"}

# The place of the argument that an operation writes to. The others return their results.
WRITES_TO = {
    "embed": 2,
    "linear": 2,
    "lora": 3,
    "layer_norm": 0,
    "gelu": 0,
    "pool": 2,
    "truncate": 0,
    "rms_norm": 2,
    "scale": 0,
    "softcap": 0,
    "rope_and_cache": 0,
    "attention": 4,
    "glu": 1,
    "sigmoid_gate": 2,
    "delta_net": 5,
    "shift": 3,
    "route": 3,
    "permute": 2,
    "grouped_linear": 3,
    "combine": 2,
    "bound_logits": 3,
    "linear_marked": 3,
    "mask": 0,
    "change": 0,
    "penalise": 0,
    "copy_to_host": 1,
}


def spoiled(name, spoil, precision="precise"):
    """CPU kernels, with `spoil` applied to what one operation gives."""
    kernels = cpu_kernels(1, precision)
    sound = getattr(kernels, name)

    def operation(*arguments):
        given = result = sound(*arguments)
        given = arguments[WRITES_TO[name]] if name in WRITES_TO else given
        given = given() if name == "start_download" else given
        given = given.weights if name == "route" else given
        while isinstance(given, tuple | list):
            given = given[0]
        spoil(torch.as_tensor(given))
        return result

    setattr(kernels, name, operation)
    return checks.CheckTarget(kernels, torch.bfloat16)


def nudge_one_value(tensor):
    first = tuple(tensor.isfinite().nonzero()[0])
    tensor[first] += 0.02 if tensor.is_floating_point() else 1


def failures(kernels, dtype):
    outcomes = {
        name: checks.run(c, checks.CheckTarget(kernels, dtype)) for name, c in BY_NAME.items()
    }
    return {name: outcome for name, outcome in outcomes.items() if not outcome.passed}


def test_sound_kernels_pass(kernels, backend):
    assert failures(kernels, backends.DTYPES[backend][1]) == {}


@pytest.mark.slow
def test_sound_kernels_pass_in_every_type(kernels, dtype):
    assert failures(kernels, dtype) == {}


@pytest.mark.parametrize("name", sorted(OPERATIONS - NOT_KERNELS - {"capture"}))
def test_one_wrong_value_from_any_operation_is_caught(name):
    check = BY_NAME["copies" if name in COPIES else name]
    assert checks.run(check, spoiled(name, lambda _: None)).passed
    assert not checks.run(check, spoiled(name, nudge_one_value)).passed


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["embed", "linear", "head_topk"])
def test_a_wrong_value_from_quantised_weights_is_caught(scheme, name):
    check = BY_NAME[f"{scheme} weights"]
    assert checks.run(check, spoiled(name, lambda _: None)).passed
    assert not checks.run(check, spoiled(name, nudge_one_value)).passed


def swap_halves(x):
    return torch.cat(x.chunk(2, dim=1)[::-1], dim=1)


def without_eps(norm):
    return replace(norm, eps=0.0)


# For each fault: its check, the operation at fault, and which of its arguments is changed and how.
FAULTS = {
    "no bias": (
        "linear",
        "linear",
        1,
        lambda w: replace(w, bias=w.bias * 0 if w.bias is not None else None),
    ),
    "no eps": ("rms_norm", "rms_norm", 1, without_eps),
    "no residual": ("rms_norm", "rms_norm", 3, lambda _: None),
    "no residual scale": ("rms_norm", "rms_norm", 4, lambda _: 1.0),
    "no factor": ("scale", "scale", 1, lambda _: 1.0),
    "gate and up swapped": ("glu", "glu", 0, swap_halves),
    "sines and cosines swapped": (
        "rope_and_cache",
        "rope_and_cache",
        1,
        lambda r: replace(r, table=swap_halves(r.table)),
    ),
    "no eps in head norms": (
        "rope_and_cache",
        "rope_and_cache",
        1,
        lambda r: replace(r, query_norm=without_eps(r.query_norm)),
    ),
    "keys get the query norm": (
        "attention",
        "rope_and_cache",
        1,
        lambda r: replace(r, key_norm=r.query_norm),
    ),
    "window one too long": ("attention", "attention", 3, lambda window: window and window + 1),
    "no attention scale": ("attention", "attention", 5, lambda _: None),
    "no mins": ("Q4_K weights", "pack", 0, lambda m: replace(m, mins=m.mins * 0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_or_swapped_term_is_ten_times_over_the_limit_in_bf16(kernels, fault):
    name, operation, place, change = FAULTS[fault]
    check, sound = BY_NAME[name], getattr(kernels, operation)

    def faulty(*arguments):
        return sound(*arguments[:place], change(arguments[place]), *arguments[place + 1 :])

    setattr(kernels, operation, faulty)
    lenient = check._replace(tolerance=lambda target: 10 * check.tolerance(target))
    outcome = checks.run(lenient, checks.CheckTarget(kernels, torch.bfloat16))
    assert not outcome.passed
    assert outcome.detail.startswith("error "), "the kernel must give a wrong value, not raise"


@pytest.mark.parametrize("check", checks.FAST_CHECKS, ids=lambda check: check.name)
def test_each_check_of_the_fast_tiles_catches_one_wrong_value(check):
    name = "attention" if "attention" in check.name else "linear"
    assert checks.run(check, spoiled(name, lambda _: None, "fast")).passed
    assert not checks.run(check, spoiled(name, lambda out: out[0, 0].add_(0.1), "fast")).passed


def test_a_nan_is_caught():
    trial = spoiled("linear", lambda out: out[-1, -1].fill_(torch.nan))
    assert not checks.run(BY_NAME["linear"], trial).passed


def test_a_replay_of_stale_inputs_is_caught():
    kernels = cpu_kernels(threads=1)
    kernels.runtime.capture = lambda operations: operations() or (lambda: None)
    assert not checks.run(BY_NAME["capture"], checks.CheckTarget(kernels, torch.bfloat16)).passed
