"""Adapters that bring a classifier, or sentence-transformers' files, of their own."""

import numpy as np
import peft
import pytest
import torch
import transformers

from dovetail_engine import LLM, RequestError
from tests.pooling_models import (
    add_modules,
    edit,
    save_tiny,
    save_unigram,
    save_xlm,
    scores,
    texts,
    vectors,
)

CLASSIFIER = transformers.AutoModelForSequenceClassification
QUERY = "the lazy dog"
DOCUMENTS = texts(3, 9)


def lora(**config):
    return peft.LoraConfig(
        r=4, target_modules=["query", "value"], init_lora_weights=False, **config
    )


def trained_scores(base, folder, seed, **config):
    """Saves an adapter in which all that PEFT would train has changed."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(CLASSIFIER.from_pretrained(base), lora(**config)).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    inputs = [tokenizer(QUERY, document, return_tensors="pt") for document in DOCUMENTS]
    return [model(**each).logits.sigmoid().item() for each in inputs]


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_each_adapter_of_a_reranker_has_its_own_classifier(tmp_path, kind):
    base = tmp_path / "base"
    root = tmp_path / "adapters"
    save_unigram(save_tiny(base, kind, CLASSIFIER, num_labels=1))
    expected = {
        "first": trained_scores(base, root / "first", 1, task_type="SEQ_CLS"),
        "second": trained_scores(base, root / "second", 2, task_type="SEQ_CLS"),
        "headless": trained_scores(base, root / "headless", 3),
    }
    with LLM(base, lora_dir=str(root), max_loras=2) as llm:
        plain = scores(llm, QUERY, DOCUMENTS)
        for name in [*expected, *expected]:  # Each slot changes hands.
            got = scores(llm, QUERY, DOCUMENTS, lora=name)
            np.testing.assert_allclose(got, expected[name], atol=1e-5)
            assert (scores(llm, QUERY, DOCUMENTS) == plain).all()


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def embedder(st, tmp_path_factory):
    """Gives an `LLM`, and a function that saves an adapter as sentence-transformers does."""
    root = tmp_path_factory.mktemp("adapters")
    base = add_modules(save_xlm(tmp_path_factory.mktemp("base")), "mean_tokens")

    def save(name, max_seq_length=64, **options):
        torch.manual_seed(0)
        model = st.SentenceTransformer(str(base), device="cpu", **options).eval()
        model.max_seq_length = max_seq_length
        model.add_adapter(lora(task_type="FEATURE_EXTRACTION"))
        model.save(str(root / name), create_model_card=False)
        return model

    save.root = root
    with LLM(base, lora_dir=str(root), truncate_embeddings=True) as llm:
        yield llm, save


def test_an_adapters_prompts_and_lengths_apply_to_its_texts_only(embedder):
    (llm, save) = embedder
    given = texts(3, 30)
    prompts = {"query": "a quick fox ", "document": "poems "}
    own = save("own", 16, prompts=prompts, default_prompt_name="document", truncate_dim=20)
    copy = save("copy")
    np.testing.assert_allclose(vectors(llm, given, lora="own"), own.encode(given), atol=1e-5)
    queries = vectors(llm, given, lora="own", input_type="query")
    np.testing.assert_allclose(queries, own.encode_query(given), atol=1e-5)
    np.testing.assert_allclose(vectors(llm, given, lora="copy"), copy.encode(given), atol=1e-5)


def test_only_files_that_differ_from_the_models_enter_the_fingerprint(embedder):
    llm, save = embedder
    save("same")
    save("cut", truncate_dim=20)
    processor = llm._frontend.processor
    same, cut = (processor.for_adapter(name).fingerprint_parts({}) for name in ("same", "cut"))
    assert cut.keys() - same.keys() == {"adapter_pooling"}


def test_an_adapter_that_pools_in_another_way_is_refused(embedder):
    llm, save = embedder
    save("cls")
    edit(save.root / "cls/1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(RequestError, match="pooling mode is cls, but the model's is mean"):
        llm.embed("a fox", lora="cls")


def test_a_cross_encoders_adapter_keeps_its_activation(st, tmp_path):
    base = save_xlm(tmp_path / "base", CLASSIFIER)
    model = st.CrossEncoder(str(base), device="cpu", activation_fn=torch.nn.Identity())
    model.add_adapter(lora(task_type="SEQ_CLS"))
    model.save_pretrained(str(tmp_path / "a"), create_model_card=False)
    expected = model.predict([(QUERY, document) for document in DOCUMENTS])
    with LLM(base, lora_modules={"a": tmp_path / "a"}) as llm:
        np.testing.assert_allclose(scores(llm, QUERY, DOCUMENTS, lora="a"), expected, atol=1e-5)
