"""What a web page may do to the server: its Origin, and the Host that it calls."""

from unittest.mock import AsyncMock, MagicMock

import pytest
from starlette.testclient import TestClient

from dovetail_serve.ingress.catalog import Catalog
from dovetail_serve.ingress.http.lanes import Lanes
from dovetail_serve.ingress.routes import create_app
from dovetail_serve.settings import load_settings


def client_of(listens_on="127.0.0.1", healthy=True, **settings):
    model = MagicMock(settings=load_settings({"model": "m", **settings}))
    model.poll = AsyncMock(return_value=["a replica"] * healthy)
    app = create_app(Catalog([model]), Lanes(), AsyncMock(), listens_on)
    return TestClient(app, base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize(
    "origin",
    [
        "https://other.example",
        "null",
        "http://127.0.0.1:3000",
        "http://127.0.0.1",
        "http://127.0.0.1:8000.other.example",
        "file://127.0.0.1:8000",
    ],
)
@pytest.mark.parametrize("settings", [{}, {"cors_origins": "https://app.example"}])
def test_another_origins_request_and_its_preflight_are_refused(origin, settings):
    client = client_of(**settings)
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for method in ("GET", "POST", "OPTIONS"):
        reply = client.request(method, "/v1/completions", headers=headers)
        assert reply.status_code == 403
        assert "cors_origins" in reply.json()["error"]["message"]
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        ({}, {}),
        ({"Origin": "http://127.0.0.1:8000"}, {}),
        ({"Origin": "http://[::1]:8000", "Host": "[::1]:8000"}, {}),
        ({"Origin": "https://app.example"}, {"cors_origins": "https://app.example"}),
        ({"Origin": "null"}, {"cors_origins": "null"}),
        ({"Origin": "moz-extension://abc"}, {"cors_origins": "*"}),
        # Behind a TLS proxy that keeps Host, and behind one that rewrites it.
        ({"Origin": "https://llm.example", "Host": "LLM.example:443"}, {"api_key": "k"}),
        ({"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, {}),
    ],
)
def test_a_program_the_servers_own_page_and_a_listed_page_are_served(headers, settings):
    assert client_of(**settings).post("/ping", headers=headers).status_code == 200


@pytest.mark.parametrize("site", ["cross-site", "same-site", "none"])
def test_no_header_that_a_page_can_send_makes_it_the_servers_own(site):
    headers = {"Origin": "https://a.example", "X-Forwarded-Host": "a.example"}
    assert client_of().post("/ping", headers=headers | {"Sec-Fetch-Site": site}).status_code == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost", 200),
        ("LocalHost.:9000", 200),
        ("llm.localhost:8000", 200),
        ("127.0.0.2:8000", 200),
        ("[::1]:8000", 200),
        ("box.example:8443", 200),
        ("a.b.lan.example", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example:8000", 403),
        ("notlocalhost", 403),
        ("box.example.net", 403),
        ("[::1", 403),
    ],
)
def test_a_keyless_server_on_loopback_answers_only_to_its_own_names(host, status):
    client = client_of(allowed_hosts="https://Box.example/,*.lan.example")
    headers = {"Host": host, "Origin": f"http://{host}"}  # As a rebound page sends them.
    reply = client.get("/health", headers=headers)
    assert reply.status_code == status
    assert ("allowed_hosts" in reply.text) == (status == 403)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"listens_on": "localhost"}, 403),
        ({"listens_on": "::1"}, 403),
        ({"listens_on": "0.0.0.0"}, 200),
        ({"api_key": "k"}, 200),
        ({"allowed_hosts": "*"}, 200),
    ],
)
def test_a_pods_address_is_a_host_unless_the_server_is_keyless_on_loopback(options, status):
    reply = client_of(**options).get("/health", headers={"Host": "10.1.2.3:8000"})
    assert reply.status_code == status


@pytest.mark.parametrize("headers", [{"Origin": "null"}, {"Host": "other.example"}])
def test_a_refusal_has_its_protocols_shape(headers):
    client = client_of()
    anthropic = client.post("/v1/messages", headers=headers).json()
    assert (anthropic["type"], anthropic["error"]["type"]) == ("error", "permission_error")
    openai = client.post("/v1/responses", headers=headers).json()
    assert openai["error"]["code"] == f"{next(iter(headers)).lower()}_not_allowed"


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(("healthy", "status"), [(True, 200), (False, 503)])
def test_ping_answers_as_health_does_with_no_key(method, healthy, status):
    client = client_of(healthy=healthy, api_key="key")
    reply = client.request(method, "/ping")
    assert (reply.status_code, reply.json()) == (status, client.get("/health").json())


def test_a_real_server_runs_curls_post_and_not_a_pages(server):
    def status(**headers):
        headers["Content-Type"] = "text/plain"
        body = '{"prompt": "a", "max_tokens": 1}'
        return server.http.post("/v1/completions", content=body, headers=headers).status_code

    assert [status(), status(Origin=server.url)] == [200, 200]
    assert [status(Origin="https://other.example"), status(Host="other.example")] == [403, 403]
