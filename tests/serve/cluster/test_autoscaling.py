"""Replicas follow the engines' queue depth, on real Ray."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serve.running import dovetail_serve
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.ray

# Its naps keep a stream in the queue as a large model would, and cost no CPU time.
STREAM = {
    "prompt": "Once upon a time",
    "seed": 1,
    "max_tokens": 20,
    "ignore_eos": True,
    "logits_processor_args": {"nap": 0.02},
}


@pytest.fixture(scope="module")
def scaling(tiny_model, tmp_path_factory):
    with dovetail_serve(
        tmp_path_factory.mktemp("scaling"),
        tiny_model(),
        *("--device", "cpu"),
        *("--min-replicas", 0),
        *("--max-replicas", 2),
        *("--target-queue-depth", 4),
        *("--upscale-delay-s", 1),
        *("--downscale-delay-s", 4),
        *("--drain-timeout-s", 1),
        *("--logits-processors", "tests.plugins:nap"),
        *("--sampling-path", "host"),
        wait=False,  # With no load, there may be no replica to be healthy.
    ) as server:
        wait_until(lambda: "is serving" in server.log.read_text(), 240)
        yield server


@contextlib.contextmanager
def clients(server, count, answers):
    """Stream back to back until the block ends, or at most 1000 times each."""
    done = threading.Event()

    def client():
        answers.extend(server.stream(**STREAM) for _ in range(1000) if not done.is_set())

    with ThreadPoolExecutor(count) as threads:
        running = [threads.submit(client) for _ in range(count)]
        try:
            yield
        finally:
            done.set()
    for future in running:
        future.result()


def reach(server, replicas):
    wait_until(lambda: server.metric("replicas") == replicas, 120)


def test_replicas_go_from_one_to_two_and_back_and_no_request_fails(scaling):
    answers = []
    with clients(scaling, 2, answers):
        reach(scaling, 1)
        with clients(scaling, 8, answers):
            reach(scaling, 2)
            wait_until(lambda: all(s.value for s in scaling.samples("generation_tokens_total")))
        reach(scaling, 1)
    assert len(answers) > 12
    assert all(answer == answers[0] for answer in answers)
    assert scaling.metric("http_responses_total", status="5xx") == 0


def test_aborted_streams_hold_no_replica(scaling):
    """tests/serve/test_models.py has a request that wakes a model from zero."""
    # Left to run, these would take ten minutes.
    slow = {"max_tokens": 400, "n": 3, "stream": True, "logits_processor_args": {"nap": 0.5}}
    with scaling.unread_request(**STREAM | slow):
        wait_until(lambda: scaling.metric("num_requests_running") == 3)
    reach(scaling, 0)
    assert not scaling.healthy()


@pytest.mark.slow
def test_streams_that_outlast_a_drain_are_resumed(scaling):
    long = STREAM | {"max_tokens": 490, "logits_processor_args": {"nap": 0.04}}
    resumed = scaling.metric("streams_resumed_total")
    with ThreadPoolExecutor(4) as threads:
        with clients(scaling, 8, []):
            reach(scaling, 2)
        # Four streams want one replica. Routing gives one of them to the replica that is to go.
        streams = list(threads.map(lambda _: scaling.stream(**long), range(4)))
    assert scaling.metric("streams_resumed_total") > resumed
    assert streams == [scaling.stream(**long | {"logits_processor_args": {"nap": 0}})] * 4
