"""With `batch_invariant`, the Triton back end gives a request the same logits however it is run."""

import functools
from dataclasses import replace

import pytest
import torch

from dovetail_engine.sampling import drawing
from dovetail_kernels.gpu.linear import dispatch
from dovetail_kernels.gpu.linear.matmul import matmul
from tests import backends, tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request

# The second layer reads what the first made of the prompt, and the MLP's K has two spans.
SHAPE = {"hidden_size": 64, "intermediate_size": 544, "max_position_embeddings": 1024}
TOKENS = 4
REPEATED = 60
WAYS = ["in_a_batch", "chunked", "cached", "drafted"]


class Runs:
    """Each way to run one request. It returns the logits that the tokens were drawn from."""

    def __init__(self, folder, device, length, **options):
        small = {"max_batch_size": 4, "max_batch_tokens": length + 12, "kv_cache_gb": 0.01}
        self._engine = functools.partial(engine_for, folder, device=device, **small | options)
        self._shared = self._engine(speculation="ngram")
        self._speculator = self._shared.scheduler.speculator
        self._shared.scheduler.speculator = None
        # The bias makes the answer go on as the prompt ends, so that drafts are accepted.
        prompt = random_prompt(length - 3) + [REPEATED] * 3
        params = {"max_tokens": TOKENS, "temperature": 0, "logit_bias": {REPEATED: 100}}
        self._request = request("subject", prompt, **params)
        self.alone = self._logits(self._shared, "alone")

    def in_a_batch(self):
        # One neighbour ends early, so the row count and the subject's place both change.
        before = request("before", random_prompt(7, 1), max_tokens=2, temperature=0)
        after = request("after", random_prompt(2, 2), max_tokens=TOKENS, temperature=0)
        return self._logits(self._shared, "batch", [before], [after])

    def chunked(self):
        chunk = len(self._request.prompt) // 2 - 1
        return self._logits(self._engine(max_batch_tokens=chunk, max_batch_size=1), "chunked")

    def cached(self):
        return self._counting("prefix_cache_hits_total", "alone")

    def drafted(self):
        self._speculator.cost.of_next_row = lambda rows: 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._shared.scheduler, "speculator", self._speculator)
            return self._counting("spec_decode_num_accepted_tokens_total", "alone")

    def _counting(self, name, salt):
        before = metric(self._shared, name)
        logits = self._logits(self._shared, salt)
        assert metric(self._shared, name) > before
        return logits

    def _logits(self, engine, salt, before=(), after=()):
        rows = {}
        draw = drawing.draw
        params = replace(self._request.params, cache_salt=salt)

        def spy(kernels, raw, edited, batch):
            for row, metadata in batch.metadata.items():
                if metadata.request_id == "subject":
                    rows[metadata.counter] = raw[row].cpu().clone()
            return draw(kernels, raw, edited, batch)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(drawing, "draw", spy)
            answers(engine, *before, replace(self._request, params=params), *after)
        logits = torch.stack([rows[position] for position in range(TOKENS)])
        assert logits.isfinite().all()
        return logits


@pytest.fixture
def runs(tmp_path, monkeypatch):
    def build(kind="qwen3", config=None, length=19, dtype="float32", **options):
        """In fp32, no rounding between the layers can hide a difference."""
        # The tests' interpreter has its bf16 mended, so the engine need not fall back to fp32.
        monkeypatch.setattr(
            "dovetail_engine.worker.loading.choose_dtype", lambda *_: getattr(torch, dtype)
        )
        folder = tiny.save_random(tmp_path, kind, SHAPE | {"head_dim": 16} | (config or {}))
        return Runs(folder, backends.select("triton", monkeypatch), length, **options)

    return build


def ways_that_differ(runs):
    return [way for way in WAYS if not torch.equal(getattr(runs, way)(), runs.alone)]


def test_logits_are_bit_equal_alone_in_a_batch_chunked_cached_and_drafted(runs):
    assert ways_that_differ(runs(batch_invariant=True)) == []


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3_moe", "qwen3_5_moe"])
def test_so_are_the_logits_of_other_families(runs, variant):
    kind, config = (tiny.MIXTURES | tiny.HYBRIDS)[variant]
    assert ways_that_differ(runs(kind, config, length=25, batch_invariant=True)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"length": 530},  # Attention has two spans, and the matmul both its ways to add spans.
        {"kind": "mistral", "config": {"sliding_window": 11}, "length": 40},
        {"quantize": "q8_0", "length": 140},
        {"dtype": "bfloat16", "length": 40},
    ],
    ids=["long", "window", "quantised", "bfloat16"],
)
def test_so_are_those_of_other_models_and_lengths(runs, options):
    assert ways_that_differ(runs(batch_invariant=True, **options)) == []


@pytest.mark.slow
def test_an_order_that_follows_the_row_count_shows_in_every_way(runs, monkeypatch):
    """So each of the comparisons can fail. The fault is a step over K that varies with the rows."""

    def faulty(x, weight, out):
        # The whole prompt is padded to 24 rows.
        block_k_bytes = {1: 64, 24: 128}.get(len(x), 256)
        matmul(x, weight, out, dispatch.INVARIANT_CONFIG._replace(block_k_bytes=block_k_bytes))

    monkeypatch.setattr(dispatch, "_INVARIANT_PATHS", {float("inf"): faulty})
    assert ways_that_differ(runs(batch_invariant=True)) == WAYS
