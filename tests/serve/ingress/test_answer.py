"""Admission across replicas, with scripted replicas in place of Serve."""

import asyncio

import pytest

from dovetail_engine import SamplingParams
from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.cluster.mailbox import Mailbox
from dovetail_serve.cluster.messages import Admitted, QueueFull, Unhealthy
from dovetail_serve.ingress import answer as answer_module
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError

DIES, FREEZES = ConnectionError(), object()


def token(cached=0, finish_reason=None):
    return [EngineOutput("a", 0, TokenEvent(5), finish_reason=finish_reason, cached_tokens=cached)]


SERVES = [Admitted("z"), token(finish_reason="stop")]


class ScriptedReplicas:
    """Each call gets the next list of messages."""

    def __init__(self, *calls):
        self.generate, self.jobs, self._calls = self, [], iter(calls)
        self.cancelled = []

    def remote(self, job):
        self.jobs.append(job)
        self._messages = iter(next(self._calls))
        return self

    async def __anext__(self):
        message = next(self._messages, StopAsyncIteration())
        if message is FREEZES:
            await asyncio.Event().wait()
        if isinstance(message, Exception):
            raise message
        return message

    def cancel(self):
        self.cancelled.append(len(self.jobs))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(answer_module, "_RETRY_PAUSE_S", 0)


def finish(replicas):
    async def scenario():
        async with Answer(replicas, fan_out("a", [[5]], SamplingParams()), True, print) as answer:
            async for _ in answer:
                pass
        return answer

    return asyncio.run(scenario())


def test_a_request_that_kills_replicas_before_admission_gets_two_tries():
    with pytest.raises(ApiError, match="2 replicas failed"):
        finish(ScriptedReplicas([DIES], [DIES], SERVES))


def test_deaths_before_and_after_admission_count_against_one_bound():
    progress = [Admitted("x"), token(), DIES]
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
    replayed_then_decoded = [Admitted("x"), token(), token(), token(48), token(48, "length")]
    assert finish(ScriptedReplicas(replayed_then_decoded)).cached_tokens == 48


def test_cached_tokens_are_those_of_the_first_replica():
    calls = [Admitted("x"), token(16), DIES], [Admitted("y"), token(32, "stop")]
    assert finish(ScriptedReplicas(*calls)).cached_tokens == 16


def test_a_silent_replica_is_left_and_told_so(monkeypatch):
    monkeypatch.setattr(answer_module, "SILENCE_S", 0.05)
    replicas = ScriptedReplicas([Admitted("x"), [], token(), [], FREEZES], SERVES)
    assert finish(replicas).completion_tokens == 2
    assert (replicas.cancelled, replicas.jobs[1].failed_on) == ([1], {"x"})


def test_an_empty_mailbox_gives_a_heartbeat_and_loses_nothing():
    async def scenario():
        mailbox = Mailbox()
        heartbeat = await mailbox.collect(0.01)
        asyncio.get_running_loop().call_soon(mailbox.post, 1, 2)
        return heartbeat, await mailbox.collect(60)

    assert asyncio.run(scenario()) == ([], [1, 2])
