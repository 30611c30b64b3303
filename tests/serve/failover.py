"""Streams that are under way when a blow is struck."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

KINDS = [{}, {"stop": ["e", ". "]}, {"frequency_penalty": 1.0}, {"n": 2}]
STREAMS = [
    {"prompt": f"{i}. Once upon a time", "seed": i, "max_tokens": 40, "min_tokens": 25}
    | KINDS[i % 4]
    for i in range(12)
]


class Brake:
    """Slows the streams that carry its `fields`, so that a tiny model's outlast a blow.

    Their server needs the plug-in tests.plugins:dawdle.
    """

    def __init__(self, folder):
        self._file = folder / "brake"
        self.fields = {"logits_processor_args": {"dawdle": str(self._file)}}

    @contextlib.contextmanager
    def applied(self):
        self._file.touch()
        try:
            yield
        finally:
            self._file.unlink()


def assert_streams_survive(server, blow, brake=None):
    bodies = [body | brake.fields for body in STREAMS] if brake else STREAMS
    with ThreadPoolExecutor(len(bodies)) as threads:
        expected = list(threads.map(lambda body: server.stream(**body), bodies))
        if server.metric("replicas") > 1:
            time.sleep(2.5)  # Until routers hear that the replicas are idle, they may favour one.
        resumed = server.metric("streams_resumed_total")
        begun = [threading.Event() for _ in bodies]
        with brake.applied() if brake else contextlib.nullcontext():
            streams = [
                threads.submit(server.stream, event.set, **body)
                for event, body in zip(begun, bodies, strict=True)
            ]
            assert all(event.wait(60) for event in begun)
            blow()
        assert [stream.result() for stream in streams] == expected
    assert "stop" in {reason for choices, _ in expected for _, reason in choices.values()}
    assert server.metric("streams_resumed_total") - resumed >= 3
