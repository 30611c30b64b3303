"""Compares an engine with transformers."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers

from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.protocol.options import EngineOptions
from tests import tiny
from tests.engine.driving import engine_for, random_prompt, request, run
from tests.engine.models.recording import recording
from tests.engine.models.rounded import RoundedModel

SMALL = {"max_batch_size": 1, "max_batch_tokens": 19, "kv_cache_gb": 0.01}

FP32_ERROR = 2e-5
"""The largest seen on a tiny model is 3e-6, after a delta net. Without one it is 1.6e-6."""


def assert_gives_rounded_logits(
    model,
    twin=None,
    *,
    rounding=None,
    adapters=(None,),
    prompts=None,
    error=FP32_ERROR,
    **options,
):
    """An engine on the CPU's defaults must compute what transformers does when it rounds alike.

    `model` is in bf16 or quantised, and `twin` has its values in floats if transformers cannot read
    it. `rounding` maps a pattern of a matrix's name to what rounds its inputs, if that is not to
    bf16. `adapters` are folders in `lora_dir`, and each takes each prompt.

    `error` bounds the input of every product, attention's factors, and the logits of every
    position, each as a share of its size. Returns the logprobs of each adapter's last prompt.
    """
    prompts = prompts or [random_prompt(1), random_prompt(45)]
    options = {"max_batch_tokens": 19, "kv_cache_gb": 0.05} | options
    catalog = AdapterCatalog(EngineOptions(lora_dir=options.get("lora_dir")))
    requests = {
        name: [
            replace(
                request(f"{name} {index}", prompt, max_tokens=4, prompt_logprobs=0),
                adapter=name and catalog.find(name),
            )
            for index, prompt in enumerate(prompts)
        ]
        for name in adapters
    }
    batch = [asked for of_adapter in requests.values() for asked in of_adapter]
    results = run(engine_for(model, **options), *batch)
    with recording() as recorded:
        run(engine_for(model, **options), *batch)

    logprobs = {}
    for name in adapters:
        reference = RoundedModel(
            folder=twin or model,
            recorded=recorded,
            error=error,
            auto=transformers.AutoModelForCausalLM,
            adapter=name and Path(options["lora_dir"]) / name,
            rounding=rounding,
        )
        for asked, prompt in zip(requests[name], prompts, strict=True):
            result = results[asked.id]
            logits = torch.stack(result.logits)
            expected = reference.forward(prompt + result.tokens[:-1])[:, : logits.shape[1]]
            limits = {"rtol": 0, "atol": error * float(expected.abs().max())}
            torch.testing.assert_close(logits, expected[len(prompt) - 1 :], **limits)
            scores = result.outputs[0].prompt_scores or ()
            logprobs[name] = torch.tensor([event.logprob for event in scores])
            of_prompt = expected.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
            torch.testing.assert_close(logprobs[name], of_prompt, **limits)
    return logprobs


def assert_gives_transformers_logits(engine, folder, error=5e-5):
    """For an engine that rounds nothing: one in fp32, or under `precise`."""
    prompt = random_prompt(25)
    result = run(engine, request("a", prompt, max_tokens=3))["a"]
    expected = tiny.transformers_logits(folder, prompt + result.tokens[:-1])
    expected = expected[len(prompt) - 1 :, : engine.vocabulary.size]
    torch.testing.assert_close(torch.stack(result.logits), expected, rtol=0, atol=error)
