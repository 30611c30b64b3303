"""Images in the Python API."""

import asyncio
import io
import shutil

import pytest
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, AsyncLLM, RequestError, SamplingParams
from dovetail_engine.from_vllm.keywords import options_from_keywords
from dovetail_engine.protocol.options import EngineOptions
from tests.engine.images.pictures import data_url, exif, image_part, picture, png, saved, say

GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
PHOTO = saved(picture(60, 30), "JPEG", exif=exif(6))


@pytest.fixture(scope="module")
def llm(tiny_vision):
    with LLM(tiny_vision(), prefix_cache=False) as model:
        yield model


def asking(part):
    return [say("user", part, "What is it?")]


def answer(result):
    return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs


def opened():
    return Image.open(io.BytesIO(PHOTO))


def test_every_form_of_an_image_gives_the_answer_of_the_upright_picture(llm):
    parts = [
        image_part(saved(ImageOps.exif_transpose(opened()))),
        image_part(PHOTO),
        {"type": "image_pil", "image_pil": opened()},
        {"image_pil": opened()},
        {"type": "image", "image": opened()},
        {"type": "image", "image": ImageOps.exif_transpose(opened())},
        {"type": "image", "image": PHOTO},
        {"type": "image", "url": data_url(PHOTO)},
    ]
    another = image_part(picture(30, 60, seed=1))
    *same, other = map(answer, llm.chat([*map(asking, [*parts, another])], GREEDY))
    assert same == same[:1] * len(parts)
    assert other[0] == same[0][0]
    assert other[2] != same[0][2]


def test_the_async_api_gives_the_same_answer(llm, tiny_vision):
    chat = asking({"type": "image_pil", "image_pil": opened()})

    async def ask():
        async with AsyncLLM(tiny_vision()) as model:
            return await model.chat(chat, GREEDY)

    assert answer(asyncio.run(ask())[0]) == answer(llm.chat(chat, GREEDY)[0])


def test_only_a_result_with_images_has_another_fingerprint(llm, tiny_vision):
    text, image = llm.chat([asking("a"), asking(image_part(PHOTO))], GREEDY)
    assert text.system_fingerprint == llm.system_fingerprint != image.system_fingerprint
    with LLM(tiny_vision(), language_model_only=True) as text_only:
        assert text_only.system_fingerprint == llm.system_fingerprint
        with pytest.raises(RequestError, match="language_model_only"):
            text_only.chat(asking(image_part(PHOTO)))


def test_max_image_tokens_changes_the_fingerprint_of_images_alone(llm, tiny_vision):
    chats = [asking("a"), asking(image_part(PHOTO))]
    with LLM(tiny_vision(), max_image_tokens=1000) as capped:
        pairs = zip(llm.chat(chats, GREEDY), capped.chat(chats, GREEDY), strict=True)
    assert [a.system_fingerprint == b.system_fingerprint for a, b in pairs] == [True, False]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_part(png(9, 9)), "cut off or damaged"),
        (
            {"type": "image", "image": Image.open(io.BytesIO(saved(picture())[:200]))},
            "cannot be read",
        ),
        ({"type": "image", "image": Image.new("1", (70_000, 1))}, "a side can have at most"),
    ],
)
def test_a_bad_image_names_its_prompt_and_its_part(llm, part, cause):
    with pytest.raises(RequestError, match=rf"Prompt 1: messages\[0\].content\[0\] .*{cause}"):
        llm.chat([asking(image_part(PHOTO)), asking(part)], GREEDY)


def test_a_checkpoint_that_has_dropped_its_tower_says_so(tiny_vision, tmp_path):
    weights = shutil.copytree(tiny_vision(), tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny_vision() / weights.name)
    text = {name: tensors[name] for name in tensors if "text_model" in name or "lm_head" in name}
    save_file(text, weights)
    with LLM(weights.parent) as model, pytest.raises(RequestError, match="no weights for a vision"):
        model.chat(asking(image_part(PHOTO)))


def test_images_beside_a_raw_prompt_are_refused_and_not_dropped(llm):
    with pytest.raises(RequestError, match="multi_modal_data is not supported"):
        llm.generate({"prompt": "<image>", "multi_modal_data": {"image": picture()}})


@pytest.mark.parametrize(
    ("keywords", "settings"),
    [
        ({"limit_mm_per_prompt": {"image": 4, "video": 0}}, {"max_images": 4}),
        ({"limit_mm_per_prompt": {"image": {"count": 2, "width": 512}}}, {"max_images": 2}),
        ({"limit_mm_per_prompt": "image=0,audio=0"}, {"language_model_only": True}),
        ({"limit_mm_per_prompt": {"video": 0}, "mm_processor_cache_gb": 0}, {}),
        ({"allowed_media_domains": "a.com"}, {"allowed_media_domains": ("a.com",)}),
    ],
)
def test_vllms_keywords_for_images_give_the_settings_that_they_mean(keywords, settings):
    assert options_from_keywords(keywords) == EngineOptions(**settings)


def test_a_limit_that_asks_for_video_is_refused():
    with pytest.raises(ValueError, match="only text and images are served"):
        options_from_keywords({"limit_mm_per_prompt": {"image": 1, "video": 1}})
