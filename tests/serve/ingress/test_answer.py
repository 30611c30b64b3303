"""Admission across replicas, with scripted replicas in place of Serve."""

import asyncio
import itertools

import pytest

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_serve.cluster.messages import (
    Admitted,
    NotLoaded,
    OtherFingerprint,
    QueueFull,
    Unhealthy,
)
from dovetail_serve.ingress import answer as answer_module
from dovetail_serve.ingress import feeds
from dovetail_serve.ingress.answer import MAX_BACKLOG
from dovetail_serve.ingress.errors import ApiError
from tests.serve.scripted import DIES, FREEZES, ScriptedReplicas, answer_from


def token(cached=0, finish_reason=None):
    return [EngineOutput("a", 0, TokenEvent(5), finish_reason=finish_reason, cached_tokens=cached)]


PARTS = {"weights": "ours"}
SERVES = [Admitted("z", PARTS), token(finish_reason="stop")]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(answer_module, "_RETRY_PAUSE_S", 0)


async def read(replicas):
    async with answer_from(replicas) as answer:
        async for _ in answer:
            pass
    return answer


def finish(replicas):
    return asyncio.run(read(replicas))


def test_a_request_that_kills_replicas_before_admission_gets_two_tries():
    with pytest.raises(ApiError, match="2 replicas failed"):
        finish(ScriptedReplicas([DIES], [DIES], SERVES))


def test_deaths_before_and_after_admission_count_against_one_bound():
    progress = [Admitted("x", PARTS), token(), DIES]
    with pytest.raises(ApiError, match="5 replicas failed"):
        finish(ScriptedReplicas([DIES], progress, [DIES], progress, [DIES], SERVES))


def test_a_replica_that_had_already_failed_costs_no_try():
    assert finish(ScriptedReplicas(*[[Unhealthy("x")]] * 9, SERVES)).completion_tokens == 1


def test_a_full_queue_sends_the_request_to_the_others_without_lifting_their_limit():
    replicas = ScriptedReplicas([QueueFull("x", True)], [QueueFull("y", True)], SERVES)
    assert finish(replicas).completion_tokens == 1
    assert [job.declined_by for job in replicas.jobs] == [set(), {"x"}, {"x", "y"}]
    assert not any(job.failed_on for job in replicas.jobs)


@pytest.mark.parametrize(("names", "has_peers"), [("x", False), ("xyx", True)])
def test_it_is_a_429_once_every_replica_is_full(names, has_peers):
    replicas = ScriptedReplicas(*([QueueFull(name, has_peers)] for name in names), SERVES)
    with pytest.raises(ApiError) as caught:
        finish(replicas)
    assert (caught.value.status, len(replicas.jobs)) == (429, len(names))


def test_cached_tokens_are_those_found_when_decoding_went_on_after_a_replay():
    replayed_then_decoded = [Admitted("x", PARTS), token(), token(), token(48), token(48, "length")]
    assert finish(ScriptedReplicas(replayed_then_decoded)).cached_tokens == 48


def test_cached_tokens_are_those_of_the_first_replica():
    calls = [Admitted("x", PARTS), token(16), DIES], [Admitted("y", PARTS), token(32, "stop")]
    assert finish(ScriptedReplicas(*calls)).cached_tokens == 16


def test_a_silent_replica_is_left_and_told_so(monkeypatch):
    monkeypatch.setattr(feeds, "SILENCE_S", 0.2)
    replicas = ScriptedReplicas([Admitted("x", PARTS), [], token(), [], FREEZES], SERVES)

    async def scenario():
        assert (await read(replicas)).completion_tokens == 2
        await asyncio.sleep(0.01)
        return list(replicas.cancelled)  # The loop's end would cancel every scripted call.

    assert (asyncio.run(scenario()), replicas.jobs[1].failed_on) == ([1], {"x"})


def test_a_call_that_no_replica_acknowledges_is_sent_again_at_no_cost(monkeypatch):
    monkeypatch.setattr(answer_module, "SILENCE_S", 0.2)
    monkeypatch.setattr(answer_module, "_CHECK_PERIOD_S", 0.01)
    replicas = ScriptedReplicas([FREEZES], [FREEZES], SERVES)
    assert finish(replicas).completion_tokens == 1
    assert replicas.cancelled[:2] == [1, 2]
    assert [job.caller.epoch for job in replicas.jobs] == [0, 1, 2]


@pytest.mark.parametrize(("tokens_each", "tries"), [(0, 2), (3, 5)])
def test_a_request_that_kills_replicas_gets_a_bounded_number_of_tries(tokens_each, tries):
    replicas = ScriptedReplicas(
        *([Admitted(r, PARTS), *[token()] * tokens_each, DIES] for r in "uvwxyz")
    )
    with pytest.raises(ApiError, match=f"{tries} replicas failed"):
        finish(replicas)
    assert [len(job.failed_on) for job in replicas.jobs] == list(range(tries))
    assert replicas.jobs[-1].requests[0].delivered == tokens_each * (tries - 1)


def test_a_client_that_never_reads_holds_a_bounded_backlog():
    async def scenario():
        flood = itertools.chain([Admitted("x", PARTS)], itertools.repeat(token() * 1000))
        replicas, held = ScriptedReplicas(flood), []
        async with answer_from(replicas) as answer:
            while not replicas.cancelled:
                await asyncio.sleep(0)
            with pytest.raises(ApiError, match="behind in reading"):
                async for outputs in answer:
                    held += outputs
        return len(held)

    assert MAX_BACKLOG < asyncio.run(asyncio.wait_for(scenario(), 60)) <= MAX_BACKLOG + 2000


def test_an_answer_goes_on_only_under_the_fingerprint_that_began_it(monkeypatch):
    begins, stranger = [Admitted("x", PARTS), token(), DIES], [OtherFingerprint("y")]
    replicas = ScriptedReplicas(begins, stranger, SERVES)
    assert finish(replicas).completion_tokens == 2
    assert [job.parts for job in replicas.jobs] == [{}, PARTS, PARTS]
    monkeypatch.setattr(answer_module, "FINGERPRINT_WAIT_S", 0)
    with pytest.raises(ApiError, match="no other has its system_fingerprint"):
        finish(ScriptedReplicas(begins, stranger, SERVES))


def test_a_replica_that_failed_to_load_passes_the_request_to_one_that_did():
    broken = [NotLoaded("x", True, "No memory.")]
    assert finish(ScriptedReplicas(broken, SERVES)).completion_tokens == 1
    with pytest.raises(ApiError, match=r"failed to load\. No memory"):
        finish(ScriptedReplicas(broken, broken))
