"""Images by URL. Every connection here goes to a server of this file's own, on loopback."""

import asyncio
import contextlib
import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from dovetail_engine import RequestError, SamplingParams
from dovetail_engine.images import fetching, limits
from dovetail_engine.images.fetching import is_forbidden
from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions, OptionsError
from dovetail_engine.text.chat import Chat
from tests.engine.images.pictures import image_part, picture, saved, say

FILES = [saved(picture(seed=seed)) for seed in range(12)]


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1).startswith(b"G"):
            super().handle()
        else:
            self.wfile.write(b"This is not TLS.")

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        _, route, rest = self.path.partition("?")[0].split("/", 2)
        with contextlib.suppress(ConnectionError):
            getattr(self, route)(unquote(rest))

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def image(self, number):
        self.reply(200, FILES[int(number)])

    def redirect(self, location):
        self.reply(302, Location=location or self.path, Set_Cookie="a=b")

    def status(self, code):
        self.reply(int(code), FILES[0])

    def zeros(self, count):
        self.reply(200, bytes(int(count)))

    def gzipped(self, count):
        self.reply(200, gzip.compress(FILES[0] + bytes(int(count))), Content_Encoding="gzip")

    def promised(self, count):
        self.reply(200, FILES[0], Content_Length=count)

    def drip(self, _):
        self.reply(200)
        while not self.server.stopping.wait(0.02):
            self.wfile.write(b"a")

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.stopping = threading.Event()
        server.name = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.stopping.set()
        server.shutdown()


@pytest.fixture(scope="module")
def allowing(tiny_vision):
    checkpoint = Checkpoint(str(tiny_vision()))
    return lambda *hosts: InputProcessor.load(
        checkpoint, EngineOptions(allowed_media_domains=hosts)
    )


def chat_of(*urls):
    return Chat([say("user", *map(image_part, urls))], {})


def files_of(processor, chat):
    return [each.data for each in processor.chat_requests("a", chat, SamplingParams())[0].images]


def refusal(processor, *urls):
    with pytest.raises(RequestError) as caught:
        files_of(processor, chat_of(*urls))
    assert caught.value.param.startswith("messages[0].content[")
    assert "secret" not in str(caught.value)
    return str(caught.value)


def redirect(host, location):
    return f"{host.url}/redirect/{quote(location, safe='')}"


def test_a_url_is_refused_by_default(allowing, host):
    assert "allowed_media_domains" in refusal(allowing(), f"{host.url}/image/0?secret")
    assert not allowing().needs_fetching(chat_of(f"{host.url}/image/0"))
    assert not host.seen


def test_fetched_and_inline_images_keep_their_order(allowing, host):
    urls = [f"{host.url}/image/{number}" for number in range(1, 11)]
    chat = chat_of(FILES[0], *urls, redirect(host, "/image/11"))
    assert files_of(allowing(host.name), chat) == FILES


def test_a_server_can_tell_which_chats_would_wait_for_a_host(allowing, host):
    processor = allowing(host.name)
    assert processor.needs_fetching(chat_of(FILES[0], f"{host.url}/image/1"))
    assert not processor.needs_fetching(chat_of(FILES[0]))
    assert not host.seen


def test_a_blocking_call_works_under_a_running_loop(allowing, host):
    async def in_a_notebook():
        return files_of(allowing(host.name), chat_of(f"{host.url}/gzipped/0"))

    assert asyncio.run(in_a_notebook()) == FILES[:1]


def test_a_host_must_match_exactly_and_so_must_its_port(allowing, host):
    url = f"http://localhost:{host.server_port}/image/0"
    for entry in ("localhost", "localhost:1", f"host:{host.server_port}", host.name):
        assert "does not list" in refusal(allowing(entry), url)
    assert not host.seen


def test_a_url_that_only_looks_allowed_reaches_nothing(allowing, host):
    other = f"localhost:{host.server_port}"
    for url in (
        f"http://{host.name}@{other}/image/0",
        f"http://{host.name}\\@{other}/image/0",
        f"http://{other}\\@{host.name}/image/0",
        f"http://{other}#@{host.name}/image/0",
        f"http://user:secret@{host.name}/image/0",
        "http://127.0.0.1:99999/",
        "http://[/",
        "http://",
    ):
        assert "has a URL" in refusal(allowing(host.name), f"{host.url}/image/0", url)
    assert not host.seen


def test_every_redirect_is_checked(allowing, host, tmp_path):
    processor = allowing(host.name)
    (tmp_path / "a.png").write_bytes(FILES[0])
    elsewhere = redirect(host, redirect(host, f"http://localhost:{host.server_port}/image/0"))
    assert "redirects to one on 'localhost" in refusal(processor, elsewhere)
    assert "not http(s)" in refusal(processor, redirect(host, (tmp_path / "a.png").as_uri()))
    assert "more than 5 times" in refusal(processor, redirect(host, ""))
    assert all(path.startswith("/redirect") for path, _ in host.seen)


def test_no_proxy_credential_or_cookie_is_used(allowing, host, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login user password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, host.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    files_of(allowing(host.name), chat_of(redirect(host, "/image/0")))
    path, headers = host.seen[-1]
    assert path == "/image/0"  # A proxy is sent the whole URL.
    assert not {"Authorization", "Cookie"} & {*headers}


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["status/404?secret"], "status 404"),
        (["status/302"], "status 302"),
        (["promised/9000?secret"], "cut off"),
        (["promised/10001"], "limit for one image"),
        (["zeros/10001"], "limit for one image"),
        (["gzipped/1000000"], "limit for one image"),
        (["zeros/9000"] * 3, "request's images past"),
        (["zeros/10"], "must be JPEG, PNG, WebP or GIF"),
    ],
)
def test_a_bad_reply_names_its_cause(allowing, host, monkeypatch, paths, cause):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 20_000)
    assert cause in refusal(allowing(host.name), *(f"{host.url}/{path}" for path in paths))


def test_a_host_without_tls_or_without_a_server_names_its_cause(allowing, host):
    assert "TLS" in refusal(allowing(host.name), f"https://{host.name}/image/0?secret")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot be reached" in refusal(allowing(name), f"http://{name}/secret")


def test_a_host_that_drips_runs_out_of_time(allowing, host, monkeypatch):
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
    message = refusal(allowing(host.name), FILES[0], f"{host.url}/drip/")
    assert message.startswith("messages[0].content[1] was not fetched in the 0.3 s")


def test_link_local_and_metadata_addresses_are_forbidden_in_every_spelling():
    forbidden = ["169.254.169.254", "::ffff:169.254.1.1", "64:ff9b::a9fe:a9fe", "fe80::1%eth0"]
    forbidden += ["fd00:ec2::254", "100.100.100.200", "0.0.0.0", "::", "224.0.0.1"]
    assert all(map(is_forbidden, forbidden))
    assert not any(map(is_forbidden, ["10.0.0.1", "127.0.0.1", "192.0.2.1", "2001:db8::1"]))


def test_a_name_is_resolved_once_and_its_addresses_are_checked(allowing, host, monkeypatch):
    """The server's own address plays the forbidden one, so a failure here reaches nothing else."""
    asked = []

    def resolve(name, port, *_, **__):
        asked.append(name)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    name = f"pictures.test:{host.server_port}"
    processor = allowing(name.upper(), host.name)
    assert files_of(processor, chat_of(f"http://{name}/image/0")) == FILES[:1]
    assert asked == ["pictures.test"]
    monkeypatch.setattr(fetching, "is_forbidden", lambda address: address == "127.0.0.1")
    for url in (f"http://{name}/image/1", f"{host.url}/image/1"):
        assert "link-local" in refusal(processor, url)
    assert len(host.seen) == 1


@pytest.mark.parametrize("entry", ["*", "*.a.com", "https://a.com", "a.com/b", "a:65536", "", 1])
def test_the_setting_takes_only_exact_hosts(entry):
    with pytest.raises(OptionsError, match="allowed_media_domains takes exact hosts"):
        EngineOptions(allowed_media_domains=[entry])
