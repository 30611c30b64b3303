"""From a chat with images to a request: its ids, its runs, its detail and its limits."""

import base64
import functools
import hashlib
import json
import shutil
from urllib.parse import quote

import pytest
import transformers

from dovetail_engine import RequestError, SamplingParams
from dovetail_engine.images import sources
from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import ContextLengthError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.text.chat import Chat
from dovetail_engine.text.messages import UNREADABLE_PART_NOTE
from tests import tiny_vision as tiny
from tests.adapters import save_adapter
from tests.engine.images.pictures import data_url, image_part, picture, png, saved, say

# These four treat parts as their families' published templates do.
QWEN3_5 = """\
{%- set seen = namespace(images=0) %}
{%- for m in messages %}{% set text %}
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{%- if part.type == 'image' %}{% set seen.images = seen.images + 1 %}
{%- if add_vision_id %}Picture {{ seen.images }}: {% endif -%}
<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}
{%- endfor %}{% endif %}{% endset %}<|start|>{{ m.role }} {{ text | trim }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"""
GEMMA3 = """\
{%- for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns.') }}
{%- endif %}<|start|>{{ m.role + '\\n' }}
{%- if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}
{{- '<start_of_image>' if part.type == 'image' else part.text | trim }}
{%- endfor %}{% endif %}<|end|>{% endfor %}"""
GEMMA4 = """\
{%- for m in messages %}<|start|>{{ m.role + '\\n' }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- if m.content is string %}{{ m.content | trim }}
{%- elif m.role == 'tool' %}[{{ m.content | map(attribute='text') | join }}]
{%- for part in m.content if part.type == 'image' %}<|image|>{% endfor %}
{%- else %}{% for part in m.content %}
{{- '<|image|>' if part.type == 'image' else part.text | trim }}
{%- endfor %}{% endif %}<|end|>{% endfor %}"""
ONLY_PARTS = """\
{%- for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}
{%- for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}
{%- endfor %}<|end|>{% endfor %}"""
ONLY_STRINGS = """\
{%- for m in messages %}{{ m.role + ': ' + m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %};{% endfor %}"""

WIDE, TALL, DOT = picture(90, 30), picture(20, 50, seed=1), picture(1, 1)
SEEN = "<|vision_start|>{}<|vision_end|>"
TALK = [
    say("user", WIDE, " First. ", "And\n", TALL, DOT, "\n\nlast."),
    {"role": "assistant", "content": "Yes."},
    say("user", "Again: ", WIDE),
]


def calling(*ids):
    calls = [{"id": each, "function": {"name": "look", "arguments": {}}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(call_id, *parts):
    return say("tool", *parts) | {"tool_call_id": call_id}


TOOL_LOOP = [say("user", DOT, "Go"), calling("1"), result("1", "a", WIDE, "b", TALL)]


@pytest.fixture(scope="module")
def load(tiny_vision):
    checkpoint = functools.cache(lambda variant: Checkpoint(str(tiny_vision(variant))))

    def load(variant="qwen3_5", template=None, **settings):
        options = EngineOptions(chat_template=template, **settings)
        return InputProcessor.load(checkpoint(variant), options)

    return load


def request(processor, messages, variables=None, tools=(), **params):
    chat = Chat(messages, variables or {}, tools)
    return processor.chat_requests("a", chat, SamplingParams(**params))[0]


def refusal(processor, messages, **params):
    with pytest.raises(RequestError) as caught:
        request(processor, messages, **params)
    return caught.value


def shown(processor, made):
    """The prompt's text, with each run written as the place of its image in the chat."""
    decode = functools.partial(processor.tokenizer.backend.decode, skip_special_tokens=False)
    text = ""
    end = 0
    for image in made.images:
        for run in image.runs:
            assert set(made.prompt[run.start : run.end]) == {tiny.FIRST_MARKER}
            place = image.param.replace("messages[", "").replace("].content[", ".")
            text += f"{decode(made.prompt[end : run.start])}[{place}"
            end = run.end
    return text + decode(made.prompt[end:])


def in_runs(made):
    return [at for image in made.images for run in image.runs for at in range(run.start, run.end)]


def for_transformers(messages):
    """Its processors take `image` parts, and the pictures beside the text."""
    pictures = {data_url(saved(each)): each for each in (WIDE, TALL, DOT)}
    images = []
    converted = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            images += [pictures[p["image_url"]["url"]] for p in content if "image_url" in p]
            content = [{"type": "image"} if "image_url" in p else p for p in content]
        calls = [{"type": "function"} | call for call in message.get("tool_calls", [])]
        converted.append(message | {"content": content, "tool_calls": calls})
    return converted, images


def transformers_ids(folder, variant, template, messages, **variables):
    """The whole processors of Qwen3.5 and Gemma 4 need torchvision, so theirs are put together."""
    settings = dict(tiny.VARIANTS[variant]["processor"])
    image_processor = getattr(transformers, settings.pop("image_processor_type") + "Pil")(
        **settings
    )
    gemma3 = ("image_token", "boi_token", "eoi_token")
    names = dict(zip(gemma3, tiny.VARIANTS["gemma3"]["markers"], strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=names if variant == "gemma3" else {}
    )
    messages, images = for_transformers(messages)
    text = tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **variables
    )
    if variant in ("idefics3", "gemma3"):
        kind, length = {
            "idefics3": ("Idefics3", "image_seq_len"),
            "gemma3": ("Gemma3", "image_seq_length"),
        }[variant]
        tokens = {length: 16 if variant == "idefics3" else 36}
        whole = getattr(transformers, f"{kind}Processor")(image_processor, tokenizer, **tokens)
        return [*whole(text=[text], images=[images], add_special_tokens=False)["input_ids"][0]]
    made = image_processor(images)
    if variant == "qwen3_5":
        marker = "<|image_pad|>"
        written = [
            marker * (int(rows * columns) // 4) for _, rows, columns in made["image_grid_thw"]
        ]
    else:
        marker = "<|image|>"
        written = [f"<|image>{marker * n}<image|>" for n in made["num_soft_tokens_per_image"]]
    pieces = zip(text.split(marker), [*written, ""], strict=True)
    return tokenizer.encode("".join(a + b for a, b in pieces), add_special_tokens=False)


@pytest.mark.parametrize(
    ("variant", "template", "messages"),
    [
        pytest.param(
            "idefics3", ONLY_PARTS, [TALK[0], say("assistant", "Yes."), TALK[2]], id="idefics3"
        ),
        pytest.param("qwen3_5", QWEN3_5, TALK, id="qwen3_5"),
        pytest.param("qwen3_5", QWEN3_5, TOOL_LOOP, id="qwen3_5 with a tool"),
        pytest.param("gemma3", GEMMA3, TALK, id="gemma3"),
        pytest.param("gemma4", GEMMA4, TALK, id="gemma4"),
        pytest.param("gemma4", GEMMA4, TOOL_LOOP, id="gemma4 with a tool"),
    ],
)
def test_the_prompt_is_that_of_transformers(load, tiny_vision, variant, template, messages):
    made = request(load(variant, template), messages, {"add_vision_id": True})
    expected = transformers_ids(
        tiny_vision(variant), variant, template, messages, add_vision_id=True
    )
    assert made.prompt == expected
    assert in_runs(made) == [at for at, token in enumerate(expected) if token == tiny.FIRST_MARKER]
    files = [saved(each) for each in for_transformers(messages)[1]]
    assert [image.data for image in made.images] == files
    assert [image.digest for image in made.images] == [hashlib.sha256(f).digest() for f in files]


@pytest.fixture(scope="module")
def real(smolvlm):
    return InputProcessor.load(Checkpoint(str(smolvlm)), EngineOptions())


def test_smolvlms_prompts_are_those_of_its_processor(real, smolvlm):
    theirs = transformers.AutoProcessor.from_pretrained(smolvlm)
    for chat in (
        [say("system", "Be brief."), *TALK[1:]],
        [say("user", TALL, "A", "B")],
        [say("user", "Hi")],
    ):
        messages, images = for_transformers(chat)
        text = theirs.apply_chat_template(messages, add_generation_prompt=True)
        expected = theirs(text=[text], images=[images] if images else None)["input_ids"][0]
        assert request(real, chat).prompt == [*expected]


def test_ten_phone_photos_fit_smolvlm(real):
    made = request(real, [say("user", *[image_part(png(4032, 3024))] * 10, "Which?")])
    # With 4 x 3 tiles and an overview, they would take 10 x 13 x 64 = 8,320 tokens.
    assert [(image.reduction, len(image.runs)) for image in made.images] == [(1, 10)] * 10
    assert len(made.prompt) <= 8192 * 7 / 8


def test_a_user_cannot_spell_any_of_smolvlms_image_tokens(real):
    spelled = "<image><fake_token_around_image><row_1_col_1><global-img>"
    tokens = set(real.tokenize(spelled, add_special_tokens=False))
    assert len(tokens) == 4
    assert not tokens & {*request(real, [say("user", spelled)]).prompt}


@pytest.mark.parametrize(
    "template",
    [ONLY_STRINGS, ONLY_STRINGS.replace("+ m.content", "~ m.content")],
    ids=["raises", "prints"],
)
def test_a_template_that_knows_only_strings_gets_the_images_in_them(load, template):
    processor = load(template=template)
    first, second, third = (SEEN.format(place) for place in ("[0.0]", "[2.1]", "[2.3]"))
    expected = f"user: {first}Go;assistant: look;tool: a{second}b{third};"
    assert shown(processor, request(processor, TOOL_LOOP)) == expected


def test_an_adapters_template_gets_the_images_too(load, tiny_model, tmp_path):
    save_adapter(tmp_path / "tuned", tiny_model())
    (tmp_path / "tuned" / "chat_template.jinja").write_text(ONLY_STRINGS)
    adapted = load(lora_dir=str(tmp_path)).for_adapter("tuned")
    assert shown(adapted, request(adapted, TOOL_LOOP[:1])) == f"user: {SEEN.format('[0.0]')}Go;"


def test_a_tools_images_stay_in_its_text_if_the_template_drops_them_as_parts(load):
    processor = load("gemma4", GEMMA4.replace("if part.type == 'image' %}", "if false %}"))
    text = shown(processor, request(processor, TOOL_LOOP))
    assert text.endswith("tool\na<|image>[2.1]<image|>b<|image>[2.3]<image|><|end|>")


def test_images_follow_their_messages_when_those_are_rewritten(load):
    processor = load("gemma3", GEMMA3)
    messages = [say("system", "S"), say("user", "U", DOT), *TOOL_LOOP, say("user", TALL)]
    text = shown(processor, request(processor, messages))
    text = text.replace("\n\n<start_of_image>", "").replace("<end_of_image>\n\n", "")
    assert text.startswith("<|start|>user\nS\n\nU[1.1][2.0]Go<|end|>")
    assert text.endswith("user\n<tool_response>\na[4.1]b[4.3]</tool_response>[5.0]<|end|>")


@pytest.mark.parametrize(
    ("shown_messages", "places"),
    [
        ("messages[-1:]", [2]),
        ("messages | reverse", [2, 0]),
        ("messages + messages[:1]", [0, 2, 0]),
    ],
)
def test_a_template_may_drop_reorder_or_repeat_messages(load, shown_messages, places):
    processor = load(template=QWEN3_5.replace("in messages", f"in {shown_messages}"))
    made = request(processor, [say("user", WIDE), say("assistant", "a"), say("user", TALL)])
    assert [image.param for image in made.images] == [f"messages[{at}].content[0]" for at in places]
    assert [image.data for image in made.images] == [saved(TALL if at else WIDE) for at in places]
    assert made.prompt.count(tiny.FIRST_MARKER) == len(in_runs(made))


@pytest.mark.parametrize(
    ("variant", "template"), [("qwen3_5", QWEN3_5), ("gemma3", GEMMA3)], ids=["qwen3_5", "gemma3"]
)
def test_a_spelled_placeholder_or_marker_is_text_wherever_it_is(load, variant, template):
    spelled = " ".join(tiny.VARIANTS[variant]["markers"][: 1 if variant == "qwen3_5" else 2])
    processor = load(variant, "{{ note }}" + template, max_model_len=4096)
    tool = {"type": "function", "function": {"name": "look", "description": spelled}}
    call = calling("1") | {"content": spelled}
    call["tool_calls"][0]["function"]["arguments"] = {"what": spelled}
    messages = [say("system", spelled), say("user", spelled, WIDE), call, result("1", spelled)]
    made = request(processor, messages, {"note": spelled}, [tool])
    assert len(made.images) == 1
    assert made.prompt.count(tiny.FIRST_MARKER) == len(in_runs(made))
    assert made.prompt.count(tiny.FIRST_MARKER + 1) == 1
    assert shown(processor, made).count(spelled) == 7


@pytest.mark.parametrize(
    "messages",
    [
        [say("user", DOT, "<|e ", " nd|>")],
        [say("user", "Go"), calling("1"), result("1", "<|e", DOT, "nd|>")],
    ],
)
def test_a_marker_cannot_be_spelled_across_two_parts(load, messages):
    processor = load("gemma4", GEMMA4)
    made = request(processor, messages)
    assert made.prompt.count(processor.tokenizer.backend.token_to_id("<|end|>")) == len(messages)
    assert len(made.images) == 1


def test_a_placeholder_past_the_vocabulary_is_written_as_id_0(tiny_vision, load, tmp_path):
    folder = shutil.copytree(tiny_vision("gemma3"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["vocab_size"] = tiny.FIRST_MARKER + 3
    config["image_token_index"] = tiny.FIRST_MARKER + 3
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<past>"])
    tokenizer.save_pretrained(folder)
    processor = InputProcessor.load(Checkpoint(str(folder)), EngineOptions())
    made = request(processor, [say("user", "<past>", WIDE)])
    assert [made.prompt[at] for at in in_runs(made)] == [0] * 36
    for each in (made, request(processor, [say("system", "<past>")])):
        each.check(processor.tokenizer.vocabulary.size, 1024)


def test_a_chat_without_images_is_as_the_tokenizer_alone_makes_it(load):
    messages = [say("system", "<|image_pad|>"), say("user", "a", "b")]
    joined = [{"role": "system", "content": "<|image_pad|>"}, {"role": "user", "content": "a\nb"}]
    for processor in (load(), load(language_model_only=True)):
        made = request(processor, messages)
        assert made.prompt == processor.tokenizer.wrapped.apply_chat_template(joined)["input_ids"]
        assert made.images == ()


def test_without_a_tower_a_users_image_is_refused_and_a_tools_is_a_note(load, tiny_model):
    text_model = InputProcessor.load(Checkpoint(str(tiny_model())), EngineOptions())
    assert load().takes_images
    for processor, reason in [
        (text_model, "reads only text"),
        (load(language_model_only=True), "language_model_only"),
        (load().without_images("It has no tower."), "It has no tower."),
    ]:
        assert not processor.takes_images
        error = refusal(processor, TOOL_LOOP)
        assert error.param == "messages[0].content[0]"
        assert reason in str(error)
        made = request(processor, [say("user", "Go"), *TOOL_LOOP[1:]])
        assert shown(processor, made).count(UNREADABLE_PART_NOTE) == 2


def test_only_a_prompt_with_images_has_the_towers_fingerprint(load):
    processor = load()
    text = {"reproducible": "yes"}
    both = text | {"images": "a"}
    assert processor.fingerprint(both) == processor.fingerprint(text)
    assert processor.fingerprint(both, images=True) != processor.fingerprint(text)


def test_auto_is_reduced_only_as_far_as_the_window_needs(load):
    square = picture(96, 96)
    messages = [say("user", square, image_part(square, "high"), image_part(square, "low"))]

    def reductions_and_length(window):
        made = request(load("idefics3").with_max_model_len(window), messages)
        return [image.reduction for image in made.images], len(made.prompt)

    reductions, full = reductions_and_length(1024)
    assert reductions == [0, 0, 2]
    assert reductions_and_length(full + 1) == (reductions, full)
    reductions, less = reductions_and_length(full)
    assert reductions == [1, 0, 2]
    assert reductions_and_length(-(-less * 8 // 7))[0] == [1, 0, 2]
    assert reductions_and_length(-(-less * 8 // 7) - 1)[0] == [2, 0, 2]
    assert reductions_and_length(10)[0] == [2, 0, 2]


def give_the_published_budget(folder):
    """The tiny Gemma 4 has the lowest budget of tokens, which leaves no detail to lower."""
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_soft_tokens": 280}))
    file = folder / "config.json"
    config = json.loads(file.read_text())
    config["vision_config"]["position_embedding_size"] = 280 * 3
    file.write_text(json.dumps(config))


@pytest.mark.parametrize("variant", ["idefics3", "qwen3_5", "gemma4"])
def test_max_image_tokens_lowers_the_detail_no_further_than_it_must(tiny_vision, tmp_path, variant):
    folder = shutil.copytree(tiny_vision(variant), tmp_path / variant)
    if variant == "gemma4":
        give_the_published_budget(folder)
    checkpoint = Checkpoint(str(folder))
    messages = [say("user", image_part(picture(300, 300), "high"))]

    def load(**settings):
        return InputProcessor.load(checkpoint, EngineOptions(**settings))

    def reduction_and_tokens(most):
        (image,) = request(load(max_image_tokens=most), messages).images
        return image.reduction, sum(run.grid.tokens for run in image.runs)

    _, full = reduction_and_tokens(None)
    assert reduction_and_tokens(full) == (0, full)
    reduction, fewer = reduction_and_tokens(full - 1)
    assert reduction == 1
    assert fewer < full
    (lowest,) = request(load(), [say("user", image_part(picture(300, 300), "low"))]).images
    assert reduction_and_tokens(1)[0] == lowest.reduction


def test_a_prompt_of_very_many_image_tokens_is_refused_by_its_count(load):
    processor = load("idefics3", max_images=7000)
    error = refusal(processor, [say("user", *[image_part(DOT, "high")] * 7000)])
    assert isinstance(error, ContextLengthError)
    assert error.prompt_tokens > 7000 * 10 * 16


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_moves_the_runs_and_never_cuts_an_image(load, side):
    processor = load("idefics3")
    messages = [say("user", "a", WIDE, "b", TALL, "c")]
    whole = request(processor, messages)
    spans = [range(image.runs[0].start + 1, image.runs[-1].end) for image in whole.images]
    length = len(whole.prompt)
    edges = [edge for span in spans for edge in (span.start, span.stop)]
    counts = set()
    for cut in {edge - back for edge in edges for back in (0, 1)} | {whole.images[0].runs[0].end}:
        size = length - cut if side == "left" else cut
        params = {"truncate_prompt_tokens": size, "truncation_side": side}
        if any(cut in span for span in spans):
            assert refusal(processor, messages, **params).param == "truncate_prompt_tokens"
            continue
        made = request(processor, messages, **params)
        assert made.prompt == (whole.prompt[cut:] if side == "left" else whole.prompt[:cut])
        assert in_runs(made) == [at for at, t in enumerate(made.prompt) if t == tiny.FIRST_MARKER]
        counts.add(len(made.images))
    assert counts == {0, 1, 2}


def test_a_data_url_is_read_as_people_write_it(load):
    data = saved(picture(400, 300)).ljust(400_000)  # It has padding, and spans several slices.
    text = base64.b64encode(data).decode()
    urls = [
        f"data:;base64,{text}",
        f"data:image/jpeg;charset=utf-8;base64,{text.rstrip('=')}",
        f" DATA:application/octet-stream;BASE64, {text}\n",
        "data:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
    ]
    parts = [*map(image_part, urls), {"type": "image_url", "image_url": urls[0]}]
    made = request(load(), [say("user", *parts)])
    assert [image.data for image in made.images] == [data] * 6
    assert len(repr(made)) < 20_000


@pytest.mark.parametrize(
    ("role", "part", "cause"),
    [
        ("system", image_part(DOT), "only a user's message or a tool's result"),
        ("assistant", image_part(DOT), "only a user's message or a tool's result"),
        ("user", image_part(DOT, "medium"), "auto, low, high, original"),
        ("user", image_part(DOT, ["low"]), "auto, low, high, original"),
        ("user", {"type": "image_url", "image_url": {"url": 1}}, "URL as a string"),
        ("user", {"type": "image_url", "image_url": None}, "URL as a string"),
        ("user", image_part("data:image/png;base64,secret!!"), "not valid base64"),
        ("user", image_part("data:image/png;base64,secrété"), "not valid base64"),
        ("user", image_part("data:image/svg+xml," + quote("<svg secret/>")), "JPEG, PNG, WebP"),
        ("user", {"type": "image"}, "URL as a string"),
        ("user", image_part("secret" * 9), "base64 data URL"),
        ("tool", image_part(b"secret"), "unknown format"),
        ("user", image_part(png(201, 1)), "over 200 times as long"),
    ],
)
def test_a_bad_part_is_named_and_not_quoted(load, role, part, cause):
    error = refusal(load(), [say("user", DOT), say(role, "a", part)])
    assert error.param == "messages[1].content[1]"
    assert cause in str(error)
    assert "secr" not in repr(error)


def test_a_path_is_never_read(load, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(saved(DOT))
    parts = [image_part(str(path)), image_part(path.as_uri()), {"type": "image", "path": str(path)}]
    for part in parts:
        assert "never read" in str(refusal(load(), [say("user", part)]))


def test_a_requests_limits_hold_at_their_edges(load):
    largest = image_part(png(12_000, 10_000))
    assert len(request(load(), [say("user", *[largest] * 10)]).images) == 10
    error = refusal(load(), [say("user", *[largest] * 10, DOT)])
    assert str(error).startswith("messages[0].content[10] takes the request's images past 1,200,")
    assert len(request(load(max_images=3), TOOL_LOOP).images) == 3
    assert "3 images, but max_images allows at most 2" in str(
        refusal(load(max_images=2), TOOL_LOOP)
    )
    longest = {"type": "image", "image": png(1, 1).ljust(32 << 20)}
    assert "past 128 MiB" in str(refusal(load(), [say("user", *[longest] * 4, DOT)]))


def test_base64_that_is_too_long_is_refused_by_its_length(load, monkeypatch):
    monkeypatch.delattr(sources, "_decode_data_url")
    url = "data:;base64," + "A" * (40 << 20)
    assert "past 128 MiB" in str(refusal(load(), [say("user", *[image_part(url)] * 5)]))
    assert "32 MiB" in str(refusal(load(), [say("user", DOT, image_part(url + "A" * (5 << 20)))]))
