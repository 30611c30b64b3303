"""A sampling mask is the support of the processed logprobs, wherever the token is drawn."""

from dataclasses import replace

import pytest
import torch

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.core import answer
from dovetail_engine.protocol.outputs import unpack_ids
from tests.engine.driving import PLAIN, answers, engine_for, metric, request, run
from tests.engine.sampling.test_processed_logprobs import KINDS, PROMPT, mix, oracle
from tests.engine.spec_decode.test_model_drafts import counts, eager
from tests.engine.staging import staged_engine

MASKED = {"return_sampling_mask": True}
PROCESSED = {"logprobs": 0, "logprobs_mode": "processed_logprobs"}


def masks(result):
    return [unpack_ids(event.sampling_mask) for event in result.events]


@pytest.mark.parametrize("path", ["auto", "host"])
def test_a_mask_holds_what_a_float64_sort_keeps_and_changes_no_token(tiny_model, path):
    engine = engine_for(tiny_model(), sampling_path=path)
    plain = answers(engine, *mix(8))
    for name, result in run(engine, *mix(8, **MASKED)).items():
        assert result.tokens == plain[name].tokens
        assert {event.sampling_mask for event in plain[name].events} == {None}
        assert {event.logprob for event in result.events} == {None}
        assert masks(result) == [
            sorted(oracle(raw, KINDS[int(name)], result.tokens[:place]))
            for place, raw in enumerate(result.logits)
        ]


@pytest.mark.parametrize("cuts", [{"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.3, "min_tokens": 4}])
def test_a_float64_softmax_over_the_mask_gives_the_processed_logprob(tiny_model, cuts):
    asked = request("a", PROMPT, max_tokens=8, temperature=0.7, **cuts | MASKED | PROCESSED)
    result = run(engine_for(tiny_model()), asked)["a"]
    for event, mask, raw in zip(result.events, masks(result), result.logits, strict=True):
        logprobs = (raw.double()[mask] / 0.7).log_softmax(0)
        assert event.logprob == pytest.approx(float(logprobs[mask.index(event.token)]), abs=1e-5)
    assert 1 < max(map(len, masks(result))) < 300


def test_a_row_reports_the_same_beside_rows_that_ask_for_other_things(tiny_model):
    engine = engine_for(tiny_model())
    wishes = [{}, MASKED, PROCESSED, {"logprobs": 70}, MASKED | PROCESSED, MASKED | {"logprobs": 2}]
    asked = [
        replace(each, id=f"{number} {each.id}")
        for number, wish in enumerate(wishes)
        for each in mix(3, **wish)[2::2] + mix(3, **wish)[-1:]
    ]
    together = answers(engine, *asked)
    for each in asked:
        assert together[each.id].events == answers(engine, each)[each.id].events


def drafting(folder, **options):
    return eager(engine_for(folder, speculation="draft", draft_model=str(folder), **options))


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: drafting(folder, async_scheduling=True),
        lambda folder: drafting(folder, async_scheduling=False),
        lambda folder: staged_engine(folder, stages=2)[0],
    ],
    ids=["device drafts", "host drafts", "stages"],
)
def test_drafts_and_stages_give_the_same_masks(tiny_model, build):
    engine = build(tiny_model())
    asked = mix(12, **MASKED)
    got = answers(engine, *asked)
    expected = answers(engine_for(tiny_model()), *asked)
    assert [masks(got[each.id]) for each in asked] == [masks(expected[each.id]) for each in asked]
    assert not engine.scheduler.speculator or counts(engine)[0] > 0


def test_a_replay_and_a_failover_give_the_same_masks(tiny_model):
    engine = engine_for(tiny_model(), replay_cache_mb=1)
    asked = request("a", PROMPT, max_tokens=8, top_k=9, **MASKED)
    asked = replace(asked, params=replace(asked.params, seed=0))
    first = answers(engine, asked)["a"]
    assert masks(answers(engine, asked)["a"]) == masks(first)
    assert metric(engine, "replayed_tokens_total") == 8
    moved = replace(asked, events=first.events[:3], delivered=3)
    assert masks(answers(engine_for(tiny_model()), moved)["a"]) == masks(first)[3:]


def test_the_choices_share_the_limit_and_one_past_it_harms_no_other(tiny_model, monkeypatch):
    monkeypatch.setattr(answer, "MAX_MASK_IDS", 60)
    within = request("within", PROMPT, max_tokens=6, top_k=10, **MASKED)
    past = request("past", PROMPT, max_tokens=6, top_k=10, n=2, **MASKED)
    results = answers(engine_for(tiny_model()), within, past)
    assert results["within"].outputs[-1].finish_reason == "length"
    last = results["past"].outputs[-1]
    assert (len(results["past"].tokens), last.finish_reason) == (3, "error")
    assert "over the limit of 30 ids" in last.stop_reason


def test_the_setting_is_the_default_in_python(tiny_model):
    params = SamplingParams(max_tokens=3, top_k=4, seed=1, ignore_eos=True)
    with LLM(tiny_model(), return_sampling_mask=True, **PLAIN) as llm:
        on, off = llm.generate([PROMPT] * 2, [params, replace(params, return_sampling_mask=False)])
        streamed = [delta.sampling_mask for delta in llm.stream([PROMPT], params)]
    assert off.outputs[0].sampling_mask is None
    assert on.outputs[0].sampling_mask.token_ids == streamed
    assert [len(mask) for mask in streamed] == [4, 4, 4]


def assert_ranked_as_by_a_sort(event, raw, alternatives):
    order = raw.argsort(descending=True, stable=True).tolist()
    assert [token for token, _ in event.top_logprobs] == order[:alternatives]
    logprobs = raw.double().log_softmax(0)[order[:alternatives]].tolist()
    assert [value for _, value in event.top_logprobs] == pytest.approx(logprobs, abs=1e-5)
    assert event.rank == order.index(event.token) + 1


def test_many_alternatives_and_the_rank_are_those_of_a_sort(tiny_model, device):
    engine = engine_for(tiny_model(), device=device, max_batch_size=4, kv_cache_gb=0.01)
    asked = [request(str(k), PROMPT, k, max_tokens=2, temperature=9, logprobs=k) for k in (0, 128)]
    few = request("few", PROMPT, max_tokens=2, top_k=70, **MASKED | PROCESSED | {"logprobs": 100})
    results = run(engine, *asked, few)
    for each in asked:
        result = results[each.id]
        for event, raw in zip(result.events, result.logits, strict=True):
            assert_ranked_as_by_a_sort(event, raw, each.params.logprobs)
    result = results["few"]
    for event, mask, raw in zip(result.events, masks(result), result.logits, strict=True):
        assert [token for token, _ in event.top_logprobs] == torch.topk(raw, 70).indices.tolist()
        assert mask == sorted(dict(event.top_logprobs))
