"""Keeping the server's port from the first check until the ingress listens on it."""

import contextlib
import os
import socket
from collections.abc import Iterator

from dovetail_serve.cluster.addresses import authority
from dovetail_serve.settings import SettingsError


def cannot_listen(host: str, port: int, reason: object) -> SettingsError:
    return SettingsError(f"Cannot listen on {authority(host, port)}: {reason}.")


@contextlib.contextmanager
def reserved_port(host: str, port: int) -> Iterator[None]:
    """Check that the port is free, and hold it with two sockets that take no connection.

    The ingress binds the port only after the load. Until then, a bound TCP socket keeps the kernel
    from giving the port to one of Ray's many sockets. The ingress binds beside it with
    SO_REUSEPORT, which a second `dovetail serve` could do too. So the same port in UDP is a lock,
    which the system frees however this process ends.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as sockets:
        try:
            lock = sockets.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            lock.bind((host, port))
            socket.create_server((host, port), family=family).close()
            holder = sockets.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            holder.bind((host, port))
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise cannot_listen(host, port, reason) from None
        yield
