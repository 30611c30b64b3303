"""One name for a setting everywhere, and reference pages that agree with the code."""

import re
from pathlib import Path

import pytest

from dovetail_engine.protocol.options import EngineOptions
from dovetail_serve.ingress.deployment import warn_if_exposed
from dovetail_serve.ingress.metrics import replica_counts
from dovetail_serve.settings import Settings, SettingsError, load_settings

DOCS = Path(__file__).parents[2] / "docs"


def first_column(page):
    return set(re.findall(r"^\| `(\w+)`", (DOCS / page).read_text(), re.MULTILINE))


def test_arguments_outrank_variables_which_outrank_the_file(tmp_path, monkeypatch):
    file = tmp_path / "settings.yaml"
    file.write_text("model: m\nthreads: 1\nport: 1\nmax-model-len: 100\n")
    monkeypatch.setenv("DOVETAIL_THREADS", "2")
    monkeypatch.setenv("DOVETAIL_PORT", "2")
    settings = load_settings({"port": "3", "served_model_name": "a, b"}, file)
    assert (settings.max_model_len, settings.threads, settings.port) == (100, 2, 3)
    assert settings.model_names == ("a", "b")


def test_the_server_and_the_python_api_have_the_same_defaults():
    assert load_settings({"model": "m"}).engine_options() == EngineOptions()


@pytest.mark.parametrize(
    ("line", "of_vllm", "expected"),
    [
        ("", "", True),
        ("batch_invariant: true", "", True),
        ("batch_invariant: false", "", False),
        ("", "0", False),
        ("batch-invariant: true", "0", True),
    ],
)
def test_batch_invariance_is_on_unless_a_source_turns_it_off(
    tmp_path, monkeypatch, line, of_vllm, expected
):
    (tmp_path / "settings.yaml").write_text(f"model: m\n{line}")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", of_vllm)
    assert load_settings({}, tmp_path / "settings.yaml").batch_invariant is expected


def test_a_misspelt_variable_is_refused_but_those_of_kubernetes_pass(monkeypatch):
    monkeypatch.setenv("DOVETAIL_PORT", "tcp://127.0.0.1:8000")
    monkeypatch.setenv("DOVETAIL_SERVE_SVC_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("DOVETAIL_SERVE_SVC_PORT_8000_TCP_PROTO", "tcp")
    assert load_settings({"model": "m"}).port == 8000
    monkeypatch.setenv("DOVETAIL_THREDS", "2")
    with pytest.raises(SettingsError, match="Did you mean DOVETAIL_THREADS"):
        load_settings({"model": "m"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("modle: m", "Unknown setting modle. Did you mean model?"),
        ("model: m\ndtype: int8", "'int8' for dtype"),
        ("model: m\nkv_cache_gb: .nan", "for kv_cache_gb"),
        ("- model", "name: value"),
        ("model: [", "Cannot read"),
        ("model: m\nport: 1: 2", "line 2: mapping values are not allowed here."),
        ("```yaml\nmodel: m\n```", "line 1 is a Markdown code fence"),
        ("# Ours\nmodel:\u00a0m\nport: 1", "line 2 has a no-break space"),
        ("", "settings.yaml has none"),
        ("{model: m, port:1}", "Unknown setting port:1."),
        ("model: m\nchat_template_date: 2026-02-30", "day is out of range"),
        ("model: m\ndecode-context-parallel-size: 2", "split a model, use tensor_parallel_size."),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, words):
    (tmp_path / "settings.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(SettingsError, match=re.escape(words)) as caught:
        load_settings({}, tmp_path / "settings.yaml")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "key", "warned"),
    [
        ("0.0.0.0", None, True),
        ("0.0.0.0", "k", False),
        ("::1", None, False),
        ("localhost", None, False),
    ],
)
def test_listening_beyond_loopback_with_no_key_is_warned_of(caplog, host, key, warned):
    warn_if_exposed(host, Settings(model="m", api_key=key))
    assert ("no api_key" in caplog.text) == warned


def test_the_settings_page_lists_every_setting():
    listed = {name for name in first_column("settings.md") if name.islower()}
    assert listed == set(Settings.model_fields)


def test_the_metrics_page_lists_every_metric(server):
    served = re.findall(r"^# TYPE dovetail_(\w+)", server.http.get("/metrics").text, re.MULTILINE)
    assert first_column("metrics.md") == set(served)


def test_min_replicas_is_exported_beside_the_count_of_replicas():
    gauges = replica_counts(Settings(model="m", min_replicas=2, max_replicas=3), running=1)
    assert [sample[:3] for gauge in gauges for sample in gauge.samples] == [
        ("dovetail_replicas", {"model_name": "m"}, 1),
        ("dovetail_min_replicas", {"model_name": "m"}, 2),
    ]


def test_text_that_looks_like_a_number_is_read_as_it_was_typed(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text(
        "model: m\nrevision: 0123456\nserved-model-name: [1.10, no]\napi_key: 1_000\n"
        "trace_file: null\nmax_model_len: 4_096"
    )
    settings = load_settings({}, file)
    assert (settings.revision, settings.model_names) == ("0123456", ("1.10", "no"))
    assert settings.api_key.get_secret_value() == "1_000"
    assert (settings.trace_file, settings.max_model_len) == (None, 4096)


def test_a_sampling_default_that_yaml_reads_as_text_is_a_number(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("model: m\noverride_generation_config: {top_k: '20', min_p: 1e-2}")
    assert load_settings({}, file).override_generation_config == {"top_k": 20, "min_p": 0.01}


def test_a_syntax_error_does_not_show_the_key(tmp_path):
    (tmp_path / "settings.yaml").write_text("model: m\napi_key: sesame: x")
    with pytest.raises(SettingsError, match="line 2") as caught:
        load_settings({}, tmp_path / "settings.yaml")
    assert "sesame" not in str(caught.value)


def test_vllms_names_work_in_every_source_and_keep_its_rank(tmp_path, monkeypatch):
    file = tmp_path / "settings.yaml"
    file.write_text("model: m\nmax-num-seqs: 1\nmax_batch_tokens: 1\nnnodes: 4\n")
    monkeypatch.setenv("DOVETAIL_MAX_NUM_BATCHED_TOKENS", "2K")
    arguments = {"max_batch_size": "3", "nnodes": "1", "enable_prefix_caching": "no"}
    settings = load_settings(arguments, file)
    assert (settings.max_batch_size, settings.max_batch_tokens) == (3, 2048)
    assert settings.prefix_cache is False


def test_a_refusal_spells_the_remedy_as_its_source_does(monkeypatch):
    monkeypatch.setenv("DOVETAIL_CPU_OFFLOAD_GB", "4")
    with pytest.raises(SettingsError, match=r"^DOVETAIL_CPU_OFFLOAD_GB=4 .* DOVETAIL_STAGES"):
        load_settings({"model": "m"})


def test_an_entry_of_models_takes_vllms_names_and_adds_to_the_shared_objects():
    entries = [{"model": "a", "max-num-seqs": 2, "override_generation_config": {"top_k": 5}}, "b"]
    first, second = load_settings({"models": entries, "generation_config": "vllm"}).each_model()
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert (first.max_batch_size, first.override_generation_config) == (2, neutral | {"top_k": 5})
    assert (second.max_batch_size, second.override_generation_config) == (None, neutral)


@pytest.mark.parametrize("variable", ["DOVETAIL_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("key", ["", " ", "\r\n"])
def test_an_empty_key_in_a_variable_is_refused_by_that_name(monkeypatch, variable, key):
    monkeypatch.setenv(variable, key)
    with pytest.raises(SettingsError, match=f"api_key: .* is empty.* It comes from {variable}"):
        load_settings({"model": "m"})


@pytest.mark.parametrize("line", ["api_key:", "api-key: ''", "api_key: ' '", "api_key: []"])
def test_an_empty_key_in_a_file_is_refused(tmp_path, line):
    (tmp_path / "settings.yaml").write_text(f"model: m\n{line}\n")
    with pytest.raises(SettingsError, match=r"api_key: .* is empty"):
        load_settings({}, tmp_path / "settings.yaml")


@pytest.mark.parametrize("key", ["", None, []])
def test_an_empty_key_among_serves_arguments_is_refused(key):
    with pytest.raises(SettingsError, match=r"api_key: .* is empty"):
        load_settings({"model": "m", "api_key": key})


def test_a_file_may_say_null_for_no_key(tmp_path):
    (tmp_path / "settings.yaml").write_text("model: m\napi_key: null\n")
    assert load_settings({}, tmp_path / "settings.yaml").api_key is None


def test_vllms_key_guards_the_server_unless_another_is_set(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    monkeypatch.setenv("VLLM_SERVICE_HOST", "127.0.0.1")
    assert load_settings({"model": "m"}).api_key.get_secret_value() == "sesame"
    assert "VLLM_API_KEY is read as api_key" in caplog.text
    assert "VLLM_USE_MODELSCOPE is not needed" in caplog.text
    assert "sesame" not in caplog.text and "SERVICE" not in caplog.text
    assert load_settings({"model": "m", "api_key": "own"}).api_key.get_secret_value() == "own"


def test_each_model_has_its_own_settings_over_the_shared_ones(tmp_path, monkeypatch):
    text = "max_model_len: 100\nmodels:\n- a\n- {model: b, max-replicas: 2, revision: 1.10}\n"
    (file := tmp_path / "settings.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setattr("dovetail_engine.machine.available_cores", lambda: 12)
    each = load_settings({"dtype": "float16"}, file).each_model()
    found = [(s.model, s.max_model_len, s.dtype, s.max_replicas, s.revision) for s in each]
    assert found == [("a", 100, "float16", 1, None), ("b", 100, "float16", 2, "1.10")]
    assert [(s.local_threads(), s.engine_options().max_replicas) for s in each] == [(4, 3)] * 2
    flag = load_settings({"models": "[a, {model: b, threads: 1}]"}).each_model()
    assert [(s.model, s.threads) for s in flag] == [("a", None), ("b", 1)]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": "a", "models": ["b"]}, "not both"),
        ({"models": "a"}, "must be a list"),
        ({"models": ["a", {"threads": 1}]}, r"models\[1\] has no model"),
        (
            {"models": ["a", {"model": "b", "threads": 0}]},
            r"In models\[1\]: Bad value 0 for threads",
        ),
        ({"models": [{"model": "a", "threds": 1}]}, "Did you mean threads"),
        ({"models": [{"model": "a", "port": 1}]}, "port belongs to the server"),
        ({"models": ["a", "b"], "lora_dir": "."}, "lora_dir belongs to one model"),
        ({"models": ["a", {"model": "b", "served_model_name": "a"}]}, "are named a"),
        ({"model": "a", "lora_modules": "a=b"}, "are named a"),
        ({"model": "a", "lora_modules": "b"}, "takes name=path"),
    ],
    ids=str,
)
def test_a_mistake_in_models_or_adapters_is_named(given, cause):
    with pytest.raises(SettingsError, match=cause):
        load_settings(given)
