"""A GGUF file gives the model that it was made from."""

import functools
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.gguf.blocks import GGUF_SCHEMES, to_quantised
from dovetail_engine.loader.gguf.header import GGUFMetadata
from dovetail_engine.loader.gguf.tokenizer import read_tokenizer
from dovetail_engine.text.vocabulary import decode
from dovetail_kernels.quantised import Quantised, dequantise, to_q8_0
from dovetail_kernels.reference.linear import round_to_bf16, round_to_int8
from tests import gguf_files, tiny
from tests.engine.driving import engine_for, random_prompt, request, run
from tests.engine.models.oracle import assert_gives_rounded_logits, assert_gives_transformers_logits
from tests.gguf_files import WIDE, Kind, convert
from tests.gguf_twins import save_gguf

MIXED = {
    "token_embd": "Q6_K",
    "output": "Q8_0",
    "attn_q": "Q4_K",
    "attn_k": "Q4_K",
    "attn_v": "Q6_K",
    "attn_output": "Q5_K",
    "ffn_gate": "Q4_0",
    "ffn_up": "F16",
    "ffn_down": "Q5_0",
}


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    @functools.cache
    def save(variant, **shape):
        return gguf_files.save_twin(tmp_path_factory.mktemp(variant), variant, **shape)

    return save


def assert_gives_logits_of(folder, engine, tolerance, length=90):
    prompt = random_prompt(length)
    result = run(engine, request("a", prompt, max_tokens=3))["a"]
    expected = tiny.transformers_logits(folder, prompt + result.tokens[:-1])[length - 1 :, :300]
    error = (torch.stack(result.logits) - expected).abs().max()
    assert error <= tolerance * expected.std()


@pytest.mark.parametrize("variant", gguf_files.VARIANTS)
def test_each_architecture_gives_transformers_logits(twin, variant, tmp_path):
    assert_gives_logits_of(tmp_path, engine_for(convert(twin(variant), tmp_path)), 3e-5)


def test_a_bf16_file_gives_transformers_logits(twin, tmp_path):
    file = convert(twin("llama-biased", dtype=torch.bfloat16), tmp_path, "BF16")
    assert_gives_rounded_logits(file, tmp_path)


@pytest.fixture
def mixed(twin, tmp_path):
    source = twin("llama-biased", dtype=torch.bfloat16, **WIDE, initializer_range=0.05)
    return convert(source, tmp_path, MIXED)


def test_mixed_types_give_the_logits_of_their_dequantisation(mixed):
    rounding = {"up_proj": round_to_bf16, "": round_to_int8}
    assert_gives_rounded_logits(mixed, mixed.parent, rounding=rounding)


@pytest.mark.slow
def test_so_do_they_with_fp32_activations(mixed, device):
    small = {"max_batch_size": 1, "kv_cache_gb": 0.01}
    engine = engine_for(mixed, device=device, dtype="float32", precision="precise", **small)
    assert_gives_logits_of(mixed.parent, engine, 1e-3, length=9)


@pytest.mark.parametrize(
    "variant", [*tiny.HYBRIDS, "gpt_oss", "phi3", "gemma3", "gemma4", "gemma4-experts"]
)
def test_a_family_with_tensors_of_its_own_gives_transformers_logits(tmp_path, variant):
    kind, options = (tiny.HYBRIDS | tiny.OTHERS)[variant]
    stored = {"query_pre_attn_scalar": 16} if variant == "gemma3" else {}  # No key holds another.
    folder = tiny.save_random(tmp_path, kind, options | stored, save_original_format=False)
    assert_gives_transformers_logits(engine_for(save_gguf(folder)), folder, 2e-4)


def test_phi_changes_its_rope_factors_at_the_original_window(tmp_path):
    folder = tiny.save_random(tmp_path, *tiny.OTHERS["phi3"], save_original_format=False)
    prompt = random_prompt(15)
    result = run(engine_for(save_gguf(folder)), request("a", prompt, max_tokens=4))["a"]
    assert len(result.logits) == 4
    for count, logits in enumerate(result.logits):
        expected = tiny.transformers_logits(folder, prompt + result.tokens[:count])[-1]
        torch.testing.assert_close(logits, expected[: len(logits)], rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", GGUF_SCHEMES)
def test_blocks_become_quantised_without_loss(kind):
    raw = gguf_files.random_blocks(kind, 700, 768, np.random.default_rng(1))
    expected = torch.from_numpy(gguf.dequantize(raw, Kind[kind]))
    assert torch.equal(dequantise(to_quantised(kind, raw)), expected)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16)],
)
def test_floats_keep_their_type(twin, tmp_path, kind, dtype):
    checkpoint = Checkpoint(str(convert(twin("llama"), tmp_path, kind)))
    name = "model.layers.1.self_attn.k_proj.weight"
    matrix = checkpoint.open_weights().take_matrix(name, 24, 48).data
    assert checkpoint.config.dtype == matrix.dtype == dtype
    assert torch.equal(matrix.float(), Checkpoint(str(tmp_path)).open_weights().take(name, 24, 48))


def test_other_types_are_widened_with_one_notice(twin, tmp_path, caplog):
    kinds = dict.fromkeys(MIXED, "Q4_1") | {"attn_k": "Q3_K"}
    file = convert(twin("llama", **WIDE, initializer_range=0.05), tmp_path, kinds)
    assert Checkpoint(str(file)).config.dtype == torch.bfloat16
    assert_gives_logits_of(tmp_path, engine_for(file, dtype="float32"), 3e-5)
    assert caplog.text.count("widened") == 1 and "Q3_K, Q4_1" in caplog.text


def test_a_part_of_the_weights_is_sized_and_checked_alone(twin, tmp_path):
    weights = Checkpoint(str(convert(twin("llama", **WIDE), tmp_path, MIXED))).open_weights()
    prefix = "model.layers.0.mlp."
    assert weights.bytes_of(prefix, torch.bfloat16) == 256 * 256 * (4.5 + 16 + 5.5) / 8
    for part in ("gate", "up", "down"):
        weights.take_matrix(f"{prefix}{part}_proj.weight", 256, 256)
    others = ("model.layers.0.self_attn.", "model.embed_tokens.", "lm_head.", "model.norm.")
    norms = ("model.layers.0.input_layernorm.", "model.layers.0.post_attention_layernorm.")
    weights.check_all_taken(ignored=others + norms)
    assert "model.norm.weight" in weights


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_not_left_mapped(twin, tmp_path):
    engine = engine_for(file := convert(twin("qwen2"), tmp_path))
    assert str(file) not in Path("/proc/self/maps").read_text()
    file.write_bytes(b"")
    assert_gives_logits_of(tmp_path, engine, 3e-5)


def test_the_parts_of_a_split_file_are_joined(twin, tmp_path):
    convert(twin("qwen3"), tmp_path, split_max_tensors=10)
    assert_gives_logits_of(tmp_path, engine_for(tmp_path / "model-00002-of-00003.gguf"), 3e-5)


def test_chat_uses_the_files_template_and_sampling_defaults(twin, tmp_path):
    sampling = {"general.sampling.top_k": 1, "general.sampling.temp": 0.6}
    file = convert(twin("llama"), tmp_path, metadata=sampling)
    assert Checkpoint(str(file)).sampling_defaults == {"top_k": 1, "temperature": 0.6}
    chat = [{"role": "user", "content": "the quick <|end|> 狐 <think>"}]
    (ours,) = LLM(file).chat(chat, SamplingParams(max_tokens=9))
    (greedy,) = LLM(tmp_path).chat(chat, SamplingParams(max_tokens=9, temperature=0))
    assert ours.prompt_token_ids == greedy.prompt_token_ids
    assert ours.outputs[0].token_ids == greedy.outputs[0].token_ids
    assert ours.outputs[0].text == greedy.outputs[0].text


def test_a_grammar_compiles_against_the_files_vocabulary(twin, tmp_path):
    params = SamplingParams(structured_outputs={"choice": ["the fox", "é"]}, seed=0)
    (result,) = LLM(convert(twin("llama"), tmp_path)).generate("a", params)
    assert result.outputs[0].text in ("the fox", "é")


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({}, []),
        ({"add_bos_token": True}, [0]),
        ({"pre": "llama-bpe"}, [0]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
    ],
)
def test_bos_and_end_tokens_follow_the_file(twin, tmp_path, keys, start):
    keys = keys | {"bos_token_id": 0, "eot_token_id": 7, "eom_token_id": 8}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = Checkpoint(str(convert(twin("llama"), tmp_path, metadata=metadata))).tokenizer
    assert tokenizer.encode("a", 99) == [*start, tokenizer.backend.token_to_id("a")]
    assert (tokenizer.vocabulary.end_tokens, tokenizer.vocabulary.size) == ({1, 7, 8}, 300)


def test_a_checkpoint_cuts_words_as_its_tokenizer_json_does_and_so_as_its_gguf(smollm2):
    text = "a   1\n\n2 ½"
    own = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    assert Checkpoint(str(smollm2)).tokenizer.encode(text, 99) == own.encode(text).ids


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    pieces = ["<unk>", "<s>", "</s>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    values = {
        "model": "llama",
        "tokens": [*pieces, *scores],
        "token_type": [2, 3, 3, 3] + [6] * 256 + [1] * len(scores),
        "scores": [0.0] * len(pieces) + [*map(float, scores.values())],
    }
    metadata = GGUFMetadata(
        Path(), {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    )
    tokenizer = read_tokenizer(metadata, len(values["tokens"]))
    ids = tokenizer.encode("abcab é</s>", 99)
    spelled = [values["tokens"][token] for token in ids]
    assert spelled == ["<s>", "▁a", "bc", "ab", "▁", "<0xC3>", "<0xA9>", "</s>"]
    assert decode(tokenizer.vocabulary, ids) == "abcab é"
    assert tokenizer.vocabulary.end_tokens == {2, 3}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_q8_0_is_llama_cpps_to_the_bit(dtype):
    matrix = torch.randn(3000, 96, generator=torch.Generator().manual_seed(0))
    matrix[0] = 0
    matrix[1, :5] = torch.tensor([127, 0.5, -2.5, 0.5 - 2**-25, 126.5])
    raw = gguf.quantize(matrix.to(dtype).float().numpy(), Kind.Q8_0)
    ours = to_q8_0(matrix.to(dtype))
    expected = to_quantised("Q8_0", raw)
    assert torch.equal(ours.codes, expected.codes) and torch.equal(ours.scales, expected.scales)


def test_quantize_gives_the_logits_of_the_q8_0_file(twin, tmp_path):
    folder = twin("llama-biased", hidden_size=64)  # The down projection is 70 wide.
    file = convert(folder, tmp_path, dict.fromkeys(MIXED, "Q8_0") | {"ffn_down": "F32"})
    floats = convert(folder, tmp_path / "floats")
    sources = [(file, None), (folder, "q8_0"), (floats, "q8_0")]
    weights = [Checkpoint(str(model)).open_weights(quantize) for model, quantize in sources]
    assert len({source.bytes_of("", torch.float32) for source in weights}) == 1
    for source in weights:
        assert isinstance(source.take_matrix("lm_head.weight", 307, 64).data, Quantised)
    engines = [engine_for(model, quantize=how, dtype="float32") for model, how in sources[:2]]
    asked = request("a", random_prompt(20), max_tokens=1)
    torch.testing.assert_close(
        *(run(engine, asked)["a"].logits for engine in engines), atol=1e-3, rtol=0
    )


def test_finding_a_models_files_does_not_import_torch(twin, tmp_path):
    script = (
        "import sys; from dovetail_engine.loader.files import find_files; "
        "find_files(sys.argv[1]).fetch_weights(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, convert(twin("llama"), tmp_path)], check=True)
