"""What a connection may do before its request reaches the application."""

import http.client
import inspect
import socket
import threading

import pytest
import uvicorn
from ray.serve._private import proxy, replica
from starlette.requests import Request
from starlette.responses import Response

from dovetail_serve.cluster import connections
from tests.serve.waiting import wait_until

HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 13\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
BODY = b"\r\nupgrade: me\r\n"


async def echo(scope, receive, send):
    await Response(b"<%s>" % await Request(scope, receive).body())(scope, receive, send)


@pytest.fixture(scope="module")
def connect():
    config = uvicorn.Config(
        echo,
        http=connections.GuardedConnection,
        timeout_keep_alive=2,
        lifespan="off",
        log_config=None,
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield lambda: socket.create_connection(address, timeout=30)
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("size", [1, 1000])
def test_an_offer_to_upgrade_is_ignored_however_it_is_split(connect, size):
    sent = HEAD + OFFER + BODY
    with connect() as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            for start in range(0, len(sent), size):
                client.sendall(sent[start : start + size])
            reply = http.client.HTTPResponse(client)
            reply.begin()
            assert reply.read() == b"<upgrade: me\r\n>"


def test_a_connection_that_never_finishes_a_head_is_closed(connect):
    with connect() as idle, connect() as slow, connect() as second:
        slow.sendall(HEAD)
        second.sendall(HEAD + BODY)
        assert second.recv(12) == b"HTTP/1.1 200"
        second.sendall(HEAD)
        assert (idle.recv(1), slow.recv(1)) == (b"", b"")
        assert second.makefile("rb").read().endswith(b"me\r\n>")


def test_a_request_may_outlast_that_deadline(connect):
    with connect() as patient, connect() as idle:
        patient.sendall(HEAD + BODY[:5])
        assert idle.recv(1) == b""
        patient.sendall(BODY[5:])
        assert patient.recv(12) == b"HTTP/1.1 200"


def test_a_huge_head_is_refused_by_name(connect):
    with connect() as client:
        client.sendall(b"GET /".ljust(connections.MAX_HEAD_BYTES + 1, b"a"))
        assert client.makefile("rb").read().endswith(b"The headers are over 64 KiB.")


def test_serve_makes_the_call_in_a_proxy_and_in_a_direct_ingress():
    assert all("= configure_http_middlewares(" in inspect.getsource(m) for m in (proxy, replica))
