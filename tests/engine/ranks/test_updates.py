"""New weights under ranks give the bits of a fresh engine that is not split."""

import pytest
import torch

from dovetail_engine import LLM, ModelError, SamplingParams
from tests import tiny
from tests.engine.ranks.splitting import (
    events,
    save_family,
    split_engine,
    whole_engine,
    with_logprobs,
)
from tests.engine.test_weight_updates import BLOCKS, update
from tests.training import changed, trained

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("qwen3_5_moe", 2, {"async_scheduling": True}),
        ("gpt_oss", 4, {"screened_head": True}),
        pytest.param("llama-biased", 3, {"stages": 2}, marks=SLOW),
        pytest.param("mixtral", 2, {"quantize": "q8_0"}, marks=SLOW),
        pytest.param("gemma4", 2, {"screened_head": True}, marks=SLOW),
        pytest.param("gemma4-experts", 4, {}, marks=SLOW),
    ],
)
def test_an_update_under_ranks_gives_a_fresh_engines_bits(tmp_path, family, size, settings):
    base = save_family(
        tmp_path / "base", family, size, torch.bfloat16, **BLOCKS if size < 3 else {}
    )
    new = trained(base, tmp_path / "new")
    asked = with_logprobs()
    fresh = whole_engine(new, **settings | {"stages": 1})
    with split_engine(base, size, **settings) as engine:
        before = events(engine, asked)
        update(engine, new)
        assert events(engine, asked) == events(fresh, asked) != before
        assert events(engine, asked[-1:]) == events(fresh, asked[-1:])  # A lone row is screened.


def test_weights_that_only_another_rank_finds_wrong_are_refused_and_change_nothing(tmp_path):
    """The head is stored again, and differs from its tied embedding in the second rank's rows."""

    def untie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][299] += 1

    base = tiny.save_model(tmp_path / "base", "llama")
    new = changed(trained(base, tmp_path / "trained"), tmp_path / "new", untie)
    with split_engine(base, 2) as engine:
        before = events(engine, with_logprobs())
        with pytest.raises(ModelError, match="differs from the embedding"):
            update(engine, new)
        assert events(engine, with_logprobs()) == before


@pytest.mark.slow
def test_a_relative_folder_is_the_callers_on_every_rank(tiny_model, tmp_path, monkeypatch):
    params = SamplingParams(seed=1, logprobs=0)
    with LLM(tiny_model(), device="cpu", tensor_parallel_size=2) as split:
        monkeypatch.chdir(tmp_path)
        trained(tiny_model(), tmp_path / "new")
        split.update_weights("new")
        with LLM(tmp_path / "new", device="cpu") as fresh:
            assert split.generate("Once", params) == fresh.generate("Once", params)
