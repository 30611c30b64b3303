"""By default, the Triton back end gives a request the same bits however it is run."""

from dataclasses import replace
from functools import partial

import pytest

from dovetail_kernels.gpu import interpreter
from tests import backends
from tests.engine import golden, golden_triton
from tests.engine.driving import answers, metric, random_prompt, request, submit

TOKENS = 3
WAYS = ["batched", "chunked", "cached", "drafted"]
QUICK = {"qwen3_5_moe bfloat16 fast", "bert bfloat16 fast"}


class Runs:
    """Each way to run one request. It returns the events, whose logprobs are in fp32.

    Alone, its prompt takes a middling tile and its tokens the smallest. Each way moves some of its
    rows into a tile of another size.
    """

    def __init__(self, case, device):
        # A card runs one step ahead by default, and the interpreter only if it is told to.
        self._engine_with = partial(golden_triton.engine_for, case, device, async_scheduling=True)
        self._engine = self._engine_with()
        prompt = random_prompt(golden_triton.prompt_length(case))
        self._request = request("subject", prompt, max_tokens=TOKENS, logprobs=5, top_p=0.9)
        self.alone = self._events(self._engine, "alone")

    def batched(self):
        """Its prompt follows another's. Then it decodes beside a prompt, and then beside tokens."""
        before = request("before", random_prompt(3, 1), max_tokens=TOKENS)
        late = request("late", random_prompt(65, 2), max_tokens=1)
        submit(self._engine, before, self._salted("batched"))
        outputs = self._engine.step()
        rest = answers(self._engine, late)["subject"].events
        return [o.event for o in outputs if o.request_id == "subject" and o.event] + rest

    def chunked(self):
        chunk = len(self._request.prompt) // 2 - 1
        return self._events(self._engine_with(max_batch_tokens=chunk), "chunked")

    def cached(self):
        events = self._events(self._engine, "alone")
        assert metric(self._engine, "prefix_cache_hits_total") > 0
        return events

    def drafted(self):
        """An answer that is being checked is its own draft, so one step gives all of it."""
        expected = [event.token for event in self.alone]
        submit(self._engine, replace(self._salted("drafted"), expected=expected))
        outputs = self._engine.step()
        assert not self._engine.load
        return [output.event for output in outputs]

    def plain_tokens(self):
        """With no logprobs to give, the step draws its tokens in the fused head."""
        asked = self._salted("alone")
        plain = replace(asked, params=replace(asked.params, logprobs=None))
        return answers(self._engine, plain)["subject"].tokens

    def that_differ(self):
        assert len(self.alone) == TOKENS
        return [way for way in WAYS if getattr(self, way)() != self.alone]

    def _salted(self, salt):
        return replace(self._request, params=replace(self._request.params, cache_salt=salt))

    def _events(self, engine, salt):
        return answers(engine, self._salted(salt))["subject"].events


def cases(encoders):
    """On a card none is slow, and `make gpu-report` runs them all."""
    return [
        pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow)
        for case in golden_triton.CASES
        if (case.split()[0] in golden.ENCODERS) == encoders and not case.endswith("longest")
    ]


@pytest.mark.parametrize("case", cases(encoders=False))
def test_logprobs_are_bit_equal_alone_batched_chunked_cached_and_drafted(monkeypatch, case):
    runs = Runs(case, golden_triton.exacting_device(monkeypatch))
    assert runs.that_differ() == []
    assert runs.plain_tokens() == [event.token for event in runs.alone]


@pytest.mark.parametrize("case", cases(encoders=True))
def test_an_encoders_result_is_bit_equal_alone_and_batched(monkeypatch, case):
    """An encoder reads a text in one step, and has neither a prefix cache nor drafts."""
    engine = golden_triton.engine_for(case, golden_triton.exacting_device(monkeypatch))
    short, subject, long = (golden_triton.text(length) for length in (3, 13, 50))
    (alone,) = answers(engine, subject)[subject.id].outputs
    batch = answers(engine, short, subject, long)
    assert batch[subject.id].outputs[0].pooled == alone.pooled
    assert batch[short.id].outputs[0].pooled != alone.pooled


@pytest.mark.slow
@pytest.mark.skipif(backends.ON_GPU, reason="needs the interpreter")
def test_an_order_that_follows_the_tile_shows_in_every_way(monkeypatch):
    """So each comparison can fail, and each way does take some row into another tile."""
    accumulate = interpreter._accumulate

    def faulty(a, b, acc, step):
        accumulate(a, b, acc, acc.size.bit_length() % 7 + 1)

    monkeypatch.setattr(interpreter, "_accumulate", faulty)
    runs = Runs("llama bfloat16 fast", golden_triton.exacting_device(monkeypatch))
    assert runs.that_differ() == WAYS
