"""An adapter's own chat template and end tokens, and the server-wide defaults."""

import json
import shutil

import pytest
import transformers

from dovetail_engine import LLM, RequestError, SamplingParams
from tests import tiny
from tests.adapters import save_adapter

HI = [{"role": "user", "content": "Hi"}]
ONE = SamplingParams(max_tokens=1)
TUNED = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"
PLUGINS = ["tests.plugins:spell"]


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """Gives an `LLM`, and a function that saves an adapter with a changed copy of the tokenizer."""
    root = tmp_path_factory.mktemp("adapters")
    save_adapter(root / "bare", tiny_model())

    def save(name, added=(), saving=None, **changes):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(), **changes)
        tokenizer.add_tokens(list(added), special_tokens=True)
        tokenizer.save_pretrained(shutil.copytree(root / "bare", root / name), **saving or {})
        return tokenizer

    save.root = root
    with LLM(tiny_model(), lora_dir=str(root), logits_processors=PLUGINS) as llm:
        yield llm, save


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("as_file", [True, False])
def test_an_adapters_template_renders_its_requests_only(adapters, tiny_model, as_file):
    llm, save = adapters
    name, saving = f"tuned-{as_file}", {"save_jinja_files": as_file}
    tokenizer = save(name, saving=saving, chat_template=TUNED, eos_token="<|start|>")
    tuned, bare = llm.chat([HI, HI], ONE, lora=[name, "bare"])
    assert tuned.prompt_token_ids == prompt_of(tokenizer)
    assert bare.prompt_token_ids == prompt_of(
        transformers.AutoTokenizer.from_pretrained(tiny_model())
    )
    assert tuned.system_fingerprint != bare.system_fingerprint


def test_a_plain_copy_of_the_tokenizer_changes_nothing(adapters):
    llm, save = adapters
    save("copy", pad_token="<|start|>")
    copied, bare = llm.chat([HI, HI], ONE, lora=["copy", "bare"])
    assert copied.prompt_token_ids == bare.prompt_token_ids
    assert copied.system_fingerprint == bare.system_fingerprint


def test_an_adapters_end_token_ends_its_answers_only(adapters):
    llm, save = adapters
    save("named", eos_token="<|start|>")
    save("listed")
    (save.root / "listed" / "generation_config.json").write_text(json.dumps({"eos_token_id": [0]}))
    scripted = SamplingParams(max_tokens=3, logits_processor_args={"spell": [40, 0, 41]})
    results = llm.generate(["a"] * 3, scripted, lora=["named", "listed", "bare"])
    ends = [(r.outputs[0].token_ids, r.outputs[0].finish_reason) for r in results]
    assert ends == [([40, 0], "stop"), ([40, 0], "stop"), ([40, 0, 41], "length")]
    assert results[0].system_fingerprint != results[2].system_fingerprint


def test_an_adapters_end_token_ends_a_row_with_no_rules(adapters):
    llm, save = adapters
    greedy = SamplingParams(max_tokens=6, temperature=0)
    tokens = llm.generate("a", greedy, lora="bare")[0].outputs[0].token_ids
    save("early")
    ends = json.dumps({"eos_token_id": tokens[2]})
    (save.root / "early" / "generation_config.json").write_text(ends)
    cut = llm.generate("a", greedy, lora="early")[0].outputs[0].token_ids
    assert cut == tokens[: tokens.index(tokens[2]) + 1]


@pytest.mark.parametrize(
    ("name", "changes"),
    [("marker", {"chat_template": "<|new|>" + TUNED}), ("end", {"eos_token": "<|new|>"})],
)
def test_an_adapter_that_needs_a_token_that_the_model_lacks_is_refused(adapters, name, changes):
    llm, save = adapters
    save(name, added=["<|new|>"], **changes)
    with pytest.raises(RequestError, match=r"<\|new\|>") as caught:
        llm.chat(HI, ONE, lora=name)
    assert caught.value.code == "bad_adapter"


def test_an_adapter_whose_template_is_not_text_is_refused(adapters):
    llm, save = adapters
    folder = shutil.copytree(save.root / "bare", save.root / "number")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": 5}))
    with pytest.raises(RequestError, match="chat_template must be text, not 5"):
        llm.chat(HI, ONE, lora="number")


def test_server_wide_defaults_yield_to_a_requests_own(tiny_model):
    settings = {
        "chat_template": "{{ tone }}" + tiny.TEMPLATE,
        "default_chat_template_kwargs": {"tone": "X"},
        "override_generation_config": {"temperature": 0, "max_new_tokens": 5},
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    with LLM(tiny_model(), **settings) as llm:
        for variables, tone in [(None, "X"), ({"tone": "Y"}, "Y")]:
            (result,) = llm.chat(HI, ONE, chat_template_kwargs=variables)
            assert tokenizer.decode(result.prompt_token_ids[0]) == tone

        def tokens(**params):
            asked = SamplingParams(**{"max_tokens": None, "ignore_eos": True} | params)
            return llm.generate("a", asked)[0].outputs[0].token_ids

        assert tokens(seed=1) == tokens(seed=2) == tokens(temperature=0, max_tokens=99)
        assert tokens(seed=1, temperature=2) != tokens(seed=2, temperature=2)
        assert (len(tokens()), len(tokens(max_tokens=2))) == (5, 2)


def test_a_prompt_is_cut_on_request(adapters):
    llm, _ = adapters
    (result,) = llm.generate([5, 6, 7, 8], SamplingParams(truncate_prompt_tokens=2, max_tokens=1))
    assert result.prompt_token_ids == [7, 8]


def test_a_thought_can_be_left_out(adapters, tiny_model):
    llm, _ = adapters
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    spelled = {"spell": tokenizer.encode("<think>the fox</think>the dog<|end|>")}
    for included, thought in [(True, "the fox"), (False, "")]:
        params = SamplingParams(logits_processor_args=spelled, include_reasoning=included)
        (answer,) = llm.chat(HI, params)[0].outputs
        assert (answer.reasoning, answer.text) == (thought, "the dog")
