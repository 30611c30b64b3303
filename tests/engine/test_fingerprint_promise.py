"""Whatever is changed, a real engine has a new fingerprint or gives the same bits."""

import json
import shutil

import pytest

from dovetail_engine import LLM, SamplingParams
from tests.engine.mixed import MIXED
from tests.engine.test_fingerprint import HARMLESS

TEXTS = ["The 12 foxes <|start|> jump<|end|> . ", " <think> Café  dog"]
TOKENIZER_OPTIONS = [
    {"split_special_tokens": True},
    {"add_bos_token": True, "bos_token": "<|start|>"},
    {"add_eos_token": True},
    {"add_prefix_space": True},
    {"bos_token": "<|start|>"},
    {"eos_token": "<|start|>"},
    {"pad_token": "<|start|>"},
    {"unk_token": "<|start|>"},
    {"extra_special_tokens": ["<think>"]},
    {"clean_up_tokenization_spaces": True},
    {"do_lower_case": True},
    {"legacy": True},
    {"model_max_length": 4},
    {"padding_side": "left"},
    {"truncation_side": "left"},
    {"tokenizer_class": "Qwen2Tokenizer"},
]
GENERATION_OPTIONS = [
    {"suppress_tokens": [77, 57]},
    {"begin_suppress_tokens": [57]},
    {"bad_words_ids": [[57, 58]]},
    {"do_sample": False},
    {"max_new_tokens": 3},
]


def observe(folder, **settings):
    """The fingerprint, and the answers to requests that use every rule, a chat and the window."""
    params = [SamplingParams(**{"logprobs": 1} | fields) for _, fields in MIXED]
    seeded = SamplingParams(seed=1, logprobs=1, max_tokens=8)
    to_the_end = SamplingParams(seed=1, max_tokens=None, ignore_eos=True)
    # It is not closed, since closing collects all garbage, which takes longer than the rest.
    llm = LLM(folder, **{"device": "cpu", "max_batch_size": 8} | settings)
    results = llm.generate([prompt for prompt, _ in MIXED], params)
    results += llm.generate(TEXTS, seeded)
    results += llm.chat([[{"role": "user", "content": text}] for text in TEXTS], seeded)
    results += llm.generate([5] * 60, to_the_end)
    for result in results:  # A setting can add masks, which only report on the same draws.
        result.outputs[0].sampling_mask = None
    return llm.system_fingerprint, [(r.prompt_token_ids, r.outputs) for r in results]


@pytest.fixture(scope="module")
def short_model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short") / "model"
    return edited(tiny_model(), folder, "config.json", {"max_position_embeddings": 128})


@pytest.fixture(scope="module")
def plain(short_model):
    return observe(short_model)


def edited(source, folder, name, keys):
    file = shutil.copytree(source, folder) / name
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return folder


def test_settings_that_keep_the_fingerprint_keep_the_bits(short_model, plain, tmp_path):
    """Stages need Ray, and the cluster's tests compare their bits."""
    in_place = {"draft_model": str(short_model), "trace_file": str(tmp_path / "trace")}
    in_place |= {"lora_dir": str(tmp_path), "lora_modules": [], "stages": 1}
    settings = HARMLESS | in_place
    for name, value in settings.items():
        needed = {"speculation": "draft_model", "dump_logits": "trace_file"}.get(name, name)
        assert observe(short_model, **{name: value, needed: settings[needed]}) == plain, name


def test_a_window_that_is_lowered_to_fit_the_cache_is_in_the_fingerprint(short_model, plain):
    fingerprint, answers = observe(short_model, kv_cache_gb=100 * 384 / 2**30)
    window = 60 + len(answers[-1][1][0].token_ids)
    assert window < 128
    assert fingerprint != plain[0]
    assert (fingerprint, answers) == observe(short_model, max_model_len=window)


@pytest.mark.parametrize(
    ("name", "keys"),
    [("tokenizer_config.json", keys) for keys in TOKENIZER_OPTIONS]
    + [("generation_config.json", keys) for keys in GENERATION_OPTIONS],
    ids=str,
)
def test_an_option_in_the_models_files(short_model, plain, tmp_path, name, keys):
    fingerprint, answers = observe(edited(short_model, tmp_path / "model", name, keys))
    assert fingerprint != plain[0] or answers == plain[1]
    if "split_special_tokens" in keys or "suppress_tokens" in keys:
        assert answers != plain[1]
