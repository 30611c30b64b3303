"""The `LLM` class."""

import math
import subprocess
import sys

import pytest

from dovetail_engine import LLM, RequestError, SamplingParams


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model())


def test_every_form_of_prompt_gives_the_same_answer(llm):
    params = SamplingParams(seed=3)
    (text,) = llm.generate("the fox", params)
    ids = text.prompt_token_ids
    results = llm.generate(ids, params) + llm.generate([ids, {"prompt_token_ids": ids}], params)
    assert [result.outputs for result in results] == [text.outputs] * 3


def test_the_seed_of_a_result_gives_its_choices_again(llm):
    (first,) = llm.generate("the fox", SamplingParams(n=3))
    (again,) = llm.generate("the fox", SamplingParams(n=3, seed=first.seed))
    assert again == first
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 3


def test_a_bad_prompt_runs_nothing_and_leaves_the_engine_usable(llm):
    with pytest.raises(RequestError, match="token id 300"):
        llm.generate([[5], [300]])
    assert len(llm.generate("a")) == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": 10**400},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"top_k": 1.5},
        {"seed": 2**64},
        {"n": 0},
        {"stop": ["a"] * 65},
    ],
    ids=lambda bad: str(bad)[:30],
)
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(RequestError) as caught:
        SamplingParams(**bad)
    assert [caught.value.param] == list(bad)


def test_the_engine_runs_without_ray_or_pydantic(tiny_model):
    script = (
        "import sys; sys.modules.update(ray=None, pydantic=None, fastapi=None)\n"
        "from dovetail_engine import LLM\n"
        "print(LLM(sys.argv[1]).generate('a')[0].outputs[0].finish_reason)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tiny_model()], text=True)
    assert printed.strip() in ("stop", "length")


def test_an_engines_seed_repeats_a_run_and_keeps_its_prompts_independent(tiny_model):
    def run(seed):
        llm = LLM(tiny_model(), seed=seed)
        results = llm.generate(["a", "a"], SamplingParams(ignore_eos=True, temperature=2))
        return [result.outputs[0].token_ids for result in results]

    first = run(1)
    assert first == run(1) != run(2)
    assert first[0] != first[1]
