"""The routes that embed, rerank and score, on engines in this process."""

import asyncio

import numpy as np
import pytest
import transformers

from dovetail_serve.cli.batching.local import LocalClient
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.settings import Settings
from tests.pooling_models import add_modules, edit, save_xlm, texts

st = pytest.importorskip("sentence_transformers")

QUERY, *DOCUMENTS = texts(4, 2, 9, 300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    add_modules(save_xlm(folder / "embed"), "mean_tokens")
    edit(folder / "embed/config_sentence_transformers.json", prompts={"query": "a fox "})
    save_xlm(folder / "rerank", transformers.AutoModelForSequenceClassification)
    return folder


@pytest.fixture(scope="module")
def post(folder):
    lenient = {"embed_token_ids": True, "truncate_embeddings": True}
    models = [
        {"model": str(folder / "embed"), "served_model_name": "embed"},
        {"model": str(folder / "embed"), "served_model_name": "lenient"} | lenient,
        {"model": str(folder / "rerank"), "served_model_name": "rerank"},
    ]

    async def start():
        return LocalClient(Settings(models=models, device="cpu", threads=1, kv_cache_gb=0.01))

    with asyncio.Runner() as runner:
        client = runner.run(start())
        yield lambda path, model, **body: runner.run(client.post(path, {"model": model} | body))


@pytest.fixture(scope="module")
def embedder(folder):
    return st.SentenceTransformer(str(folder / "embed"), device="cpu")


@pytest.fixture(scope="module")
def reranker(folder):
    return st.CrossEncoder(str(folder / "rerank"), device="cpu")


def vectors(reply):
    return [each["embedding"] for each in reply["data"]]


def scores(reply):
    if "data" in reply:
        return [each["score"] for each in reply["data"]]
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda r: r["index"])]


def refusal(post, path, model, **body):
    with pytest.raises(ApiError) as caught:
        post(path, model, **body)
    assert caught.value.status == 400
    return caught.value


def test_token_ids_are_refused_unless_they_are_said_to_be_the_models_own(post, embedder):
    ids = embedder.tokenizer.encode(QUERY)
    for given in (ids, [ids], ["a", ids]):
        error = refusal(post, "/v1/embeddings", "embed", input=given)
        assert "check_embedding_ctx_length=False" in error.message
        assert "tiktoken" in error.message
    by_field = post("/v1/embeddings", "embed", input=ids, embed_token_ids=True)
    by_setting = post("/v1/embeddings", "lenient", input=[ids])
    for reply in (by_field, by_setting):
        np.testing.assert_allclose(vectors(reply), embedder.encode([QUERY]), atol=1e-4)


def test_a_long_text_is_cut_for_embedding_only_under_the_setting(post, embedder):
    assert refusal(post, "/v1/embeddings", "embed", input=DOCUMENTS).param == "input[2]"
    got = vectors(post("/v1/embeddings", "lenient", input=DOCUMENTS))
    np.testing.assert_allclose(got, embedder.encode(DOCUMENTS), atol=1e-4)


@pytest.mark.parametrize("field", ["input_type", "prompt_name"])
def test_a_request_can_ask_for_the_models_prompt(post, embedder, field):
    got = vectors(post("/v1/embeddings", "embed", input=QUERY, **{field: "query"}))
    np.testing.assert_allclose(got, embedder.encode(["a fox " + QUERY]), atol=1e-4)
    assert refusal(post, "/v1/embeddings", "embed", input="a", **{field: "x"}).param == field


@pytest.mark.parametrize(
    ("field", "value", "remedy"),
    [("task", "retrieval.query", "input_type"), ("output_dimension", 8, "Use dimensions")],
)
def test_another_providers_field_is_refused_with_the_remedy(post, field, value, remedy):
    error = refusal(post, "/v1/embeddings", "embed", input="a", **{field: value})
    assert error.param == field
    assert remedy in error.message


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank", "/score"])
def test_long_documents_are_cut_and_each_text_can_have_a_limit(post, reranker, path):
    body = {"queries" if path == "/score" else "query": QUERY, "documents": DOCUMENTS}
    expected = reranker.predict([(QUERY, document) for document in DOCUMENTS])
    np.testing.assert_allclose(scores(post(path, "rerank", **body)), expected, atol=1e-5)
    reply = post(path, "rerank", max_tokens_per_query=1, max_tokens_per_doc=3, **body)
    pairs = [(QUERY.split()[0], " ".join(document.split()[:3])) for document in DOCUMENTS]
    np.testing.assert_allclose(scores(reply), reranker.predict(pairs), atol=1e-5)


@pytest.mark.parametrize(
    "names",
    [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items")],
)
def test_score_takes_each_of_vllms_names_and_pairs_lists(post, reranker, names):
    queries = texts(1, 5, 3)
    reply = post("/v1/score", "rerank", **dict(zip(names, (queries, DOCUMENTS), strict=True)))
    expected = reranker.predict([*zip(queries, DOCUMENTS, strict=True)])
    np.testing.assert_allclose(scores(reply), expected, atol=1e-5)
    assert [(each["object"], each["index"]) for each in reply["data"]] == [
        ("score", index) for index in range(3)
    ]
    tokens = (1 + 2 + 4) + (5 + 9 + 4) + 64
    assert reply["object"] == "list"
    assert reply["usage"] == {
        "prompt_tokens": tokens,
        "total_tokens": tokens,
        "completion_tokens": 0,
    }


@pytest.mark.parametrize("queries", [[QUERY], texts(1, 5)])
def test_an_embedders_score_is_the_cosine(post, embedder, queries):
    reply = post("/score", "embed", text_1=queries, text_2=DOCUMENTS[:2])
    firsts = embedder.encode(queries, normalize_embeddings=True)
    seconds = embedder.encode(DOCUMENTS[:2], normalize_embeddings=True)
    np.testing.assert_allclose(scores(reply), (firsts * seconds).sum(1), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text_2": "a"}, "queries"),
        ({"text_1": "a", "text_2": []}, "text_2"),
        ({"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1"),
        ({"queries": "a", "text_1": "a", "text_2": "b"}, "text_1"),
        ({"text_1": "a", "text_2": "b", "max_tokens_per_doc": -1}, "max_tokens_per_doc"),
        ({"text_1": "a", "text_2": "b", "instruction": "Judge."}, "instruction"),
        ({"text_1": "a", "text_2": ["b"] * 2049}, "text_2"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_score_request_names_its_field(post, body, param):
    assert refusal(post, "/score", "rerank", **body).param == param
