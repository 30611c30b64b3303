"""Images in the playground, on a page whose requests the test answers and on the real routes."""

import base64
import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.serve import browsing
from tests.serve.browsing import ask, attach, chunk, entry, fill, finished, script, send
from tests.serve.in_process import served_in_process
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.skipif(not browsing.CHROMIUM, reason="needs chromium on PATH")

URL = "http://127.0.0.1:8000/llm"  # Playwright answers every request, so none leaves the browser.
CARD = {"can_chat": True, "max_model_len": 256, "system_fingerprint": "fp_same"}
CARDS = [
    CARD | {"id": "sees", "input_modalities": ["text", "image"]},
    CARD | {"id": "reads", "input_modalities": ["text"]},
]
RECORD_REQUESTS = """
const realFetch = fetch;
window.sent = [];
window.fetch = (path, options) => {
  if (!path.endsWith("completions")) return realFetch(path, options);
  sent.push(JSON.parse(options.body));
  return realFetch(path, { ...options, body: "{}" }); // Playwright is slow to route a large body.
};
"""
# This gives whether the page left the event to the browser.
TRANSFER = """(target, [type, files, texts]) => {
  const data = new DataTransfer();
  for (const [name, bytes] of files) data.items.add(new File([Uint8Array.from(bytes)], name));
  for (const [format, text] of Object.entries(texts)) data.setData(format, text);
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""
VAULT = """async () => {
  const kept = await (await caches.open("dovetail-images")).matchAll();
  return Promise.all(kept.map(async (each) => [...new Uint8Array(await each.arrayBuffer())]));
}"""


def picture(colour, kind="PNG", size=(40, 30), **options):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind, **options)
    return file.getvalue()


RED = picture("red")
BLUE = picture("blue")


def image_part(data, kind="png"):
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as launched:
        yield launched


@pytest.fixture
def page(offline_page):
    page = offline_page
    page.route(f"{URL}/v1/models", lambda route: route.fulfill(json={"data": CARDS}))
    agree(page)
    page.add_init_script(RECORD_REQUESTS)
    page.goto(URL)
    expect(page.get_by_label("Model")).to_have_value("sees")
    return page


def agree(page):
    script(page, chunk(entry("Yes"), content="Yes", finish_reason="stop"))


def refuse(page, status, **error):
    page.route("**/completions", lambda route: route.fulfill(status=status, json={"error": error}))


def transfer(target, event, files=None, texts=None):
    listed = [[name, [*data]] for name, data in (files or {}).items()]
    return target.evaluate(TRANSFER, [event, listed, texts or {}])


def expect_images(place, *names):
    expect(place.get_by_role("img")).to_have_count(len(names))
    for image, name in zip(place.get_by_role("img").all(), names, strict=True):
        expect(image).to_have_accessible_name(name)


def tray(page):
    return page.get_by_label("Attached images")


def conversation(page):
    return page.get_by_label("Conversation")


def last_sent(page):
    return [message["content"] for message in page.evaluate("sent.at(-1).messages")]


def test_files_are_sent_with_their_own_bytes_on_each_turn_and_in_a_replay(page):
    files = {kind: picture("red", kind) for kind in ("jpeg", "png", "webp", "gif")}
    attach(page, {f"{kind}.png": data for kind, data in files.items()})  # Three names mislead.
    ask(page, "What are these?")
    first = [
        *(image_part(data, kind) for kind, data in files.items()),
        text_part("What are these?"),
    ]
    assert last_sent(page) == [first]
    expect_images(conversation(page), "jpeg.png", "png.png", "webp.png", "gif.png")
    expect(tray(page)).to_be_hidden()

    attach(page, {"blue.png": BLUE})
    ask(page, "")
    ask(page, "Thanks")
    assert last_sent(page) == [first, "Yes", [image_part(BLUE)], "Yes", "Thanks"]
    page.get_by_role("button", name="Replay").first.click()
    expect(finished(page.locator(".replay")).locator(".verdict")).to_have_text("Replay: identical")
    assert last_sent(page) == [first]


def test_the_keyboard_attaches_and_removes_and_a_name_stays_text(page):
    markup = '<img src=x onerror="alert(1)">.png'
    # Playwright takes a moment to start catching file choosers, so the wait begins early.
    with page.expect_file_chooser() as opened:
        expect(page.get_by_label("Message")).to_be_focused()
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name="Attach images")).to_be_focused()
        page.keyboard.press("Enter")
    opened.value.set_files(browsing.uploads({markup: RED, "blue.png": BLUE, f"2{markup}": b"no"}))
    expect_images(tray(page), markup, "blue.png")
    expect(page.get_by_role("alert")).to_contain_text(f"2{markup} is not")
    assert page.locator("img").count() == 0
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name=f"Remove {markup}")).to_be_focused()
    ask(page, "Hello")
    assert last_sent(page) == [[image_part(RED), text_part("Hello")]]


def test_a_paste_attaches_an_image_and_leaves_text_to_the_browser(page):
    box = page.get_by_label("Message")
    assert transfer(box, "paste", texts={"text/plain": "words"})
    cells = {"text/plain": "1\t2", "text/html": "<table></table>"}
    assert transfer(box, "paste", {"cells.png": BLUE}, cells)
    transfer(box, "paste", {"copied.png": RED}, {"text/html": "<img>"})
    ask(page, "")
    assert last_sent(page) == [[image_part(RED)]]


def test_a_drop_attaches_files_and_is_left_to_the_browser_only_for_text_in_a_field(page):
    link = {"text/uri-list": f"{URL}/cat.png"}
    for event in ("dragover", "drop"):
        assert not transfer(page.locator("header"), event, {"red.png": RED})
        assert not transfer(page.get_by_label("Message"), event, {"blue.png": BLUE})
        expect(page.locator(".dropping")).to_have_count(int(event == "dragover"))
    expect_images(tray(page), "red.png", "blue.png")
    for event in ("dragover", "drop"):
        assert transfer(page.get_by_label("Message"), event, texts=link)
        assert not transfer(page.locator("#welcome"), event, texts=link)
    expect(page.get_by_role("alert")).to_contain_text("A link cannot be attached.")


def test_a_file_of_another_kind_or_over_the_limit_is_named_and_the_rest_are_attached(
    page, tmp_path
):
    files = {
        "drawing.png": b"<svg xmlns='http://www.w3.org/2000/svg'/>",
        "empty.jpg": b"",
        "full.png": RED.ljust(32 << 20, b"\0"),
        "over.png": RED.ljust((32 << 20) + 1, b"\0"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    page.locator("[type=file]").set_input_files([tmp_path / name for name in files])
    expect(page.get_by_role("alert")).to_have_text(
        "drawing.png is not a JPEG, PNG, WebP or GIF image. "
        "empty.jpg is not a JPEG, PNG, WebP or GIF image. "
        "over.png is over 32 MiB, which is the limit for an image."
    )
    expect_images(tray(page), "full.png")


@pytest.mark.parametrize("readable", [True, False])
def test_a_message_waits_for_a_file_that_is_being_read(page, readable):
    page.evaluate("""() => {
      File.prototype.arrayBuffer = () => new Promise((give, fail) => {
        Object.assign(window, { give, fail });
      });
    }""")
    attach(page, {"slow.png": RED})
    send(page, "Hello")
    if readable:
        page.evaluate("bytes => give(Uint8Array.from(bytes).buffer)", [*RED])
        finished(page.locator(".reply"))
        assert last_sent(page) == [[image_part(RED), text_part("Hello")]]
    else:
        page.evaluate("fail()")
        expect(page.get_by_role("alert")).to_have_text("slow.png cannot be read as a file.")
        expect(page.get_by_label("Message")).to_have_value("Hello")
        assert page.evaluate("sent") == []


def test_a_model_without_images_is_not_sent_any(page):
    alert = page.get_by_role("alert")
    page.get_by_label("Model").select_option("reads")
    attach(page, {"red.png": RED})
    advice = "reads does not take images. Remove them, or choose a model that does."
    expect(alert).to_have_text(advice)
    send(page, "Hello")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(alert).to_have_text(advice)
    page.get_by_label("Model").select_option("sees")
    expect(alert).to_be_empty()
    ask(page, "Hello")

    page.get_by_label("Model").select_option("reads")
    send(page, "Again")
    expect(page.get_by_label("Message")).to_have_value("Again")
    expect(alert).to_contain_text("reads does not take images, and this conversation has some.")
    page.get_by_role("button", name="New chat").click()
    ask(page, "Again")
    sent = page.evaluate("sent.map(({ model, messages }) => [model, messages[0].content])")
    assert sent == [["sees", [image_part(RED), text_part("Hello")]], ["reads", "Again"]]


def test_a_refusal_or_a_stop_gives_back_the_text_and_the_images(page):
    attach(page, {"red.png": RED, "blue.png": BLUE})
    fill(page, Message="Hello")
    for status, error, advice in [
        (400, {"param": "messages[0].content[1].image_url"}, "blue.png: No."),
        (400, {"code": "context_length_exceeded"}, "256 tokens. Remove an image, or shorten"),
        (413, {}, "No. Every image of the conversation is sent each time"),
    ]:
        refuse(page, status, message="No.", **error)
        page.get_by_label("Message").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(advice)
        expect_images(tray(page), "red.png", "blue.png")
    page.route("**/completions", lambda route: None)
    page.get_by_label("Message").press("Enter")
    expect_images(conversation(page), "red.png", "blue.png")
    page.get_by_role("button", name="Stop").click()
    expect_images(tray(page), "red.png", "blue.png")
    agree(page)
    page.get_by_label("Message").press("Enter")
    finished(page.locator(".reply"))
    assert last_sent(page) == [[image_part(RED), image_part(BLUE), text_part("Hello")]]


def test_a_photo_larger_than_the_session_storage_survives_a_reload(page, tmp_path):
    photo = picture("green", "JPEG") + random.Random(0).randbytes(6 << 20)
    (tmp_path / "photo.jpg").write_bytes(photo)
    page.locator("[type=file]").set_input_files(tmp_path / "photo.jpg")
    ask(page, "One")
    attach(page, {"blue.png": BLUE})
    expect_images(tray(page), "blue.png")
    fill(page, Message="Two")
    page.reload()
    expect_images(conversation(page), "photo.jpg")
    expect_images(tray(page), "blue.png")
    page.get_by_label("Message").press("Enter")
    finished(page.locator(".reply").nth(1))
    first = [image_part(photo, "jpeg"), text_part("One")]
    assert last_sent(page) == [first, "Yes", [image_part(BLUE), text_part("Two")]]


def test_a_kept_image_is_encrypted_and_is_deleted_after_a_week(page):
    attach(page, {"red.png": RED})
    expect_images(tray(page), "red.png")
    now = page.evaluate("Date.now()")
    day = 24 * 60 * 60 * 1000
    page.add_init_script(f"Date.now = () => {now + 6 * day}")
    page.reload()
    expect_images(tray(page), "red.png")
    [kept] = map(bytes, page.evaluate(VAULT))
    assert len(kept) >= len(RED) and b"IHDR" not in kept
    page.add_init_script(f"Date.now = () => {now + 8 * day}")
    page.reload()
    wait_until(lambda: not page.evaluate(VAULT))


def test_without_storage_for_images_a_reload_keeps_the_text_and_says_what_is_gone(page):
    page.add_init_script("delete window.caches")  # So it is over plain HTTP from another machine.
    page.reload()
    attach(page, {"red.png": RED})
    ask(page, "One")
    assert last_sent(page) == [[image_part(RED), text_part("One")]]
    attach(page, {"blue.png": BLUE})
    expect_images(tray(page), "blue.png")
    page.reload()
    expect(conversation(page)).to_contain_text("red.png was not kept over the reload")
    expect(page.get_by_role("alert")).to_contain_text("blue.png was not kept over the reload")
    page.get_by_role("button", name="Replay").click()
    expect(page.locator(".replay .failure")).to_contain_text("This request needs red.png")
    ask(page, "Two")
    assert last_sent(page) == ["One", "Yes", "Two"]


def test_thumbnails_are_upright_keep_their_shape_and_fit_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {"turned.jpg": picture("red", "JPEG", (800, 400), exif=turned)}
    files |= {f"{'wide' * 40}{n}.png": picture("blue", size=(1000, 250)) for n in range(5)}
    overflows = "node => node.scrollWidth > node.clientWidth"
    attach(page, files)
    ask(page, "m" * 200)
    attach(page, files)
    for place in (conversation(page), tray(page)):
        expect_images(place, *files)
        boxes = [image.bounding_box() for image in place.get_by_role("img").all()[:2]]
        assert [box["width"] / box["height"] for box in boxes] == pytest.approx([0.5, 4], rel=0.02)
    assert not any(page.locator(part).evaluate(overflows) for part in ("html", "#scroller"))
    for name in ("Replay", "Send"):
        expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)


def test_the_real_routes_answer_about_an_image_and_refuse_a_damaged_one(browser, tiny_vision):
    settings = {"model": str(tiny_vision("idefics3")), "served_model_name": "sees", "device": "cpu"}
    with served_in_process(**settings) as server, browser.new_page() as page:
        page.goto(server.url)
        fill(page, Max_tokens=12, Seed=1)
        attach(page, {"red.png": RED, "torn.png": BLUE[:60]})
        send(page, "")
        expect(page.get_by_role("alert")).to_contain_text("torn.png: ")
        page.get_by_role("button", name="Remove torn.png").click()
        shown = ask(page, "").locator(".answer").text_content()

        def said(data):
            messages = [{"role": "user", "content": [image_part(data)]}]
            body = {"model": "sees", "messages": messages, "max_tokens": 12, "seed": 1}
            return server.post("/v1/chat/completions", **body).json()["choices"][0]["message"]

        assert shown == said(RED)["content"] != said(BLUE)["content"]
