"""The three kinds of pause, and resetting the caches."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dovetail_serve.cluster.messages import WeightsNote
from dovetail_serve.ingress.weight_history import WeightHistory
from tests.serve.running import BIN
from tests.serve.trainer import PROMPT, TOKENS, body_for, seen_in
from tests.serve.waiting import wait_until


def is_paused(trainer):
    return trainer.server.http.get("/is_paused").json()["is_paused"]


def cached_tokens(trainer, **fields):
    usage = trainer.call("/v1/completions", **body_for(**fields))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_abort_ends_an_answer_with_what_it_has_and_refuses_new_ones(trainer):
    with trainer.slow_stream() as running:
        assert trainer.call("/pause") == {"status": "paused"}
        chunks = running.result(30)
    assert chunks[-1]["choices"][0]["finish_reason"] == "abort"
    tokens = seen_in(chunks).tokens
    assert 0 < len(tokens) < TOKENS
    assert tokens == trainer.fresh("base").tokens[: len(tokens)]
    assert is_paused(trainer)
    assert "paused" in trainer.refusal("/v1/completions", 503, **body_for(2))
    assert trainer.server.idle()
    assert trainer.call("/resume") == trainer.call("/resume") == {"status": "resumed"}
    assert not is_paused(trainer)
    assert trainer.answer() == trainer.fresh("base")


def test_a_protocol_with_no_such_finish_reason_gets_an_error(trainer):
    body = {"input": "a", "max_output_tokens": 300, "ignore_eos": True} | trainer.brake.fields
    with ThreadPoolExecutor(1) as thread, trainer.brake.applied():
        refusal = thread.submit(trainer.refusal, "/v1/responses", 503, **body)
        wait_until(lambda: trainer.server.metric("num_requests_running"))
        trainer.call("/pause")
        assert "ended this answer" in refusal.result()


@pytest.mark.parametrize("query", ["mode=wait", "wait_for_inflight_requests=true"])
def test_wait_replies_once_running_answers_have_finished(trainer, query):
    with ThreadPoolExecutor(1) as thread:
        with trainer.slow_stream() as running:
            pausing = thread.submit(trainer.call, f"/pause?{query}")
            wait_until(lambda: is_paused(trainer))
            trainer.refusal("/v1/completions", 503, **body_for(2))
            assert not pausing.done()
        pausing.result()
    assert seen_in(running.result()) == trainer.fresh("base")


@pytest.mark.parametrize("clear_cache", [False, True])
def test_keep_freezes_answers_and_queues_new_ones_and_changes_no_bits(trainer, clear_cache):
    with ThreadPoolExecutor(1) as thread, trainer.slow_stream() as running:
        trainer.call(f"/pause?mode=keep&clear_cache={clear_cache}")
        generated = trainer.server.metric("generation_tokens_total")
        queued = thread.submit(trainer.answer, seed=2)
        time.sleep(0.3)
        assert trainer.server.metric("generation_tokens_total") == generated
        assert trainer.server.metric("num_requests_running") == (not clear_cache)
        trainer.call("/resume")
    assert seen_in(running.result()) == trainer.fresh("base")
    assert queued.result() == trainer.fresh("base", seed=2)


@pytest.mark.parametrize("fields", [{}, {"logprobs": None, "return_token_ids": False}])
def test_an_answer_that_is_carried_over_an_update_says_so(trainer, fields):
    trainer.update("base", weight_version="old")
    with ThreadPoolExecutor(1) as thread, trainer.slow_stream(**fields) as running:
        time.sleep(0.4)
        trainer.call("/pause?mode=keep&clear_cache=false")
        queued = thread.submit(trainer.answer, seed=2, cache_salt="apart")
        trainer.update(trainer.step(1), weight_version="new")
        trainer.call("/resume")
    chunks = running.result()
    old, new = chunks[-1]["choices"][0]["weight_versions"]
    cut = old["end"]
    assert old == {"version": "old", "start": 0, "end": cut}
    assert new == {"version": "new", "start": cut, "end": TOKENS}
    assert chunks[0]["system_fingerprint"] == trainer.fresh("base").fingerprint
    assert all(each["system_fingerprint"].endswith("_nondeterministic") for each in chunks[-3:])
    assert queued.result() == trainer.fresh(trainer.step(1), seed=2)
    if not fields:
        carried = seen_in(chunks)
        unbroken = trainer.fresh("base")
        assert carried.logprobs[:cut] == unbroken.logprobs[:cut]
        assert carried.logprobs[cut] != unbroken.logprobs[cut]
        assert cached_tokens(trainer, seed=3, prompt=PROMPT + carried.tokens) == 0
    assert trainer.answer(**trainer.brake.fields) == trainer.fresh(trainer.step(1))


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_the_generate_route_gives_spans_and_partial_answers(trainer, mode):
    trainer.update("base", weight_version="old")
    params = {"max_tokens": TOKENS, "ignore_eos": True} | trainer.brake.fields
    generated = trainer.server.metric("generation_tokens_total")
    with ThreadPoolExecutor(1) as thread, trainer.brake.applied():
        body = {"token_ids": PROMPT, "sampling_params": params}
        running = thread.submit(trainer.call, "/inference/v1/generate", **body)
        wait_until(lambda: trainer.server.metric("generation_tokens_total") > generated)
        trainer.call(f"/pause?mode={mode}")
        trainer.update(trainer.step(1), weight_version="new")
        trainer.call("/resume")
    reply = running.result()
    (choice,) = reply["choices"]
    versions = [span["version"] for span in choice["weight_versions"]]
    expected = ("length", ["old", "new"]) if mode == "keep" else ("abort", ["old"])
    assert (choice["finish_reason"], versions) == expected
    assert choice["weight_versions"][-1]["end"] == len(choice["token_ids"])
    assert reply["system_fingerprint"].endswith("_nondeterministic") == (mode == "keep")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": TOKENS}),
        ("/v1/responses", {"input": "a", "max_output_tokens": TOKENS}),
    ],
)
def test_every_protocols_fingerprint_shows_a_carried_answer(trainer, path, body):
    generated = trainer.server.metric("generation_tokens_total")
    with ThreadPoolExecutor(1) as thread, trainer.brake.applied():
        running = thread.submit(trainer.call, path, **body, ignore_eos=True, **trainer.brake.fields)
        wait_until(lambda: trainer.server.metric("generation_tokens_total") > generated)
        trainer.call("/pause", mode="keep")
        trainer.update(trainer.step(1))
        trainer.call("/resume")
    assert running.result()["system_fingerprint"].endswith("_nondeterministic")


def test_a_batch_job_asks_again_for_an_answer_that_a_pause_cut_off(trainer, tmp_path):
    body = {"prompt": "a", "max_tokens": TOKENS, "ignore_eos": True} | trainer.brake.fields
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    command = [BIN / "dovetail", "batch", tmp_path / "in", "-o", tmp_path / "out"]
    with trainer.brake.applied():
        job = subprocess.Popen([*command, "--url", trainer.server.url])
        wait_until(lambda: trainer.server.metric("num_requests_running"))
        trainer.call("/pause")
        trainer.call("/resume")
    assert job.wait(60) == 0
    stored = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert stored["usage"]["completion_tokens"] == TOKENS


def test_spans_follow_each_sequence_and_leave_out_weights_that_gave_nothing():
    def note(version, starts=None):
        return WeightsNote(version, {"weights": version, "reproducible": "yes"}, starts)

    history = WeightHistory(range(2))
    history.record(note("a"))
    history.record(note("b", {0: 0, 1: 0}))
    assert history.reported_parts == note("b").parts
    history.record(note("b, at another replica"))
    history.record(note("c", {1: 2}))
    history.record(note("d", {1: 2}))
    assert history.spans(0, 3) == [{"version": "b", "start": 0, "end": 3}]
    assert [tuple(span.values()) for span in history.spans(1, 5)] == [("b", 0, 2), ("d", 2, 5)]


def test_a_reset_empties_both_caches_even_under_a_running_answer(trainer):
    trainer.answer(seed=2)
    assert cached_tokens(trainer, seed=2) == len(PROMPT)
    with trainer.slow_stream() as running:
        assert trainer.call("/reset_prefix_cache") == {"success": True}
        assert cached_tokens(trainer, seed=2, max_tokens=1) == 0
        trainer.call("/reset_prefix_cache?reset_running_requests=true")
    assert seen_in(running.result()) == trainer.fresh("base")


def test_a_bad_mode_is_refused(trainer):
    assert trainer.refusal("/pause?mode=nap").startswith("mode: ")
    assert not is_paused(trainer)
