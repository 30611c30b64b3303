"""A `vllm serve` line starts as `dovetail serve`, or gets one message with all that must change.

The published lines are from vLLM's docs and recipes, with only the models' names replaced.
"""

import shlex

import pytest
from typer.testing import CliRunner

from dovetail_engine.from_vllm.verdicts import Arity
from dovetail_serve.cli import cli
from dovetail_serve.cli.command_line import split_command_line
from dovetail_serve.settings import Settings, SettingsError

NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
HOPPER = """
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
"""
FILES = {
    "config.yaml": 'model: m\nhost: "127.0.0.1"\nport: 6379\nuvicorn-log-level: "info"\n',
    "Hopper.yaml": HOPPER,
    "EAGLE3_Blackwell.yaml": HOPPER
    + "kv-cache-dtype: fp8\n"
    + """speculative-config: '{"model":"d","num_speculative_tokens":7,"method":"eagle3"}'""",
    "nested.yaml": "served-model-name: [a, b]\nenforce-eager: true\ntrust-remote-code: false\n"
    "speculative-config:\n  method: ngram\nlora-modules:\n- {name: c, path: /c}\napi-key: [k]\n",
}

PUBLISHED_THAT_START = {
    "docs, the OpenAI server": (
        "m --dtype auto --api-key token-abc123",
        {"api_key": "token-abc123"},
    ),
    "docs, draft models": (
        "m --host 0.0.0.0 --port 8000 --seed 42 -tp 1 --max-model-len 2048 "
        "--gpu-memory-utilization 0.8 "
        """--speculative-config '{"model": "d", "num_speculative_tokens": 5, """
        """"method": "draft_model"}'""",
        {
            "host": "0.0.0.0",
            "max_model_len": 2048,
            "gpu_memory_utilization": 0.8,
            "speculation": "draft",
            "draft_model": "d",
        },
    ),
    "docs, LoRA": (
        "m --enable-lora --lora-modules sql-lora=owner/sql",
        {"lora_modules": ("sql-lora=owner/sql",)},
    ),
    "docs, tool calling": (
        "m --enable-auto-tool-choice --tool-call-parser llama3_json --chat-template tools.jinja",
        {"chat_template": "tools.jinja"},
    ),
    "docs, server arguments": ("--config config.yaml", {"port": 6379}),
    "recipes, gpt-oss on Hopper": (
        "m --config Hopper.yaml --tensor-parallel-size 1",
        {"prefix_cache": False, "max_batch_tokens": 8192},
    ),
    "recipes, Qwen3": (
        "m --trust-remote-code -tp 4 --disable-log-requests --swap-space 32 "
        "--distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768 "
        "--no-enable-prefix-caching --gpu-memory-utilization 0.8",
        {"tensor_parallel_size": 4, "max_batch_tokens": 32768, "max_model_len": 32768}
        | {"prefix_cache": False, "gpu_memory_utilization": 0.8},
    ),
}
PUBLISHED_THAT_ARE_REFUSED = {
    "recipes, gpt-oss with EAGLE3": (
        "m --config EAGLE3_Blackwell.yaml --tensor-parallel-size 1",
        ["speculative_config"],
    ),
    "recipes, Gemma 4": (
        "m --tensor-parallel-size 2 --max-model-len 16384 --gpu-memory-utilization 0.90 "
        "--enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4 "
        """--chat-template tools.jinja --limit-mm-per-prompt '{"image": 4, "audio": 1}' """
        "--async-scheduling --host 0.0.0.0 --port 8000",
        ["--limit-mm-per-prompt"],
    ),
    "recipes, Ministral 3": (
        "m --tokenizer_mode mistral --config_format mistral --load_format mistral "
        "--enable-auto-tool-choice --tool-call-parser mistral",
        ["--tokenizer-mode mistral", "--config-format mistral", "--load-format mistral"],
    ),
}

HABITS = [
    ("--model m --max_num_seqs=4 -O3 -q awq", {"max_batch_size": 4}),
    ("--trust-remote-code m -O 2 -cc.mode=3 -cc.pass_config.fuse true", {}),
    ("m --dtype half --kv-cache-dtype float16", {"dtype": "float16"}),
    ("m --kv-cache-dtype fp8", {"kv_cache_dtype": "fp8"}),
    ("m --kv-cache-dtype fp8_e4m3 --calculate-kv-scales", {"kv_cache_dtype": "fp8"}),
    ("m --kv-cache-dtype auto --kv-cache-dtype-skip-layers 0 1", {}),
    ("m --dtype float", {"dtype": "float32"}),
    ("m --max-model-len 8k", {"max_model_len": 8000}),
    ("m --max-model-len 8K", {"max_model_len": 8192}),
    ("m --max-model-len 25.6k", {"max_model_len": 25600}),
    ("m --max-model-len -1", {}),
    ("m --max-model-len 100 --max-model-len auto", {}),
    ("m --served-model-name a b --port 1", {"served_model_name": ("a", "b"), "port": 1}),
    ("m --served-model-name a,b --served-model-name c", {"served_model_name": ("a", "b", "c")}),
    ("--served-model-name a m", {"served_model_name": ("a",)}),
    ("--model m --served-model-name a b", {"served_model_name": ("a", "b")}),
    ("--config config.yaml --served-model-name a b",
     {"served_model_name": ("a", "b"), "port": 6379}),
    ("--config Hopper.yaml --api-key -k o/m --enable-prefix-caching --max-batch-tokens 9",
     {"model": "o/m", "api_key": "-k", "max_batch_tokens": 9}),
    ("m --lora-modules a=x b=y", {"lora_modules": ("a=x", "b=y")}),
    ("""m --lora-modules '{"name": "a", "path": "x", "base_model_name": "m"}' b=y""",
     {"lora_modules": ("a=x", "b=y")}),
    ("""m --lora-modules '[{"name": "a", "path": "x"}]'""", {"lora_modules": ("a=x",)}),
    ("""m --allowed-origins '["*"]' --allowed-methods '["*"]'""", {"cors_origins": ("*",)}),
    ("""m --cors-origins '["http://a", "http://b"]'""", {"cors_origins": ("http://a", "http://b")}),
    ("m --no-enable-prefix-caching --no-enforce-eager --no-grpc", {"prefix_cache": False}),
    ("m --enable-prefix-caching False", {"prefix_cache": False}),
    ("m -tp 2 --enable-expert-parallel", {"tensor_parallel_size": 2}),
    ("m -pp 2 -dp=3 -asc 2",
     {"stages": 2, "min_replicas": 3, "max_replicas": 3, "ingress_replicas": 2}),
    ("m --kv-cache-memory 2G --gpu-memory-util 0.5",
     {"kv_cache_gb": 2, "gpu_memory_utilization": 0.5}),
    ("m --speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
     {"speculation": "ngram"}),
    ("""m -sc '{"method": "qwen3_next_mtp"}'""", {"speculation": "mtp"}),
    ("m --spec-method draft_model --spec-model d", {"speculation": "draft", "draft_model": "d"}),
    ("m --generation-config vllm", {"override_generation_config": NEUTRAL}),
    ("m --generation-config vllm --override-generation-config.temperature 0.5",
     {"override_generation_config": NEUTRAL | {"temperature": 0.5}}),
    ("""m --default-chat-template-kwargs '{"a": 1}' --default-chat-template-kwargs.b_c false """
     "--default-chat-template-kwargs.d+ x --default-chat-template-kwargs.d+=y,z",
     {"default_chat_template_kwargs": {"a": 1, "b_c": False, "d": ["x", "y", "z"]}}),
    ("""m --tokenizer m --limit-mm-per-prompt '{"image": 0}' --cpu-offload-gb 0 -ep""",
     {"language_model_only": True}),
    ("m --cudagraph-capture-sizes 1 2 4 --hf-overrides {} --quantization None --hf-token", {}),
    ("m --config nested.yaml",
     {"served_model_name": ("a", "b"), "speculation": "ngram", "lora_modules": ("c=/c",),
      "api_key": "k"}),
]  # fmt: skip


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Gives the settings that differ from the defaults, or raises what the command did."""
    started = []
    monkeypatch.setattr(
        "dovetail_serve.cli.launch.serve_until_stopped",
        lambda settings, _: started.append(settings),
    )
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(line):
        result = CliRunner().invoke(cli, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        changed = {name: value for name, value in started[-1] if value != getattr(Settings(), name)}
        if "api_key" in changed:
            changed["api_key"] = changed["api_key"].get_secret_value()
        return changed

    return run


def refusal(serve, line):
    with pytest.raises(SettingsError) as caught:
        serve(line)
    return str(caught.value)


@pytest.mark.parametrize("source", PUBLISHED_THAT_START)
def test_a_published_line_gives_the_settings_that_it_means(serve, source):
    line, expected = PUBLISHED_THAT_START[source]
    assert serve(line) == {"model": "m"} | expected


@pytest.mark.parametrize("source", PUBLISHED_THAT_ARE_REFUSED)
def test_a_published_line_is_told_all_that_cannot_be_honoured_and_nothing_else(serve, source):
    line, expected = PUBLISHED_THAT_ARE_REFUSED[source]
    problems = refusal(serve, line).splitlines()[-len(expected) - 1 :]
    if len(expected) > 1:
        assert problems.pop(0) == f"{len(expected)} settings must change:"
    assert [problem.partition(" cannot be honoured")[0].strip() for problem in problems] == expected


@pytest.mark.parametrize(("line", "expected"), HABITS, ids=[line for line, _ in HABITS])
def test_vllms_ways_to_write_arguments_are_read(serve, line, expected):
    assert serve(line) == {"model": "m"} | expected


@pytest.mark.parametrize(
    "flag",
    [
        """--hf-overrides '{"rope_theta": 1}'""",
        "--hf-overrides.rope_theta 1",
        "--kv-cache-dtype-skip-layers sliding_window --kv-cache-dtype fp8",
        "--quantization fp8",
        "--tokenizer another",
        "--tokenizer-revision v2",
        "--generation-config ./folder",
        "--load-format dummy",
        "--max-logprobs 129",
        "--pooler-config.pooling_type LAST",
        "--structured-outputs-config.disable_any_whitespace true",
        "--speculative-config.model owner/model-eagle3",
        "--enable-expert-parallel -dp 2",
        "--ssl-keyfile key.pem",
        "--middleware auth.check",
        "--uds /run/socket",
        "--root-path /llm",
        "--disable-fastapi-docs",
        """--allowed-methods '["GET"]'""",
    ],
)
def test_what_would_change_answers_or_safety_is_refused_with_no_guess(serve, flag):
    message = refusal(serve, f"m {flag}")
    assert message.startswith(flag.split()[0].partition(".")[0])
    assert "cannot be honoured" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize("kind", ["fp8_e5m2", "int8", "float16"])
def test_another_type_of_cache_is_refused_with_those_that_there_are(serve, kind):
    assert refusal(serve, f"m --dtype bfloat16 --kv-cache-dtype {kind}") == (
        "Bad value for --kv-cache-dtype: it takes auto, which is the weights' type, "
        f"or fp8 (e4m3), and not {kind}."
    )


def test_one_notice_says_what_was_mapped_and_what_was_not_needed(serve, caplog):
    serve("m -dcp 1 --max-num-seqs 4 --enable-auto-tool-choice --tool-call-parser hermes --port 1")
    assert [record.getMessage().splitlines() for record in caplog.records] == [
        [
            "These settings are vLLM's:",
            "  --max-num-seqs 4 is read as --max-batch-size 4.",
            "  --decode-context-parallel-size 1 is not needed: that is how Dovetail works anyway.",
            "  --enable-auto-tool-choice, --tool-call-parser hermes are not needed: "
            "tool calls are always parsed, in the format of the chat template.",
        ]
    ]


def test_a_line_with_only_dovetails_flags_gets_no_notice(serve, caplog):
    serve("m --max-batch-size 4 --no-prefix-cache")
    assert not caplog.records


def test_refusals_bad_values_and_unknown_names_come_in_one_message(serve):
    message = refusal(
        serve,
        "m -dcp 2 --threds 1 --max-num-seqs 0 --logprobs-mode raw_logits --max-lora-rank 512 "
        "--override-generation-config.do_sample true --stages 2 -pp 3",
    )
    assert message.startswith("7 settings must change:")
    for words in [
        "--decode-context-parallel-size 2 cannot be honoured",
        "Did you mean --threads?",
        "It comes from --max-num-seqs.",
        "'raw_logits' for logprobs_mode",
        "'512' for max_lora_rank",
        "and not do_sample",
        "--pipeline-parallel-size 3 contradicts --stages 2",
    ]:
        assert words in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--api-key sesame sesame2", "one key"),
        ("--api-key ''", "is empty"),
        ("--api-key=", "is empty"),
        ("--hf-token sesame", "HF_TOKEN"),
        ("--api-kee sesame", "Did you mean --api-key?"),
    ],
)
def test_a_refused_key_is_not_shown(serve, flags, cause):
    message = refusal(serve, f"m {flags}")
    assert cause in message
    assert "sesame" not in message


def test_a_commands_files_may_follow_a_list_or_a_switch():
    words = "--enforce-eager in.jsonl -o x --max-num-seqs 2 --lora-modules a=x b=y out.jsonl"
    line = split_command_line(words.split(), {"-o": Arity.ONE}, ["source", "output"])
    assert line.rest == ["-o", "x", "--", "in.jsonl", "out.jsonl"]
    assert line.settings == {
        "enforce_eager": True,
        "max_num_seqs": "2",
        "lora_modules": ["a=x", "b=y"],
    }
