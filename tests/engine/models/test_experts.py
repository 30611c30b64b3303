"""Mixtures of experts give transformers' logits in every layout."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.loader.files import ModelFiles
from dovetail_engine.protocol.errors import ModelError
from dovetail_kernels.reference.linear import round_to_int8
from tests import tiny
from tests.engine.driving import answers, engine_for, random_prompt, request, run
from tests.engine.models.oracle import assert_gives_rounded_logits, assert_gives_transformers_logits

PUBLISHED = {
    "mixtral": "block_sparse_moe.experts.4.w3.weight",
    "qwen3_moe": "mlp.experts.4.up_proj.weight",
    "granitemoe": "block_sparse_moe.input_linear.weight",
}
"""A tensor that only the published layout has."""


@pytest.mark.parametrize("variant", PUBLISHED)
def test_the_stacked_layout_gives_the_bits_of_the_published_one(tiny_model, tmp_path, variant):
    saved = load_file(tiny_model(variant) / "model.safetensors")
    assert f"model.layers.1.{PUBLISHED[variant]}" in saved
    stacked = tiny.save_model(tmp_path, variant, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(stacked / "model.safetensors"))
    asked = request("a", random_prompt(9), logprobs=2)
    ours, published = (answers(engine_for(f), asked) for f in (stacked, tiny_model(variant)))
    assert ours == published


def test_qwen3s_published_name_for_the_count_is_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config))
    assert_gives_transformers_logits(engine_for(folder), folder)


def test_an_expert_that_is_missing_or_left_over_stops_the_load(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mixtral"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.1.block_sparse_moe.experts.{}.w2.weight".format
    save_file(tensors | {name(5): tensors[name(3)].clone()}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"no place for, such as {name(5)}"):
        engine_for(folder)
    save_file({k: v for k, v in tensors.items() if k != name(3)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"lacks the tensor {name(3)}"):
        engine_for(folder)


def test_more_experts_for_a_token_than_there_are_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mixtral"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"num_experts_per_tok": 6}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="6 of 5 experts"):
        engine_for(folder)


@pytest.mark.parametrize("variant", PUBLISHED)
def test_gguf_gives_transformers_logits(tmp_path, variant):
    gguf_files = pytest.importorskip("tests.gguf_files")
    twin = gguf_files.save_twin(tmp_path / "twin", variant)
    assert_gives_transformers_logits(engine_for(gguf_files.convert(twin, tmp_path / "f32")), twin)


def test_stacks_of_different_types_stay_quantised_and_give_transformers_logits(tmp_path):
    gguf_files = pytest.importorskip("tests.gguf_files")
    twin = gguf_files.save_twin(tmp_path / "twin", "mixtral", torch.bfloat16, **gguf_files.WIDE)
    kinds = dict.fromkeys(["token_embd", "output", *(f"attn_{p}" for p in "qkv")], "BF16")
    kinds |= {"attn_output": "BF16", "ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q8_0"}
    file = gguf_files.convert(twin, tmp_path / "mixed", kinds | {"ffn_down_exps": "Q6_K"})
    block = engine_for(file).executor.worker.model.layers[0].mlp
    assert [stack.scheme.bits for stack in (*block._gate_up, *block._down)] == [4, 8, 6]
    assert_gives_rounded_logits(file, file.parent, rounding={"experts": round_to_int8})


def test_quantize_gives_the_bits_of_a_q8_0_file_and_leaves_the_router_in_floats(tmp_path):
    gguf_files = pytest.importorskip("tests.gguf_files")
    twin = gguf_files.save_twin(
        tmp_path / "twin", "granitemoe", hidden_size=64, intermediate_size=32
    )
    file = gguf_files.convert(twin, tmp_path / "q8", "Q8_0")
    asked = request("a", random_prompt(9), max_tokens=3)
    engines = engine_for(twin, quantize="q8_0", dtype="float32"), engine_for(file, dtype="float32")
    ours, theirs = (torch.stack(run(engine, asked)["a"].logits) for engine in engines)
    assert torch.equal(ours, theirs)


@pytest.fixture(scope="module")
def granite():
    return ModelFiles("ibm-granite/granite-3.1-1b-a400m-instruct").fetch_weights()


@pytest.mark.slow
def test_on_the_defaults_granite_gives_transformers_logits(granite):
    assert_gives_rounded_logits(granite, prompts=[random_prompt(12)], max_model_len=64)


@pytest.mark.slow
def test_greedy_tokens_of_granite_are_transformers_best(granite):
    questions = ["Why is the sky blue?", "Write a Python function that reverses a list."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    llm = LLM(granite, device="cpu", max_model_len=512)
    for result in llm.chat(chats, SamplingParams(temperature=0, max_tokens=48)):
        prompt = result.prompt_token_ids
        tokens = result.outputs[0].token_ids
        logits = tiny.transformers_logits(granite, prompt + tokens[:-1])[len(prompt) - 1 :]
        shortfall = logits.max(-1).values - logits[range(len(tokens)), tokens]
        assert len(tokens) > 20
        assert shortfall.max() <= 0.05


@pytest.mark.slow
def test_granite_calls_a_tool_and_reads_its_result(granite):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "Today's weather.", "parameters": city}
    tools = [{"type": "function", "function": weather}]
    greedy = SamplingParams(temperature=0, max_tokens=60)
    chat = [{"role": "user", "content": "What is the weather in Paris?"}]
    llm = LLM(granite, device="cpu", max_model_len=512)
    (call,) = llm.chat(chat, greedy, tools=tools)[0].outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    only_rome = city | {"properties": {"city": {"const": "Rome"}}, "additionalProperties": False}
    strict = [{"type": "function", "function": weather | {"parameters": only_rome, "strict": True}}]
    (held,) = llm.chat(chat, greedy, tools=strict)[0].outputs[0].tool_calls
    assert json.loads(held.arguments) == {"city": "Rome"}
    function = {"name": call.name, "arguments": call.arguments}
    chat.append({"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]})
    chat.append({"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'})
    assert "23" in llm.chat(chat, greedy, tools=tools)[0].outputs[0].text
