"""How the ranks of a group find each other. The first one listens, and the others have a key.

Nothing has a name in the file system, so a killed rank leaves nothing behind.
"""

import contextlib
import ipaddress
import os
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import AuthenticationError, connection
from multiprocessing.connection import Connection
from typing import NamedTuple

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.ranks.group import RankGroup
from dovetail_kernels.interface.runtime import Rendezvous

LOOPBACK = "127.0.0.1"

_JOIN_S = 300
_LOOK_S = 0.5
_GREETING_S = 10


class RankInvitation(NamedTuple):
    machines: tuple[str, ...]
    """A name for each rank's machine."""
    turn: int
    """How many groups come before this one, where several share out a machine's NUMA nodes."""
    address: str | tuple[str, int]
    key: bytes
    file: str | None
    """A path to the first rank's descriptor of `Rendezvous.file`."""
    store_address: tuple[str, int] | None

    @property
    def on_one_machine(self) -> bool:
        return len(set(self.machines)) == 1

    def rendezvous(
        self, rank: int, host: str, file: int | None, store_socket: int | None = None
    ) -> Rendezvous:
        return Rendezvous(
            rank=rank,
            size=len(self.machines),
            host=LOOPBACK if self.on_one_machine else host,
            shares_memory=self.on_one_machine,
            file=file,
            store_address=self.store_address,
            store_socket=store_socket,
        )


def _listen_on(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


class Meeting:
    """The first rank's end. It listens on `host` only if the ranks are on several machines."""

    def __init__(self, machines: Sequence[str], host: str = LOOPBACK, turn: int = 0) -> None:
        if sys.platform != "linux":
            raise ModelError("tensor_parallel_size above 1 needs Linux.")
        on_one_machine = len(set(machines)) == 1
        self._host = host
        self._file: int | None = None
        self._store: socket.socket | None = None
        address: str | tuple[str, int]
        if on_one_machine:
            address = f"\0dovetail-{secrets.token_hex(16)}"
            self._listener = socket.create_server(address, family=socket.AF_UNIX)
        else:
            self._listener = _listen_on(host)
            address = self._listener.getsockname()[:2]
        # Nodes that meet on loopback can share a file too. torch's TCP store would ask DNS.
        if on_one_machine or ipaddress.ip_address(host).is_loopback:
            self._file = os.memfd_create("dovetail-ranks")
        else:
            self._store = _listen_on(host)
        self.invitation = RankInvitation(
            machines=tuple(machines),
            turn=turn,
            address=address,
            key=secrets.token_bytes(),
            file=None if self._file is None else f"/proc/{os.getpid()}/fd/{self._file}",
            store_address=self._store.getsockname()[:2] if self._store else None,
        )

    def wait(self, all_alive: Callable[[], bool]) -> RankGroup:
        """Wait until each of the others has called `join`."""
        invitation = self.invitation
        joined: dict[int, Connection] = {}
        deadline = time.monotonic() + _JOIN_S
        self._listener.settimeout(_LOOK_S)
        with self._listener:
            while len(joined) < len(invitation.machines) - 1:
                if not all_alive() or time.monotonic() > deadline:
                    raise ModelError("A tensor-parallel rank did not start. The log has the cause.")
                with contextlib.suppress(OSError, EOFError, AuthenticationError):
                    rank, link = self._accept()
                    joined[rank] = link
        store_socket = self._store.detach() if self._store else None
        rendezvous = invitation.rendezvous(0, self._host, self._file, store_socket)
        links = [joined[rank] for rank in sorted(joined)]
        return RankGroup(rendezvous, links, invitation.machines, invitation.turn)

    def _accept(self) -> tuple[int, Connection]:
        """A caller that says nothing holds up the others for a short while only."""
        accepted, _ = self._listener.accept()
        with accepted:
            accepted.setblocking(True)
            link = Connection(os.dup(accepted.fileno()))
            _limit_reads(accepted, _GREETING_S)
            connection.deliver_challenge(link, self.invitation.key)
            connection.answer_challenge(link, self.invitation.key)
            _limit_reads(accepted, 0)
            return link.recv(), link


def _limit_reads(accepted: socket.socket, seconds: int) -> None:
    accepted.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def join(invitation: RankInvitation, rank: int, host: str = LOOPBACK) -> RankGroup:
    """`host` is this machine's address."""
    file = os.open(invitation.file, os.O_RDWR) if invitation.file else None
    if isinstance(invitation.address, str):
        caller = socket.socket(socket.AF_UNIX)
        caller.connect(invitation.address)
    else:
        caller = socket.create_connection(invitation.address)
    link = Connection(caller.detach())
    connection.answer_challenge(link, invitation.key)
    connection.deliver_challenge(link, invitation.key)
    link.send(rank)
    rendezvous = invitation.rendezvous(rank, host, file)
    return RankGroup(rendezvous, [link], invitation.machines, invitation.turn)
