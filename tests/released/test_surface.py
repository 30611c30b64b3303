"""A program or a settings file that was written for the first release still works."""

import pytest
import yaml

from dovetail_engine import LLM, ModelError, RequestError, SamplingParams
from tests.released import lost, recorded, surface
from tests.serve.running import free_port

FLAGS = recorded("flags")
# `auto` is `ngram` for every model that the first release loads, since none has a multi-token head.
SAME_DEFAULT = {"--speculation": "auto"}

WITHOUT_DEFAULT = {
    "served_model_name": "a,b",
    "revision": "main",
    "quantize": "q8_0",
    "max_model_len": 128,
    "chat_template": "{{ messages }}",
    "api_key": "key",
    "cors_origins": "*",
    "threads": 1,
    "max_batch_size": 2,
    "max_batch_tokens": 64,
    "kv_cache_gb": 0.5,
    "logits_processors": "examples.plugins:no_repeats",
    "trace_file": "trace.jsonl",
    "num_gpus": 0,
}
OF_THE_SERVER = {
    *("served_model_name", "host", "port", "api_key", "cors_origins", "stages", "sampler_workers"),
    *("plugin_timeout_s", "num_cpus", "num_gpus", "ingress_replicas", "min_replicas"),
    *("max_replicas", "target_queue_depth", "upscale_delay_s", "downscale_delay_s"),
    *("max_queued_requests", "drain_timeout_s", "step_timeout_s"),
}


@pytest.fixture
def settings(tmp_path):
    """A value for every released setting. The model is missing, so nothing will start."""
    given = WITHOUT_DEFAULT | {"model": str(tmp_path / "absent"), "port": free_port()}
    for flag, default in FLAGS["serve"].items():
        name = flag[2:].replace("-", "_")
        if name not in {*given, "config", "address", "help"} and not name.startswith("no_"):
            given[name] = yaml.safe_load(default)
    return given


def test_every_name_keeps_its_arguments_with_their_order_and_defaults():
    assert lost(recorded("python"), surface.python_names()) == []


def test_no_function_needs_an_argument_that_it_did_not_need():
    now = surface.python_names()
    for path, arguments in recorded("python").items():
        needed = {name for name, facts in now[path].items() if facts and "default" not in facts}
        assert needed <= arguments.keys(), path


def test_a_bad_request_is_a_value_error_that_names_its_field():
    with pytest.raises(ValueError, match="top_p") as caught:
        SamplingParams(top_p=2)
    assert isinstance(caught.value, RequestError)
    assert caught.value.param == "top_p"


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_keeps_its_name_and_default(command):
    flags = {flag: SAME_DEFAULT.get(flag, old) for flag, old in FLAGS[command].items()}
    assert lost(flags, surface.flags(command)) == []


def as_flags(settings, folder):
    words = []
    for name, value in settings.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        words += [flag] if isinstance(value, bool) else [flag, value]
    return surface.dovetail("serve", *words)


def as_yaml(settings, folder):
    (folder / "settings.yaml").write_text(yaml.safe_dump(settings))
    return surface.dovetail("serve", "--config", folder / "settings.yaml")


def as_variables(settings, folder):
    variables = {f"DOVETAIL_{name.upper()}": str(value) for name, value in settings.items()}
    return surface.dovetail("serve", **variables)


@pytest.mark.parametrize("serve", [as_flags, as_yaml, as_variables])
def test_every_setting_is_still_taken(serve, settings, tmp_path):
    # The model is looked for only once all names are known, as the misspelt one shows.
    assert settings["model"] in serve(settings, tmp_path)
    refusal = serve(settings | {"threds": 1}, tmp_path)
    assert "threds" in refusal.lower()
    assert settings["model"] not in refusal


def test_every_engine_setting_is_still_a_keyword_of_llm(settings):
    keywords = {name: value for name, value in settings.items() if name not in OF_THE_SERVER}
    keywords["logits_processors"] = [keywords["logits_processors"]]
    with pytest.raises(ModelError, match="absent"):
        LLM(**keywords)
    with pytest.raises((TypeError, ValueError), match="threds"):
        LLM(**keywords, threds=1)
