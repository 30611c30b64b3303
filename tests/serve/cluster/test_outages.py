"""Processes that freeze or die under load, and what the clients then see."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests import tiny
from tests.serve.running import ENGINE, INGRESS, STAGE, dovetail_serve, serve_run
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.slow

CONTROLLER = "ray::ServeController"
COMMANDS = ("serve run", "serve run with HAProxy", "dovetail serve")
WINDOW = 1 << 16


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """A tiny model with room for an answer that outlasts any test."""
    shape = {"max_position_embeddings": WINDOW}
    model = tiny.save_random(tmp_path_factory.mktemp("long"), "llama", shape)
    plain = {"speculation": "off", "replay_cache_mb": 0}
    return {"model": model, "device": "cpu", "threads": 1, "kv_cache_gb": 0.2} | plain


def start(command, folder, **settings):
    if command == "dovetail serve":
        return dovetail_serve(folder, *(f"--{name}={value}" for name, value in settings.items()))
    return serve_run(folder, haproxy="HAProxy" in command, **settings)


@contextlib.contextmanager
def streaming(server, max_tokens=1000):
    """Four streams, each of which has had its first chunk. Gives their futures."""
    begun = [threading.Event() for _ in range(4)]
    body = {"max_tokens": max_tokens, "ignore_eos": True}
    with ThreadPoolExecutor(len(begun)) as threads:
        streams = [
            threads.submit(server.stream, event.set, prompt=[9 + seed], seed=seed, **body)
            for seed, event in enumerate(begun)
        ]
        assert all(event.wait(60) for event in begun)
        yield streams


def answers_through(server, blow=lambda: None):
    with streaming(server) as streams:
        blow()
        assert not all(stream.done() for stream in streams)
        return [stream.result() for stream in streams]


def ended(process):
    return not psutil.wait_procs([process], timeout=0)[1]


@pytest.mark.parametrize("command", COMMANDS)
def test_streams_leave_a_frozen_engine_and_it_is_replaced(command, options, tmp_path):
    pair = {"min_replicas": 2, "max_replicas": 2, "drain_timeout_s": 1}
    with start(command, tmp_path, **options | pair) as server:
        wait_until(lambda: server.metric("replicas") == 2)
        expected, frozen = answers_through(server), server.processes(ENGINE)[0]
        time.sleep(2.5)  # Until routers hear that the replicas are idle, they may favour one.
        assert answers_through(server, frozen.suspend) == expected
        assert server.metric("streams_resumed_total")
        wait_until(lambda: ended(frozen), 120)
        wait_until(lambda: server.metric("replicas") == 2, 240)


def test_streams_outlive_a_frozen_stage_and_it_is_replaced(options, tmp_path):
    with start("dovetail serve", tmp_path, **options, stages=2) as server:
        expected, (frozen,) = answers_through(server), server.processes(STAGE)
        assert answers_through(server, frozen.suspend) == expected
        assert server.metric("streams_resumed_total") == 4
        wait_until(lambda: ended(frozen), 120)


def test_a_stream_that_outlasts_the_last_drain_ends_with_an_error_event(options, tmp_path):
    with (
        start("dovetail serve", tmp_path, **options, drain_timeout_s=1) as server,
        streaming(server, WINDOW - 1) as streams,
    ):
        server.process.terminate()
        assert all("no_replica" in str(stream.exception(60)) for stream in streams)
        assert server.process.wait(60) == 0


@pytest.fixture(scope="module", params=COMMANDS)
def lone(request, options, tmp_path_factory):
    with start(request.param, tmp_path_factory.mktemp("lone"), **options) as server:
        yield server


def assert_a_killed_ingress_comes_back(server):
    (engine,) = server.processes(ENGINE)
    with streaming(server, WINDOW - 1) as streams:
        server.processes(INGRESS)[0].kill()
        assert all(isinstance(stream.exception(30), httpx.TransportError) for stream in streams)
    wait_until(server.healthy, 240)
    wait_until(server.idle, 10)
    assert server.metric("generation_tokens_total") < WINDOW
    assert server.processes(ENGINE) == [engine]


def test_a_killed_ingress_cuts_its_streams_frees_the_engine_and_comes_back(lone):
    assert_a_killed_ingress_comes_back(lone)


def test_a_killed_controller_disturbs_no_stream_and_goes_on_replacing_replicas(lone):
    expected, (controller,) = answers_through(lone), lone.processes(CONTROLLER)
    assert answers_through(lone, controller.kill) == expected
    assert answers_through(lone) == expected
    assert lone.metric("streams_resumed_total") == 0
    wait_until(lambda: lone.processes(CONTROLLER))
    assert_a_killed_ingress_comes_back(lone)
