"""A few layers of published models, at default settings, with the graphs and tiles that they use.

They are for a card. The interpreter only rehearses them, at toy sizes.
"""

import gc
from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES, random_source, toy_sized
from dovetail_engine.builder import build_engine
from dovetail_engine.protocol.options import EngineOptions
from tests import backends, tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request

LENGTHS = [5, 40, 300, 2700] if backends.ON_GPU else [18]
NEIGHBOURS = 150 if backends.ON_GPU else 2
TOKENS = 24 if backends.ON_GPU else 2
ROOM = {"kv_cache_gb": 2 if backends.ON_GPU else 0.1, "max_model_len": 4096}


@pytest.fixture
def card(monkeypatch):
    gc.collect()
    torch.cuda.empty_cache()
    return backends.select("triton", monkeypatch)


def few_layers(shape):
    config = SHAPES[shape] if backends.ON_GPU else toy_sized(SHAPES[shape])
    if "qwen3_5" in config["model_type"]:
        config = config | {"layer_types": ["linear_attention", "full_attention"]}
    return config | {"num_hidden_layers": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "scheme", "only"),
    [
        ("Qwen3-8B", None, ""),
        ("Qwen3-8B", "FP8", "layers."),
        ("Qwen3-8B", "INT4", "layers."),
        ("Qwen3-30B-A3B", None, ""),
        ("gpt-oss-20b", "MXFP4", ".experts."),
        ("Qwen3.5-0.8B", None, ""),
    ],
)
def test_answers_are_bit_equal_however_they_are_run(card, shape, scheme, only):
    source = random_source(few_layers(shape), torch.device(card), scheme, only)
    engine = build_engine(source, EngineOptions(device=card, replay_cache_mb=0, **ROOM))
    assert engine.executor.worker.runner.buckets, "The graphs were dropped."
    prompts = {str(length): random_prompt(length, length) for length in LENGTHS}
    sampler = {"max_tokens": TOKENS, "temperature": 0.8, "top_k": 40, "top_p": 0.95}

    def asked(salt, **params):
        return [request(n, p, cache_salt=salt, **sampler | params) for n, p in prompts.items()]

    def events(*requests):
        results = answers(engine, *requests)
        return {name: results[name].events for name in prompts if name in results}

    alone = {each.id: events(each)[each.id] for each in asked("alone", logprobs=5)}
    tokens = {name: [event.token for event in alone[name]] for name in prompts}
    assert {len(each) for each in tokens.values()} == {TOKENS}
    assert events(*asked("alone", logprobs=5)) == alone
    assert metric(engine, "prefix_cache_hits_total") > 0

    # They leave room for only a part of the longest prompt. They end one after another, so the
    # batch passes through many row counts.
    neighbours = [
        request(f"other {n}", random_prompt(1 + n % 48, n), n, max_tokens=1 + n % TOKENS)
        for n in range(NEIGHBOURS)
    ]
    assert events(*neighbours, *asked("batched", logprobs=5)) == alone
    drafted = [replace(each, expected=tokens[each.id]) for each in asked("drafted", logprobs=5)]
    assert events(*drafted) == alone
    plain = events(*asked("plain"))
    assert {name: [event.token for event in plain[name]] for name in prompts} == tokens


@pytest.mark.parametrize(
    "shape",
    [
        "gpt-oss-20b",
        *(
            pytest.param(shape, marks=pytest.mark.slow)
            for shape in ("Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-0.8B", "Gemma4-26B-A4B")
        ),
    ],
)
def test_logprobs_are_about_as_near_to_fp32_as_those_of_transformers_in_bf16(card, tmp_path, shape):
    """The median leaves out the few tokens that a rounding sends to another expert."""
    config = few_layers(shape) | {"vocab_size": 307, "initializer_range": 0.02}
    config |= {name: 8 for name in ("num_experts", "num_local_experts") if name in config}
    with torch.device(card):
        tiny.save_random(tmp_path, config.pop("model_type"), config, torch.bfloat16)
    prompt = random_prompt(min(LENGTHS[-1], 1100))

    def their_logprobs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
        with torch.no_grad():
            logits = model.to(card)(torch.tensor([prompt], device=card)).logits[0, :-1, :300]
        return logits.float().log_softmax(-1).cpu()[range(len(prompt) - 1), prompt[1:]]

    exact = their_logprobs(torch.float32)
    their_error = (their_logprobs(torch.bfloat16) - exact).abs().median()
    engine = engine_for(tmp_path, device=card, **ROOM)
    result = answers(engine, request("a", prompt, max_tokens=1, prompt_logprobs=0))["a"]
    scores = [event.logprob for output in result.outputs for event in output.prompt_scores or ()]
    assert (torch.tensor(scores) - exact).abs().median() <= 3 * their_error
