"""Embedders and rerankers give sentence-transformers' results, whatever shares their batch."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from dovetail_engine import LLM, ModelError, RequestError
from tests import tiny
from tests.engine.driving import metric

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the quick brown fox jumps over a lazy dog while Zoë reads 42 naïve 日本 poems !".split()  # noqa: SIM905


def texts(*lengths):
    return [" ".join(random.Random(n).choices(WORDS, k=n)) for n in lengths]


def vectors(llm, given, **options):
    return np.array([result.outputs.embedding for result in llm.embed(given, **options)])


def scores(llm, *given, **options):
    return np.array([result.outputs.score for result in llm.score(*given, **options)])


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def minilm():
    return LLM(MINILM, device="cpu")


@pytest.mark.parametrize("name", [MINILM, E5])
def test_a_published_embedder_matches_sentence_transformers_alone_and_in_any_batch(st, name):
    llm, given = LLM(name, device="cpu"), [*texts(1, 7, 30, 3, 150, 900, 64), "", " A\tb\n"]
    got = vectors(llm, given, truncate_prompt_tokens=-1)
    expected = st.SentenceTransformer(name, device="cpu").encode(given)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    other = LLM(name, device="cpu", threads=1, max_batch_tokens=40, max_batch_size=3)
    assert (vectors(other, given[::-1], truncate_prompt_tokens=-1)[::-1] == got).all()
    assert (vectors(llm, given[2]) == got[2]).all()


def test_a_published_reranker_matches_sentence_transformers(st):
    llm, (query, long, *documents) = LLM(RERANKER, device="cpu"), texts(6, 700, 1, 40, 900, 9)
    oracle = st.CrossEncoder(RERANKER, device="cpu")
    for first in (query, long):
        got = scores(llm, first, documents, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(got, oracle.predict([(first, d) for d in documents]), atol=1e-4)
    assert scores(llm, [query, long], documents[:2], truncate_prompt_tokens=-1)[1] == got[1]


def save_unigram(folder):
    """A tokenizer with XLM-RoBERTa's special tokens and template."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), "▁", *"as<>/"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    wrapped.model_max_length = 64
    wrapped.save_pretrained(folder)


def save_tiny(folder, kind, auto, **options):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **tiny.SHAPE | options))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    return folder


def save_xlm(folder, auto=transformers.AutoModel, **options):
    shape = {"max_position_embeddings": 66, "type_vocab_size": 1, "num_labels": 1} | options
    save_unigram(save_tiny(folder, "xlm-roberta", auto, **shape))
    return folder


def add_modules(folder, mode, *others):
    names = ["Transformer", "Pooling", *others]
    listed = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else ""}
        | {"type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(pooling | {f"pooling_mode_{mode}": True})
    )
    return folder


@pytest.fixture(scope="module")
def qwen3_embedding(tmp_path_factory):
    """Laid out as Qwen3-Embedding is: no head, no prefix, and a closing end token."""
    folder = tmp_path_factory.mktemp("qwen3-embedding")
    tiny.save_tokenizer(save_tiny(folder, "qwen3", transformers.AutoModel, head_dim=16))
    wrapped = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|end|>")
    closing = processors.TemplateProcessing(single="$A <|end|>", special_tokens=[("<|end|>", 1)])
    wrapped.backend_tokenizer.post_processor = closing
    wrapped.save_pretrained(folder)
    return add_modules(folder, "lasttoken", "Normalize")


@pytest.mark.parametrize("mode", ["cls_token", "mean_tokens"])
def test_xlm_roberta_pools_as_its_files_say(st, tmp_path, mode, backend, device):
    folder, given = add_modules(save_xlm(tmp_path), mode), texts(1, 62, 20, 5)
    llm = LLM(folder, device=device, max_batch_tokens=64, max_batch_size=4)
    expected = st.SentenceTransformer(str(folder), device="cpu").encode(given)
    np.testing.assert_allclose(vectors(llm, given), expected, atol=1e-4)
    assert abs(np.linalg.norm(expected[0]) - 1) > 0.1


def test_an_xlm_roberta_reranker_gives_a_probability(st, tmp_path, backend, device):
    folder = save_xlm(tmp_path, transformers.AutoModelForSequenceClassification)
    llm, (query, *documents) = LLM(folder, device=device, max_batch_tokens=64), texts(4, 1, 50, 9)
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
    model.prompts, model.default_prompt_name, model.max_seq_length = {"q": "a fox "}, "q", 20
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


def test_the_spelling_of_a_special_token_stays_text(minilm, tmp_path):
    assert minilm.embed("a [SEP] b [CLS]")[0].prompt_token_ids.count(102) == 1
    ids = LLM(save_xlm(tmp_path)).embed("a </s> <s> fox")[0].prompt_token_ids
    assert (ids.count(0), ids.count(2)) == (1, 1)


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
