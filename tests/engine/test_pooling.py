"""Embedders and rerankers give sentence-transformers' results, whatever shares their batch."""

import shutil

import numpy as np
import pytest
import transformers

from dovetail_engine import LLM, ModelError, RequestError
from dovetail_engine.fingerprint import engine_parts
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from tests.engine.driving import metric
from tests.pooling_models import (
    E5,
    MINILM,
    RERANKER,
    add_modules,
    edit,
    save_qwen3_embedding,
    save_xlm,
    scores,
    texts,
    vectors,
)


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def minilm():
    return LLM(MINILM, device="cpu")


@pytest.mark.parametrize("name", [MINILM, pytest.param(E5, marks=pytest.mark.slow)])
def test_a_published_embedder_matches_sentence_transformers_alone_and_in_any_batch(st, name):
    llm = LLM(name, device="cpu")
    given = [*texts(1, 7, 30, 3, 150, 900, 64), "", " A\tb\n"]
    got = vectors(llm, given, truncate_prompt_tokens=-1)
    expected = st.SentenceTransformer(name, device="cpu").encode(given)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    other = LLM(name, device="cpu", threads=1, max_batch_tokens=40, max_batch_size=3)
    assert (vectors(other, given[::-1], truncate_prompt_tokens=-1)[::-1] == got).all()
    assert (vectors(llm, given[2]) == got[2]).all()


def test_a_published_reranker_matches_sentence_transformers(st):
    llm = LLM(RERANKER, device="cpu")
    (query, long, *documents) = texts(6, 700, 1, 40, 900, 9)
    oracle = st.CrossEncoder(RERANKER, device="cpu")
    for first in (query, long):
        got = scores(llm, first, documents)
        np.testing.assert_allclose(got, oracle.predict([(first, d) for d in documents]), atol=1e-4)
    assert scores(llm, [query, long], documents[:2], truncate_prompt_tokens=-1)[1] == got[1]


@pytest.fixture(scope="module")
def qwen3_embedding(tmp_path_factory):
    return save_qwen3_embedding(tmp_path_factory.mktemp("qwen3-embedding"))


@pytest.mark.parametrize("mode", ["cls_token", "mean_tokens"])
def test_xlm_roberta_pools_as_its_files_say(st, tmp_path, mode, backend, device):
    folder = add_modules(save_xlm(tmp_path), mode)
    given = texts(1, 62, 20, 5)
    llm = LLM(folder, device=device, max_batch_tokens=64, max_batch_size=4)
    expected = st.SentenceTransformer(str(folder), device="cpu").encode(given)
    np.testing.assert_allclose(vectors(llm, given), expected, atol=1e-4)
    assert abs(np.linalg.norm(expected[0]) - 1) > 0.1


def test_an_xlm_roberta_reranker_gives_a_probability(st, tmp_path, backend, device):
    folder = save_xlm(tmp_path, transformers.AutoModelForSequenceClassification)
    llm = LLM(folder, device=device, max_batch_tokens=64)
    (query, *documents) = texts(4, 1, 50, 9)
    expected = st.CrossEncoder(str(folder), device="cpu").predict([(query, d) for d in documents])
    np.testing.assert_allclose(scores(llm, query, documents), expected, atol=1e-5)


def test_a_decoder_embeds_up_to_its_window_under_chunked_prefill(st, qwen3_embedding):
    given = [*texts(2, 30, 11), "a" * 511, texts(30)[0] + " fox"]
    llm = LLM(qwen3_embedding, device="cpu", max_batch_tokens=37, async_scheduling=True)
    results = llm.embed(given)
    assert [r.prompt_token_ids[-1] for r in results] == [1] * 5
    assert len(results[3].prompt_token_ids) == 512
    got = np.array([result.outputs.embedding for result in results])
    expected = st.SentenceTransformer(str(qwen3_embedding), device="cpu").encode(given)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert metric(llm._frontend.engine, "prefix_cache_hits_total") > 0
    alone = LLM(qwen3_embedding, device="cpu", prefix_cache=False)
    assert all((vectors(alone, text) == own).all() for text, own in zip(given, got, strict=True))


def test_what_sentence_transformers_saves_today_is_read(st, tmp_path):
    model = st.SentenceTransformer(str(add_modules(save_xlm(tmp_path / "old"), "cls_token")))
    model.prompts = {"q": "a fox "}
    model.default_prompt_name = "q"
    model.max_seq_length = 20
    model.save(str(tmp_path / "new"))
    got = vectors(LLM(tmp_path / "new", device="cpu"), texts(3, 40), truncate_prompt_tokens=-1)
    np.testing.assert_allclose(got, model.encode(texts(3, 40)), atol=1e-4)


def test_dimensions_cut_a_vector_and_then_normalise_it(minilm):
    whole, cut = (vectors(minilm, "a fox", dimensions=size)[0] for size in (None, 32))
    np.testing.assert_allclose(cut, whole[:32] / np.linalg.norm(whole[:32]), atol=1e-6)
    for size in (0, 385):
        with pytest.raises(RequestError, match="dimensions must be from 1 to 384"):
            minilm.embed("a", dimensions=size)


def test_a_text_past_the_window_is_refused_unless_it_may_be_cut(minilm):
    with pytest.raises(RequestError, match=r"Prompt 1: .* 256 tokens.* 302") as caught:
        minilm.embed(["a", "a " * 300])
    assert (caught.value.code, caught.value.index) == ("context_length_exceeded", 1)
    ids = [101, 1037, 1038, 1039, 102]
    cut = minilm.embed(["a b c", ids], truncate_prompt_tokens=4)
    assert [result.prompt_token_ids for result in cut] == [[101, 1037, 1038, 102]] * 2
    assert len(LLM(MINILM, max_model_len=512).embed("a " * 300)[0].prompt_token_ids) == 302


def test_a_special_token_that_a_text_spells_is_read_as_sentence_transformers_reads_it(st, minilm):
    text = "Ferries of the north[SEP]A [MASK] at nine [CLS]"
    expected = st.SentenceTransformer(MINILM, device="cpu").encode(text)
    np.testing.assert_allclose(vectors(minilm, text)[0], expected, atol=1e-5)


def test_a_spelled_padding_token_takes_no_position_in_roberta(st, tmp_path):
    folder = save_xlm(tmp_path)
    given = ["a <pad> fox <pad><pad> reads", "the dog", "<pad> poems"]
    expected = st.SentenceTransformer(str(folder), device="cpu").encode(given)
    np.testing.assert_allclose(vectors(LLM(folder, device="cpu"), given), expected, atol=1e-4)


def test_a_setting_cuts_what_is_too_long_to_embed(st, tmp_path):
    folder = save_xlm(tmp_path)
    given = texts(3, 200)
    got = vectors(LLM(folder, device="cpu", truncate_embeddings=True), given)
    np.testing.assert_allclose(got, st.SentenceTransformer(str(folder)).encode(given), atol=1e-4)


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token"])
def test_named_prompts_and_truncate_dim_give_sentence_transformers_vectors(st, tmp_path, mode):
    folder = add_modules(save_xlm(tmp_path), mode, "Normalize")
    prompts = {"query": "a fox reads ", "document": "the dog ", "poem": "poems ! ! "}
    general = {"prompts": prompts, "default_prompt_name": "poem", "truncate_dim": 20}
    edit(folder / "config_sentence_transformers.json", **general)
    edit(folder / "1_Pooling/config.json", include_prompt=False)
    llm = LLM(folder, device="cpu")
    oracle = st.SentenceTransformer(str(folder), device="cpu")
    given = texts(1, 9, 30)
    for options, expected in [
        ({}, oracle.encode(given)),
        ({"input_type": "query"}, oracle.encode_query(given)),
        ({"input_type": "search_document"}, oracle.encode_document(given)),
        ({"prompt_name": "query", "input_type": "document"}, oracle.encode_query(given)),
    ]:
        np.testing.assert_allclose(vectors(llm, given, **options), expected, atol=1e-5)
    with pytest.raises(RequestError, match="prompt_name must be one of query, document, poem"):
        llm.embed("a", prompt_name="song")


def test_each_key_that_changes_a_vector_changes_the_fingerprint(tmp_path):
    folder = add_modules(save_xlm(tmp_path), "mean_tokens")
    general = "config_sentence_transformers.json"
    seen = set()
    for name, keys in [
        (general, {}),
        (general, {"truncate_dim": 8}),
        (general, {"prompts": {"query": "a "}}),
        ("1_Pooling/config.json", {"include_prompt": False}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
    ]:
        edit(folder / name, **keys)
        parts = engine_parts(Checkpoint(str(folder)), EngineOptions(device="cpu"), 64, {})
        seen.add(parts["config"])
    assert len(seen) == 5


def test_a_model_says_what_it_is_for(minilm, tiny_model):
    with pytest.raises(
        RequestError, match=r"is for embeddings, not for generating text. Use embed"
    ):
        minilm.generate("a")
    with pytest.raises(RequestError, match="is for embeddings, not for reranking"):
        minilm.score("a", "b")
    with pytest.raises(RequestError, match="is for generating text, not for embeddings"):
        LLM(tiny_model()).embed("a")


def test_what_cannot_be_followed_is_refused_by_name(tmp_path, qwen3_embedding):
    decoder = shutil.copytree(qwen3_embedding, tmp_path / "decoder")
    classifier = transformers.AutoModelForSequenceClassification
    for folder, cause in [
        (add_modules(save_xlm(tmp_path / "a"), "mean_tokens", "Dense"), "Dense module"),
        (add_modules(save_xlm(tmp_path / "b"), "max_tokens"), "Pooling by max"),
        (add_modules(decoder, "mean_tokens"), "Pooling by mean"),
        (save_xlm(tmp_path / "c", classifier, num_labels=3), "one label"),
        (save_xlm(tmp_path / "d", hidden_act="relu"), "hidden_act is relu"),
    ]:
        with pytest.raises(ModelError, match=cause):
            LLM(folder)
