"""Drafts from a small model or a multi-token head are its own guesses, and change no token."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from tests import backends, tiny
from tests.engine.driving import answers, engine_for, metric, random_prompt, request
from tests.engine.mixed import MIXED
from tests.engine.staging import staged_engine


def eager(engine):
    """Rows and the drafting model's passes are as good as free, whatever this machine's speed."""
    speculator = engine.scheduler.speculator
    speculator.cost.of_next_row = lambda rows: 0
    speculator.model.round_cost = lambda *_: 0
    return engine


def counts(engine, position=None):
    suffix, labels = ("", {}) if position is None else ("_per_pos", {"position": str(position)})
    kinds = "accepted", "draft"
    return [metric(engine, f"spec_decode_num_{k}_tokens{suffix}_total", **labels) for k in kinds]


def transformers_drafts(folder, tokens, drafts):
    """The logits that transformers' `MtpLayer` gives for each of the draft tokens."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    text, stored = model.model, load_file(folder / "model.safetensors")
    head = transformers.modeling_layers.MtpLayer(
        model.config, type(text.layers[2]), type(text.norm), 2
    )
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
    names |= {"post_norm": "norm", "mtp_block": "layers.0"}

    def weight(name):
        module, _, rest = name.partition(".")
        if "experts." not in rest:
            return stored[f"mtp.{names[module]}.{rest}"]
        parts = ["gate", "up"] if "gate_up" in rest else ["down"]
        each = "mtp.layers.0.mlp.experts.{}.{}_proj.weight".format
        return torch.stack([torch.cat([stored[each(e, p)] for p in parts]) for e in range(5)])

    head.load_state_dict({name: weight(name) for name in head.state_dict()})
    with torch.no_grad():
        states = text(torch.tensor([tokens])).last_hidden_state.roll(1, 1)
        states[:, 0] = 0
        for count in range(len(drafts)):
            embedded = text.embed_tokens(torch.tensor([tokens + drafts[:count]]))
            positions = torch.arange(length := embedded.shape[1])[None]
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            angles = text.rotary_emb(embedded, positions[None].expand(3, -1, -1))
            last = head(embedded, states, angles, mask, positions, None)[:, -1:]
            states = torch.cat([states, last], dim=1)
            yield model.lm_head(last)[0, 0]


def watch_drafts(engine, asked):
    """The sequence's tokens, draft tokens and their logits, for each step that drafted."""
    runner, seen = engine.executor.worker.drafter, {}
    run_draft = runner.draft

    def spy(inputs):
        output = run_draft(inputs)
        ((token, _),) = output.drafts
        draft = seen.setdefault(tuple(engine.scheduler.running[0].tokens), [])
        draft.append((token, runner._head._logits[0].cpu().clone()))
        return output

    runner.draft = spy
    result = answers(engine, asked)[asked.id]
    runner.draft = run_draft
    return result, [(list(tokens), *zip(*draft, strict=True)) for tokens, draft in seen.items()]


@pytest.mark.parametrize("variant", tiny.HYBRIDS)
def test_the_heads_logits_are_those_of_transformers(with_head, variant, no_matches):
    folder = with_head[variant]
    engine = eager(engine_for(folder, speculation="auto", max_batch_tokens=19))
    asked = request("a", random_prompt(45), max_tokens=6)
    for cached in (False, True):
        result, steps = watch_drafts(engine, asked)
        assert (result.outputs[0].cached_tokens > 0) == cached
        assert len(steps) > 1 and max(len(drafts) for _, drafts, _ in steps) > 1
        for tokens, drafts, logits in steps:
            expected = torch.stack([*transformers_drafts(folder, tokens, list(drafts))])
            torch.testing.assert_close(torch.stack(logits), expected, rtol=0, atol=5e-5)


def test_so_are_they_on_the_triton_back_end(with_head, no_matches, monkeypatch):
    folder, small = with_head["qwen3_5"], {"max_batch_size": 1, "kv_cache_gb": 0.01}
    small |= {"async_scheduling": False}  # Only then does the host read each draft token.
    device = backends.select("triton", monkeypatch)
    engine = engine_for(folder, speculation="mtp", device=device, max_batch_tokens=8, **small)
    _, ((tokens, drafts, logits), *_) = watch_drafts(
        eager(engine), request("a", [5, 6, 7], max_tokens=4)
    )
    expected = torch.stack([*transformers_drafts(folder, tokens, list(drafts))])
    torch.testing.assert_close(torch.stack(logits), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3_5"])
@pytest.mark.parametrize("temperature", [0, 0.8, 3])
def test_a_model_that_drafts_for_itself_is_always_right(
    tiny_model, no_matches, variant, temperature
):
    """So its cache holds just the right tokens, and it draws with the model's noise."""
    folder = tiny_model(variant)
    engine = eager(engine_for(folder, speculation="draft", draft_model=folder, max_batch_tokens=40))
    params = {"max_tokens": 70, "temperature": temperature, "top_p": 0.9}
    asked = [request(str(i), random_prompt(50 - i), i, **params) for i in range(2)]
    assert answers(engine, *asked) == answers(engine_for(folder, max_batch_tokens=40), *asked)
    accepted, drafted = counts(engine)
    assert accepted == drafted > 80
    assert counts(engine, 0)[0] >= counts(engine, 3)[0] == counts(engine, 3)[1] > 0


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3_5"])
def test_after_wrong_guesses_a_draft_models_logits_are_its_own(tiny_model, no_matches, variant):
    small = tiny_model(variant)
    engine = eager(engine_for(tiny_model("qwen3"), speculation="draft", draft_model=small))
    # The noise outweighs the logits, so the two models agree on most tokens and not on all.
    _, steps = watch_drafts(engine, request("a", random_prompt(20), max_tokens=40, temperature=4))
    accepted, drafted = counts(engine)
    assert 5 < accepted < drafted
    for tokens, drafts, logits in steps[-3:]:
        expected = tiny.transformers_logits(small, tokens + list(drafts[:-1]))[len(tokens) - 1 :]
        torch.testing.assert_close(torch.stack(logits), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"async_scheduling": True},
        {"max_batch_tokens": 11},
        {"kv_cache_gb": 3e-4},
        {"stages": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("drafter", ["mtp", "draft"])
def test_every_kind_of_request_keeps_its_events(tiny_model, with_head, drafter, settings):
    folder, small = with_head["qwen3_5"], tiny_model("llama") if drafter == "draft" else None
    if drafter == "mtp" and "stages" in settings:
        assert (
            staged_engine(folder, speculation="auto", stages=2)[0].scheduler.speculator.model
            is None
        )
        return
    options = {"speculation": drafter, "draft_model": small, "max_model_len": 96}
    engine = eager(staged_engine(folder, **options | settings)[0])
    kinds = [*MIXED, ([5] * 60, {"temperature": 9, "max_tokens": 36, "logprobs": 2})]
    kinds += [([5, 6], {"temperature": 9, "structured_outputs": {"regex": "[a-z]{30}"}})]
    asked = [request(str(i), prompt, **params) for i, (prompt, params) in enumerate(kinds)]
    got, expected = answers(engine, *asked), answers(engine_for(folder), *asked)
    assert [got[r.id].events for r in asked] == [expected[r.id].events for r in asked]
    assert counts(engine)[0] > 0
    assert engine.scheduler.cache.pool.free == engine.capacity.pages
    if small:
        assert engine.scheduler.speculator.model.cache.cache.pool.usage == 0


def test_drafts_stop_at_the_end_of_the_draft_models_window(tiny_model, tmp_path, no_matches):
    folder, short = tiny_model("llama"), shutil.copytree(tiny_model("llama"), tmp_path / "short")
    config = json.loads((short / "config.json").read_text()) | {"max_position_embeddings": 32}
    (short / "config.json").write_text(json.dumps(config))
    engine = eager(engine_for(folder, speculation="draft", draft_model=short))
    asked = request("a", random_prompt(20), max_tokens=40)
    assert answers(engine, asked) == answers(engine_for(folder), asked)
    assert 8 < counts(engine)[1] <= 13


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_plain_rows_draft_is_counted_as_any_others(tiny_model, no_matches, overlapped):
    """A stop string, even one that never comes, makes the answer take its tokens one by one."""
    drafting = {"speculation": "draft", "draft_model": tiny_model(), "async_scheduling": overlapped}
    figures = []
    for stop in ([], ["no such text"]):
        engine = eager(engine_for(tiny_model("qwen3"), **drafting))
        tokens = answers(engine, request("a", [5], max_tokens=60, temperature=4, stop=stop))
        names = "generation_tokens_total", "inter_token_latency_seconds_count"
        assert [metric(engine, name) for name in names] == [60, 59]
        figures.append([tokens["a"].tokens, *(counts(engine, at) for at in (None, 0, 1, 2))])
    assert figures[0] == figures[1]
    accepted, drafted = counts(engine)
    assert 0 < counts(engine, 2)[0] < accepted < drafted


def test_a_drafter_that_is_always_wrong_is_seldom_run(with_head, no_matches):
    engine = engine_for(with_head["qwen3_5"], speculation="mtp")
    engine.scheduler.speculator.cost.of_next_row = lambda rows: 0.1
    engine.scheduler.speculator.model.round_cost = lambda *_: 0.3
    _, steps = watch_drafts(engine, request("a", [5], max_tokens=400, temperature=0))
    assert 5 < len(steps) < 60


def test_a_draft_model_that_runs_out_of_memory_costs_only_its_drafts(
    tiny_model, no_matches, monkeypatch
):
    engine = eager(engine_for(tiny_model(), speculation="draft", draft_model=tiny_model()))
    exhausted = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    monkeypatch.setattr(engine.executor.worker.drafter.runner, "forward", exhausted)
    asked = request("a", random_prompt(20), max_tokens=6)
    assert answers(engine, asked) == answers(engine_for(tiny_model()), asked)
    assert (exhausted.called, counts(engine)) == (True, [0, 0])


def test_a_sure_suffix_match_goes_before_the_model(tiny_model):
    engine = eager(engine_for(tiny_model(), speculation="draft", draft_model=tiny_model("qwen3")))
    _, steps = watch_drafts(engine, request("a", [60] * 40, max_tokens=40, allowed_token_ids=[60]))
    assert (steps, counts(engine)[0] > 30) == ([], True)


def test_auto_uses_a_head_only_where_there_is_one(tiny_model, with_head):
    models = [
        engine_for(f, speculation="auto") for f in (with_head["qwen3_5"], tiny_model("qwen3_5"))
    ]
    assert [engine.scheduler.speculator.model is not None for engine in models] == [True, False]
    with pytest.raises(ModelError, match="no multi-token head"):
        engine_for(tiny_model("qwen3_5"), speculation="mtp")


def test_a_draft_model_with_other_tokens_is_refused(tiny_model, smollm2):
    with pytest.raises(ModelError, match="does not have the model's token ids"):
        engine_for(tiny_model(), speculation="draft", draft_model=smollm2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculation": "draft"}, "needs draft_model"),
        ({"speculation": "ngram", "draft_model": "a"}, "no use for draft_model"),
        ({"speculation": "mtp", "stages": 2}, "single stage"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        EngineOptions(**settings)
