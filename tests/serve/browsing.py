"""Headless Chromium, kept off the network, and the playground as a user drives it."""

import contextlib
import json
import math
import shutil

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


def fill(page, **settings):
    for label, value in settings.items():
        page.get_by_label(label.replace("_", " ")).fill(str(value))


def uploads(files):
    """Files, given as bytes by name, that each claim to be a PNG."""
    return [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]


def attach(page, files):
    page.locator("[type=file]").set_input_files(uploads(files))


def send(page, message):
    page.get_by_label("Message").fill(message)
    page.get_by_label("Message").press("Enter")


def finished(reply):
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def ask(page, message):
    send(page, message)
    return finished(page.locator(".reply").last)


def entry(token, probability=0.5, others=()):
    """A logprob entry, for a token given as text or bytes."""
    data = token if isinstance(token, bytes) else token.encode()
    own = {"token": data.decode(errors="backslashreplace"), "logprob": math.log(probability)}
    top = [own, *({"token": other, "logprob": math.log(0.1)} for other in others)]
    return own | {"bytes": [*data], "top_logprobs": top}


def chunk(*entries, finish_reason=None, thinking_closed_by=None, **delta):
    ending = {"finish_reason": finish_reason, "thinking_closed_by": thinking_closed_by}
    return {"choices": [{"delta": delta, "logprobs": {"content": entries}} | ending]}


def script(page, *chunks, done=True):
    """Answer the page's chat requests with these chunks, and a comment before each."""
    events = [*map(json.dumps, chunks), *["[DONE]"] * done]
    body = "".join(f": keep-alive\n\ndata: {event}\n\n" for event in events)
    page.route("**/chat/completions", lambda r: r.fulfill(body=body, headers={"X-Seed": "1"}))
