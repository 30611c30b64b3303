"""The inputs of embedders and rerankers have sentence-transformers' ids, at a bounded cost."""

import json

import pytest
import transformers

from dovetail_engine import ModelError, RequestError
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.pooling import PoolingParams
from dovetail_engine.text.pooled.reader import Reader
from dovetail_engine.text.pooled.window import Window
from dovetail_engine.text.pooled_text import PooledText
from tests.pooling_models import (
    MINILM,
    RERANKER,
    add_modules,
    edit,
    save_qwen3_embedding,
    save_xlm,
    texts,
)

st = pytest.importorskip("sentence_transformers")

CUT = PoolingParams(truncate_prompt_tokens=-1)
MODULE, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
HUGE = "ferry to Skye 日本 " * (1 << 18)


def opened(model):
    checkpoint = Checkpoint(str(model))
    return PooledText(checkpoint.tokenizer, checkpoint.pooling), Window(size=checkpoint.window)


def their_ids(oracle, given, **options):
    return [oracle.preprocess([each], **options)["input_ids"][0].tolist() for each in given]


def ids_of(inputs):
    return [each.ids for each in inputs]


@pytest.fixture(scope="module")
def minilm():
    return opened(MINILM)


@pytest.fixture(scope="module")
def reranker():
    return opened(RERANKER)


@pytest.fixture
def tokenised(monkeypatch):
    """The number of characters in each call of a tokenizer on users' texts."""
    sizes = []
    encode = Reader._encode

    def counted(reader, batch):
        sizes.append(sum(map(len, batch)))
        return encode(reader, batch)

    monkeypatch.setattr(Reader, "_encode", counted)
    return sizes


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        (MODULE, {"do_lower_case": True}),
        (MODULE, {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 12}}),
        (MODULE, {"max_seq_length": 30, "processing_kwargs": {"text": {"max_length": 14}}}),
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 10}),
    ],
    ids=str,
)
def test_each_key_about_tokenising_is_followed(tmp_path, file, keys):
    folder = add_modules(save_xlm(tmp_path), "mean_tokens")
    edit(folder / file, **keys)
    text, window = opened(folder)
    given = [*texts(3, 70, 5000), "The FOX </s> a <s>dog"]
    expected = their_ids(st.SentenceTransformer(str(folder)), given)
    assert ids_of(text.texts(given, CUT, window)) == expected


@pytest.mark.parametrize(
    ("form", "content", "side"),
    [("flat", "m.content", "right"), ("structured", "m.content[0].text", "left")],
)
def test_the_message_form_goes_through_the_chat_template(tmp_path, form, content, side):
    folder = save_qwen3_embedding(tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{{ task }}{% for m in messages %}<|start|>{{ m.role }}\n{{ CONTENT }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>vector{% endif %}".replace("CONTENT", content)
    )
    edit(
        folder / MODULE,
        max_seq_length=60,
        modality_config={"text": FORWARD, "message": FORWARD | {"format": form}},
        module_output_name="token_embeddings",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    edit(folder / GENERAL, prompts={"query": "Find:"})
    edit(folder / "tokenizer_config.json", truncation_side=side)
    text, window = opened(folder)
    oracle = st.SentenceTransformer(str(folder))
    given = [*texts(2, 40, 3000), "a<|end|>b", ""]
    assert ids_of(text.texts(given, CUT, window)) == their_ids(oracle, given)
    assert [text.encode(given[0])] == their_ids(oracle, given[:1])
    as_query = PoolingParams(truncate_prompt_tokens=-1, input_type="query")
    expected = their_ids(oracle, given, prompt="Find:", task="query")
    assert ids_of(text.texts(given, as_query, window)) == expected


@pytest.mark.parametrize(
    ("file", "keys", "cause"),
    [
        (MODULE, {"query_length": 8}, "query_length"),
        (MODULE, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (MODULE, {"transformer_task": "fill-mask"}, "transformer_task"),
        (MODULE, {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        (MODULE, {"processor_kwargs": {"add_eos_token": True}}, "add_eos_token"),
        (MODULE, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        (MODULE, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler"),
        (MODULE, {"modality_config": {"message": FORWARD}}, "no chat template"),
        (MODULE, {"modality_config": []}, "modality_config .* must be a JSON object"),
        (GENERAL, {"default_prompt_name": "absent"}, "default_prompt_name"),
        (GENERAL, {"truncate_dim": "8"}, "truncate_dim"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "Normalize"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_is_not_followed_is_refused_by_name(tmp_path, file, keys, cause):
    folder = add_modules(save_xlm(tmp_path), "mean_tokens", "Normalize")
    (folder / "2_Normalize").mkdir()
    edit(folder / file, **keys)
    with pytest.raises(ModelError, match=cause):
        Checkpoint(str(folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"type": "custom_st.Pooling"}, "custom_st.Pooling module"), ({"path": "../a"}, "inside")],
)
def test_a_module_of_the_repositorys_own_or_outside_it_is_refused(tmp_path, change, cause):
    listing = add_modules(save_xlm(tmp_path), "mean_tokens") / "modules.json"
    first, second = json.loads(listing.read_text())
    listing.write_text(json.dumps([first, second | change]))
    with pytest.raises(ModelError, match=cause):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_gives_the_tokens_that_tokenising_the_whole_text_would(minilm, side):
    text, window = minilm
    oracle = transformers.AutoTokenizer.from_pretrained(MINILM, truncation_side=side)
    given = [*texts(300, 4000), "q" * 150 + " fox " * 9000, " " * 50_000 + "a", "zx" * 4000 + " a"]
    given += [f"{'unbelievably ' * 140}{'qz' * 60} " * 9]
    params = PoolingParams(truncate_prompt_tokens=-1, truncation_side=side)
    expected = oracle(given, truncation=True, max_length=256)["input_ids"]
    assert ids_of(text.texts(given, params, window)) == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(reranker, side):
    text, window = reranker
    oracle = transformers.AutoTokenizer.from_pretrained(RERANKER, truncation_side=side)
    given = [*texts(2, 200, 300, 700, 1200), "a [SEP] b"]
    pairs = [(query, document) for query in given for document in given]
    got = text.pairs(pairs, PoolingParams(truncation_side=side), window)
    expected = oracle(pairs, truncation=True, max_length=512)
    assert ids_of(got) == expected["input_ids"]
    assert [each.second_segment for each in got] == [t.index(1) for t in expected["token_type_ids"]]


def test_a_tokenizer_that_hands_on_no_token_types_gives_none(tmp_path):
    st.CrossEncoder(RERANKER, device="cpu").save(str(tmp_path))
    edit(tmp_path / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert "token_type_ids" not in st.CrossEncoder(str(tmp_path)).preprocess([("a", "b")])
    text, window = opened(tmp_path)
    assert text.pairs([("a", "b")], PoolingParams(), window)[0].second_segment == 0


def test_only_a_windows_worth_of_a_huge_text_is_tokenised(minilm, reranker, tokenised):
    text, window = minilm
    with pytest.raises(RequestError, match=r"256 tokens.* more than that") as caught:
        text.texts(["a", HUGE], PoolingParams(), window)
    assert (caught.value.code, caught.value.index) == ("context_length_exceeded", 1)
    for side in ("left", "right"):
        params = PoolingParams(truncate_prompt_tokens=-1, truncation_side=side)
        assert len(text.texts([HUGE], params, window)[0].ids) == 256
    text, window = reranker
    assert len(text.pairs([(HUGE, HUGE)], PoolingParams(), window)[0].ids) == 512
    assert 0 < sum(tokenised) < 40_000


def test_many_long_texts_are_read_in_small_batches_and_refused_at_the_first(minilm, tokenised):
    text, window = minilm
    given = ["日" * 2000] * 2048
    with pytest.raises(RequestError, match="maximum context length"):
        text.texts(given, PoolingParams(), window)
    assert len(tokenised) == 1
    assert len(text.texts(given[:300], CUT, window)) == 300
    assert max(tokenised) < 300_000


def test_a_long_query_is_read_once_and_its_copies_are_counted(reranker, tokenised):
    text, window = reranker
    pairs = [(HUGE, "a")] * 2048
    assert len(text.pairs(pairs, PoolingParams(), window)) == 2048
    assert sum(tokenised) < 20_000
    with pytest.raises(RequestError, match="documents comes to more than the limit of 9999"):
        text.pairs(pairs, PoolingParams(), Window(size=512, max_total=9999, param="documents"))


@pytest.mark.parametrize("filler", [" ", "a"])
def test_a_huge_text_with_next_to_no_tokens_is_refused_early(minilm, tokenised, filler):
    text, _ = minilm
    with pytest.raises(RequestError, match=r"input\[1\] is too long to read"):
        text.texts(["a", filler * (4 << 20)], CUT, Window(size=256, param="input"))
    assert sum(tokenised) < 1 << 20
