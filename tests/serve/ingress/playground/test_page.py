"""The playground's own behaviour, under a route prefix, with streams that the test feeds."""

import json

import pytest
from playwright.sync_api import expect

from tests.serve import browsing
from tests.serve.browsing import chunk, entry, fill, finished, send

pytestmark = pytest.mark.skipif(not browsing.CHROMIUM, reason="needs chromium on PATH")

URL = "http://127.0.0.1:8000/llm"  # Playwright answers every request, so none leaves the browser.
FED_BY_HAND = """
const realFetch = fetch;
window.sent = [];
window.fetch = async (path, options) => {
  if (!path.endsWith("completions")) return realFetch(path, options);
  sent.push(JSON.parse(options.body));
  const body = new ReadableStream({ start(stream) {
    window.feed = (text) => stream.enqueue(new TextEncoder().encode(text));
    options.signal.onabort = () => stream.error();
  }});
  return new Response(body, { headers: { "X-Seed": "7" } });
};
"""
LONG = [chunk(entry("line\n"), content="line\n")] * 60


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as launched:
        yield launched


def list_models(page, can_chat):
    cards = [{"id": name, "can_chat": each} for name, each in can_chat.items()]
    page.route(f"{URL}/v1/models", lambda route: route.fulfill(json={"data": cards}))


@pytest.fixture
def page(offline_page):
    page = offline_page
    list_models(page, {"m": True})
    page.add_init_script(FED_BY_HAND)
    page.goto(URL)
    expect(page.locator("#model")).to_have_text("m")
    return page


def reload(page):
    """Wait for the list of models too, since no message is sent before it has come."""
    page.reload()
    expect(page.locator("#model")).to_have_text("m")


def feed(page, *chunks, done=False):
    events = [*map(json.dumps, chunks), *[json.dumps(chunk(finish_reason="stop")), "[DONE]"] * done]
    page.evaluate("text => feed(text)", "".join(f": ping\n\ndata: {data}\n\n" for data in events))


def answer(page, question, *chunks):
    send(page, question)
    feed(page, *chunks, done=True)
    return finished(page.locator(".reply").last)


def word(text):
    return chunk(entry(text, others=["other"]), content=text)


def test_a_models_name_stays_text(page):
    list_models(page, {"m": True, "<b>tuned</b>": True})
    page.reload()
    page.get_by_label("Model").select_option(label="<b>tuned</b>")
    expect(answer(page, "Hello", word("Hi")).locator(".author")).to_have_text("<b>tuned</b>")
    assert page.evaluate("sent[0].model") == "<b>tuned</b>"


def test_with_no_model_that_can_chat_nothing_is_sent(page):
    list_models(page, {"vectors": False})
    page.reload()
    expect(page.locator("#model")).to_have_text("No model that can chat")
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("This server has no model that can chat.")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    assert page.evaluate("sent") == []


def test_stop_works_while_the_list_is_awaited(page):
    page.route(f"{URL}/v1/models", lambda route: None)
    page.reload()
    send(page, "Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Hello")
    assert page.evaluate("sent") == []


def test_a_double_click_neither_stops_the_answer_nor_sends_the_draft(page):
    fill(page, Message="Hello")
    page.get_by_role("button", name="Send").dblclick()
    feed(page, word("Hi"))
    expect(page.locator(".reply[aria-busy=true] .answer")).to_have_text("Hi")
    fill(page, Message="A draft")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.locator(".figures")).to_contain_text("stopped")
    assert page.get_by_label("Message").input_value() == "A draft"
    assert page.evaluate("sent.length") == 1


def test_an_old_error_goes_when_the_next_request_starts(page):
    failure = {"error": {"message": "It broke."}}
    for chunks in ([word("Half"), failure], [failure]):
        send(page, "Hello")
        expect(page.get_by_text("It broke.").filter(visible=True)).to_have_count(0)
        feed(page, *chunks)
        expect(page.locator("main").get_by_text("It broke.").last).to_be_visible()
    send(page, "Again")
    expect(page.get_by_text("It broke.").filter(visible=True)).to_have_count(0)
    expect(page.locator(".figures").first).to_contain_text("ended by an error")


@pytest.mark.parametrize("differs", [False, True])
def test_the_verdict_of_a_long_replay_is_in_view_and_green_only_if_identical(page, differs):
    answer(page, "Hello", *LONG, word("a"))
    page.get_by_role("button", name="Replay").click()
    feed(page, *LONG, word("b" if differs else "a"), done=True)
    verdict = page.locator(".replay .verdict")
    expect(verdict).to_contain_text("differs from token 61" if differs else "identical")
    expect(verdict).to_be_in_viewport(ratio=0.9)
    red, green, _ = verdict.evaluate("v => getComputedStyle(v).color.match(/\\d+/g).map(Number)")
    assert (red > green) == differs


def test_the_conversation_survives_a_reload_and_the_key_does_not(page):
    fill(page, API_key="sesame", System_prompt="Be brief.")
    figures = answer(page, "<b>One", word("Un"), word("o")).locator(".figures").text_content()
    send(page, "Two")
    feed(page, word("Du"))
    expect(page.locator(".answer").last).to_have_text("Du")
    fill(page, Message="Three")
    reload(page)
    expect(page.locator(".question, .answer")).to_have_text(["<b>One", "Uno", "Two", "Du"])
    assert page.locator(".figures").first.text_content() == figures
    page.locator(".token").first.hover()
    expect(page.get_by_role("tooltip")).to_contain_text("other")
    assert page.get_by_label("API key").input_value() == ""
    assert "sesame" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_label("Message").press("Enter")
    contents = [message["content"] for message in page.evaluate("sent[0].messages")]
    assert contents == ["Be brief.", "<b>One", "Uno", "Two", "Du", "Three"]
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


@pytest.mark.parametrize(
    "damage",
    [
        "text.slice(0, 50)",
        "text.replace('\"One\"', '{}')",
        "text.replace('choices', 'x')",
        "text.replace('top_logprobs', 'x')",
    ],
)
def test_damaged_stored_state_gives_an_empty_chat_that_works(page, damage):
    answer(page, "One", word("Uno"))
    page.add_init_script(
        f"for (const [key, text] of Object.entries(sessionStorage)) sessionStorage[key] = {damage}"
    )
    reload(page)
    answer(page, "Two", word("Due"))
    expect(page.locator(".question, .answer")).to_have_text(["Two", "Due"])


def test_following_the_stream_survives_opening_the_settings(page):
    page.set_viewport_size({"width": 320, "height": 640})
    send(page, "Hello")
    feed(page, *LONG)
    page.get_by_role("button", name="Settings").click()
    feed(page, *LONG)
    expect(page.locator(".token")).to_have_count(120)
    page.get_by_role("button", name="Settings").click()
    feed(page, *LONG, word("last"))
    expect(page.get_by_text("last", exact=True)).to_be_in_viewport()


def test_the_link_to_the_docs_keeps_the_route_prefix(page):
    link = page.get_by_role("link", name="API docs")
    assert link.evaluate("link => link.href") == f"{URL}/docs"
