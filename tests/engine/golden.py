"""Hashes of tokens and logprobs. `python -m tests.engine.golden` records the missing ones.

It never changes a hash. To change an answer, raise `ARITHMETIC_VERSION`, and record again.
"""

import copy
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks.shapes import RandomWeights
from dovetail_engine.builder import build_engine
from dovetail_engine.loader.config import model_from_config, pooled_model
from dovetail_engine.protocol.fingerprint import ARITHMETIC_VERSION
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.pooling import Pooling
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.loading import ModelSource
from dovetail_kernels.quantised import SCHEMES
from tests import tiny
from tests.engine.driving import PLAIN, answers, random_prompt, request

FILE = Path(__file__).with_suffix(".json")
DECODERS = tiny.VARIANTS | tiny.MIXTURES | tiny.HYBRIDS | tiny.OTHERS
DECODERS |= {"granite": ("granite", tiny.GRANITE)}
ENCODERS = {
    "bert": Pooling(task="embed", mode="mean"),
    "xlm-roberta": Pooling(task="score", mode="cls"),
}
_PAIRS = [(family, "bfloat16") for family in DECODERS | ENCODERS]
_PAIRS += [("llama", weights) for weights in ("float32", "float16", *SCHEMES)]
_PAIRS += [("granitemoe", "Q8_0"), ("gpt_oss", "MXFP4"), ("bert", "float32")]
CASES = [f"{family} {weights} {p}" for family, weights in _PAIRS for p in ("fast", "precise")]
CASES += [f"gpt_oss bfloat16 {p} long" for p in ("fast", "precise")]
"""A long case has a prompt that passes two of attention's segments."""
FP8_CACHES = ["llama bfloat16", "llama float16", "gemma4-unified bfloat16", "qwen3_5 bfloat16"]
CASES += [f"{model} fast fp8-cache" for model in FP8_CACHES]
CASES += ["gpt_oss bfloat16 precise long fp8-cache"]


def split_case(case):
    """A case's other words, and the type of its KV cache."""
    plain = case.removesuffix(" fp8-cache")
    return plain.split(), "auto" if plain == case else "fp8"


def _uniform(*shape, device=None):
    """torch's normal numbers depend on the processor, and its integers do not."""
    return torch.randint(-256, 256, shape) / 128


class _FixedWeights(RandomWeights):
    def take(self, name, *shape):
        is_gain = ("norm" in name.lower() and name.endswith("weight")) or "scal" in name
        return _uniform(*shape) / 16 + is_gain

    def take_matrix(self, name, rows, columns, selected=None):
        with mock.patch("torch.randn", _uniform):
            return super().take_matrix(name, rows, columns, selected)


def _model(family, weights, changes):
    shape = tiny.SHAPE | {"dtype": "bfloat16" if weights in SCHEMES else weights}
    if family in ENCODERS:
        config = shape | changes | {"model_type": family, "num_labels": 1}
        return pooled_model(config, ENCODERS[family])
    kind, options = DECODERS[family]
    wide = {"hidden_size": 256, "intermediate_size": 256} if weights in SCHEMES else {}
    config = shape | options | wide | changes | {"model_type": kind}
    return model_from_config(copy.deepcopy(config))


def fixed_engine(family, weights, changes, **settings):
    """A tiny model with the same weights on any machine. `changes` go into its config."""
    model = _model(family, weights, changes)
    fixed = _FixedWeights(torch.device("cpu"), model, weights if weights in SCHEMES else None)
    source = ModelSource(model, fixed, Vocabulary(300, frozenset(), lambda token: b"x"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build_engine(source, EngineOptions(**settings))


def digest(case):
    (family, weights, precision, *long), kv_cache_dtype = split_case(case)
    changes = {"max_position_embeddings": 2048} if long else {}
    settings = {"precision": precision, "max_model_len": 2048 if long else 256}
    settings["kv_cache_dtype"] = kv_cache_dtype
    engine = fixed_engine(family, weights, changes, **PLAIN, **settings, prefix_cache=False)
    stride = 550 if long else 60
    if family in ENCODERS:
        asked = [
            replace(request(str(n), random_prompt(n), max_tokens=0), pooled=True) for n in (3, 150)
        ]
        found = [result.outputs[0].pooled for result in answers(engine, *asked).values()]
        assert len(set(found)) == 2
        return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]
    sampled = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}
    kinds = [{"temperature": 0}, sampled, sampled | {"logprobs_mode": "processed_logprobs"}]
    asked = [
        request(str(n), random_prompt(5 + stride * n), n, max_tokens=12, logprobs=2, **own)
        for n, own in enumerate(kinds)
    ]
    results = answers(engine, *asked)
    events = [(e.token, e.logprob, e.top_logprobs) for a in asked for e in results[a.id].events]
    assert len(events) == 36 and len({event[1] for event in events}) > 12
    return hashlib.sha256(json.dumps(events).encode()).hexdigest()[:16]


def recorded():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


if __name__ == "__main__":
    versions = recorded()
    own = versions.setdefault(str(ARITHMETIC_VERSION), {})
    own |= {case: digest(case) for case in CASES if case not in own}
    FILE.write_text(json.dumps(versions, indent=1) + "\n")
