"""Paths, keys, origins, bodies and keep-alives, with no engine behind them."""

import asyncio
import gzip
import json
import threading
import zlib
from unittest.mock import AsyncMock, MagicMock

import pytest
from starlette.requests import Request
from starlette.testclient import TestClient

from dovetail_serve.cluster.messages import ModelState
from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.http import body, lanes, sse
from dovetail_serve.ingress.http.exchange import error_response
from dovetail_serve.ingress.openai.replies import error_body
from dovetail_serve.ingress.routes import OPERATIONS, create_app
from dovetail_serve.settings import SettingsError, load_settings


def client_of(root_path="", **settings):
    processor = MagicMock(max_model_len=8, task="generate")
    processor.tokenize = lambda text, _: [*text.encode()]
    service = MagicMock(processor=processor, processor_for=lambda _: processor, engine_parts=None)
    model = MagicMock(settings=load_settings({"model": "/my/m/", **settings}), service=service)
    model.open, model.poll = lambda: service, AsyncMock(return_value=["a replica"])
    model.state = AsyncMock(return_value=ModelState("/my/m/", "generate"))
    app = create_app(Catalog([model]), lanes.Lanes(), AsyncMock())
    return TestClient(app, root_path=root_path, follow_redirects=False)


@pytest.mark.parametrize("path", ["/v1/models/", "//v1/models", "/v1//models//"])
def test_a_stray_slash_finds_its_route(path):
    assert client_of().get(f"http://testserver{path}").json()["object"] == "list"


def test_a_post_with_a_stray_slash_is_not_redirected():
    assert client_of().post("/tokenize/", json={"prompt": "a"}).json()["tokens"] == [97]


def test_a_model_whose_name_is_a_path_is_found():
    assert client_of().get("/v1/models//my/m/").json()["id"] == "/my/m/"


def test_a_404_names_the_path():
    assert "POST /v1/v1/chat" in client_of().post("/v1/v1/chat").json()["error"]["message"]


def test_under_a_prefix_paths_mean_what_they_do_without_one():
    client = client_of("/llm", api_key="key")
    assert {client.get(f"/llm/{path}").status_code for path in ("", "health", "docs")} == {200}
    assert client.get("/llm/v1/models").status_code == 401
    assert client.get("/llm//v1/models/").status_code == 401
    assert client.post("/llm/v1/messages").json()["type"] == "error"
    assert client.get("/llm/openapi.json").json()["servers"] == [{"url": "."}]
    moved = [client.get(path).headers["location"] for path in ("/llm", "/llm/docs/")]
    assert moved == ["/llm/", "/llm/docs"]


@pytest.mark.parametrize("given", ["key\n", "key\r\n", "\ufeffkey", " key "])
def test_a_key_works_as_a_file_holds_it(given):
    client = client_of(api_key=given)
    replies = [client.get("/v1/models", headers={"x-api-key": key}) for key in ("key", "ke")]
    assert [reply.status_code for reply in replies] == [200, 401]


@pytest.mark.parametrize("given", ["", "\n", "secret\nsecret"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(given):
    with pytest.raises(SettingsError, match=r"^Bad value for api_key: It must be one line"):
        load_settings({"model": "m", "api_key": given})


@pytest.mark.parametrize(
    ("given", "allowed", "refused"),
    [
        ("https://App.example/", "https://app.example", "https://app.example.net"),
        ("https://app.example:443/page", "https://app.example", "http://app.example"),
        ("https://*.app.example", "https://a.b.app.example", "https://myapp.example"),
        ("http://localhost:*", "http://localhost:3000", "http://localhost.example"),
        ("moz-extension://*", "moz-extension://abc", "https://abc"),
        ("localhost:3000,null", "http://localhost:3000", "http://localhost:30001"),
    ],
)
def test_an_origin_matches_as_a_browser_sends_it(given, allowed, refused):
    client = client_of(cors_origins=given)
    replies = [client.get("/health", headers={"Origin": origin}) for origin in (allowed, refused)]
    assert [r.headers.get("access-control-allow-origin") for r in replies] == [allowed, None]


PLAIN = b'{"prompt": "a"}'


@pytest.mark.parametrize(
    ("encoding", "content", "status", "words"),
    [
        ("GZip", gzip.compress(PLAIN), 200, "[97]"),
        ("deflate", zlib.compress(PLAIN), 200, "[97]"),
        ("zstd", PLAIN, 415, "'zstd'"),
        ("gzip", PLAIN, 400, "Content-Encoding"),
        ("gzip", gzip.compress(PLAIN)[:-4], 400, "Content-Encoding"),
        ("gzip", gzip.compress(PLAIN + b" " * (16 << 20), 1), 413, "16 MiB"),
    ],
    ids=["gzip", "deflate", "zstd", "mislabelled", "cut", "bomb"],
)
def test_a_compressed_body_is_read_or_refused_by_name(encoding, content, status, words):
    reply = client_of().post("/tokenize", content=content, headers={"Content-Encoding": encoding})
    assert (reply.status_code, words in reply.text) == (status, True)


def test_a_trickle_of_bytes_does_not_put_off_the_deadline(monkeypatch):
    async def trickle():
        await asyncio.sleep(0.01)
        return {"type": "http.request", "body": b" ", "more_body": True}

    monkeypatch.setattr(body, "BODY_TIMEOUT_S", 0.1)
    with pytest.raises(ApiError, match="too slowly") as raised:
        asyncio.run(body.read_body(Request({"type": "http", "headers": []}, trickle), None))
    assert raised.value.status == 408


def test_large_bodies_leave_threads_for_a_small_one_and_their_queue_is_bounded():
    async def run():
        pools, release, large = lanes.Lanes(), threading.Event(), bytes(8 << 20)
        stuck = [asyncio.create_task(pools.run(lambda _: release.wait(), large)) for _ in range(32)]
        try:
            assert await asyncio.wait_for(pools.run(len, b"small"), 30) == 5
            with pytest.raises(ApiError, match="Try again"):
                await pools.run(len, large)
        finally:
            release.set()
        await asyncio.gather(*stuck)
        assert await pools.run(len, large) == 8 << 20

    asyncio.run(run())


@pytest.mark.parametrize("operation", [o for o in OPERATIONS if o.framing], ids=lambda o: o.path)
def test_a_silent_stream_gets_keep_alives_in_its_protocols_form(operation, monkeypatch):
    assert 2 * sse.KEEP_ALIVE_CHECK_S < 10
    monkeypatch.setattr(sse, "KEEP_ALIVE_CHECK_S", 0.01)
    sent = []

    async def late():
        while len(sent) < 3:
            await asyncio.sleep(0)
        yield "data: 1\n\n"

    async def run():
        stream = sse.EventStream(late(), operation.framing, {})
        await stream.stream_response(AsyncMock(side_effect=sent.append))
        await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(run(), 30))
    ping = b'event: ping\ndata: {"type":"ping"}\n\n'
    alive = ping if operation.path == "/v1/messages" else b": keep-alive\n\n"
    assert [message["body"] for message in sent[1:]] == [alive, alive, b"data: 1\n\n", b""]


@pytest.mark.parametrize(
    ("code", "header"), [("replica_lost", "false"), ("generation_failed", "false"), (None, None)]
)
def test_clients_are_told_not_to_retry_what_may_harm_an_engine(code, header):
    response = error_response(ApiError(500, "No.", code=code), error_body)
    assert response.headers.get("x-should-retry") == header
    assert json.loads(response.body)["error"]["code"] == code
