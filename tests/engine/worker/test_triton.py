"""The whole engine on the Triton kernels: on a GPU if there is one, and else in the interpreter."""

import gc

import pytest
import torch

from dovetail_engine import ModelError
from dovetail_kernels.gpu.runtime import TritonRuntime
from tests import backends, tiny
from tests.engine.driving import engine_for, metric, random_prompt, request, run


@pytest.fixture
def triton_engine(tiny_model, monkeypatch):
    def build(variant="llama", **options):
        device = backends.select("triton", monkeypatch)
        defaults = {"device": device, "max_batch_size": 4, "kv_cache_gb": 0.01}
        return engine_for(tiny_model(variant), **defaults | options)

    return build


def assert_gives_transformers_logits(engine, folder, tolerance, rms=None):
    # Three sequences are padded to the bucket of four, and the chunk cuts the long prompt.
    prompts = {"a": random_prompt(1), "b": random_prompt(2), "c": random_prompt(21)}
    results = run(engine, *(request(n, p, max_tokens=4, temperature=0) for n, p in prompts.items()))
    errors = []
    for name, prompt in prompts.items():
        expected = tiny.transformers_logits(folder, prompt + results[name].tokens[:-1])
        actual = torch.stack(results[name].logits)
        expected = expected[len(prompt) - 1 :, : engine.vocabulary.size]
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
        assert (actual.amax(1) - actual[range(4), results[name].tokens]).max() <= tolerance
        errors.append(actual - expected)
    assert torch.cat(errors).square().mean().sqrt() <= (rms or tolerance)


@pytest.mark.parametrize("variant", [v for v in tiny.VARIANTS if v != "llama"])
def test_each_architecture_gives_transformers_logits(triton_engine, tiny_model, variant):
    engine = triton_engine(variant, max_batch_tokens=19)
    assert engine.executor.worker.runner.buckets == [1, 2, 4, 8, 16, 19]
    assert_gives_transformers_logits(engine, tiny_model(variant), 2e-4)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "rms"), [("float16", 0.012, 0.002), ("bfloat16", 0.12, 0.016)]
)
def test_half_precision_stays_close(triton_engine, tiny_model, dtype, tolerance, rms):
    """The bounds are under twice the errors seen. An attention scale that is 5% off fails them."""
    engine = triton_engine(max_batch_tokens=19, dtype=dtype)
    assert engine.executor.worker.dtype == getattr(torch, dtype)
    assert_gives_transformers_logits(engine, tiny_model(), tolerance, rms)


def test_a_graph_that_replays_wrongly_is_dropped_with_a_warning(
    triton_engine, tiny_model, monkeypatch, caplog
):
    monkeypatch.setattr(TritonRuntime, "capture", lambda self, operations: lambda: None)
    engine = triton_engine(max_batch_tokens=8)
    assert engine.executor.worker.runner.buckets == []
    assert "without CUDA graphs" in caplog.text
    assert_gives_transformers_logits(engine, tiny_model(), 2e-4)


def test_every_rule_gives_numbas_tokens_on_the_device_and_on_the_host(triton_engine, tiny_model):
    requests = [
        request("a", [5, 6], max_tokens=4, repetition_penalty=1.7, logit_bias={9: 3}, logprobs=2),
        request("b", [7], max_tokens=4, allowed_token_ids=range(90), min_tokens=3, top_p=0.8),
        request("c", [8], max_tokens=6, top_k=5, allowed_token_ids=range(40, 200)),
    ]
    expected = run(engine_for(tiny_model()), *requests)
    for path in ("auto", "host"):
        results = run(triton_engine(sampling_path=path), *requests)
        assert all(results[r.id].tokens == expected[r.id].tokens for r in requests)
        for event, other in zip(results["a"].events, expected["a"].events, strict=True):
            assert event[1:4] == pytest.approx(other[1:4], abs=1e-3)


def test_running_out_of_device_memory_is_a_clear_error(tiny_model, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    backends.select("numba", monkeypatch)  # A rehearsal of the report selects Triton for all tests.
    engine = engine_for(tiny_model())
    with monkeypatch.context() as patch:
        patch.setattr("dovetail_kernels.cpu.attention.backend.CpuAttention.new_cache", exhausted)
        patch.setattr(engine.executor.worker.runner, "forward", exhausted)
        with pytest.raises(ModelError, match="GPU ran out of memory"):
            engine_for(tiny_model())
        assert "GPU ran out of memory" in run(engine, request("a", [5]))["a"].outputs[0].stop_reason
    assert metric(engine, "kv_cache_usage_perc") == 0
    assert len(run(engine, request("a", [5]))["a"].tokens) == 16


@backends.needs_gpu
def test_a_real_gpu_is_filled_to_its_share(triton_engine):
    """It counts what this process holds, since other tests share the card."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    engine = triton_engine(kv_cache_gb=None, gpu_memory_utilization=0.2)
    assert len(run(engine, request("a", random_prompt(400)))["a"].tokens) == 16
    assert 0.15 < (torch.cuda.memory_reserved() - before) / torch.cuda.mem_get_info()[1] < 0.22


@pytest.mark.skipif(backends.ON_GPU, reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_an_error_and_never_a_cpu_run(tiny_model):
    with pytest.raises(ModelError, match="finds no GPU"):
        engine_for(tiny_model(), device="cuda")
