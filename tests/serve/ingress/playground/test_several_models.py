"""The playground and /docs in a browser, on a server with several kinds of model and a key."""

import shutil
import time

import pytest
from playwright.sync_api import expect

from dovetail_engine.core.engine import Engine
from dovetail_serve.ingress.control import routes as control
from tests import tiny
from tests.adapters import save_adapter
from tests.serve import browsing
from tests.serve.browsing import ask, fill, finished, send
from tests.serve.in_process import served_in_process
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.skipif(not browsing.CHROMIUM, reason="needs chromium on PATH")

KEY = "sesame"
TRAINING = {operation.path for operation in control.routes.operations}
RERANKING = {"/v1/rerank", "/v2/rerank", "/rerank"}
THINKER = "an-organisation-with-a-long-name/A-Thinking-Model-30B-A3B-Instruct-2507-GPTQ-Int4"
THINKING = tiny.TEMPLATE.rpartition("<|start|>")[0] + (
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}{# </think> #}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    base = tiny.save_random(folder / "chat", "llama", {"max_position_embeddings": 1 << 16})
    save_adapter(folder / "adapters" / "tuned", base)
    (shutil.copytree(base, folder / "torn") / "model.safetensors").write_bytes(b"torn")
    (shutil.copytree(base, folder / "plain") / "chat_template.jinja").unlink()
    return folder


@pytest.fixture(scope="module")
def several(folder):
    chat = {"model": str(folder / "chat")}
    models = {
        "embed": {"model": "sentence-transformers/all-MiniLM-L6-v2"},
        "torn": {"model": str(folder / "torn")},
        "plain": {"model": str(folder / "plain")},
        "chat": chat | {"lora_dir": str(folder / "adapters"), "max_model_len": 256},
        THINKER: chat | {"chat_template": THINKING},
    }
    entries = [entry | {"served_model_name": name} for name, entry in models.items()]
    with served_in_process(models=entries, device="cpu", kv_cache_gb=0.05, api_key=KEY) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as launched:
        yield launched


def enter_key(page):
    expect(page.get_by_role("alert")).to_have_text("The API key is missing or wrong.")
    fill(page, API_key=KEY, Max_tokens=6, Seed=1)
    page.get_by_label("API key").blur()
    expect(page.get_by_label("Model")).to_be_visible()


@pytest.fixture
def page(browser, several):
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(several.url)
        enter_key(page)
        yield page
    assert not faults


def offered(page):
    return page.get_by_label("Model").locator("option")


def said(server, model, question, **more):
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "seed": 1, "max_tokens": 6} | more
    return server.post("/v1/chat/completions", **body).json()["choices"][0]["message"]


def test_the_list_has_only_what_can_chat_and_follows_the_adapters(page, folder):
    listed = ["chat", THINKER, "tuned (adapter of chat)"]
    expect(offered(page)).to_have_text(listed)
    added = shutil.copytree(folder / "adapters" / "tuned", folder / "adapters" / "up-to-date")
    page.get_by_label("Model").focus()
    expect(offered(page)).to_have_text([*listed, "up-to-date (adapter of chat)"])

    page.get_by_label("Model").select_option("up-to-date")
    ask(page, "Hello")
    shutil.rmtree(added)
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.get_by_role("alert")).to_have_text(
        "up-to-date is no longer served, so chat is now chosen."
    )
    expect(offered(page)).to_have_text(listed)


def test_an_answer_names_its_model_and_its_replay_uses_that_one(page, several):
    expected = said(several, "tuned", "Hello")["content"]
    assert expected != said(several, "chat", "Hello")["content"]
    page.get_by_label("Model").select_option("tuned")
    assert ask(page, "Hello").locator(".answer").text_content() == expected
    page.get_by_label("Model").select_option("chat")
    page.get_by_role("button", name="Replay").click()
    expect(finished(page.locator(".replay")).locator(".verdict")).to_have_text("Replay: identical")
    ask(page, "Again")
    expect(page.locator(".author")).to_have_text(["tuned", "tuned", "chat"])


def test_the_choice_and_the_names_outlast_a_reload_and_the_back_button(page, several):
    page.get_by_label("Model").select_option("tuned")
    ask(page, "Hello")
    page.get_by_label("Model").select_option(THINKER)
    page.reload()
    enter_key(page)
    expect(page.get_by_label("Model")).to_have_value(THINKER)
    page.goto(f"{several.url}/health")
    page.go_back()
    fill(page, API_key=KEY, Message="")
    expect(page.get_by_label("Model")).to_have_value(THINKER)
    expect(page.locator(".author")).to_have_text(["tuned"])


def test_a_message_that_is_sent_before_the_list_has_come_waits_for_it(browser, several):
    with browser.new_page() as page:
        page.goto(several.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        held = []
        page.route("**/v1/models", lambda route: held.append(route))
        fill(page, API_key=KEY, Max_tokens=2)
        send(page, "Hello")
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        wait_until(lambda: page.title() and held)  # Playwright runs handlers only inside its calls.
        page.unroute("**/v1/models")  # This lets the requests that were held go on.
        expect(finished(page.locator(".reply")).locator(".author")).to_have_text("chat")


def test_a_thought_is_shown_apart_from_its_answer(page, several):
    expected = said(several, THINKER, "Why?", thinking_token_budget=8, max_tokens=80)
    page.get_by_label("Model").select_option(THINKER)
    fill(page, Token_budget=8, Max_tokens=80)
    reply = ask(page, "Why?")
    expect(reply.locator(".thought")).to_be_hidden()
    reply.get_by_text("Thinking, ended by the budget").click()
    expect(reply.locator(".thought")).to_be_visible()
    assert reply.locator(".thought").text_content() == expected["reasoning"] != ""
    assert reply.locator(".answer").text_content() == expected["content"] != ""


def test_a_reload_in_mid_answer_is_no_error(page, monkeypatch):
    step = Engine.step

    def slow_step(engine):
        """At a tiny model's own speed, the tokens would swamp a busy browser and its storage."""
        time.sleep(0.05)
        return step(engine)

    def go_on(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    monkeypatch.setattr(Engine, "step", slow_step)
    page.get_by_label("Model").select_option(THINKER)
    page.route("**/chat/completions", go_on)
    fill(page, Max_tokens=60_000)  # It is still under way at the reload.
    send(page, "Hello")
    expect(page.locator(".token").first).to_be_attached()
    page.reload()
    expect(page.locator(".note")).to_contain_text("when the page was reloaded or left")
    expect(page.locator(".figures span").last).to_have_text("interrupted")


def test_a_prompt_that_is_too_long_is_blamed_on_its_longest_part(page):
    send(page, "z" * 300)
    advice = page.get_by_role("alert")
    expect(advice).to_have_text(
        "The message is too long for chat, which holds 256 tokens. Shorten it."
    )
    ask(page, "z" * 200)
    send(page, "y" * 60)
    expect(advice).to_contain_text("The conversation has grown too long for chat")
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Message").press("Enter")
    expect(finished(page.locator(".reply")).locator(".author")).to_have_text("chat")
    expect(page.locator(".question")).to_have_text(["y" * 60])


@pytest.mark.parametrize(("seed", "cause"), [("1.5", "a whole number."), (2**64, "to 2⁶⁴ − 1.")])
def test_a_bad_seed_is_named_with_what_to_enter(page, seed, cause):
    fill(page, Seed=seed)
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text(f"{cause} Enter one such as 42, or leave")
    expect(page.get_by_label("Seed")).to_be_focused()
    fill(page, Seed=2**64 - 1)
    expect(ask(page, "Hello").locator(".figures")).to_contain_text(f"seed {2**64 - 1}")


def test_a_long_name_is_whole_on_a_phone_in_a_list_that_matches_the_fields(page):
    choice = page.get_by_label("Model")
    page.emulate_media(color_scheme="dark")
    look = "node => ['color', 'backgroundColor', 'borderColor'].map(n => getComputedStyle(node)[n])"
    assert choice.evaluate(look) == page.get_by_label("Top-p").evaluate(look)
    page.set_viewport_size({"width": 320, "height": 640})
    one_line = choice.bounding_box()["height"]
    choice.select_option(THINKER)
    ask(page, "Hello")
    assert choice.bounding_box()["height"] > 1.4 * one_line
    overflows = "node => node.scrollWidth > node.clientWidth"
    assert not any(
        page.locator(part).evaluate(overflows) for part in ("html", "select >> nth=0", ".author")
    )


def test_each_example_of_the_description_runs_as_it_stands(several):
    unserved = set()
    for path, methods in several.http.get("/openapi.json").json()["paths"].items():
        method, operation = [*methods.items()][-1]  # Only /ping has two.
        given = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        if operation.get("x-unserved"):
            assert "example" not in given
            unserved.add(path)
            continue
        values = {each["name"]: each["example"] for each in operation.get("parameters", ())}
        address = path.format(**values)
        response = several.http.request(method, address, params=values, json=given.get("example"))
        assert response.status_code == 200, (path, response.text)
    assert unserved == RERANKING | TRAINING


@pytest.mark.parametrize(
    "paths", [("/v1/embeddings", "/rerank"), pytest.param(None, marks=pytest.mark.slow, id="all")]
)
def test_the_docs_run_an_example_or_say_why_they_cannot(browser, several, paths):
    with browser.new_page() as page:
        page.goto(f"{several.url}/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".auth-container input").first.fill(KEY)
        page.get_by_role("button", name="Apply credentials").first.click()
        page.get_by_role("button", name="Close").last.click()
        untried = set()
        for block in page.locator(".opblock").all():
            path = block.locator("[data-path]").get_attribute("data-path")
            if paths and path not in paths:
                continue
            block.locator(".opblock-summary-control").click()
            expect(block.locator(".responses-wrapper")).to_be_visible()
            if block.get_by_role("button", name="Try it out").count():
                block.get_by_role("button", name="Try it out").click()
                with page.expect_response(
                    lambda response: response.request.resource_type == "fetch"
                ) as got:
                    block.get_by_role("button", name="Execute").click()
                assert got.value.status == 200, (path, got.value.text())
            else:
                purpose = "training" if path in TRAINING else "reranking"
                expect(block).to_contain_text(f"This server has no model for {purpose}")
                untried.add(path)
            block.locator(".opblock-summary-control").click()
        unserved = RERANKING | TRAINING
        assert untried == unserved.intersection(paths or unserved)


def test_the_docs_have_the_playgrounds_background_in_each_scheme(page, several):
    background = "node => getComputedStyle(node).backgroundColor"
    expected = {}
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        expected[scheme] = page.locator("body").evaluate(background)
    page.goto(f"{several.url}/docs")
    for scheme, colour in expected.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
        red = page.locator(".title").evaluate(
            "node => +getComputedStyle(node).color.match(/\\d+/)[0]"
        )
        assert (red > 128) == (scheme == "dark")
