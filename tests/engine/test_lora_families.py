"""Adapters on mixtures of experts and on encoders give PEFT's results."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, RequestError
from tests import backends, tiny
from tests.adapters import save_adapter
from tests.engine.driving import answers, engine_for
from tests.engine.staging import staged_engine
from tests.engine.test_lora import (
    PROMPT,
    asking,
    assert_gives_pefts_logits,
    assert_gives_pefts_logprobs,
)
from tests.pooling_models import MINILM, RERANKER

STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("mixtral", {}),
        ("qwen3_moe-partly-dense", {}),
        ("qwen3_5_moe", {}),
        ("gemma4-experts", {}),
        ("gpt_oss", STACKS | {"alpha_pattern": {"experts.down_proj": 3}}),
        ("granitemoe", {"target_parameters": ["experts.gate_up_proj"], "lora_alpha": 160}),
    ],
)
def test_a_mixture_takes_an_adapter_on_all_its_layers(tmp_path, variant, config):
    base = tiny.save_model(tmp_path / "base", variant, dtype=torch.bfloat16)
    save_adapter(tmp_path / "a", base, size=0.1, **config)
    assert_gives_pefts_logits(base, tmp_path, ["a"])


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    base = tiny_model("qwen3_moe")
    save_adapter(root / "all", base, seed=1, size=0.1)
    save_adapter(root / "low", base, seed=2, size=0.1, r=2)
    save_adapter(root / "attention", base, seed=3, target_modules=["q_proj", "v_proj"])
    return root


@pytest.mark.slow
def test_the_triton_back_end_adapts_experts(tiny_model, adapters, monkeypatch):
    base = tiny_model("qwen3_moe")
    device = backends.select("triton", monkeypatch)
    options = {"device": device, "max_loras": 1, "max_lora_rank": 8, "kv_cache_gb": 0.01}
    engine = engine_for(base, lora_dir=str(adapters), **options)
    assert_gives_pefts_logprobs(engine, base, adapters, ["all"], tolerance=5e-4)


def test_bits_depend_on_no_other_adapter_of_the_experts(tiny_model, adapters):
    base = tiny_model("qwen3_moe")
    names = ["all", "low", "attention", None]
    mix = [asking(adapters, name, f"{name}{turn}") for turn in range(2) for name in names]
    options = {"lora_dir": str(adapters), "max_loras": 2}
    engine, _ = staged_engine(base, stages=2, max_batch_tokens=30, **options)
    together = answers(engine, *mix)
    alone = engine_for(base, prefix_cache=False, **options)
    for asked in mix:
        assert together[asked.id].events == answers(alone, asked)[asked.id].events
    assert together["None0"].events == answers(engine_for(base), mix[3])["None0"].events


@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe"])
def test_an_adapter_with_a_module_for_each_expert_equals_its_merged_model(
    tiny_model, tmp_path, variant
):
    """PEFT wrote these while transformers kept each expert apart, under the published names."""
    merged = shutil.copytree(tiny_model(variant), tmp_path / "merged")
    weights = load_file(merged / "model.safetensors")
    tensors = {}
    torch.manual_seed(0)
    for name in [name for name in weights if ".experts." in name or ".gate." in name]:
        rows, columns = weights[name].shape
        down = torch.randn(3, columns) / 8
        up = torch.randn(rows, 3) / 8
        weights[name] = weights[name] + 2 * up @ down
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    assert len(tensors) == 2 * 2 * (5 * 3 + 1)
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    (folder := tmp_path / "adapters/a").mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 6}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    engine = engine_for(tiny_model(variant), lora_dir=str(folder.parent))
    result = answers(engine, asking(folder.parent, "a", max_tokens=0, prompt_logprobs=0))["a"]
    got = torch.tensor([event.logprob for event in result.outputs[0].prompt_scores])
    logprobs = tiny.transformers_logits(merged, PROMPT)[:, :300].log_softmax(-1)
    torch.testing.assert_close(got, logprobs[range(44), PROMPT[1:]], atol=5e-4, rtol=0)


def test_experts_have_slots_only_for_the_ranks_that_were_there_at_the_start(
    tiny_model, adapters, tmp_path
):
    shutil.copytree(adapters / "low", tmp_path / "low")
    engine = engine_for(tiny_model("qwen3_moe"), lora_dir=str(tmp_path))
    shutil.copytree(adapters / "all", tmp_path / "all")
    with pytest.raises(RequestError, match=r"rank 8 on experts.* rank 4\. Restart"):
        engine.prepare(asking(tmp_path, "all"))
    plain = engine_for(tiny_model("qwen3_moe"), lora_modules={"a": str(adapters / "attention")})
    loras = plain.executor.worker.model.adaptable()
    assert {lora.stack for lora in loras if lora.experts} == {None}


def adapted_encoder(kind, name, folder, **config):
    import peft

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **config)
    model = peft.get_peft_model(kind.from_pretrained(name), settings).eval()
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(std=0.03)
    model.save_pretrained(folder)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def test_an_embedder_takes_an_adapter_on_all_its_linear_layers(tmp_path):
    model, tokenizer = adapted_encoder(transformers.AutoModel, MINILM, tmp_path / "a")
    states = model(**tokenizer("A ferry at night", return_tensors="pt")).last_hidden_state
    expected = torch.nn.functional.normalize(states[0].mean(0), dim=0)
    llm = LLM(MINILM, device="cpu", lora_dir=str(tmp_path))
    adapted, plain = (
        torch.tensor(llm.embed("A ferry at night", lora=name)[0].outputs.embedding)
        for name in ("a", None)
    )
    torch.testing.assert_close(adapted, expected, atol=1e-5, rtol=0)
    assert (plain - expected).abs().max() > 0.01


def test_a_reranker_takes_an_adapter_on_its_classifier(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    documents = ["At nine.", "A red fox."]
    model, tokenizer = adapted_encoder(kind, RERANKER, tmp_path / "a")
    pairs = tokenizer(["When is the ferry?"] * 2, documents, return_tensors="pt", padding=True)
    llm = LLM(RERANKER, device="cpu", lora_dir=str(tmp_path))
    got = [each.outputs.score for each in llm.score("When is the ferry?", documents, lora="a")]
    torch.testing.assert_close(torch.tensor(got), model(**pairs).logits[:, 0], atol=1e-4, rtol=0)
