"""A pool actor: it samples rows of its replica's staging buffer, as a Unix socket calls for them.

An actor call for each step would cost about 2 ms; a message on the socket costs about 0.1 ms.
"""

import secrets
from collections.abc import Sequence
from multiprocessing import connection, reduction

from dovetail_engine.sampling.host.plugins import Plugins
from dovetail_engine.sampling.host.sampler import HostSampler
from dovetail_engine.sampling.host.staging import StagingBuffer


class SamplerActor:
    def __init__(self, plugins: Sequence[str]) -> None:
        self._sampler = HostSampler(Plugins(plugins), threads=1, path="pool")
        self._sampler.warm_up()
        self._key = secrets.token_bytes(32)
        self._listener = connection.Listener(family="AF_UNIX", authkey=self._key)

    def address(self) -> tuple[str, bytes]:
        """Give the socket's address and key."""
        return str(self._listener.address), self._key

    def serve(self, rows: int, vocab_size: int) -> None:
        """Answer each `(row, metadata)` with its token, until the replica hangs up."""
        with self._listener:
            replica = self._listener.accept()
        staging = StagingBuffer(rows, vocab_size, reduction.recv_handle(replica))
        while True:
            try:
                row, metadata = replica.recv()
            except EOFError:
                return
            (sampled,) = self._sampler.sample(staging.logits[row : row + 1], [metadata])
            replica.send(sampled)
