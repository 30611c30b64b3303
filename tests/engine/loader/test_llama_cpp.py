"""Files that llama.cpp's own tools made.

`DOVETAIL_TEST_LLAMA_CPP` names its source folder, with `llama-quantize` and `llama-perplexity`
built in `build/bin`. Its converter runs in this Python, and needs the sentencepiece package.
"""

import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch

from benchmarks import perplexity
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.loader.gguf.header import read_header
from dovetail_engine.loader.gguf.tokenizer import read_tokenizer
from dovetail_engine.text.chat import ChatTemplate
from dovetail_engine.text.vocabulary import decode
from tests import gguf_files, tiny
from tests.engine.driving import engine_for, metric, random_prompt, request, run
from tests.engine.loader.test_quantised_safetensors import DOWN, SHAPE, save_pair
from tests.engine.models.test_gemma_phi_gpt_oss import save_mxfp4

pytestmark = pytest.mark.slow

TEXTS = [
    "Hello, world! It's 3.14159 o'clock, and I'LL pay $1,234,567.",
    "  def f(x):\n\t\treturn x**2  \r\n\n\n   ",
    "Größe, e\u0301té, Привет, مرحبا ١٢٣, שלום, नमस्ते, สวัสดี, 你好，世界。こんにちは 안녕 ½ 🦜👩‍🔬",
    "<|im_start|>user\n<think> a   1 22 333</think><|im_end|> <|endoftext|>",
]
VOCABULARIES = {"qwen2": "qwen2", "qwen3_5": "qwen2", "gemma4": "gemma-4"}
GGUF_SHAPES = {
    "gemma3": {"query_pre_attn_scalar": 16},  # A file has no key for it.
    "gemma4": {"vocab_size_per_layer_input": 262_144},
    "gemma4-unified": {"head_dim": 16},  # The converter needs the full layers' to differ.
}


@pytest.fixture(scope="module")
def llama_cpp():
    if not (folder := os.environ.get("DOVETAIL_TEST_LLAMA_CPP")):
        pytest.skip("DOVETAIL_TEST_LLAMA_CPP does not name llama.cpp's folder")
    return Path(folder)


@pytest.fixture(scope="module")
def convert(llama_cpp, tmp_path_factory):
    def converted(folder, *flags):
        file = tmp_path_factory.mktemp("converted") / "model.gguf"
        script = llama_cpp / "convert_hf_to_gguf.py"
        subprocess.run([sys.executable, script, folder, "--outfile", file, *flags], check=True)
        return file

    return converted


@pytest.fixture(scope="module")
def smollm2_file(convert, smollm2):
    return convert(smollm2, "--outtype", "bf16")


@pytest.fixture(scope="module")
def quantise(llama_cpp, smollm2_file):
    def quantised(kind):
        file = smollm2_file.with_name(f"{kind}.gguf")
        subprocess.run(
            [llama_cpp / "build/bin/llama-quantize", smollm2_file, file, kind], check=True
        )
        return file

    return quantised


def logits(model, prompt, **options):
    engine = engine_for(model, max_model_len=256, **options)
    return torch.stack(run(engine, request("a", prompt, max_tokens=4))["a"].logits)


def tokenizer_in(file):
    metadata, _ = read_header(file)
    return read_tokenizer(metadata, len(metadata.values["tokenizer.ggml.tokens"]))


def assert_same_tokenizer(ours, twin):
    for text in [*TEXTS, *(page.read_text() for page in perplexity.DOCS)]:
        ids = twin.encode(text, 10**6)
        assert ours.encode(text, 10**6) == ids
        assert decode(ours.vocabulary, ids) == decode(twin.vocabulary, ids)
    chat = [{"role": "user", "content": text} for text in TEXTS]
    assert ChatTemplate(ours).encode(chat, {}, 8192) == ChatTemplate(twin).encode(chat, {}, 8192)
    assert ours.vocabulary.size == twin.vocabulary.size
    assert ours.vocabulary.end_tokens >= twin.vocabulary.end_tokens


def test_smollm2_gives_the_tokens_and_logits_of_its_twin(smollm2, smollm2_file):
    ours, twin = (Checkpoint(str(model)).tokenizer for model in (smollm2_file, smollm2))
    assert_same_tokenizer(ours, twin)
    prompt = twin.encode(TEXTS[0] + TEXTS[2], 256)
    assert torch.equal(logits(smollm2_file, prompt), logits(smollm2, prompt))


def test_smollm3s_vocabulary_gives_the_tokens_of_its_twin(convert, tmp_path):
    published = ModelFiles("HuggingFaceTB/SmolLM3-3B").folder
    weights = shutil.ignore_patterns("model*")
    folder = shutil.copytree(published, tmp_path / "model", ignore=weights)
    ours = tokenizer_in(convert(folder, "--vocab-only"))
    assert_same_tokenizer(ours, Checkpoint(str(folder)).tokenizer)


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "starcoder", "gemma-4"]
)
def test_published_vocabularies_give_the_ids_that_llama_cpp_expects(llama_cpp, name):
    file = llama_cpp / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]
    backend = tokenizer_in(file).backend
    for text, ids in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        # transformers, which we follow, adds no space to a text that starts with one.
        spaced = f" {text}" if name == "llama-spm" and text.startswith(" ") else text
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # Its tokenizer.json composes characters, and llama.cpp does not.
        assert backend.encode(spaced, add_special_tokens=False).ids == [*map(int, ids.split())]


@pytest.mark.parametrize(
    "variant", gguf_files.VARIANTS | gguf_files.MIXTURES | tiny.HYBRIDS | tiny.OTHERS
)
def test_each_converted_architecture_gives_transformers_logits(
    llama_cpp, convert, smollm2, tmp_path, variant
):
    # The converter takes only the tokenizers that it knows.
    borrowed = next(
        (name for start, name in VOCABULARIES.items() if variant.startswith(start)), None
    )
    tokenizer = borrowed and tokenizer_in(llama_cpp / f"models/ggml-vocab-{borrowed}.gguf")
    size = tokenizer.vocabulary.size if tokenizer else 49_152
    padding = 0 if variant.startswith("gemma") else 8
    shape = {"vocab_size": size + padding} | GGUF_SHAPES.get(variant, {})
    folder = gguf_files.save_twin(tmp_path / "twin", variant, **shape)
    if tokenizer:
        tokenizer.wrapped.save_pretrained(folder)
    else:
        for file in smollm2.glob("tokenizer*"):
            shutil.copy(file, folder)
    prompt = random_prompt(150)
    expected = tiny.transformers_logits(folder, prompt)[-1, :size]
    if variant in tiny.HYBRIDS:
        tiny.add_mtp(folder)
    if variant == "gemma4-unified":
        folder = tiny.save_multimodal(tmp_path / "published", folder)
    file = convert(folder, "--outtype", "f32")
    torch.testing.assert_close(logits(file, prompt)[0][:size], expected, rtol=2e-4, atol=2e-4)
    if variant in tiny.HYBRIDS:
        ours, twin = (first_draft_logits(model, prompt) for model in (file, folder))
        torch.testing.assert_close(ours, twin, rtol=2e-4, atol=2e-4)


def first_draft_logits(model, prompt):
    engine = engine_for(model, max_model_len=256, speculation="mtp")
    engine.scheduler.speculator.model.round_cost = lambda *_: 0
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0
    run(engine, request("a", prompt, max_tokens=3, temperature=0))
    drafted = engine.executor.worker.drafter._head._logits[0]
    assert metric(engine, "spec_decode_num_draft_tokens_total") == 1
    return drafted


def test_gpt_oss_in_mxfp4_gives_the_logits_of_its_safetensors(convert, smollm2, tmp_path):
    source = gguf_files.save_twin(tmp_path / "source", "gpt_oss", vocab_size=49_152)
    for file in smollm2.glob("tokenizer*"):
        shutil.copy(file, source)
    save_mxfp4(source, packed := tmp_path / "packed", tmp_path / "floats")
    file = convert(packed, "--outtype", "f32")
    prompt = random_prompt(150)
    assert torch.equal(logits(file, prompt, dtype="float32"), logits(packed, prompt))


@pytest.mark.parametrize("name", ["fp8", "gptq", "gptq-8-bits", "gptq-act-order"])
def test_the_converter_decodes_the_same_weights(convert, smollm2, tmp_path, name):
    source = tiny.save_random(tmp_path / "source", "qwen3", SHAPE | {"vocab_size": 49_152})
    for file in smollm2.glob("tokenizer*"):
        shutil.copy(file, source)
    packed, _ = save_pair(source, tmp_path, name)
    models = packed, convert(packed, "--outtype", "f32")
    ours, theirs = (Checkpoint(str(m)).open_weights().take(DOWN, 256, 384) for m in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)


def test_quantize_makes_the_weights_that_llama_quantize_does(smollm2, quantise):
    ours = Checkpoint(str(smollm2)).open_weights("q8_0")
    theirs = Checkpoint(str(quantise("Q8_0"))).open_weights()
    for name, shape in {
        "model.embed_tokens.weight": (49_152, 576),
        "model.layers.3.self_attn.k_proj.weight": (192, 576),
        "model.layers.29.mlp.down_proj.weight": (576, 1536),
    }.items():
        a, b = (source.take_matrix(name, *shape) for source in (ours, theirs))
        assert torch.equal(a.data.codes, b.data.codes)
        assert torch.equal(a.data.scales, b.data.scales)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_perplexity_is_within_a_percent_of_llama_cpps(llama_cpp, quantise, kind):
    file = quantise(kind)
    text = "".join(page.read_text() for page in perplexity.DOCS)
    expected = perplexity.theirs(llama_cpp / "build/bin/llama-perplexity", file, text, 8)
    assert perplexity.ours(file, text, 8) == pytest.approx(expected, rel=0.01)
