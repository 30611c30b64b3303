"""Loads for an engine whose launches are no-ops. They run in a process with no interpreter."""

import dataclasses
import functools
import itertools
from collections import Counter
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.no_ops import (
    PADDED_VOCABULARY,
    NoOpRuntime,
    no_op_engine,
    no_op_kernels,
    no_op_launches,
)
from benchmarks.shapes import SHAPES
from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.model_runner import dummy_step
from tests.capture_check import checked_capture
from tests.engine.driving import answers, metric, random_prompt, request, submit
from tests.engine.mixed import MIXED_PARAMS
from tests.kernels.resources import resources_of

FEATURES = [
    *MIXED_PARAMS,
    {},
    *({"top_k": k} for k in (2, 16, 17, 32, 33, 64, 65)),
    *({"logprobs": count} for count in (0, 1, 16, 100)),
    {"temperature": 0, "repetition_penalty": 1.1},
    {"top_k": 20, "logprobs": 5, "logit_bias": dict.fromkeys(range(16), 1.0)},
    {"prompt_logprobs": 0},
    {"prompt_logprobs": 20, "max_tokens": 0},
]
TEXT_FEATURES = [
    {"structured_outputs": {"regex": "a{9}b"}},
    {"structured_outputs": {"regex": "a+"}, "top_k": 5, "logprobs": 2},
    {"thinking_token_budget": 1, "max_tokens": 40},
    {"confidence_stop": {"min_thinking_tokens": 0}, "max_tokens": 40, "stop": "aaa"},
]
NEWER = {"Qwen3.5-35B-A3B": "FP8", "gpt-oss-20b": "MXFP4", "Gemma4-26B-A4B": "UINT4"}
"""The other families' shapes, each with a format that it is served in."""
HOST_FEATURES = [{"adaptive_sampling": True}, {"adaptive_sampling": True, "presence_penalty": 1}]

_names = map(str, itertools.count())


def text_vocabulary():
    """Qwen3's number of ids, with enough of a tokenizer for grammars. Token 0 is `a`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), key=lambda piece: piece != "a")
    added = ["<think>", "</think>", "<|end|>"]
    size = PADDED_VOCABULARY.size
    pieces = [*alphabet, *(f"w{i}" for i in range(size - len(alphabet) - len(added)))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(added[:2])
    backend.add_special_tokens(added[2:])
    texts = [backend.decode([i]) for i in range(len(alphabet))] + pieces[len(alphabet) :] + added
    spelled = [text.encode() for text in texts]
    return Vocabulary(
        size, frozenset({size - 1}), spelled.__getitem__, False, backend.to_str, spelled.__getitem__
    )


def requests_for(features, prompt_tokens=3):
    made = []
    for params in features:
        name = next(_names)
        prompt = random_prompt(prompt_tokens, name)
        asked = request(
            name, prompt, **{"max_tokens": max(3, params.get("min_tokens", 0))} | params
        )
        thinks = params.keys() & {"thinking_token_budget", "confidence_stop"}
        made.append(dataclasses.replace(asked, turn=Turn(thinking="inside")) if thinks else asked)
    return made


def serve(engine, features, prompt_tokens=3):
    results = answers(engine, *requests_for(features, prompt_tokens))
    ends = [result.outputs[-1] for result in results.values()]
    assert len(ends) == len(features), "a request was lost"
    assert not (failed := [end for end in ends if end.finish_reason == "error"]), failed


def serve_everything(engine, features):
    """Each feature alone, in small batches and with all others, at sizes around each tile's."""
    for params, count in itertools.product(features, (1, 2, 17)):
        serve(engine, [params] * count)
    for count in (16, 33, 65, 129, 256):
        for kinds in ([{"top_k": 40}], [{"top_p": 0.9}], features):
            serve(engine, [*itertools.islice(itertools.cycle(kinds), count)], prompt_tokens=1)
    for length in (1, 16, 33, 100, 700, 4100):
        serve(engine, [{}], length)
    serve(engine, [{"prompt_logprobs": 1}], 300)
    # Every token is 0, so these are soon drafted, whatever this machine's steps have cost.
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    for params in ({"top_k": 5}, {"frequency_penalty": 1}, {"logprobs": 1}):
        serve(engine, [params | {"max_tokens": 40}] * 2)


def step_launches(engine, launches, decoding, prompt_tokens, params):
    """The launches of steps of `decoding` rows. The first also has a prompt, if that has tokens.

    There are enough steps for every sequence to start a new page.
    """
    endless = {"max_tokens": None} | params
    asked = requests_for([endless] * decoding)
    submit(engine, *asked)
    while len(engine.step()) < decoding:
        pass
    engine.step()
    asked += (late := requests_for([endless] * bool(prompt_tokens), prompt_tokens))
    submit(engine, *late)
    execute = engine.executor.execute
    names = []
    with mock.patch.object(engine.executor, "execute", side_effect=execute) as spy:
        for _ in range(1 + engine.capacity.page_size):
            with launches.recorded() as launched:
                engine.step()
            names.append([launch.name for launch in launched])
    steps = [call.args[0] for call in spy.call_args_list]
    assert len(steps) == len(names)
    assert len(steps[0].tokens) == decoding + prompt_tokens, len(steps[0].tokens)
    assert any(step.page_updates for step in steps[1:])
    for each in asked:
        engine.abort(each.id)
    while engine.load or engine.step():
        engine.step()
    return names


def qwen3(layers, shape="Qwen3-8B"):
    hybrid = {"full_attention_interval": layers} if "3.5" in shape else {}
    return SHAPES[shape] | {"num_hidden_layers": layers} | hybrid


def late_variants(layers, everything=False, shape="Qwen3-8B", **settings):
    """The variants that are new after warm-up: from serving, and then from a planted fault."""
    features = FEATURES + (TEXT_FEATURES + HOST_FEATURES) * everything
    vocabulary = text_vocabulary() if everything else PADDED_VOCABULARY
    with no_op_launches() as launches:
        engine = no_op_engine(
            launches,
            qwen3(layers, shape),
            vocabulary=vocabulary,
            kv_cache_gb=layers / 2,
            **settings,
        )
        launches.variants.clear()
        serve_everything(engine, features)
        assert metric(engine, "spec_decode_num_draft_tokens_total") > 0
        served = [f"{variant.name} {variant.key}" for variant in launches.variants]
        launches.variants.clear()
        off_alignment = torch.empty(2, PADDED_VOCABULARY.size + 1)[:, 1:]
        engine.executor.worker.kernels.sampling.summarise(off_alignment)
        return served, [variant.name for variant in launches.variants]


def launches_of_steps(layers, steps, overlapped):
    settings = {"kv_cache_gb": layers / 2, "speculation": "off", "async_scheduling": overlapped}
    with no_op_launches() as launches:
        engine = no_op_engine(launches, qwen3(layers), **settings)
        return [step_launches(engine, launches, *step) for step in steps]


def launches_of_a_layer(shape, row_counts, **settings):
    """For each row count, the launches that a second layer adds to a step, by name."""
    counts = []
    with no_op_launches() as launches:
        for layers in (1, 2):
            engine = no_op_engine(launches, qwen3(layers, shape), kv_cache_gb=1, **settings)
            runner = engine.executor.worker.runner
            runner.drop_graphs()
            counts.append([])
            for rows in row_counts:
                with launches.recorded() as launched:
                    runner.forward(dummy_step(engine.capacity, [[0] * rows], 0))
                counts[-1].append(Counter(launch.name for launch in launched))
    return [more - fewer for fewer, more in zip(*counts, strict=True)]


def graph_allocations(shape="Qwen3-8B", **settings):
    """What each graph allocates. Serving fails if a graph would not hold what its step needs."""
    allocations = []
    capture = functools.partialmethod(checked_capture, allocations=allocations)
    with no_op_launches() as launches, mock.patch.object(NoOpRuntime, "capture", capture):
        engine = no_op_engine(
            launches, qwen3(1 + (shape in NEWER), shape), kv_cache_gb=0.5, **settings
        )
        for count, length in [(1, 1), (1, 3000), (3, 40), (40, 5), (256, 1)]:
            serve(engine, [{"max_tokens": 8}] * count, length)
    return allocations


def warm_variants_on_sm_90(shape, **settings):
    """What each variant that warm-up asks for would use of the chip."""
    config = qwen3(2, shape)
    with no_op_launches(90) as launches:
        no_op_engine(launches, config, kv_cache_gb=1, **settings)
        return [resources_of(variant.compile()) for variant in launches.variants]


def stale_graph():
    """Replay a graph whose grid follows a number on the host."""
    with no_op_launches() as launches:
        kernels = no_op_kernels(launches)
        rows = [2]
        x = torch.zeros(3, 8)
        replay = checked_capture(
            kernels.runtime, lambda: kernels.rowwise.scale(x[: rows[0]], 2.0), []
        )
        replay()
        rows[0] = 3
        replay()
