"""Images through the three protocols, on a tiny model in this process."""

import base64
import gc
import gzip
import http.server
import json
import logging
import shutil
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import safetensors.torch

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.text.messages import UNREADABLE_PART_NOTE
from dovetail_serve.cluster.engine_server import EngineServer
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.http import image_memory
from tests.serve.image_requests import (
    CHAT,
    MESSAGES,
    PROTOCOLS,
    RESPONSES,
    answer,
    asking,
    data_url,
    image_part,
    limited,
    picture,
    reporting,
)
from tests.serve.in_process import served_in_process
from tests.serve.protocols import anthropic_client, described
from tests.serve.waiting import wait_until

SETTINGS = {"served_model_name": "m", "device": "cpu", "kv_cache_gb": 0.01, "replay_cache_mb": 0}
WIDE = picture(1, 60, 20)
TALL = picture(2, 30, 50, "JPEG")
CUT_OFF = picture(3, 64, 64)[:5000]
DRAW = {"temperature": 0.5, "seed": 1}
"""A tiny model's greedy answer soon repeats itself, whatever it was shown."""
each_protocol = pytest.mark.parametrize("path", PROTOCOLS)


class PictureHost(http.server.BaseHTTPRequestHandler):
    waiting = threading.Semaphore(0)
    release = threading.Event()

    def do_GET(self):
        if self.path == "/slow":
            self.waiting.release()
            self.release.wait(25)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(WIDE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), PictureHost) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(scope="module")
def seeing(tiny_vision, host):
    settings = SETTINGS | {"allowed_media_domains": host, "max_images": 12}
    with served_in_process(model=str(tiny_vision()), **settings) as server:
        yield server


@pytest.fixture(scope="module")
def text_only(tiny_vision):
    with served_in_process(
        model=str(tiny_vision()), language_model_only=True, **SETTINGS
    ) as server:
        yield server


@pytest.fixture(scope="module")
def direct(tiny_vision):
    """The drawn text and the prompt's length from `LLM`, which has no protocol and no upload."""
    llm = LLM(tiny_vision(), device="cpu", kv_cache_gb=0.01)

    def chat(body):
        (output,) = llm.chat(body["messages"], SamplingParams(**DRAW, max_tokens=40))
        return output.outputs[0].text, len(output.prompt_token_ids)

    return chat


def refusal(server, path, body, status=400):
    return described(server, path, status, **body)["error"]["message"]


def card(server):
    return server.http.get("/v1/models").json()["data"][0]


@pytest.mark.parametrize("body", [asking, reporting])
def test_each_protocol_gives_the_answer_to_its_images(seeing, direct, body):
    expected = direct(body(CHAT, WIDE, TALL))
    assert expected[0] != direct(body(CHAT, picture(9, 60, 20), TALL))[0]
    for path in PROTOCOLS:
        assert answer(seeing, path, body(path, WIDE, TALL), 40, **DRAW) == expected


@pytest.mark.parametrize("body", [asking, reporting])
def test_the_counts_are_those_of_the_usage(seeing, body):
    chat = body(CHAT, WIDE, TALL)
    reply = described(seeing, CHAT, **chat, max_tokens=1, return_token_ids=True)
    tokenized = described(seeing, "/tokenize", **chat)
    counted = anthropic_client(seeing).messages.count_tokens(
        model="m", **body(MESSAGES, WIDE, TALL)
    )
    assert tokenized["tokens"] == reply["prompt_token_ids"]
    assert counted.input_tokens == tokenized["count"] == reply["usage"]["prompt_tokens"]
    # The images have 3 × 1 and 2 × 3 tiles, and each has an overview. A tile has 16 tokens.
    assert tokenized["image_tokens"] == (4 + 7) * 16


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_low_detail_leaves_one_tile(seeing, path):
    _, full = answer(seeing, path, asking(path, WIDE), tokens=1)
    _, low = answer(seeing, path, asking(path, image_part(path, WIDE, detail="low")), tokens=1)
    assert full - low > 3 * 16


@each_protocol
def test_the_description_has_images_where_they_are_taken(seeing, path):
    description = seeing.http.get("/openapi.json").json()
    content = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    schema = content["schema"] | {"components": description["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(asking(path, WIDE))
    assert validator.is_valid(reporting(path, WIDE))
    assert not validator.is_valid(asking(path, image_part(path, WIDE) | {"type": "video"}))


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, asking, "messages[0].content[1]"),
        (CHAT, reporting, "messages[2].content[1]"),
        (RESPONSES, asking, "input[0].content[1]"),
        (RESPONSES, reporting, "input[2].output[1]"),
        (MESSAGES, asking, "messages[0].content[1]"),
        (MESSAGES, reporting, "messages[2].content[0].content[1]"),
    ],
)
@pytest.mark.parametrize("bad", [b"GIF89a", CUT_OFF], ids=["by the ingress", "by the replica"])
def test_a_bad_image_is_named_by_its_place_in_the_protocol(seeing, path, body, field, bad):
    prompt = {CHAT: {}, RESPONSES: {"instructions": "Be."}, MESSAGES: {"system": "Be."}}[path]
    message = refusal(seeing, path, body(path, WIDE, bad) | prompt | {"stream": True})
    assert message.startswith(f"{field} is a ")
    assert "cut off" in message


def test_a_bad_image_fails_only_its_request_and_is_never_repeated(seeing, caplog):
    bad = [CUT_OFF, data_url(WIDE) + "!", data_url(WIDE).removeprefix("data:")]
    bodies = [(path, asking(path, image)) for path in PROTOCOLS for image in bad]
    expected = answer(seeing, CHAT, asking(CHAT, TALL), 200, ignore_eos=True)
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(1) as threads:
        beside = threads.submit(answer, seeing, CHAT, asking(CHAT, TALL), 200, ignore_eos=True)
        said = "".join(refusal(seeing, *each) for each in bodies)
        assert beside.result() == expected
    assert '"status": 400' in caplog.text
    said += caplog.text + seeing.http.get("/metrics").text
    for file in (CUT_OFF, WIDE, TALL):
        assert base64.b64encode(file)[:12].decode() not in said


@pytest.mark.parametrize("body", [asking, reporting])
@pytest.mark.parametrize(
    ("path", "part", "words"),
    [
        (RESPONSES, {"type": "input_image", "file_id": "f"}, "[0].file_id is not supported"),
        (MESSAGES, {"type": "image", "source": {"type": "file"}}, "source.file_id is not supp"),
        (MESSAGES, {"type": "image", "source": "a"}, "[0].source must have the type base64"),
        (RESPONSES, {"type": "input_image"}, "[0] must give its image's URL"),
        (RESPONSES, image_part(RESPONSES, "/etc/hostname"), "path is never read"),
        (MESSAGES, image_part(MESSAGES, "http://localhost:1/a"), "allowed_media_domains"),
    ],
)
def test_an_image_that_cannot_be_had_is_refused_with_the_cause(seeing, body, path, part, words):
    assert words in refusal(seeing, path, body(path, part))


@pytest.mark.parametrize("route", [MESSAGES, "/v1/messages/count_tokens"])
def test_an_image_that_must_keep_its_size_is_refused_if_it_would_shrink(seeing, route):
    def body(side, oversized):
        image = picture(0, side, side)
        part = image_part(MESSAGES, image, transformations={"oversized_image": oversized})
        return reporting(MESSAGES, part) | {"max_tokens": 1}

    described(seeing, route, **body(96, "error"))  # The model's longest edge.
    described(seeing, route, **body(120, "downsize"))
    message = refusal(seeing, route, body(120, "error"))
    assert message.startswith("messages[2].content[0].content[0] is 120 × 120 pixels")


@each_protocol
def test_more_than_max_images_are_refused(seeing, path):
    assert "at most 12" in refusal(seeing, path, asking(path, *[WIDE] * 13))


@each_protocol
def test_without_a_tower_a_tools_image_is_a_note_and_a_users_is_refused(text_only, path):
    note = {"type": "text", "text": UNREADABLE_PART_NOTE}
    expected = answer(text_only, path, reporting(path, note))
    stored = {
        CHAT: {"type": "image_url"},
        RESPONSES: {"type": "input_image", "file_id": "f"},
        MESSAGES: {"type": "image", "source": {"type": "file", "file_id": "f"}},
    }
    for image in (WIDE, stored[path]):
        assert answer(text_only, path, reporting(path, image)) == expected
    error = described(text_only, path, 400, **asking(path, WIDE))["error"]
    assert "language_model_only" in error["message"]
    assert path != RESPONSES or error["code"] == "unsupported_parameter"


def test_a_checkpoint_with_no_weights_for_its_tower_reads_text(tiny_vision, text_only, tmp_path):
    folder = shutil.copytree(tiny_vision(), tmp_path / "stripped")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: t for name, t in tensors.items() if "text_model" in name or "lm_head" in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with served_in_process(model=str(folder), **SETTINGS) as server:
        body = reporting(CHAT, WIDE)
        assert answer(server, CHAT, body) == answer(text_only, CHAT, body)
        assert "no weights for a vision tower" in refusal(server, CHAT, asking(CHAT, WIDE))
        assert card(server)["input_modalities"] == ["text"]


def test_only_answers_with_images_have_the_towers_fingerprint(seeing, text_only):
    listed = card(seeing)
    plain = card(text_only)
    assert (listed["input_modalities"], plain["input_modalities"]) == (["text", "image"], ["text"])
    assert listed["system_fingerprint"] == plain["system_fingerprint"]
    assert plain["image_fingerprint"] is None
    assert listed["image_fingerprint"] not in (None, listed["system_fingerprint"])
    for path in PROTOCOLS:
        for images, field in [([], "system_fingerprint"), ([WIDE], "image_fingerprint")]:
            reply = described(seeing, path, **asking(path, *images), **limited(path, 1))
            assert reply["system_fingerprint"] == listed[field]


@each_protocol
def test_a_url_on_a_listed_host_gives_the_answer_to_its_file(seeing, host, path):
    fetched = answer(seeing, path, reporting(path, f"http://{host}/wide.png"))
    assert fetched == answer(seeing, path, reporting(path, WIDE))


def test_slow_fetches_leave_threads_for_other_requests(seeing, host):
    slow = asking(CHAT, f"http://{host}/slow") | {"max_tokens": 1}
    with ThreadPoolExecutor(6) as threads:  # That is more than there are for small bodies.
        replies = [threads.submit(seeing.post, CHAT, **slow) for _ in range(6)]
        try:
            assert all(PictureHost.waiting.acquire(timeout=20) for _ in replies)
            described(seeing, CHAT, **asking(CHAT, TALL), max_tokens=1)
            assert not any(reply.done() for reply in replies)
        finally:
            PictureHost.release.set()
    assert {reply.result().status_code for reply in replies} == {200}


@pytest.fixture(scope="module")
def photos():
    """Ten files of over 3 MB."""
    files = [picture(seed, 1200, 850, compress_level=0) for seed in range(10)]
    assert min(map(len, files)) > 3e6
    return files


def test_a_chat_with_ten_large_photos_is_answered(seeing, direct, photos):
    expected = direct(asking(CHAT, *photos))
    assert answer(seeing, MESSAGES, asking(MESSAGES, *photos), 40, **DRAW) == expected
    body = asking(CHAT, *photos) | DRAW | {"n": 3, "max_tokens": 40}
    # Some encoders escape every slash.
    content = gzip.compress(json.dumps(body, indent=2).encode().replace(b"/", b"\\/"), 0)
    reply = seeing.http.post(CHAT, content=content, headers={"Content-Encoding": "gzip"}).json()
    assert reply["choices"][0]["message"]["content"] == expected[0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (lambda long: asking(CHAT, text=long), "Apart from its images"),
        (lambda long: asking(CHAT, WIDE) | {"metadata": {"data": long}}, "Apart from its images"),
        (lambda long: asking(CHAT, f"http://localhost/{long}"), "Apart from its images"),
        (lambda long: asking(CHAT, f"data:;base64,{long * 4}"), "larger than 32 MiB"),
        (lambda long: asking(CHAT, *[f"data:;base64,{long}"] * 11), "128 MiB together"),
    ],
    ids=["text", "text under an image's key", "a URL", "one image", "all the images"],
)
def test_only_the_data_of_images_may_take_a_body_past_the_usual_limit(seeing, fields, words):
    assert words in refusal(seeing, CHAT, fields("A" * limits.MAX_BODY_BYTES), 413)


def status_line(server, path, length):
    """Declare a body's length, and send none of it."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(head.encode())
        return connection.recv(12)


def test_a_body_past_its_routes_limit_is_refused_unread(seeing, text_only):
    for server, path, limit in [
        (seeing, CHAT, 192 << 20),
        (seeing, "/v1/completions", 16 << 20),
        (text_only, CHAT, 16 << 20),
    ]:
        assert status_line(server, path, limit + 1) == b"HTTP/1.1 413"


def test_large_bodies_share_a_bound_on_memory_that_small_ones_pass(seeing, photos, monkeypatch):
    monkeypatch.setattr(image_memory, "MAX_HELD_BYTES", 20 << 20)
    large = asking(CHAT, *photos[:2]) | {"max_tokens": 1}
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {30 << 20}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", seeing.port)) as unfinished:
        unfinished.sendall(head.encode() + b" " * (17 << 20))
        wait_until(lambda: seeing.post(CHAT, **large).status_code == 429)
        described(seeing, CHAT, **asking(CHAT, WIDE), max_tokens=1)
    wait_until(lambda: seeing.post(CHAT, **large).status_code == 200)


def test_an_answer_tries_again_if_a_piece_of_its_images_is_lost(seeing, photos, monkeypatch):
    body = asking(CHAT, photos[0])
    expected = answer(seeing, CHAT, body, 40, **DRAW)
    upload = EngineServer.upload
    tickets = []

    def lose_the_second(server, piece):
        tickets.append(piece.ticket)
        return len(tickets) != 2 and upload(server, piece)

    monkeypatch.setattr(EngineServer, "upload", lose_the_second)
    assert answer(seeing, CHAT, body, 40, **DRAW) == expected
    assert len(set(tickets)) == 2


@pytest.mark.parametrize(
    ("last", "status"),
    [(TALL, 200), (b"GIF89a", 400), (CUT_OFF, 400)],
    ids=["answered", "header", "pixels"],
)
def test_a_requests_images_are_freed_without_a_garbage_collection(seeing, last, status):
    body = asking(CHAT, WIDE + bytes(2 << 20), last) | {"max_tokens": 1}
    content = json.dumps(body).encode()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            assert seeing.http.post(CHAT, content=content).status_code == status
        # The engine may still hold the last one.
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 7 << 20, 5)
    finally:
        tracemalloc.stop()
        gc.enable()
