"""The playground, in headless Chromium."""

import contextlib
import math

import pytest
from playwright.sync_api import expect

from tests.serve import browsing
from tests.serve.browsing import ask, chunk, entry, fill, finished, script, send
from tests.serve.in_process import served_in_process
from tests.serve.running import dovetail_serve
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.skipif(not browsing.CHROMIUM, reason="needs chromium on PATH")

PHONE = {"width": 320, "height": 640}


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as launched:
        yield launched


@contextlib.contextmanager
def opened(browser, server):
    """The open page. It may raise no error, break no policy, and ask for nothing but the API."""
    page, faults, asked = browser.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line))
    page.on("request", lambda request: asked.add(request.url.removeprefix(server.url)))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("smol")
    yield page
    page.close()
    assert not faults and asked <= {"/", "/v1/models", "/v1/chat/completions"}


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        yield page


@pytest.fixture
def caching_server(tiny_model):
    """A server with a replay cache, which the shared one has turned off."""
    with served_in_process(
        model=str(tiny_model()), served_model_name="smol", device="cpu"
    ) as server:
        yield server


@pytest.fixture
def caching_page(browser, caching_server):
    with opened(browser, caching_server) as page:
        yield page


def last_chat(server):
    return [each for each in server.logged_requests() if each["method"] == "POST"][-1]


def text(locator):
    return locator.text_content()


def test_a_conversation_shows_the_apis_tokens_and_their_probabilities(page, client):
    seed, messages = 2**64 - 3, [{"role": "system", "content": "Be brief."}]
    fill(page, System_prompt="Be brief.", Temperature=1.2, Max_tokens=12, Seed=seed)
    for question in ("Name a river.", "And another?"):
        reply = ask(page, question)
        messages.append({"role": "user", "content": question})
        given = {"temperature": 1.2, "max_tokens": 12, "seed": seed, "top_logprobs": 5}
        choice = client.chat.completions.create(
            model="smol", messages=messages, logprobs=True, **given
        ).choices[0]
        messages.append({"role": "assistant", "content": choice.message.content})
        assert text(reply.locator(".answer")) == choice.message.content

    entries, tokens = [e for e in choice.logprobs.content if e.bytes], reply.locator(".token")
    assert tokens.all_text_contents() == [e.token for e in entries]
    doubts = tokens.evaluate_all("all => all.map(t => +t.style.getPropertyValue('--doubt'))")
    assert doubts == pytest.approx([1 - math.exp(e.logprob) for e in entries], abs=1e-3)
    tokens.first.hover()
    shown = page.get_by_role("tooltip").locator("code").all_text_contents()
    assert shown[:5] == [other.token.replace(" ", "·") for other in entries[0].top_logprobs]
    first, rate, count, used, *_ = reply.locator(".figures span").all_text_contents()
    assert first.startswith("first token ") and float(rate.removesuffix(" tok/s")) > 0
    assert (count, used) == (f"{len(choice.logprobs.content)} tokens", f"seed {seed}")


def test_a_replay_computes_the_same_answer_whatever_the_settings_have_become(
    caching_page, caching_server
):
    page, server = caching_page, caching_server
    fill(page, Temperature=2, Max_tokens=12)
    first = text(ask(page, "Invent a word.").locator(".answer"))
    fill(page, Temperature=0, Seed=5)
    from_cache = server.metric("replayed_tokens_total")
    for _ in range(2):
        with page.expect_request("**/chat/completions") as sent:
            page.get_by_role("button", name="Replay").click()
        replay = finished(page.locator(".replay"))
        assert text(replay.locator(".answer")) == first
        assert text(replay.locator(".verdict")) == "Replay: identical"
    assert server.metric("replayed_tokens_total") == from_cache
    # The cache was there to be used: it answers the very same request.
    assert server.post("/v1/chat/completions", **sent.value.post_data_json).status_code == 200
    assert server.metric("replayed_tokens_total") > from_cache

    script(page, chunk(entry("<other>"), content="<other>", finish_reason="stop"))
    page.get_by_role("button", name="Replay").click()
    expect(page.locator(".replay .verdict")).to_have_text("Replay: differs from token 1 on")


def test_stop_keeps_the_text_and_frees_the_server(page, server):
    fill(page, Temperature=5, Seed=1)  # Too hot to come to an end by itself.
    send(page, "Tell a long story.")
    expect(page.locator(".token").nth(2)).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    reply = finished(page.locator(".reply"))
    assert "stopped" in text(reply.locator(".figures")) and text(reply.locator(".answer"))
    wait_until(server.idle)
    wait_until(lambda: last_chat(server)["status"] == 499)
    fill(page, Max_tokens=1)
    assert "cut at the token limit" in text(ask(page, "Go on.").locator(".figures"))


def test_markup_stays_text(page):
    fill(page, Temperature=0, Max_tokens=24)
    reply = ask(page, "Write an HTML page with <h1>Hello</h1> in it. Give only the code.")
    assert "<" in text(reply.locator(".answer"))
    markup = '<img src=x onerror="alert(1)"><b>&amp;'
    tokens = [entry(markup, others=[markup + "<i>"])]
    failure = {"error": {"message": markup}}
    script(page, chunk(*tokens, reasoning=markup), chunk(*tokens, content=markup), failure)
    reply = ask(page, markup)
    reply.locator(".answer .token").hover()
    for selector in (".question", ".thought", ".answer", ".failure", "#inspector .drawn code"):
        assert text(page.locator(selector).last).replace("·", " ") == markup
    assert page.locator(".text :not(.token), .token *, .failure *, code *").count() == 0


def test_a_thought_folds_and_characters_split_over_tokens_come_whole(page):
    smile = [entry(bytes([byte])) for byte in "🙂".encode()]
    script(
        page,
        chunk(entry("<think>"), entry("\n"), content=""),
        chunk(entry("think", 0.25), reasoning="think"),
        chunk(reasoning="."),
        chunk(entry(".\n"), entry("</think>"), content=""),
        chunk(entry("\n\nHi", 1), content="Hi"),
        chunk(*smile[:2], content="🙂"),
        chunk(*smile[2:], content="", finish_reason="stop", thinking_closed_by="budget"),
    )
    page.get_by_label("Effort").select_option("low")
    page.get_by_label("End on a loop").check()
    fill(page, Token_budget=0)
    with page.expect_request("**/chat/completions") as sent:
        reply = ask(page, "Hello")
    wanted = {"reasoning_effort": "low", "thinking_token_budget": 0, "loop_stop": True}
    assert wanted.items() <= sent.value.post_data_json.items()
    assert not {"temperature", "seed", "confidence_stop"} & sent.value.post_data_json.keys()

    expect(reply.locator(".thought")).to_be_hidden()
    reply.get_by_text("Thinking, ended by the budget").press("Enter")
    expect(reply.locator(".thought")).to_be_visible()
    assert text(reply.locator(".thought")) + text(reply.locator(".answer")) == "think.Hi🙂"
    tokens = reply.locator(".token")
    assert tokens.all_text_contents() == ["think", ".", "Hi", "🙂"]
    doubts = tokens.evaluate_all("all => all.map(t => +t.style.getPropertyValue('--doubt'))")
    assert doubts == pytest.approx([0.75, 0.5, 0, 15 / 16], abs=1e-3)


def test_the_keyboard_reaches_each_tokens_alternatives(page):
    words = [chunk(entry(word, others=[f"not-{word}"]), content=word) for word in "abc"]
    script(page, *words, chunk(finish_reason="stop"))
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Hello\n")
    finished(page.locator(".reply"))
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Replay")).to_be_focused()
    for key, word in [("Shift+Tab", "a"), ("ArrowRight", "b"), ("End", "c"), ("ArrowLeft", "b")]:
        page.keyboard.press(key)
        expect(page.get_by_role("tooltip")).to_contain_text(f"not-{word}10.0%")
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Replay")).to_be_focused()


def test_a_refused_message_is_kept_and_a_broken_stream_is_reported(page):
    fill(page, Repetition_penalty=0)
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("repetition_penalty")
    expect(page.get_by_label("Repetition penalty")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("Hello")
    assert page.locator(".reply, .question").count() == 0

    script(page, chunk(entry("Half"), content="Half"), done=False)
    reply = ask(page, "Hello")
    assert text(reply.locator(".answer")) == "Half" and "lost" in text(reply.locator(".failure"))
    page.get_by_role("button", name="New chat").click()
    with page.expect_request("**/chat/completions") as sent:
        ask(page, "Again")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Again"}]


def test_it_fits_a_phone_and_follows_the_dark_scheme(page):
    page.set_viewport_size(PHONE)
    script(page, chunk(entry("w" * 200), content="w" * 200, finish_reason="stop"))
    ask(page, "m" * 200).locator(".token").click()
    box = page.get_by_role("tooltip").bounding_box()
    assert 0 <= box["x"] <= PHONE["width"] - box["width"]
    overflows = "node => node.scrollWidth > node.clientWidth"
    assert not any(page.locator(part).evaluate(overflows) for part in ("html", "#scroller"))
    expect(page.get_by_label("API key")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert not page.locator("#settings").evaluate(overflows)

    red = "body => +getComputedStyle(body).backgroundColor.match(/\\d+/)[0]"
    light = page.locator("body").evaluate(red)
    page.emulate_media(color_scheme="dark")
    assert page.locator("body").evaluate(red) < 64 < 192 < light


def keep_talking(route):
    route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})


@pytest.mark.slow
def test_a_server_with_a_key_gives_the_page_and_answers_once_the_key_is_in(
    browser, smollm2, tmp_path
):
    # With this template the model starts inside a thought, which the budget then closes.
    (tmp_path / "thinks.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    flags = "--api-key", "sésame", "--chat-template", tmp_path / "thinks.jinja"
    with dovetail_serve(tmp_path, smollm2, *flags) as server, browser.new_page() as page:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text("The API key is missing or wrong.")
        expect(page.get_by_label("API key")).to_be_focused()
        fill(page, API_key="sésame", Token_budget=12, Max_tokens=40, Temperature=0)
        page.route("**/chat/completions", keep_talking)
        reply = ask(page, "Why is the sky blue?")
        assert text(reply.locator("summary")) == "Thinking, ended by the budget"
        for part in (reply.locator(".thought"), reply.locator(".answer")):
            assert "".join(part.locator(".token").all_text_contents()) == text(part) != ""
        assert "</think>" not in text(reply)
