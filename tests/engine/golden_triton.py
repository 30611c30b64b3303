"""What `TRITON_ARITHMETIC_VERSION` stands for. `python -m tests.engine.golden_triton` records it.

It holds hashes of the interpreter's answers, and what the compiler settles and the interpreter
cannot show. It only adds. To change an answer, raise the version, and record again.
"""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dovetail_engine.protocol.fingerprint import TRITON_ARITHMETIC_VERSION
from dovetail_kernels.quantised import SCHEMES
from tests import backends, tiny, triton_hazards
from tests.engine import golden
from tests.engine.driving import answers, random_prompt, request

FILE = Path(__file__).with_suffix(".json")
ADVICE = (
    "If this is meant, raise TRITON_ARITHMETIC_VERSION and run python -m tests.engine.golden_triton"
)

CASES = [f"{family} bfloat16 fast" for family in golden.DECODERS | golden.ENCODERS]
CASES += [f"llama {weights} fast" for weights in ("float32", "float16", *SCHEMES)]
CASES += ["llama FP8 precise", "granitemoe Q8_0 fast", "granitemoe FP8 fast", "gpt_oss MXFP4 fast"]
CASES += ["bert float32 fast", "llama bfloat16 fast long"]
CASES += ["llama INT4 fast wide", "llama FP8 fast wide", "llama float32 fast longest"]
CASES += [f"{model} fast fp8-cache" for model in [*golden.FP8_CACHES, "gpt_oss bfloat16"]]
CASES += ["gemma4 bfloat16 fast fp8-cache", "llama bfloat16 fast long fp8-cache"]

_CHANGES = {
    "wide": {"hidden_size": 128, "intermediate_size": 1152},  # A product has three spans of K.
    "long": {},
    "longest": {"max_position_embeddings": 4096, "num_hidden_layers": 1},
}
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
"""The interpreter is slow on a delta net, so a hybrid has only one."""


def exacting_device(monkeypatch):
    """The Triton back end's device. In the interpreter, no rounding hides the order of a sum."""
    device = backends.select("triton", monkeypatch)
    if not backends.ON_GPU:
        triton_hazards.expose_rounded_bits(monkeypatch)
    return device


def engine_for(case, device, **settings):
    """With default settings, but for its sizes and the replay of whole answers."""
    (family, weights, precision, *size), kv_cache_dtype = golden.split_case(case)
    changes = _TWO_LAYERS if family in tiny.HYBRIDS else {}
    sizes = {"max_batch_size": 4, "max_batch_tokens": prompt_length(case) + 70, "kv_cache_gb": 0.01}
    return golden.fixed_engine(
        family,
        weights,
        _CHANGES[size[0]] if size else changes,
        device=device,
        precision=precision,
        kv_cache_dtype=kv_cache_dtype,
        replay_cache_mb=0,
        **sizes | settings,
    )


def prompt_length(case):
    """It passes a page. A long one passes a short span of attention, and the longest a wide one."""
    words, _ = golden.split_case(case)
    return {"long": 140, "longest": 2570}.get(words[-1], 19)


def text(length):
    return replace(request(str(length), random_prompt(length, length), max_tokens=0), pooled=True)


def digest(case):
    with pytest.MonkeyPatch.context() as patch:
        engine = engine_for(case, exacting_device(patch))
        found = _pooled(engine) if case.split()[0] in golden.ENCODERS else _generated(engine, case)
    return hashlib.sha256(found).hexdigest()[:16]


def _pooled(engine):
    found = {result.outputs[0].pooled for result in answers(engine, text(3), text(19)).values()}
    assert len(found) == 2
    return b"".join(sorted(found))


def _generated(engine, case):
    """The last request asks for no logprobs, so it takes the path that writes no logits."""
    ruled = {"top_p": 0.9, "frequency_penalty": 0.5, "logprobs_mode": "processed_logprobs"}
    asked = [
        request("raw", random_prompt(prompt_length(case)), max_tokens=2, temperature=0, logprobs=5),
        request("ruled", random_prompt(2, 1), 1, max_tokens=2, logprobs=5, **ruled),
        request("plain", random_prompt(1, 2), 2, max_tokens=3, temperature=0.8, top_k=40),
    ]
    results = answers(engine, *asked)
    events = [(e.token, e.logprob, e.top_logprobs) for a in asked for e in results[a.id].events]
    assert len(events) == 7 and len({event[1] for event in events}) == 5
    return json.dumps(events).encode()


def _compiled_arithmetic(variants):
    """One line for each way in which some kernel rounds. The variants are compiled for sm_90."""
    return {f"{each['kernel']}: {line}" for each in variants for line in each["arithmetic"]}


def _versions():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def recorded():
    return _versions().get(str(TRITON_ARITHMETIC_VERSION), {"answers": {}, "compiled": []})


def check_compiled(variants):
    found = _compiled_arithmetic(variants)
    known = set(recorded()["compiled"])
    assert known <= found, f"Kernels no longer round so: {sorted(known - found)}. {ADVICE}"
    assert found <= known, f"Record these with python -m {__name__}: {sorted(found - known)}"


def record():
    own = recorded()

    def save():
        FILE.write_text(json.dumps(_versions() | {str(TRITON_ARITHMETIC_VERSION): own}, indent=1))

    for case in [case for case in CASES if case not in own["answers"]]:
        own["answers"][case] = digest(case)
        print(case, own["answers"][case], flush=True)
        save()
    command = [sys.executable, "-m", "tests.kernels.compile_for_chip", "90"]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    own["compiled"] = sorted({*own["compiled"], *_compiled_arithmetic(json.loads(printed))})
    save()


if __name__ == "__main__":
    if backends.ON_GPU:
        sys.exit("The hashes are the interpreter's. Hide the GPU with CUDA_VISIBLE_DEVICES=''.")
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
    record()
