"""Several models at one address: chat with adapters, an embedder, a reranker and two that fail."""

import base64
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import yaml

from dovetail_engine import LLM, SamplingParams
from tests import tiny
from tests.adapters import save_adapter
from tests.serve.failover import Brake
from tests.serve.protocols import described
from tests.serve.running import ROOT, dovetail_serve
from tests.serve.waiting import wait_until

pytestmark = pytest.mark.ray

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["A fox.", "The ferry to Skye leaves at night. " * 20, "Zoë"]
SEEDED = {"prompt": "the quick", "seed": 3, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = tiny.save_random(folder / "chat", "llama", {})
    save_adapter(folder / "listed", base, seed=1)
    save_adapter(folder / "spare", base, seed=2, r=9)
    (folder / "adapters").mkdir()
    (shutil.copytree(base, folder / "torn") / "model.safetensors").write_bytes(b"torn")
    return folder


@pytest.fixture(scope="module")
def several(folder):
    lora = {"lora_modules": {"tuned": str(folder / "listed")}, "lora_dir": str(folder / "adapters")}
    small = {"max_batch_size": 4, "max_queued_requests": 4, "speculation": "off"}
    braked = {"logits_processors": "tests.plugins:dawdle", "sampling_path": "host"}
    models = [
        {"model": str(folder / "chat"), "served_model_name": "chat"} | lora | small | braked,
        {"model": EMBEDDER, "served_model_name": "embed"},
        {"model": RERANKER, "served_model_name": "rerank", "min_replicas": 0},
        {"model": str(folder / "absent"), "served_model_name": "absent"},
        {"model": str(folder / "torn"), "served_model_name": "torn"},
    ]
    shared = {"device": "cpu", "downscale_delay_s": 10, "upscale_delay_s": 0}
    (folder / "models.yaml").write_text(yaml.safe_dump(shared | {"models": models}))
    with dovetail_serve(folder, "--config", "models.yaml") as server:
        wait_until(lambda: "Dovetail is serving" in server.log.read_text(), 240)
        yield server


@pytest.fixture(scope="module")
def embedder():
    return LLM(EMBEDDER, device="cpu")


def vectors(llm, texts, **options):
    return [result.outputs.embedding for result in llm.embed(texts, **options)]


def refusal(server, path, status, **body):
    response = server.post(path, **body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def text_of(server, model, **more):
    return server.client.completions.create(model=model, prompt="", extra_body=SEEDED | more)


def test_a_request_gets_its_own_model_or_a_clear_refusal(several):
    cards = {card.id: card for card in several.client.models.list()}
    assert {name: card.task for name, card in cards.items()} == {
        **{"chat": "generate", "embed": "embed", "rerank": "score"},
        **{"absent": None, "torn": "generate", "tuned": "generate"},
    }
    assert (cards["tuned"].parent, cards["embed"].max_model_len) == ("chat", 256)
    assert refusal(several, "/v1/completions", 404, model="Chat", prompt="a")["param"] == "model"
    assert "is required" in refusal(several, "/v1/completions", 400, prompt="a")["message"]
    for path, model, body, purpose in [
        ("/v1/chat/completions", "embed", {"messages": []}, "is for embeddings"),
        ("/v1/embeddings", "chat", {"input": "a"}, "is for generating text"),
        ("/v1/embeddings", "rerank", {"input": "a"}, "Use /v1/rerank"),
    ]:
        assert purpose in refusal(several, path, 400, model=model, **body)["message"]
    assert several.post("/tokenize", model="embed", prompt="a").json()["tokens"] == [101, 1037, 102]
    assert several.http.get("/tokenizer_info?model=chat").json()["eos_token"] == "<|end|>"


def test_embeddings_come_in_the_inputs_order_in_each_form(several, embedder):
    expected, ids = vectors(embedder, TEXTS), [r.prompt_token_ids for r in embedder.embed(TEXTS)]
    for given, wanted in [
        (TEXTS, expected),
        (ids, expected),
        (TEXTS[0], expected[:1]),
        (ids[1], expected[1:2]),
    ]:
        own = {"embed_token_ids": True}
        reply = several.client.embeddings.create(model="embed", input=given, extra_body=own)
        assert [each.embedding for each in reply.data] == wanted
    floats = described(several, "/v1/embeddings", model="embed", input=TEXTS, dimensions=8)
    assert [each["embedding"] for each in floats["data"]] == vectors(embedder, TEXTS, dimensions=8)
    assert floats["usage"]["prompt_tokens"] == sum(map(len, ids))
    assert floats["system_fingerprint"] == embedder.system_fingerprint
    coded = several.post("/v1/embeddings", model="embed", input=TEXTS[0], encoding_format="base64")
    raw = base64.b64decode(coded.json()["data"][0]["embedding"])
    assert np.frombuffer(raw, "<f4").tolist() == expected[0]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": ["a", "b " * 300]}, "input[1]"),
        ({"input": [[5], [99_999]], "embed_token_ids": True}, "input[1]"),
        ({"input": [[5], [6]]}, "input"),
        ({"input": []}, "input[0]"),
        ({"input": [1.5]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        ({"input": "a", "priority": 2**40}, "priority"),
        ({"input": "a", "normalize": False}, "normalize"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_embedding_request_names_its_field(several, body, param):
    assert refusal(several, "/v1/embeddings", 400, model="embed", **body)["param"] == param


def test_langchain_embeds_documents_and_queries(several, embedder):
    from langchain_openai import OpenAIEmbeddings

    address = {"base_url": f"{several.url}/v1", "api_key": "none"}
    chain = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **address)
    assert chain.embed_documents(TEXTS) == vectors(embedder, TEXTS)
    assert chain.embed_query("Zoë") == vectors(embedder, "Zoë")[0]


def test_a_model_that_fails_to_load_fails_only_its_own_requests(several):
    for name, cause in [("absent", "does not exist"), ("torn", "cut short")]:
        assert cause in refusal(several, "/v1/completions", 503, model=name, prompt="a")["message"]
        assert several.http.get(f"/health?model={name}").status_code == 503
        assert several.metric("replicas", model_name=name) == 0
        assert several.metric("requests_rejected_total", model_name=name, reason="no_replica") == 1
    assert several.metric("http_responses_total", model_name="chat", status="5xx") == 0
    assert several.http.get("/health?model=embed").status_code == 200
    assert text_of(several, "chat").usage.completion_tokens == 12


def test_an_adapter_is_found_in_the_folder_with_no_restart(several, folder):
    assert refusal(several, "/v1/completions", 404, model="late", prompt="a")
    shutil.copytree(folder / "spare", folder / "adapters/late")
    llm = LLM(folder / "chat", lora_dir=str(folder), logits_processors=["tests.plugins:dawdle"])
    params = SamplingParams(**{k: v for k, v in SEEDED.items() if k != "prompt"})
    expected = llm.generate([SEEDED["prompt"]] * 3, params, lora=[None, "listed", "spare"])
    replies = [text_of(several, name) for name in ("chat", "tuned", "late")]
    assert [(r.choices[0].text, r.system_fingerprint) for r in replies] == [
        (own.outputs[0].text, own.system_fingerprint) for own in expected
    ]
    assert len({reply.choices[0].text for reply in replies}) == 3
    assert (
        several.client.models.retrieve("late").system_fingerprint == replies[2].system_fingerprint
    )
    assert refusal(several, "/v1/completions", 404, model="../spare", prompt="a")
    (folder / "adapters/late/adapter_model.safetensors").write_bytes(b"torn")
    assert (
        refusal(several, "/v1/completions", 400, model="late", prompt="a")["code"] == "bad_adapter"
    )
    shutil.rmtree(folder / "adapters/late")
    assert refusal(several, "/v1/completions", 404, model="late", prompt="a")


def test_an_urgent_request_passes_a_full_queue_and_the_displaced_finish_unchanged(several, folder):
    brake = Brake(folder)
    bulk = {"max_tokens": 300, "ignore_eos": True, "n": 2, "priority": 10}
    body = bulk | brake.fields | {"model": "chat", "prompt": "a"}
    with ThreadPoolExecutor(4) as threads, brake.applied():
        streams = [threads.submit(several.stream, seed=seed, **body) for seed in range(4)]
        wait_until(lambda: several.metric("num_requests_waiting", model_name="chat") == 4)
        with pytest.raises(openai.RateLimitError):
            text_of(several, "chat", priority=10)
        assert text_of(several, "tuned", priority=0, max_tokens=2).usage.completion_tokens == 2
        assert several.metric("num_preemptions_total", model_name="chat") > 0
    alone = LLM(folder / "chat").generate(
        ["a"] * 4, [SamplingParams(seed=s, **bulk) for s in range(4)]
    )
    assert [[stream.result()[0][i][0] for i in (0, 1)] for stream in streams] == [
        [choice.text for choice in result.outputs] for result in alone
    ]


def test_an_adapters_stream_survives_its_replica_while_the_others_serve(several, folder):
    brake = Brake(folder)
    body = SEEDED | brake.fields | {"model": "tuned", "max_tokens": 500}
    expected = several.stream(**body)
    (engine,) = several.processes("Engine-chat")
    begun = threading.Event()
    with ThreadPoolExecutor(1) as threads, brake.applied():
        stream = threads.submit(several.stream, begun.set, **body)
        assert begun.wait(60)
        engine.kill()
        assert several.client.embeddings.create(model="embed", input="a").data
    assert stream.result() == expected
    assert several.metric("streams_resumed_total", model_name="chat") == 1
    assert several.metric("streams_resumed_total", model_name="embed") == 0


def test_one_model_scales_to_zero_and_back(several):
    wait_until(lambda: not several.processes("Engine-rerank"), 120)
    assert several.metric("replicas", model_name="embed") == 1
    reply = several.post("/v1/rerank", model="rerank", query="a", documents=["b"])
    assert [result["index"] for result in reply.json()["results"]] == [0]


def test_a_reranker_sorts_documents_in_coheres_shape(several):
    body = {"model": "rerank", "query": "When is the ferry?", "documents": TEXTS}
    scores = [r.outputs.score for r in LLM(RERANKER, device="cpu").score(body["query"], TEXTS)]
    reply = described(several, "/v1/rerank", **body)
    assert [
        (r["index"], r["relevance_score"], r["document"]["text"]) for r in reply["results"]
    ] == [(index, scores[index], TEXTS[index]) for index in np.argsort(scores)[::-1]]
    body |= {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    reply = described(several, "/v2/rerank", **body)
    assert reply["results"] == [{"index": 1, "relevance_score": scores[1]}]
    cut = described(several, "/rerank", **body | {"documents": ["b " * 600]})
    assert cut["usage"]["prompt_tokens"] == 512
    for path in ("/score", "/v1/score"):
        reply = described(several, path, model="rerank", text_1=body["query"], text_2=TEXTS)
        assert [each["score"] for each in reply["data"]] == scores


@pytest.mark.slow
def test_the_rag_example_answers_from_the_right_note(tmp_path):
    with dovetail_serve(tmp_path, "--config", ROOT / "examples/rag.yaml") as server:
        command = [sys.executable, ROOT / "examples/rag.py", f"{server.url}/v1"]
        source, answer = subprocess.check_output(command, text=True).splitlines()
    assert "Skye" in source
    assert "pier 4" in answer.lower()
