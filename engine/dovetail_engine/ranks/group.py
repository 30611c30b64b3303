"""One rank's connections to the others, over which plain data travels.

The first rank has one to each of the others. It alone schedules and samples, and it sends an order
before any work that has collectives in it. So all ranks make the same calls in the same order.
"""

import contextlib
import os
import pickle
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch

from dovetail_engine.protocol.errors import OUT_OF_DEVICE_MEMORY, ModelError
from dovetail_kernels.interface.runtime import Rendezvous

T = TypeVar("T")

_POLL_S = 0.002  # This outlasts the first rank's Python between two steps.


class RankError(RuntimeError):
    """The ranks are no longer in step, so their engine can run nothing more."""


class _LastWords(NamedTuple):
    cause: str


class _Sockets:
    """A second descriptor of each connection. A thread hangs up on all once any has been closed."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.closed = False
        self.on_close: list[Callable[[], object]] = []
        self._sockets = [socket.socket(fileno=os.dup(each.fileno())) for each in connections]
        for each in self._sockets:
            if each.family != socket.AF_UNIX:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def close(self) -> None:
        self.closed = True
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        poller = select.poll()
        for each in self._sockets:
            poller.register(each, select.POLLRDHUP)
        poller.poll()
        self.close()
        for call in self.on_close:
            call()
        for each in self._sockets:
            each.close()


class RankGroup:
    """The group ends when any rank closes it, drops it or dies."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        connections: Sequence[Connection],
        machines: Sequence[str],
        turn: int,
    ) -> None:
        """`machines` and `turn` are those of the `RankInvitation`."""
        self.rendezvous = rendezvous
        self.rank = rank = rendezvous.rank
        self.size = rendezvous.size
        self.leads = rank == 0
        self.local_size = machines.count(machines[rank])
        """How many of the ranks are on this machine."""
        self.place = turn * self.local_size + machines[:rank].count(machines[rank])
        """Its number among the ranks of all groups on this machine."""
        self._connections = connections
        self._sockets = _Sockets(connections)
        self._cause = ""
        self._orders = select.poll()
        self._orders.register(connections[0], select.POLLIN)
        weakref.finalize(self, self._sockets.close).atexit = False

    @property
    def closed(self) -> bool:
        return self._sockets.closed

    def close(self, cause: str = "") -> None:
        """`cause` reaches the first rank. Without one, any thread may call this."""
        if cause and not self.leads:
            with contextlib.suppress(OSError):
                self._connections[0].send_bytes(pickle.dumps(_LastWords(cause)))
        self._sockets.close()

    def when_closed(self, call: Callable[[], object]) -> None:
        """Another thread makes the call, so it can free a rank that waits in a collective."""
        self._sockets.on_close.append(call)
        self.check()

    def check(self) -> None:
        """Raise if the group has ended. What was computed before this call is otherwise valid."""
        if self.closed:
            raise self._loss()

    @contextlib.contextmanager
    def ordering(self, order: object) -> Iterator[None]:
        """Send an order to the others. The block does this rank's part, and must not fail."""
        message = pickle.dumps(order)
        with self.in_step():
            self._send(message)
            yield

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """On the first rank: a failure or an interrupt in the block ends the group."""
        try:
            yield
        except BaseException as error:
            was_closed = self.closed
            self.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise RankError(f"Rank 0: {OUT_OF_DEVICE_MEMORY}") from error
            if was_closed and isinstance(error, RuntimeError):
                raise self._loss() from None
            raise

    def tell(self, value: object) -> None:
        """Send to the others from the first rank, or from another to the first."""
        self._send(pickle.dumps(value))

    def listen(self) -> Any:
        """Wait for the first rank's next message. Waking from a sleep would delay a step."""
        deadline = time.monotonic() + _POLL_S
        while not self._orders.poll(0) and time.monotonic() < deadline:
            os.sched_yield()
        return self._receive(0)

    def replies(self, timeout_s: float | None = None) -> list[Any]:
        """On the first rank: wait for a message from each of the others."""
        for rank, connection in enumerate(self._connections, start=1):
            if timeout_s is not None and not connection.poll(timeout_s):
                self._cause = f"Rank {rank} has not answered for {timeout_s:.0f} s."
                raise self._loss()
        return [self._receive(index) for index in range(len(self._connections))]

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in their order. All ranks call it, and each waits for all."""
        if not self.leads:
            self.tell(value)
            return list(self.listen())
        values = [value, *self.replies()]
        self.tell(values)
        return values

    def _send(self, message: bytes) -> None:
        self.check()
        try:
            for connection in self._connections:
                connection.send_bytes(message)
        except OSError:
            raise self._loss() from None

    def _receive(self, index: int) -> Any:
        try:
            value = pickle.loads(self._connections[index].recv_bytes())
        except (EOFError, OSError):
            raise self._loss() from None
        if isinstance(value, _LastWords):
            self._cause = f"Rank {index + 1}: {value.cause}"
            raise self._loss()
        return value

    def _loss(self) -> RankError:
        """It names the cause, if a rank has left one. A closed socket gives what it still holds."""
        self.close()
        for rank, connection in enumerate(self._connections, start=1):
            with contextlib.suppress(EOFError, OSError):
                while not self._cause:
                    if isinstance(value := pickle.loads(connection.recv_bytes()), _LastWords):
                        self._cause = f"Rank {rank}: {value.cause}"
        return RankError(self._cause or "A tensor-parallel rank has died or was interrupted.")


@contextlib.contextmanager
def starting(ranks: RankGroup | None) -> Iterator[None]:
    """A failed start ends the group, if there is one, and a lost rank fails the start."""
    try:
        with ranks.in_step() if ranks else contextlib.nullcontext():
            yield
    except RankError as error:
        raise ModelError(str(error)) from None
