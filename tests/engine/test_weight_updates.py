"""New weights in a running engine give what a fresh engine gives on them."""

import asyncio
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dovetail_engine import LLM, AsyncLLM, ModelError, SamplingParams
from dovetail_engine.protocol.weights import WeightUpdate
from tests import tiny
from tests.engine.driving import answers, engine_for, random_prompt, request, submit
from tests.engine.staging import staged_engine
from tests.training import changed, trained

PROMPT = random_prompt(70)
SAMPLED = {"max_tokens": 6, "temperature": 1.0}
BATCH = [
    request("scored", PROMPT, seed=1, logprobs=3, **SAMPLED),
    request("plain", random_prompt(9, seed=1), seed=2, **SAMPLED),
]
PARAMS = SamplingParams(seed=3, logprobs=2, ignore_eos=True, **SAMPLED)
FAMILIES = [*tiny.VARIANTS, *tiny.MIXTURES, *tiny.HYBRIDS, *tiny.OTHERS]
QUICK = ["llama", "gpt_oss", "gemma4-experts", next(iter(tiny.HYBRIDS))]
BLOCKS = {"hidden_size": 64, "intermediate_size": 96}
"""Rows of these lengths divide into Q8_0's blocks, which a screen needs too."""


def update(engine, folder):
    new = WeightUpdate(folder, {"weights": str(folder)})
    engine.check_weights(new)
    outputs = engine.settle()
    engine.update_weights(new)
    return outputs


def events(engine, *requests):
    return {name: result.events for name, result in answers(engine, *requests).items()}


def assert_updates_like_a_restart(base, new, start=engine_for, **options):
    engine = start(base, **options)
    before = events(engine, *BATCH)
    update(engine, new)
    fresh = engine_for(new, **options | {"stages": 1})
    assert events(engine, *BATCH) == events(fresh, *BATCH) != before
    assert events(engine, BATCH[1]) == events(fresh, BATCH[1])  # A lone row is screened.
    update(engine, base)
    assert events(engine, *BATCH) == before


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES],
)
def test_every_family_updates_to_a_fresh_engines_bits(tiny_model, tmp_path, variant):
    base = tiny_model(variant)
    assert_updates_like_a_restart(base, trained(base, tmp_path), replay_cache_mb=1)


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {"screened_head": True}),
        ("llama", {"attention_bias": True}, {"screened_head": True, "precision": "precise"}),
        ("mixtral", tiny.ROUTED, {"quantize": "q8_0", "async_scheduling": True}),
    ],
)
def test_packed_forms_are_made_again(tmp_path, kind, shape, options):
    base = tiny.save_random(tmp_path / "base", kind, BLOCKS | shape, torch.bfloat16)
    assert_updates_like_a_restart(base, trained(base, tmp_path / "new"), **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"screened_head": True}, {"quantize": "q8_0"}])
def test_each_back_end_updates_stacks_and_screens_in_place(tmp_path, device, options):
    shape = BLOCKS | tiny.ROUTED | {"num_hidden_layers": 1}
    base = tiny.save_random(tmp_path / "base", "mixtral", shape, torch.float16)
    new = trained(base, tmp_path / "new")
    assert_updates_like_a_restart(base, new, device=device, **options)


def test_every_stage_takes_its_share(tiny_model, tmp_path):
    def start(folder, **options):
        return staged_engine(folder, **options)[0]

    base = tiny_model("llama-deep")
    assert_updates_like_a_restart(base, trained(base, tmp_path), start, stages=3)


def test_a_multi_token_head_is_updated_or_kept(tiny_model, tmp_path):
    without = tiny_model(next(iter(tiny.HYBRIDS)))
    base = tiny.add_mtp(shutil.copytree(without, tmp_path / "base"))
    engine = engine_for(base, speculation="mtp")
    for new in (trained(base, tmp_path / "with"), trained(without, tmp_path / "without", seed=2)):
        update(engine, new)
        assert events(engine, *BATCH) == events(engine_for(new), *BATCH)


@pytest.mark.parametrize("variant", ["llama", next(iter(tiny.HYBRIDS))])
@pytest.mark.parametrize("overlapped", [False, True])
def test_a_carried_sequence_goes_on_and_leaves_nothing_in_a_cache(
    tiny_model, tmp_path, variant, overlapped
):
    base = tiny_model(variant)
    new = trained(base, tmp_path)
    carried = request("carried", PROMPT, max_tokens=80, temperature=0)
    unstarted = request("unstarted", random_prompt(400, seed=2), max_tokens=3, prompt_logprobs=0)
    engine = engine_for(base, replay_cache_mb=1, max_batch_tokens=80, async_scheduling=overlapped)
    outputs = submit(engine, carried, unstarted)
    for _ in range(3):
        outputs += engine.step()
    outputs += update(engine, new)
    assert {output.request_id for output in outputs} == {"carried"}
    while engine.load:
        outputs += engine.step()

    fresh = engine_for(new)
    restarted = [output for output in outputs if output.request_id == "unstarted"]
    assert restarted == answers(fresh, unstarted)["unstarted"].outputs
    tokens = [output.event.token for output in outputs if output.request_id == "carried"]
    assert len(tokens) == 80
    follow_up = request("next", PROMPT + tokens, logprobs=0, **SAMPLED)
    (after,) = answers(engine, follow_up).values()
    assert after.outputs[0].cached_tokens == 0
    assert after.events == events(fresh, follow_up)["next"]
    assert events(engine, carried) == events(fresh, carried)


def test_the_weights_are_in_the_keys_even_if_no_cache_is_emptied(tiny_model, tmp_path, monkeypatch):
    engine = engine_for(tiny_model(), replay_cache_mb=1)
    greedy = request("a", PROMPT, max_tokens=6, temperature=0, logprobs=0)
    answers(engine, greedy)
    monkeypatch.setattr(engine, "reset_caches", lambda: None)
    update(engine, new := trained(tiny_model(), tmp_path))
    assert events(engine, greedy) == events(engine_for(new), greedy)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model(), device="cpu") as model:
        yield model


@pytest.fixture
def restored(llm, tiny_model):
    yield llm
    llm.update_weights(tiny_model())


def seen_from(llm):
    return llm.generate(PROMPT, PARAMS), llm.system_fingerprint


def test_a_folder_and_its_tensors_both_give_a_fresh_models_fingerprint(
    restored, tiny_model, tmp_path
):
    before = seen_from(restored)
    new = trained(tiny_model(), tmp_path)
    with LLM(new, device="cpu") as fresh:
        expected = seen_from(fresh)
    module = transformers.AutoModelForCausalLM.from_pretrained(new)
    for weights in (new, str(new), module.state_dict(), module.named_parameters()):
        restored.update_weights(weights)
        assert seen_from(restored) == expected
        restored.update_weights(tiny_model())
        assert seen_from(restored) == before != expected


def test_a_trainers_shards_and_its_own_config_are_taken(restored, tiny_model, tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(
        trained(tiny_model(), tmp_path / "a")
    )
    module.config.use_cache = False
    module.save_pretrained(tmp_path / "b", max_shard_size="40KB")
    tiny.save_tokenizer(tmp_path / "b")
    assert len([*(tmp_path / "b").glob("*.safetensors")]) > 2
    restored.update_weights(tmp_path / "b")
    with LLM(tmp_path / "b", device="cpu") as fresh:
        assert seen_from(restored) == seen_from(fresh)


def test_fp32_master_weights_are_rounded_to_the_served_type(tmp_path):
    base = tiny.save_random(tmp_path / "base", "llama", {}, torch.bfloat16)
    new = trained(tiny.save_random(tmp_path / "master", "llama", {}), tmp_path / "new")
    with LLM(base, device="cpu") as served, LLM(new, device="cpu", dtype="bfloat16") as fresh:
        served.update_weights(new)
        assert seen_from(served) == seen_from(fresh)


def test_an_untied_head_that_equals_the_embedding_can_part_from_it(tmp_path):
    def copy_embedding(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    untied = tiny.save_random(tmp_path / "untied", "llama", {})
    base = changed(untied, tmp_path / "base", copy_embedding)
    assert_updates_like_a_restart(base, trained(base, tmp_path / "new"))


def test_a_tied_head_may_be_stored_a_second_time(tiny_model, tmp_path):
    def copy_embedding(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    new = changed(trained(tiny_model(), tmp_path / "once"), tmp_path / "twice", copy_embedding)
    assert_updates_like_a_restart(tiny_model(), new)


LAST = "model.norm.weight"
FAULTS = {
    f"lacks the tensor {LAST}": lambda tensors: tensors.pop(LAST),
    r"is \(47,\), but config.json implies \(48,\)": lambda t: t.update({LAST: t[LAST][1:]}),
    "no place for, such as extra": lambda tensors: tensors.update(extra=torch.ones(1)),
    f"{LAST} holds values that are not finite": lambda t: t[LAST][5:6].fill_(torch.nan),
    "is torch.int64": lambda tensors: tensors.update({LAST: tensors[LAST].long()}),
    "ties the two": lambda tensors: tensors.update({"lm_head.weight": torch.ones(307, 48)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_tensors_are_refused_and_change_nothing(llm, tiny_model, tmp_path, message):
    before = seen_from(llm)
    bad = changed(trained(tiny_model(), tmp_path / "good"), tmp_path / "bad", FAULTS[message])
    with pytest.raises(ModelError, match=message):
        llm.update_weights(bad)
    llm._frontend.engine.reset_caches()
    assert seen_from(llm) == before


def test_bad_folders_are_refused(llm, tiny_model, tmp_path):
    new = trained(tiny_model(), tmp_path / "new")
    weights = new / "model.safetensors"
    config = json.loads((new / "config.json").read_text())
    for change, message in [
        ({"rms_norm_eps": 0.1}, r"config\.norm_eps is 0\.1"),
        ({"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ({"transformers_weights": "pytorch_model.bin"}, r"no model\.safetensors"),
    ]:
        (new / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ModelError, match=message):
            llm.update_weights(new)
    (new / "config.json").unlink()
    weights.write_bytes(weights.read_bytes()[:-9])
    for bad, message in [(new, "cut short"), (new / "no", "not a folder"), (5, "by their names")]:
        with pytest.raises(ModelError, match=message):
            llm.update_weights(bad)


def test_another_format_or_constant_is_refused(tiny_model, tmp_path):
    def rescale(tensors):
        tensors["model.layers.1.layer_scalar"] += 1

    with pytest.raises(ModelError, match=r"layers\.1\.layer_scalar is .* Only a restart"):
        update(engine_for(tiny_model("gemma4")), changed(tiny_model("gemma4"), tmp_path, rescale))

    base = tiny.save_random(tmp_path / "base", "llama", BLOCKS)
    tensors = load_file(base / "model.safetensors")
    name = "model.layers.0.mlp.down_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="Only a restart can change a format"):
        update(engine_for(base), tmp_path)
    save_file(
        tensors | {f"{name}_scale": torch.full([1], torch.inf)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ModelError, match="weight_scale holds values that are not finite"):
        update(engine_for(base), tmp_path)


def test_an_update_that_fails_part_way_answers_nothing_until_one_succeeds(
    restored, tiny_model, tmp_path, monkeypatch
):
    new = trained(tiny_model(), tmp_path)
    linear = restored._frontend.engine.executor.worker.kernels.linear
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="ZeroDivision"):
        patch.setattr(linear, "overwrite", lambda *_: 1 / 0)
        restored.update_weights(new)
    with pytest.raises(ModelError, match="mixed"):
        restored.generate(random_prompt(5, seed=9))
    restored.update_weights(new)
    with LLM(new, device="cpu") as fresh:
        assert seen_from(restored) == seen_from(fresh)


def test_calls_in_progress_finish_on_the_old_weights(restored, tiny_model, tmp_path):
    params = SamplingParams(seed=5, logprobs=0, ignore_eos=True, **SAMPLED)
    begun = restored.stream(PROMPT, params)
    first = next(begun)
    unread = restored.stream(PROMPT, params)
    restored.update_weights(trained(tiny_model(), tmp_path))
    with LLM(tiny_model(), device="cpu") as old:
        assert [first, *begun] == [*unread] == [*old.stream(PROMPT, params)]


def test_the_async_api_updates_between_its_calls(tiny_model, tmp_path):
    new = trained(tiny_model(), tmp_path)

    async def run():
        async with AsyncLLM(tiny_model(), device="cpu") as llm:
            racing, _ = await asyncio.gather(llm.generate(PROMPT, PARAMS), llm.update_weights(new))
            return racing, await llm.generate(PROMPT, PARAMS)

    racing, after = asyncio.run(run())
    with LLM(tiny_model(), device="cpu") as old, LLM(new, device="cpu") as fresh:
        assert after == fresh.generate(PROMPT, PARAMS)
        source = old if racing[0].system_fingerprint == old.system_fingerprint else fresh
        assert racing == source.generate(PROMPT, PARAMS)
