"""Adapters, drafts, running ahead, the screened head and stages keep their bits under ranks."""

from dataclasses import replace

import pytest
import torch

from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.protocol.options import EngineOptions
from tests import tiny
from tests.adapters import save_adapter
from tests.engine.driving import answers, metric, random_prompt, request
from tests.engine.mixed import MIXED
from tests.engine.ranks.splitting import (
    events,
    save_family,
    split_engine,
    whole_engine,
    with_logprobs,
)

BF16 = torch.bfloat16
SLOW = pytest.mark.slow
EVERY_RULE = [request(str(i), prompt, **params) for i, (prompt, params) in enumerate(MIXED)]
EVERY_RULE += [
    request("repeats", [60, 61] * 20, allowed_token_ids=[60, 61], max_tokens=20, logprobs=2),
    request("hot", [5] * 30, temperature=9, max_tokens=20),
    request("grammar", [5, 6], temperature=9, structured_outputs={"regex": "[a-z]{12}"}),
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return tiny.add_mtp(save_family(folder, "qwen3_5", 2, torch.float32, hidden_size=64))


@pytest.fixture(scope="module")
def expected(hybrid):
    return events(whole_engine(hybrid), EVERY_RULE)


@pytest.mark.parametrize(
    "settings",
    [
        {"async_scheduling": True, "threads": 2},
        {"stages": 2, "max_batch_tokens": 11},
        pytest.param({"sampling_path": "host"}, marks=SLOW),
    ],
    ids=str,
)
def test_every_kind_of_request_keeps_its_events(hybrid, expected, settings):
    with split_engine(hybrid, 2, **settings) as engine:
        assert events(engine, EVERY_RULE) == expected
        assert metric(engine, "gather_seconds_total") > 0


@pytest.mark.parametrize(
    ("drafter", "overlapped"),
    [
        ("ngram", False),
        ("mtp", True),
        ("draft", True),
        pytest.param("ngram", True, marks=SLOW),
        pytest.param("mtp", False, marks=SLOW),
        pytest.param("draft", False, marks=SLOW),
    ],
)
def test_drafts_are_accepted_and_change_no_event(hybrid, expected, tmp_path, drafter, overlapped):
    """The draft model has three KV heads, which two ranks could not share."""
    small = str(save_family(tmp_path, "llama", 3, BF16)) if drafter == "draft" else None
    settings = {"speculation": drafter, "draft_model": small, "async_scheduling": overlapped}
    with split_engine(hybrid, 2, max_model_len=96, **settings) as engine:
        speculator = engine.scheduler.speculator
        speculator.cost.of_next_row = lambda rows: 0
        if speculator.model:
            speculator.model.round_cost = lambda *_: 0
        assert events(engine, EVERY_RULE) == expected
        assert metric(engine, "spec_decode_num_accepted_tokens_total") > 0


def test_a_split_multi_token_head_drafts_what_a_whole_one_does(hybrid):
    """A wrong draft would change no answer, so the drafts themselves are compared."""

    def drafts_of(engine):
        speculator = engine.scheduler.speculator
        speculator.cost.of_next_row = lambda rows: 0
        speculator.model.round_cost = lambda *_: 0
        drafter = engine.executor.worker.drafter
        run_draft = drafter.draft
        seen = []

        def spy(inputs):
            output = run_draft(inputs)
            seen.extend(output.drafts)
            return output

        drafter.draft = spy
        answers(engine, request("a", random_prompt(9), max_tokens=8))
        return seen

    with split_engine(hybrid, 2, speculation="mtp") as engine:
        assert drafts_of(engine) == drafts_of(whole_engine(hybrid, speculation="mtp")) != []


@pytest.mark.parametrize("vocab_size", [307, pytest.param(640, marks=SLOW)])
def test_the_screened_head_draws_the_same_tokens(tmp_path, vocab_size):
    """Of 640 rows, the second rank has only padding."""
    sizes = {"hidden_size": 64, "vocab_size": vocab_size, "vocab_size_per_layer_input": vocab_size}
    model = save_family(tmp_path, "gemma4", 2, BF16, **sizes)
    kinds = [{"temperature": 0}, {"top_k": 40}, {"min_p": 0.05}, {"presence_penalty": 1.0}]
    asked = [request(str(i), [7, i], i, max_tokens=10 + i, **own) for i, own in enumerate(kinds)]
    with split_engine(model, 2, screened_head=True) as engine:
        assert len(engine.executor.worker.model.screen.radii) < vocab_size
        assert events(engine, asked) == events(whole_engine(model, screened_head=False), asked)


def test_a_prompts_logprobs_have_the_same_bits(hybrid):
    asked = request("a", random_prompt(70), max_tokens=1, prompt_logprobs=2)
    with split_engine(hybrid, 4) as engine:
        split, whole = (answers(e, asked)["a"].outputs for e in (engine, whole_engine(hybrid)))
    assert split == whole
    assert any(output.prompt_scores for output in split)


_STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("family", "size", "config"),
    [
        ("qwen3_5_moe", 2, {}),
        pytest.param("llama", 3, {}, marks=SLOW),
        pytest.param("phi3", 4, {}, marks=SLOW),
        pytest.param("gemma4", 2, {}, marks=SLOW),
        pytest.param("gemma4-experts", 4, {}, marks=SLOW),
        pytest.param("gpt_oss", 2, _STACKS, marks=SLOW),
    ],
)
def test_an_adapter_gives_the_same_bits(tmp_path, family, size, config):
    base = save_family(tmp_path / "base", family, size, BF16)
    save_adapter(tmp_path / "adapters/a", base, size=0.1, **config)
    lora = {"lora_dir": str(tmp_path / "adapters"), "max_loras": 2}
    adapter = AdapterCatalog(EngineOptions(**lora)).find("a")
    plain = with_logprobs()
    asked = [plain[0], *(replace(each, id=f"tuned {each.id}", adapter=adapter) for each in plain)]
    with split_engine(base, size, **lora) as engine:
        found = events(engine, asked)
    assert found == events(whole_engine(base, **lora), asked)
    assert found[0] != found[1]
