"""Seeded requests, and their tokens and logprob bits in the form that is recorded."""

import hashlib

import numpy as np

from dovetail_engine import LLM, SamplingParams
from tests.released import checkpoints

_VARIANTS = ("llama", "llama-biased", "mistral", "qwen2", "qwen3", "smollm3")
CASES = [
    *(f"{variant} {dtype}" for variant in _VARIANTS for dtype in ("float32", "bfloat16")),
    *("qwen3 float32 q8_0", "wide float32 q8_0", "wide bfloat16 q8_0", "gguf bfloat16"),
    *("SmolLM2-135M bfloat16", "SmolLM2-135M bfloat16 q8_0"),
]
"""Each is a model, a `dtype`, and perhaps a value for `quantize`."""

_SHORT = "The quick brown fox"
_LONG = [2 + int(byte) for byte in checkpoints.integers("prompt", 150, np.uint8)]
"""Over ten of the tiny models' sliding windows, and past their trained length of 64."""

_SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.75, "repetition_penalty": 1.3}
_REQUESTS = {
    "greedy": (_SHORT, {"temperature": 0}),
    "sampled": (_SHORT, _SAMPLED),
    "uncut, n=2": (_SHORT, {"temperature": 1.1, "n": 2}),
    "min_p": (_SHORT, {"temperature": 1.5, "min_p": 0.05}),
    "penalties": (_SHORT * 3, {"temperature": 0.3} | _PENALTIES),
    "bias": (_SHORT, _SAMPLED | {"logit_bias": {70: 5.5, 71: 4, 260: -100}}),
    "regex": (_SHORT, _SAMPLED | {"structured_outputs": {"regex": "[a-z ]{200}"}}),
    "long": (_LONG, _SAMPLED),
    "across position 128": (_LONG[:122], {"temperature": 0}),
}


def _digest(lines):
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def _logprob_lines(positions):
    for position in filter(None, positions):
        yield " ".join(f"{t} {p.rank} {p.logprob.hex()}" for t, p in sorted(position.items()))


def _describe(choice):
    described = {"tokens": " ".join(map(str, choice.token_ids))}
    if choice.logprobs:
        # The last bit of a float64 exponential depends on the C library, so it is rounded away.
        figures = np.float32([*choice.top1_probabilities, *choice.entropies]).tolist()
        described["logprobs"] = _digest(_logprob_lines(choice.logprobs))
        described["top1, entropy"] = _digest(map(float.hex, figures))
    return described


def _generate(llm, first_seed, suffix="", **more):
    prompts, fields = zip(*_REQUESTS.values(), strict=True)
    params = [
        SamplingParams(max_tokens=12, ignore_eos=True, seed=seed, **own | more)
        for seed, own in enumerate(fields, first_seed)
    ]
    for name, result in zip(_REQUESTS, llm.generate(list(prompts), params), strict=True):
        for choice in result.outputs:
            assert choice.finish_reason == "length", (name, choice.stop_reason)
            yield (
                name + suffix + f" [{choice.index}]" * (len(result.outputs) > 1),
                _describe(choice),
            )


def answers(case, folder, smollm2, **settings):
    """`smollm2` is a function that returns the real model, which most cases do not need."""
    name, dtype, *quantize = case.split()
    llm = LLM(
        smollm2() if name == "SmolLM2-135M" else checkpoints.save(folder, name),
        device="cpu",
        dtype=dtype,
        **settings,
        quantize=quantize[0] if quantize else None,
        max_model_len=256,
        max_batch_size=16,
    )
    # A batch in which no row asks for logprobs takes another path through the kernels.
    found = dict(_generate(llm, 1)) | dict(_generate(llm, 101, ", logprobs", logprobs=3))
    (scored,) = llm.generate(_LONG, SamplingParams(max_tokens=1, seed=0, prompt_logprobs=2))
    return found | {
        "prompt logprobs": {
            "last": scored.prompt_logprobs[-1][_LONG[-1]].logprob.hex(),
            "logprobs": _digest(_logprob_lines(scored.prompt_logprobs)),
        }
    }
