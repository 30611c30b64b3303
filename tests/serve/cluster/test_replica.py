"""An engine replica and the ingresses' feeds, in this process and with no Ray."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from dovetail_engine import SamplingParams
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.cluster import feed, feed_socket, ray_compat, replica
from dovetail_serve.cluster.messages import Caller, GenerateCall, OtherFingerprint, Unhealthy
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.settings import Settings


class Handle:
    """Runs each call in a task of its own, as Serve does."""

    def __init__(self, engine):
        self._engine = engine
        self.calls = []
        self.carried = []
        """What the calls themselves have yielded."""
        self.messages = []
        """Those of its feeds, whichever way they came."""

    def options(self, **_):
        return self

    def remote(self, job):
        self.calls.append(call := Call(self._engine.generate(job), self.carried))
        return call


class Call:
    def __init__(self, generator, log):
        self._queue = asyncio.Queue()
        self.task = asyncio.create_task(self._run(generator, log))
        self.cancel = self.task.cancel

    async def _run(self, generator, log):
        try:
            async for message in generator:
                log.append(message)
                self._queue.put_nowait(message)
        finally:
            self._queue.put_nowait(None)

    async def __anext__(self):
        if (message := await self._queue.get()) is None:
            raise StopAsyncIteration
        return message


class Cluster:
    """One replica of the tiny model, and the ingresses that call it."""

    def __init__(self, engine, settings):
        self.replica, self.settings = engine, settings

    def ingress(self, name):
        handle = Handle(self.replica)
        feeds = Feeds(handle, Caller(name, self.settings.model_at_revision))
        sort = feeds._sort
        feeds._sort = lambda message, *rest: handle.messages.append(message) or sort(message, *rest)
        return handle, feeds

    def step_only_if(self, condition):
        """While `condition` is false, the engine takes requests and aborts, but makes no token."""
        step = self.replica._engine.step

        def step_or_wait():
            if condition():
                return step()
            time.sleep(0.001)
            return []

        self.replica._engine.step = step_or_wait

    def longest_answer(self):
        return max((s.generated for s in self.replica._engine.scheduler.running), default=0)

    async def idle(self):
        await until(lambda: not (self.replica._engine.load or self.replica._aborting))
        assert (self.replica.depth, self.replica._charged, self.replica._answers) == (0, {}, {})


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def answer(feeds, name, seed=0, max_tokens=20, streamed=True):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=seed, temperature=1.5)
    return Answer(feeds, fan_out(name, [[5]], params), streamed, print)


async def tokens(feeds, name, **options):
    async with answer(feeds, name, **options) as opened:
        return await rest(opened)


async def rest(opened):
    return [output.event.token async for outputs in opened for output in outputs]


@pytest.fixture
def alone(monkeypatch):
    """Serve lists only this replica."""
    monkeypatch.setattr(ray_compat, "routes_only_to", lambda _, name: name == "r")


@pytest.fixture(params=["alone", "one node", "two nodes"])
def nodes(request, monkeypatch):
    if request.param == "alone":
        request.getfixturevalue("alone")
    if request.param == "two nodes":
        join = feed_socket.try_to_join

        def from_afar(connection, invitation):
            join(connection, invitation._replace(address=invitation.address + "elsewhere"))

        monkeypatch.setattr(feed_socket, "try_to_join", from_afar)
    return request.param


@pytest.fixture
def run(tiny_model, monkeypatch):
    """Runs a scenario, which takes a `Cluster`."""
    plain = {"sampling_path": "host", "speculation": "off", "replay_cache_mb": 0}
    settings = Settings(model=str(tiny_model()), device="cpu", threads=1, **plain)
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="r"), rank=None)

    async def wait_for_replica_death(name, period_s):
        if name != "dead":
            await asyncio.Event().wait()

    monkeypatch.setattr(replica.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(replica, "log_to_stderr", lambda: None)
    monkeypatch.setattr(replica, "collect_garbage_less_often", lambda: None)
    monkeypatch.setattr(ray_compat, "wait_for_replica_death", wait_for_replica_death)

    async def main(scenario):
        engine = replica.EngineReplica.__new__(replica.EngineReplica)
        await engine.__init__(settings)
        async with asyncio.timeout(60):
            await scenario(cluster := Cluster(engine.server, settings))
            await cluster.idle()

    return lambda scenario: asyncio.run(main(scenario))


@pytest.mark.parametrize("change", [{"model": "another"}, {"revision": "newer"}])
def test_tokens_of_another_model_are_turned_away(run, change):
    async def scenario(cluster):
        caller = Caller("a", cluster.settings.model_copy(update=change).model_at_revision)
        job = GenerateCall(fan_out("a", [[5]], SamplingParams()), True, caller=caller)
        assert [each async for each in cluster.replica.generate(job)] == [Unhealthy("r")]

    run(scenario)


def test_an_answer_that_other_weights_began_is_turned_away(run):
    async def scenario(cluster):
        caller, parts = (
            Caller("a", cluster.settings.model_at_revision),
            cluster.replica.status().parts,
        )
        job = GenerateCall(fan_out("a", [[5]], SamplingParams()), True, caller=caller)
        moved = job._replace(parts=parts | {"weights": "others"})
        assert [each async for each in cluster.replica.generate(moved)] == [OtherFingerprint("r")]
        opened = await anext(cluster.replica.generate(job._replace(parts=parts)))
        assert (opened.replica, opened.parts) == ("r", parts)

    run(scenario)


def test_each_ingress_gets_its_own_outputs_in_at_most_one_message_a_step(run, nodes):
    async def scenario(cluster):
        (one, first), (two, second) = cluster.ingress("one"), cluster.ingress("two")
        expected = [await tokens(first, "alone", seed=seed) for seed in range(12)]
        assert len({tuple(each) for each in expected}) == 12
        one.messages.clear()
        steps, step = [], cluster.replica._engine.step
        cluster.replica._engine.step = lambda: steps.append(1) or step()
        cluster.step_only_if(lambda: steps or cluster.replica._engine.load == 12)
        together = (
            tokens([first, second][seed % 2], f"r{seed}", seed=seed, streamed=seed < 10)
            for seed in range(12)
        )
        assert await asyncio.gather(*together) == expected
        for handle in (one, two):
            carrying = [message for message in handle.messages if message.outputs]
            assert sum(len(message.outputs) for message in carrying) == 6 * 20
            assert len(carrying) <= len(steps) < 6 * 20

    run(scenario)


def test_a_feed_leaves_its_call_only_on_one_node(run, nodes):
    async def scenario(cluster):
        handle, feeds = cluster.ingress("one")
        await tokens(feeds, "opens the feed")
        handle.carried.clear()
        handle.calls.clear()
        assert len(await tokens(feeds, "a")) == 20
        assert bool(handle.carried) == (nodes == "two nodes")
        assert len(handle.calls) == (nodes != "alone")

    run(scenario)


def test_answers_go_through_serve_if_a_replica_can_have_peers(run, alone):
    async def scenario(cluster):
        cluster.replica._has_peers = True
        handle, feeds = cluster.ingress("one")
        await tokens(feeds, "opens the feed")
        handle.calls.clear()
        await tokens(feeds, "a")
        assert len(handle.calls) == 1

    run(scenario)


def test_an_answer_with_no_call_is_refused_as_any_other(run, alone):
    async def scenario(cluster):
        handle, feeds = cluster.ingress("one")
        await tokens(feeds, "opens the feed")
        handle.calls.clear()
        params = SamplingParams(seed=0)
        with pytest.raises(RequestError, match="token id 1000000"):
            async with Answer(feeds, fan_out("bad", [[10**6]], params), True, print):
                pass
        cluster.replica._limit = 0
        with pytest.raises(ApiError, match="queue is full"):
            await tokens(feeds, "too many")
        assert not handle.calls

    run(scenario)


def test_an_answer_with_no_call_is_lost_when_the_engine_fails(run, alone):
    async def scenario(cluster):
        _, feeds = cluster.ingress("one")
        await tokens(feeds, "opens the feed")
        cluster.step_only_if(lambda: False)
        async with answer(feeds, "a") as opened:
            attempt = opened._attempt
            cluster.replica.fail("was told to fail")
            await attempt.lost.wait()
            assert attempt.sent_on

    run(scenario)


def test_an_answer_that_crosses_its_feeds_end_is_sent_again_at_no_cost(run, alone, monkeypatch):
    monkeypatch.setattr(feed.Feed, "_take_call", lambda self, data: dropped.append(data))
    dropped = []

    async def scenario(cluster):
        handle, feeds = cluster.ingress("one")
        monkeypatch.setattr(ray_compat, "routes_only_to", lambda *_: False)
        expected = await tokens(feeds, "opens the feed")
        monkeypatch.setattr(ray_compat, "routes_only_to", lambda *_: not dropped)
        monkeypatch.setattr(feed, "HEARTBEAT_S", 0.05)
        handle.calls.clear()
        async with answer(feeds, "a") as opened:
            assert (await rest(opened), opened._losses) == (expected, 0)
        assert dropped and handle.calls

    run(scenario)


def test_a_stream_that_keeps_up_gets_each_token_before_the_next_is_made(run, nodes):
    async def scenario(cluster):
        loop, read, step = (
            asyncio.get_running_loop(),
            asyncio.Semaphore(),
            cluster.replica._engine.step,
        )

        def step_once_read():
            asyncio.run_coroutine_threadsafe(read.acquire(), loop).result()
            while not (outputs := step()):
                pass
            return outputs

        cluster.replica._engine.step = step_once_read
        sizes = []
        async with answer(cluster.ingress("one")[1], "a") as opened:
            async for outputs in opened:
                sizes.append(len(outputs))
                read.release()
        assert sizes == [1] * 20

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feed, "_UNHURRIED_S", 1000)
        run(scenario)


def test_leaving_aborts_that_answer_alone_even_if_its_call_opened_the_feed(run, nodes):
    async def scenario(cluster):
        handle, feeds = cluster.ingress("one")
        left = threading.Event()
        cluster.step_only_if(lambda: left.is_set() or cluster.longest_answer() < 5)
        async with contextlib.AsyncExitStack() as opener:
            await opener.enter_async_context(answer(feeds, "leaves", max_tokens=50))
            async with answer(feeds, "stays", max_tokens=50) as stays:
                await opener.aclose()
                await until(lambda: cluster.replica.depth == 1)
                left.set()
                assert (len(await rest(stays)), stays.resumes) == (50, 0)
        assert sum(len(message.outputs) for message in handle.messages) < 100

    run(scenario)


def test_answers_go_on_with_the_same_tokens_when_their_feed_is_cut(run, nodes):
    async def scenario(cluster):
        handle, feeds = cluster.ingress("one")
        expected = await tokens(feeds, "whole", max_tokens=50)
        cut = threading.Event()
        cluster.step_only_if(lambda: cut.is_set() or cluster.longest_answer() < 5)
        async with answer(feeds, "cut", max_tokens=50) as opened:
            await until(lambda: opened.completion_tokens)
            next(call for call in handle.calls if not call.task.done()).cancel()
            await until(lambda: opened.resumes)
            cut.set()
            assert (await rest(opened), opened.resumes) == (expected, 1)

    run(scenario)


def test_a_feed_with_no_answers_ends_so_that_a_drain_can(run, nodes, monkeypatch):
    monkeypatch.setattr(feed, "HEARTBEAT_S", 0.05)

    async def scenario(cluster):
        handle, feeds = cluster.ingress("one")
        first = await tokens(feeds, "a")
        await until(lambda: all(call.task.done() for call in handle.calls))
        assert await tokens(feeds, "b") == first

    run(scenario)


def test_an_answer_is_dropped_once_its_ingress_is_dead(run):
    async def scenario(cluster):
        handle, caller = Handle(cluster.replica), Caller("dead", cluster.settings.model_at_revision)
        requests = fan_out("a", [[5]], SamplingParams(max_tokens=500, ignore_eos=True))
        calls = [handle.remote(GenerateCall(requests, True, caller=caller)) for _ in range(2)]
        await asyncio.wait([call.task for call in calls])
        assert await anext(calls[1]) == Unhealthy("r")

    run(scenario)
