"""Model files load as people really publish them, in safetensors and in GGUF."""

import io
import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from dovetail_engine import LLM, ModelError, SamplingParams
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.text.vocabulary import decode
from tests import tiny
from tests.engine.loader.test_loading import edit_json, first_logits
from tests.gguf_files import convert

START = 0
END = 1
THINK = 298
CHAT = [{"role": "user", "content": "the fox"}]
TYPES = "tokenizer.ggml.token_type"
TOKENS = "tokenizer.ggml.tokens"
TEMPLATE = "tokenizer.chat_template"

# As in Harmony, a thought is a message of its own, and only the last message ends the turn.
MESSAGES = (
    "{% for m in messages %}{% if m.thinking %}{{ m.thinking }}<|end|>{% endif %}"
    "{{ m.content }}{{ LAST if loop.last else '<|end|>' }}{% endfor %}"
)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture(params=["safetensors", "gguf"])
def with_base_eos(request, folder, tmp_path):
    """Makes a model with this template, whose files name `<|start|>` as the only end token."""

    def make(template):
        if request.param == "gguf":
            keys = {"tokenizer.ggml.eos_token_id": START, TEMPLATE: template}
            return str(convert(folder, tmp_path / "gguf", metadata=keys))
        for name in ("config.json", "generation_config.json"):
            edit_json(folder / name, eos_token_id=START)
        edit_json(folder / "tokenizer_config.json", eos_token="<|start|>")
        (folder / "chat_template.jinja").write_text(template)
        return str(folder)

    return make


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (tiny.TEMPLATE, {START, END}),
        (MESSAGES.replace("LAST", "'<|start|>'"), {START}),
        (MESSAGES.replace("LAST", "'<|end|>'"), {START}),
    ],
)
def test_a_marker_ends_the_answer_if_it_closes_a_turn_and_not_only_a_message(
    with_base_eos, template, ends
):
    assert Checkpoint(with_base_eos(template)).tokenizer.vocabulary.end_tokens == ends


@pytest.mark.parametrize("with_base_eos", ["safetensors"], indirect=True)
def test_the_end_of_turn_of_the_chat_template_setting_stops_the_answer(with_base_eos):
    model = with_base_eos("{{ messages[-1].content }}<think>")
    params = SamplingParams(max_tokens=3, allowed_token_ids=[END, 50], logit_bias={END: 100})
    (plain,), (ended,) = (
        LLM(model, chat_template=template).chat(CHAT, params)[0].outputs
        for template in ("{{ messages[-1].content }}", tiny.TEMPLATE)
    )
    assert (plain.token_ids, plain.finish_reason) == ([END] * 3, "length")
    assert (ended.token_ids, ended.finish_reason) == ([END], "stop")


@pytest.mark.parametrize("kind", [1, 5], ids=["normal", "unused"])
@pytest.mark.parametrize("marker", ["<|turn|>", "<turn_end>", "[/TURN]"])
@pytest.mark.parametrize("as_setting", [False, True])
def test_a_ggufs_turn_marker_is_one_token_however_it_is_typed(
    folder, tmp_path, kind, marker, as_setting
):
    vocab = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    template = "{% for m in messages %}{{ m.content }}" + marker + "{% endfor %}"
    keys = {
        TOKENS: [
            *sorted(vocab, key=vocab.get),
            "<table>",
            marker,
            *(f"[PAD{n}]" for n in range(5)),
        ],
        TYPES: [3, 3] + [1] * 299 + [kind] + [5] * 5,
        TEMPLATE: None if as_setting else template,
    }
    file = convert(folder, tmp_path / "gguf", metadata=keys)
    tokenizer = Checkpoint(str(file), None, template if as_setting else None).tokenizer
    assert tokenizer.encode(f"a{marker}", 99) == [vocab["a"], 301]
    assert (tokenizer.vocabulary.end_tokens, tokenizer.vocabulary.size) == ({END, 301}, 302)
    assert tokenizer.added[301].special and 300 not in tokenizer.added


@pytest.mark.parametrize(("form", "start"), [("$A <|end|>", []), ("<|start|> $A <|end|>", [START])])
def test_no_eos_is_appended_to_a_prompt(folder, form, start):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = saved.encode("the fox").ids
    saved.post_processor = tokenizers.processors.TemplateProcessing(
        single=form, special_tokens=[("<|start|>", START), ("<|end|>", END)]
    )
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = Checkpoint(str(folder)).tokenizer
    assert tokenizer.encode("the fox", 99) == [*start, *words]
    assert tokenizer.encode("the fox<|end|>", 99) == [*start, *words, END]


def test_a_gguf_that_asks_for_eos_gets_none_after_a_prompt(folder, tmp_path):
    file = convert(folder, tmp_path / "gguf", metadata={"tokenizer.ggml.add_eos_token": True})
    tokenizer = Checkpoint(str(file)).tokenizer
    assert tokenizer.encode("a", 99) == [tokenizer.backend.token_to_id("a")]


def test_a_stale_index_and_a_merged_adapters_config_change_nothing(folder, caplog):
    expected = first_logits(folder)
    index = {"weight_map": {"model.norm.weight": "model-00002-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert torch.equal(first_logits(folder), expected)
    assert "no adapter is applied" in caplog.text


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors"])
def test_an_adapter_with_no_whole_model_is_refused(folder, missing):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / missing).unlink()
    with pytest.raises(ModelError, match=r"LoRA adapter.*adapter_config\.json"):
        Checkpoint(str(folder)).open_weights()


def test_a_tokenizer_model_alone_cuts_text_as_sentencepiece_does(folder):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    text = "the quick fox jumps over the lazy 狐"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Checkpoint(str(folder)).tokenizer
    ids = tokenizer.encode(text, 99)
    own = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert ids == own.encode(text, add_bos=True)
    assert decode(tokenizer.vocabulary, ids) == text


def test_byte_level_bpe_under_llamas_class_keeps_its_saved_steps(folder, monkeypatch):
    """DeepSeek-R1-Distill-Llama is saved so, and transformers 5.17 builds the class as named."""
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    saved = json.loads((folder / "tokenizer.json").read_text())
    edit_json(
        folder / "tokenizer.json", model=saved["model"] | {"ignore_merges": True, "merges": []}
    )
    named = transformers.LlamaTokenizer(vocab=saved["model"]["vocab"], merges=[])
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: named)
    tokenizer = Checkpoint(str(folder)).tokenizer
    text = "the fox\n the é"
    ids = tokenizer.encode(text, 99)
    assert ids == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert decode(tokenizer.vocabulary, ids) == text


def test_tokenizer_json_is_used_even_if_mistral_common_could_read_a_tekken_json(
    tiny_model, tmp_path, monkeypatch
):
    from transformers.integrations.mistral import tokenizer as mistral

    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    auto = transformers.models.auto.tokenization_auto
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert Checkpoint(str(folder)).tokenizer.encode("<think>", 99) == [THINK]


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        ({"top_k": 40.0}, {"top_k": 40}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.6}),
    ],
)
def test_sampling_defaults_are_converted_to_what_a_request_would_say(folder, given, defaults):
    edit_json(folder / "generation_config.json", **given)
    found = Checkpoint(str(folder)).sampling_defaults
    assert found == defaults and isinstance(found.get("top_k", 0), int)


def test_a_model_that_does_not_sample_is_greedy_until_a_request_sets_a_temperature(folder):
    edit_json(folder / "generation_config.json", do_sample=False)
    params = [SamplingParams(seed=1, temperature=value) for value in (None, 0, 1)]
    unset, greedy, warm = (r.outputs[0].token_ids for r in LLM(folder).generate(["a"] * 3, params))
    assert unset == greedy != warm


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 0.5),
        ("top_p", 95),
        ("temperature", "0.7"),
        ("repetition_penalty", 0),
        ("do_sample", "false"),
        ("eos_token_id", "<|end|>"),
    ],
)
def test_a_bad_default_is_refused_at_load_with_its_file_and_name(folder, name, value):
    edit_json(folder / "generation_config.json", **{name: value})
    with pytest.raises(ModelError, match=r"generation_config\.json") as refusal:
        Checkpoint(str(folder))
    assert name in str(refusal.value).replace(str(folder), "")


def test_a_template_saved_on_windows_renders_as_a_clean_one(with_base_eos):
    model = with_base_eos("\ufeff" + tiny.TEMPLATE.replace("\n", "\r\n") + "\r\n")
    rendered = Checkpoint(model).tokenizer.wrapped.apply_chat_template(CHAT, tokenize=False)
    assert rendered == "<|start|>user\nthe fox<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_json_file_that_transformers_cannot_parse_is_named(folder, name):
    (folder / name).write_text((folder / name).read_text(), "utf-8-sig")
    with pytest.raises(ModelError, match=f": {name} must be JSON.*no byte order mark"):
        Checkpoint(str(folder))
