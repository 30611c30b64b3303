"""Sixteen streams, and a blow struck while all of them are under way."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

STREAMS = [
    {"prompt": f"{i}. Once upon a time", "seed": i, "max_tokens": 40, "min_tokens": 25}
    | [{}, {"stop": [" the ", ". "]}, {"frequency_penalty": 1.0}, {"n": 1 + (i < 8)}][i % 4]
    for i in range(16)
]


def assert_streams_survive(server, blow):
    with ThreadPoolExecutor(len(STREAMS)) as threads:
        expected = list(threads.map(lambda body: server.stream(**body), STREAMS))
        time.sleep(2.5)  # Until routers hear that the replicas are idle, they may favour one.
        resumed, chunks = server.metric("streams_resumed_total"), threading.Semaphore(0)
        streams = [threads.submit(server.stream, chunks.release, **body) for body in STREAMS]
        for _ in range(8 * len(STREAMS)):
            assert chunks.acquire(timeout=60)
        blow()
        assert [stream.result() for stream in streams] == expected
    assert "stop" in {reason for choices, _ in expected for _, reason in choices.values()}
    assert server.metric("streams_resumed_total") - resumed >= 4
