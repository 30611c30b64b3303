"""Tokens and words that a checkpoint or a request forbids, beside transformers' `generate`."""

import json
import shutil

import pytest
import torch
import transformers

from dovetail_engine import LLM, ModelError, RequestError, SamplingParams
from tests.engine.driving import answers, engine_for, random_prompt, request

PROMPTS = [random_prompt(6, seed) for seed in range(3)]
LENGTH = 12


def transformers_tokens(folder, prompt, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    padding = {(token,): -torch.inf for token in range(300, model.config.vocab_size)}
    options |= {"sequence_bias": padding, "do_sample": False, "eos_token_id": None}
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=LENGTH, **options)
    return answer[0, len(prompt) :].tolist()


def with_generation_config(source, folder, **keys):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(keys))
    return folder


def greedy(engine, prompts, **params):
    params |= {"temperature": 0, "max_tokens": LENGTH}
    results = answers(engine, *(request(str(i), p, **params) for i, p in enumerate(prompts)))
    return [results[str(i)].tokens for i in range(len(prompts))]


@pytest.fixture(scope="module")
def free_answers(tiny_model):
    return greedy(engine_for(tiny_model()), PROMPTS)


@pytest.fixture(scope="module")
def suppressing(tiny_model, free_answers, tmp_path_factory):
    """A checkpoint that suppresses what its model likes best, and transformers' answers on it."""
    tokens = sorted({token for answer in free_answers for token in answer[:4]})
    folder = tmp_path_factory.mktemp("bans") / "model"
    with_generation_config(tiny_model(), folder, suppress_tokens=[*tokens, 306])
    return folder, tokens, [transformers_tokens(folder, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize(
    "options",
    [{}, {"sampling_path": "host"}, {"screened_head": True}, {"speculation": "ngram"}],
    ids=str,
)
def test_suppressed_tokens_are_never_drawn(suppressing, options):
    folder, tokens, expected = suppressing
    engine = engine_for(folder, **options)
    assert greedy(engine, PROMPTS) == expected
    assert greedy(engine, PROMPTS[:1]) == expected[:1]
    assert greedy(engine, PROMPTS, logprobs=1) == expected
    tempted = request("a", PROMPTS[0], max_tokens=LENGTH, logit_bias=dict.fromkeys(tokens, 100))
    assert not {*answers(engine, tempted)["a"].tokens} & {*tokens}


def test_bans_are_read_from_the_config_if_there_is_no_generation_config(suppressing, tmp_path):
    source, tokens, expected = suppressing
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text()) | {"suppress_tokens": tokens}
    (folder / "config.json").write_text(json.dumps(config))
    assert greedy(engine_for(folder), PROMPTS) == expected


def test_suppression_leaves_raw_logprobs_alone(suppressing, tiny_model):
    asked = request("a", PROMPTS[0], max_tokens=1, logprobs=5)
    plain, banned = (answers(engine_for(f), asked)["a"] for f in (tiny_model(), suppressing[0]))
    assert banned.events[0].top_logprobs == plain.events[0].top_logprobs


def test_first_tokens_and_runs_are_banned_as_in_transformers(tiny_model, free_answers, tmp_path):
    keys = {
        "begin_suppress_tokens": [free_answers[0][0]],
        "bad_words_ids": [free_answers[1][2:4], free_answers[2][1:4]],
    }
    folder = with_generation_config(tiny_model(), tmp_path / "model", **keys)
    expected = [transformers_tokens(folder, prompt) for prompt in PROMPTS]
    assert all(map(list.__ne__, expected, free_answers))
    assert greedy(engine_for(folder, speculation="ngram"), PROMPTS) == expected


@pytest.mark.parametrize("keys", [{"suppress_tokens": ["a"]}, {"bad_words_ids": [1, 2]}], ids=str)
def test_bans_that_are_not_token_ids_are_refused_by_name(tiny_model, tmp_path, keys):
    with pytest.raises(ModelError, match=next(iter(keys))):
        LLM(with_generation_config(tiny_model(), tmp_path / "model", **keys))


def test_a_bad_word_of_several_tokens_loses_only_its_last(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    x, z = (tokenizer.convert_tokens_to_ids(letter) for letter in "XZ")
    pushed = {"allowed_token_ids": [x, z], "logit_bias": {x: 100}, "temperature": 0}
    with LLM(tiny_model()) as llm:
        for words, text in [([], "XXXXXX"), (["XXX"], "XXZXXZ"), ([" X"], "ZZZZZZ")]:
            (result,) = llm.generate("a", SamplingParams(bad_words=words, max_tokens=6, **pushed))
            assert result.outputs[0].text == text


@pytest.mark.parametrize("words", [[" "], [1], ["a" * 129], ["a"] * 1025])
def test_bad_words_past_the_limits_are_refused(words):
    with pytest.raises(RequestError, match="bad_words"):
        SamplingParams(bad_words=words)


def test_bans_that_leave_no_allowed_token_are_refused_by_name(suppressing):
    folder, suppressed, _ = suppressing
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    letter = tokenizer.convert_tokens_to_ids("X")
    with LLM(folder) as llm:
        for cause, fields in [
            ("bad_words", {"allowed_token_ids": [letter], "bad_words": ["X"]}),
            ("min_tokens", {"allowed_token_ids": [tokenizer.eos_token_id], "min_tokens": 1}),
            ("the model's generation config", {"allowed_token_ids": suppressed}),
        ]:
            with pytest.raises(RequestError, match=f"each is banned by {cause}") as caught:
                llm.generate("a", SamplingParams(**fields))
            assert caught.value.param == "allowed_token_ids"
        (forced,) = llm.generate(
            "a", SamplingParams(allowed_token_ids=suppressed[:1], max_tokens=1)
        )
        assert forced.outputs[0].token_ids == suppressed[:1]
