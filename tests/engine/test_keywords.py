"""`LLM`'s keywords, which may be vLLM's, and the table of vLLM's names."""

import re
from pathlib import Path

import pytest
import torch

from dovetail_engine import LLM, AsyncLLM, ModelError, from_vllm
from dovetail_engine.from_vllm.by_value import BY_VALUE
from dovetail_engine.from_vllm.keywords import options_from_keywords
from dovetail_engine.from_vllm.not_needed import NOT_NEEDED
from dovetail_engine.from_vllm.refused import REFUSED
from dovetail_engine.from_vllm.shared import SHARED_NAMES
from dovetail_engine.from_vllm.table import FLAGS, SHORT_FLAGS
from dovetail_engine.protocol.options import EngineOptions
from dovetail_serve.settings import Settings


def test_vllms_keywords_give_the_options_that_they_mean_with_one_notice(caplog):
    keywords = {
        "tokenizer": "m",
        "tensor_parallel_size": 1,
        "trust_remote_code": True,
        "enforce_eager": True,
        "quantization": None,
        "served_model_name": "a",
        "dtype": torch.bfloat16,
        "max_model_len": -1,
        "max_num_seqs": 4,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 2**29,
        "speculative_config": {"method": "ngram", "prompt_lookup_max": 4},
    }
    assert options_from_keywords(keywords, "m") == EngineOptions(
        dtype="bfloat16", max_batch_size=4, prefix_cache=False, kv_cache_gb=0.5, speculation="ngram"
    )
    assert len(caplog.records) == 1


def test_vllms_variable_for_batch_invariance_is_read_below_the_keyword(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    assert not options_from_keywords({}).batch_invariant
    assert options_from_keywords({"batch_invariant": True}).batch_invariant
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert options_from_keywords({}).batch_invariant
    assert not options_from_keywords({"batch_invariant": False}).batch_invariant


@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
def test_the_python_api_takes_vllms_keywords_and_reports_all_problems_at_once(kind, tmp_path):
    model = tmp_path / "absent"
    with pytest.raises(ModelError, match="does not exist"):
        kind(model, tokenizer=model, tensor_parallel_size=1, max_num_seqs=2)
    with pytest.raises(ValueError, match=r"^4 settings") as caught:
        kind(model, nnodes=2, data_parallel_size=2, max_num_seqs=0, device="tpu")
    for words in ("nnodes=2", "data_parallel_size=2", "max_batch_size", "device"):
        assert words in str(caught.value)


def test_an_unknown_keyword_is_a_type_error_that_names_the_nearest():
    with pytest.raises(
        TypeError, match=r"^Unknown setting max_num_seq\. Did you mean max_num_seqs"
    ):
        options_from_keywords({"max_num_seq": 1})


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"do_sample": True, "max_tokens": 5}, "and not do_sample, max_tokens"),
        ({"temperature": -1}, "temperature must be a finite number of at least 0"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"temperature": "0.5"}, "temperature must be a finite number"),
        ({"top_p": 1.5}, "top_p must be a finite number from 0 to 1"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"min_p": True}, "min_p must be a number"),
        ({"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ({"max_new_tokens": 0}, "max_new_tokens must be a positive integer"),
        ([0.5], "must be an object"),
    ],
    ids=str,
)
def test_a_bad_server_wide_sampling_default_is_refused_by_name(overrides, cause):
    with pytest.raises(ValueError, match=f"override_generation_config.*{cause}"):
        EngineOptions(override_generation_config=overrides)


def test_a_null_or_empty_override_is_no_override():
    options = EngineOptions(
        override_generation_config={"top_k": None, "max_new_tokens": 9},
        default_chat_template_kwargs={},
    )
    assert options.override_generation_config == {"max_new_tokens": 9}
    assert options.default_chat_template_kwargs is None


@pytest.mark.parametrize("variables", [["a"], {1: 2}, "a"])
def test_template_variables_must_be_an_object_of_names(variables):
    with pytest.raises(ValueError, match="default_chat_template_kwargs must be an object"):
        EngineOptions(default_chat_template_kwargs=variables)


def test_each_name_of_vllms_has_one_meaning_and_the_remedies_name_real_settings():
    assert len(FLAGS) == len(BY_VALUE) + len(NOT_NEEDED) + len(REFUSED)
    assert not FLAGS.keys() & Settings.model_fields.keys()
    assert Settings.model_fields.keys() >= SHARED_NAMES
    assert set(SHORT_FLAGS.values()) <= FLAGS.keys() | SHARED_NAMES
    folder = Path(from_vllm.__file__).parent
    tables = ("by_value", "not_needed", "refused", "speculation")
    text = "".join((folder / f"{name}.py").read_text() for name in tables)
    named = set(re.findall(r"`(\w+)`", re.sub(r'(?s)""".*?"""', "", text)))
    assert {"stages"} <= named <= Settings.model_fields.keys()
