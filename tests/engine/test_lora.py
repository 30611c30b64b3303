"""LoRA adapters: PEFT's results, shared batches, bounded slots, and refusals."""

import json
import shutil
from dataclasses import fields, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, ModelError, RequestError, SamplingParams
from dovetail_engine.loader.lora import versions
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.peft_config import UNSUPPORTED
from dovetail_engine.protocol.options import EngineOptions
from dovetail_kernels.reference.linear import round_to_int8
from tests import backends, tiny
from tests.adapters import peft_logprobs, save_adapter
from tests.engine.driving import answers, engine_for, metric, random_prompt, request, submit
from tests.engine.models.oracle import assert_gives_rounded_logits
from tests.engine.staging import staged_engine

KINDS = {
    "rank1": {"r": 1},
    "rank37": {"r": 37, "lora_alpha": 5},
    "rslora": {"r": 16, "use_rslora": True, "lora_alpha": 2},
    "subset": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    "patterns": {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {"layers.0.mlp.down_proj": 30}},
}
PROMPT = random_prompt(45)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, config) in enumerate(KINDS.items()):
        save_adapter(root / name, tiny_model(), seed, **config)
    return root


@pytest.fixture
def own(adapters, tmp_path):
    """A copy of the adapters that a test may change."""
    return shutil.copytree(adapters, tmp_path / "adapters")


def asking(root, adapter, name=None, prompt=PROMPT, **params):
    found = AdapterCatalog(EngineOptions(lora_dir=str(root))).find(adapter) if adapter else None
    asked = request(name or str(adapter), prompt, **{"max_tokens": 8, "logprobs": 2} | params)
    return replace(asked, adapter=found)


def assert_gives_pefts_logits(base, root, names, twin=None, **options):
    """On the defaults, in one batch with a request that has no adapter."""
    logprobs = assert_gives_rounded_logits(
        base, twin, adapters=[*names, None], prompts=[PROMPT], lora_dir=str(root), **options
    )
    assert all((logprobs[name] - logprobs[None]).abs().max() > 0.3 for name in names)


def assert_gives_pefts_logprobs(engine, base, root, names, tolerance=1e-4):
    """For an engine in fp32."""
    results = answers(engine, *(asking(root, n, max_tokens=0, prompt_logprobs=0) for n in names))
    plain = tiny.transformers_logits(base, PROMPT)[:, :300].log_softmax(-1)[range(44), PROMPT[1:]]
    for name in names:
        got = torch.tensor([event.logprob for event in results[name].outputs[0].prompt_scores])
        expected = peft_logprobs(base, root / name, PROMPT, engine.vocabulary.size)
        assert (expected - plain).abs().max() > max(0.3, 3 * tolerance)
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


def test_adapters_in_one_batch_give_pefts_logits(adapters, tmp_path):
    base = tiny.save_model(tmp_path, "llama", dtype=torch.bfloat16)
    assert_gives_pefts_logits(base, adapters, KINDS, max_loras=len(KINDS), max_lora_rank=40)


def test_so_do_they_on_the_triton_kernels(tiny_model, adapters, monkeypatch):
    options = {"max_batch_tokens": 32, "max_loras": 2, "max_lora_rank": 8, "kv_cache_gb": 0.01}
    device = backends.select("triton", monkeypatch)
    engine = engine_for(tiny_model(), lora_dir=str(adapters), device=device, **options)
    assert_gives_pefts_logprobs(engine, tiny_model(), adapters, ["subset", "patterns"])


@pytest.mark.parametrize("variant", ["qwen3_5", "phi3", "gemma4", "gemma4-unified", "qwen2"])
def test_other_families_take_an_adapter_on_every_linear_layer(variant, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant, dtype=torch.bfloat16)
    save_adapter(tmp_path / "a", base, size=0.1)
    assert_gives_pefts_logits(base, tmp_path, ["a"])


def test_a_quantised_base_takes_an_adapter(tmp_path):
    gguf_files = pytest.importorskip("tests.gguf_files")
    shape = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.05}
    base = tiny.save_random(tmp_path / "base", "llama", shape, torch.bfloat16)
    twin = gguf_files.convert(base, tmp_path / "twin", "Q8_0").parent
    save_adapter(tmp_path / "a", base)
    options = {"quantize": "q8_0", "rounding": {"": round_to_int8}}
    assert_gives_pefts_logits(base, tmp_path, ["a"], twin, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 8, "max_lora_rank": 128},
        {"max_loras": 2, "max_batch_tokens": 30, "speculation": "ngram", "threads": 1},
        {"max_loras": 1, "async_scheduling": True, "replay_cache_mb": 1},
        {"max_loras": 2, "stages": 2},
    ],
    ids=str,
)
def test_bits_depend_on_no_other_adapter_and_on_no_cache(tiny_model, adapters, options):
    shared = {"lora_dir": str(adapters), "dtype": "bfloat16"}
    alone = engine_for(tiny_model(), prefix_cache=False, **shared)
    mix = [
        asking(adapters, name, f"{name}{turn}", temperature=0, max_tokens=12 + turn)
        for turn in range(3)
        for name in [*KINDS, None]
    ]
    engine, _ = staged_engine(tiny_model(), None, **{"stages": 1} | shared | options)
    together = answers(engine, *mix[:12]) | answers(engine, *mix[12:])
    for asked in mix:
        assert together[asked.id].events == answers(alone, asked)[asked.id].events
    assert len({tuple(together[asked.id].events) for asked in mix[:6]}) == 6
    without_lora = engine_for(tiny_model(), dtype="bfloat16")
    assert answers(without_lora, mix[5])["None0"].events == together["None0"].events
    assert len(engine.scheduler.admission.adapters.digests) == min(options["max_loras"], 5)
    assert metric(engine, "prefix_cache_hits_total") > 0


def test_the_caches_follow_an_adapters_content_and_a_running_request_keeps_its_own(tiny_model, own):
    engine = engine_for(tiny_model(), lora_dir=str(own), replay_cache_mb=1, max_loras=1)
    old, new = (asking(own, n, "r", temperature=0, max_tokens=30) for n in ("rank1", "rslora"))
    expected = [
        answers(engine_for(tiny_model(), lora_dir=str(own)), r)["r"].events for r in (old, new)
    ]
    outputs = submit(engine, old) + engine.step()
    for file in (own / "rslora").iterdir():
        (own / "rank1" / file.name).write_bytes(file.read_bytes())
    replaced = asking(own, "rank1", "later", temperature=0, max_tokens=30)
    # The urgent request takes the only slot, so the first must load its adapter once more.
    outputs += submit(engine, replace(replaced, params=replace(replaced.params, priority=-1)))
    while engine.load:
        outputs += engine.step()
    assert [[o.event for o in outputs if o.request_id == n] for n in ("r", "later")] == expected
    assert (metric(engine, "lora_loads_total"), metric(engine, "replayed_tokens_total")) == (3, 0)
    with pytest.raises(RequestError, match="have changed"):  # This is a stream that has moved.
        engine_for(tiny_model(), lora_dir=str(own)).prepare(old)


def test_an_adapter_waits_its_turn_while_the_base_model_goes_on(tiny_model, adapters):
    engine = engine_for(tiny_model(), lora_dir=str(adapters), max_loras=1)
    names = {"first": "rank1", "waits": "subset", "behind": "rank1", "base": None}
    outputs = submit(engine, *(asking(adapters, a, n, [5, 6]) for n, a in names.items()))
    while engine.load:
        outputs += engine.step()
    assert [*dict.fromkeys(o.request_id for o in outputs)] == ["first", "base", "waits", "behind"]
    assert metric(engine, "num_preemptions_total") == 0


def with_config(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def with_tensors(edit):
    def change(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        edit(tensors, min(tensors))
        save_file({k: v.clone() for k, v in tensors.items()}, folder / "adapter_model.safetensors")

    return change


def renamed(old, new):
    return with_tensors(lambda t, _: t.update({k.replace(old, new): t.pop(k) for k in [*t]}))


def with_saved_head(folder):
    with_config(modules_to_save=["lm_head"])(folder)
    head = {"base_model.model.lm_head.weight": torch.ones(4, 4)}
    with_tensors(lambda tensors, _: tensors.update(head))(folder)


BROKEN = {
    "use_dora": with_config(use_dora=True),
    "modules_to_save replaces lm_head": with_saved_head,
    "bias": with_config(bias="all"),
    "init_lora_weights": with_config(init_lora_weights="pissa"),
    "alora_invocation_tokens": with_config(alora_invocation_tokens=[5]),
    "peft_type": with_config(peft_type="IA3"),
    "max_lora_rank is 64": with_config(r=65),
    "lora_alpha must be a number": with_config(lora_alpha="8"),
    "rank_pattern": with_config(rank_pattern={"(": 1}),
    "this model needs": with_config(r=2),
    "lacks the tensor": with_tensors(lambda tensors, first: tensors.pop(first)),
    "finite": with_tensors(lambda tensors, first: tensors[first].fill_(torch.nan)),
    "no tensor": with_tensors(lambda tensors, _: tensors.clear()),
    "layers.7.* takes no adapter": renamed("layers.1", "layers.7"),
    "not a linear layer's": renamed("lora_A.weight", "lora_embedding_A"),
    "cut short": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\x10" * 9),
    "not valid JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "safetensors cannot be read": lambda folder: (folder / "adapter_model.safetensors").unlink(),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_adapter_is_refused_by_its_cause_and_harms_nothing(
    tiny_model, own, monkeypatch, cause
):
    # Nothing is still being written, so there is no need to wait for it.
    monkeypatch.setattr(versions, "_SETTLED_S", 0.0)
    monkeypatch.setattr(versions, "_GRACE_S", 0.0)
    llm = LLM(tiny_model(), lora_dir=str(own))
    params = SamplingParams(seed=1)
    before = llm.generate(PROMPT, params, lora="subset")
    BROKEN[cause](own / "rank1")
    with pytest.raises(RequestError, match=f"rank1 cannot be loaded.*{cause}") as caught:
        llm.generate(PROMPT, params, lora="rank1")
    assert str(own) not in str(caught.value)
    assert llm.generate(PROMPT, params, lora="subset") == before


def test_a_listed_adapter_is_checked_at_the_start_and_may_have_a_bom(tiny_model, own):
    config = own / "rank37/adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    llm = LLM(tiny_model(), lora_modules={"a": own / "rank37"})
    params = SamplingParams(seed=1)
    adapted, plain = llm.generate([PROMPT, PROMPT], params, lora=["a", None])
    assert adapted.outputs != plain.outputs
    assert adapted.system_fingerprint != plain.system_fingerprint == llm.system_fingerprint
    with pytest.raises(ModelError, match="rank 37, and max_lora_rank is 16"):
        LLM(tiny_model(), lora_modules=[f"a={own / 'rank37'}"], max_lora_rank=16)


def test_a_key_that_peft_does_not_know_is_ignored(tiny_model, own):
    with_config(trainer_notes={"steps": 3}, use_fancy_kernels=True)(own / "rank37")
    engine = engine_for(tiny_model(), lora_dir=str(own))
    assert_gives_pefts_logprobs(engine, tiny_model(), own, ["rank37"])


def test_every_setting_of_peft_is_applied_or_refused_or_changes_nothing():
    """A new release of PEFT fails this until its new settings have been looked at."""
    import peft

    applied = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern target_parameters"
    shown_by_tensors = (
        "target_modules exclude_modules layers_to_transform layers_pattern modules_to_save"
    )
    idle = (
        "task_type auto_mapping peft_version base_model_name_or_path revision inference_mode "
        "lora_dropout runtime_config eva_config ensure_weight_tying megatron_core "
        "qalora_group_size fan_in_fan_out"
    )
    known = {*f"{applied} {shown_by_tensors} {idle}".split()}
    assert {field.name for field in fields(peft.LoraConfig)} - known == UNSUPPORTED


def test_no_name_reaches_outside_the_folder(own, adapters):
    (own / "link").symlink_to(adapters / "rank1")
    (own / "inner").symlink_to(own / "rank1")
    shutil.copytree(adapters / "rank1", own.parent / "beside")
    shutil.copy(adapters / "rank1/adapter_config.json", own.parent)
    catalog = AdapterCatalog(EngineOptions(lora_dir=str(own)))
    names = [
        "..",
        ".",
        "",
        "../beside",
        str(adapters / "rank1"),
        "link",
        "rank1/",
        "a\0",
        "a" * 999,
    ]
    assert [name for name in names if catalog.find(name)] == []
    assert catalog.names() == sorted([*KINDS, "inner"])
