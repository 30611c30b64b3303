"""The server's routes and `LLM` make the same prompts and fingerprints, with adapters too."""

import asyncio
import json

import peft
import pytest
import transformers

from dovetail_engine import LLM, RequestError, SamplingParams
from dovetail_serve import ApiError
from dovetail_serve.cli.batching.local import LocalClient
from dovetail_serve.ingress.openai.tokenizer import TokenizeBody, tokenize
from dovetail_serve.settings import load_settings
from tests.adapters import save_adapter
from tests.pooling_models import add_modules, save_xlm

TEXT = "the quick brown fox <|end|> jumps"
CHAT = [{"role": "user", "content": TEXT}]
TEMPLATE = "{{ tone }}{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
ADAPTERS = [None, "tuned"]


class FrontEnds:
    """An `LLM` and the server's routes, with the same settings."""

    def __init__(self, model, **settings):
        async def load():
            return LocalClient(load_settings({"model": str(model), **settings}))

        self.llm = LLM(model, **settings)
        self._runner = asyncio.Runner()
        self._client = self._runner.run(load())

    def post(self, path, **body):
        return self._runner.run(self._client.post(path, body))

    def tokenize(self, **body):
        (model,) = self._client.catalog.models
        return tokenize(model.open(), TokenizeBody(**body))["tokens"]

    def listed_fingerprints(self):
        return [*self._runner.run(self._client.fingerprints()).values()]


@pytest.fixture(scope="module")
def generator(tiny_model, tmp_path_factory):
    """Its adapter has another template and end token."""
    root = tmp_path_factory.mktemp("adapters")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tiny_model(), chat_template=TEMPLATE, eos_token="<|start|>"
    )
    tokenizer.save_pretrained(save_adapter(root / "tuned", tiny_model()))
    return FrontEnds(tiny_model(), lora_dir=str(root), default_chat_template_kwargs={"tone": "X"})


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its adapter puts a prompt before each text."""
    base = add_modules(save_xlm(tmp_path_factory.mktemp("embedder")), "mean_tokens")
    adapter = tmp_path_factory.mktemp("adapters") / "tuned"
    config = peft.LoraConfig(r=4, target_modules=["query"], task_type="FEATURE_EXTRACTION")
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(base), config)
    model.save_pretrained(adapter)
    prompts = {"prompts": {"document": "poems "}, "default_prompt_name": "document"}
    (adapter / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    add_modules(adapter, "mean_tokens")
    return FrontEnds(base, lora_dir=str(adapter.parent))


def assert_same(reply, result):
    (choice,) = reply["choices"]
    assert choice["prompt_token_ids"] == result.prompt_token_ids
    assert choice["token_ids"] == result.outputs[0].token_ids
    assert reply["system_fingerprint"] == result.system_fingerprint


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("cut", [None, 3])
def test_a_text_or_its_ids_get_the_same_prompt_and_answer(generator, adapter, cut):
    fields = {"seed": 1, "max_tokens": 4, "truncate_prompt_tokens": cut}
    (result,) = generator.llm.generate(TEXT, SamplingParams(**fields), lora=adapter)
    for prompt in (TEXT, generator.tokenize(model=adapter, prompt=TEXT)):
        body = {"model": adapter, "prompt": prompt, "return_token_ids": True, **fields}
        assert_same(generator.post("/v1/completions", **body), result)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    "keywords",
    [{}, {"tools": TOOLS}, {"chat_template_kwargs": {"tone": "Y"}}],
    ids=["plain", "tools", "variables"],
)
def test_a_chat_gets_the_same_prompt_and_answer(generator, adapter, keywords):
    fields = {"seed": 1, "max_tokens": 4}
    (result,) = generator.llm.chat(CHAT, SamplingParams(**fields), lora=adapter, **keywords)
    chat = {"model": adapter, "messages": CHAT, **keywords}
    assert_same(
        generator.post("/v1/chat/completions", return_token_ids=True, **chat, **fields), result
    )
    assert generator.tokenize(**chat) == result.prompt_token_ids


def test_bad_words_that_ban_every_allowed_token_get_the_same_refusal(generator):
    fields = {"allowed_token_ids": generator.tokenize(prompt="X"), "bad_words": ["X"]}
    with pytest.raises(RequestError, match="banned by bad_words") as in_python:
        generator.llm.generate(TEXT, SamplingParams(**fields))
    with pytest.raises(ApiError, match="banned by bad_words") as served:
        generator.post("/v1/completions", prompt=TEXT, **fields)
    assert served.value.status == 400
    assert served.value.param == in_python.value.param == "allowed_token_ids"


def test_the_listed_fingerprints_are_those_of_the_answers(generator):
    base, tuned = generator.llm.chat([CHAT, CHAT], SamplingParams(max_tokens=1), lora=ADAPTERS)
    assert base.prompt_token_ids != tuned.prompt_token_ids
    assert generator.llm.system_fingerprint == base.system_fingerprint != tuned.system_fingerprint
    assert generator.listed_fingerprints() == [base.system_fingerprint, tuned.system_fingerprint]


def test_a_text_to_embed_gets_the_same_prompt_and_vector(embedder):
    lengths = []
    for adapter in ADAPTERS:
        (result,) = embedder.llm.embed(TEXT, dimensions=8, lora=adapter)
        reply = embedder.post("/v1/embeddings", model=adapter, input=TEXT, dimensions=8)
        assert reply["data"][0]["embedding"] == result.outputs.embedding
        assert embedder.tokenize(model=adapter, prompt=TEXT) == result.prompt_token_ids
        assert (reply["system_fingerprint"] == embedder.llm.system_fingerprint) == (not adapter)
        lengths.append(len(result.prompt_token_ids))
    assert lengths[1] == lengths[0] + 1
