"""What RL trainers send and read, on the generate, completions and chat routes."""

import copy

import pytest
from safetensors.torch import load_file, save_file

from dovetail_engine import SamplingParams
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.ingress import limits
from tests import tiny
from tests.serve.cli.jobs import Local, body_of, write
from tests.serve.in_process import served_in_process
from tests.serve.protocols import described

GENERATE = "/inference/v1/generate"
TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
PROMPT = [40, 41, 42, 43, 44]
HELLO = [{"role": "user", "content": "Hello"}]
VOCAB_SIZE = 300
TRL = {
    "n": 3,
    "repetition_penalty": 1.0,
    "temperature": 0.8,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "max_tokens": 4,
    "logprobs": 0,
    "stop_token_ids": [1],
}
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    with served_in_process(
        model=str(tiny_model()),
        device="cpu",
        logprobs_mode="processed_logprobs",
        return_sampling_mask=True,
        logits_processors="tests.plugins:spell",
    ) as server:
        yield server


@pytest.fixture(scope="module")
def logits_of(tiny_model):
    return lambda tokens: tiny.transformers_logits(tiny_model(), tokens)[:, :VOCAB_SIZE].double()


def generate(server, body=None, status=200, **params):
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 4} | params} | (body or {})
    return described(server, GENERATE, status, **body)


def test_a_rollout_has_the_logprobs_that_a_trainer_computes_over_its_masks(server, logits_of):
    body = {"request_id": "trl-1", "features": None, "cache_salt": "v1", "priority": 2}
    reply = generate(server, body, **TRL | {"top_k": 6, "output_kind": 2, "seed": 1})
    assert reply["request_id"] == "trl-1"
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    for choice in reply["choices"]:
        tokens = choice["token_ids"]
        rows = logits_of(PROMPT + tokens[:-1])[len(PROMPT) - 1 :]
        columns = tokens, choice["logprobs"]["content"], choice["sampling_mask"], rows
        for token, entry, mask, row in zip(*columns, strict=True):
            assert mask == sorted(row.topk(6).indices.tolist())
            logprob = (row[mask] / 0.8).log_softmax(0)[mask.index(token)]
            own = {
                "token_id": token,
                "token": f"token_id:{token}",
                "logprob": pytest.approx(float(logprob), abs=1e-3),
                "rank": int((row > row[token]).sum()) + 1,
            }
            assert entry == own | {"top_logprobs": [own]}


def test_the_reported_seed_gives_the_answer_again_here_and_as_a_completion(server):
    first = generate(server, **TRL)
    assert generate(server, **TRL, seed=first["seed"])["choices"] == first["choices"]
    text = described(server, TEXT, prompt=[PROMPT], seed=first["seed"], **TRL | AS_IDS)
    assert text["system_fingerprint"] == first["system_fingerprint"]
    for choice, completion in zip(first["choices"], text["choices"], strict=True):
        content = choice["logprobs"]["content"]
        logprobs = completion["logprobs"]
        assert completion["token_ids"] == choice["token_ids"]
        assert logprobs["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        assert logprobs["top_logprobs"] == [{each["token"]: each["logprob"]} for each in content]


def test_a_stream_joins_to_the_whole_answer(server):
    params = {"n": 2, "seed": 3, "top_p": 0.5, "logprobs": 128, "prompt_logprobs": 30}
    body = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    whole = generate(server, body, **params)
    chunks = generate(server, body | {"stream": True}, **params)
    assert whole["prompt_token_ids"] == PROMPT
    for name in ("prompt_token_ids", "prompt_logprobs"):
        assert [each for chunk in chunks for each in chunk.get(name, ())] == whole[name]
    for choice in whole["choices"]:
        deltas = [d for chunk in chunks for d in chunk["choices"] if d["index"] == choice["index"]]
        for name in ("token_ids", "sampling_mask"):
            assert [each for delta in deltas for each in delta[name]] == choice[name]
        entries = [entry for delta in deltas for entry in delta["logprobs"]["content"]]
        assert entries == choice["logprobs"]["content"]
        assert [delta["finish_reason"] for delta in deltas] == [None, None, None, "length"]
    assert chunks[-1]["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"] == 8


def test_a_request_turns_masks_off_and_gets_no_logprobs_unasked(server):
    (choice,) = generate(server, return_sampling_mask=False, skip_special_tokens=False)["choices"]
    assert (choice["sampling_mask"], choice["logprobs"]) == (None, None)
    assert len(choice["token_ids"]) == 4


def test_a_stop_token_is_returned_with_its_logprob_and_mask(server):
    (choice,) = generate(server, allowed_token_ids=[7], stop_token_ids=[7], logprobs=1)["choices"]
    assert (choice["token_ids"], choice["sampling_mask"]) == ([7], [[7]])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", 7)
    assert choice["logprobs"]["content"][0]["logprob"] == 0


def test_the_masks_of_structured_output_hold_what_the_grammar_allows(server):
    a, b, c = (server.post("/tokenize", prompt=text).json()["tokens"][-1] for text in "QXZ")
    (choice,) = generate(server, structured_outputs={"regex": "[QX]Z"})["choices"]
    assert choice["sampling_mask"][:2] == [sorted([a, b]), [c]]


def test_a_forced_token_never_has_the_floor_as_its_logprob(tmp_path):
    folder = tiny.save_model(tmp_path, "llama")
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] *= 1e6
    save_file(weights, folder / "model.safetensors")
    local = Local(model=str(folder), device="cpu")
    params = {"allowed_token_ids": [7], "logprobs": 0, "max_tokens": 1}
    (text,) = local.run(local.client.call(TEXT, {"prompt": PROMPT} | params))["choices"]
    assert text["logprobs"]["token_logprobs"] == [-9999]
    body = {"token_ids": PROMPT, "sampling_params": params}
    (choice,) = local.run(local.client.call(GENERATE, body))["choices"]
    assert choice["logprobs"]["content"][0]["logprob"] == -9998


@pytest.mark.parametrize(
    ("body", "params", "param"),
    [
        ({"features": {"mm_hashes": {}}}, {}, "features"),
        ({"content_parts": [{"type": "image_url"}]}, {}, "content_parts"),
        ({"token_ids": []}, {}, "token_ids"),
        ({"token_ids": [VOCAB_SIZE]}, {}, "token_ids"),
        ({"token_ids": ["5"]}, {}, "token_ids[0]"),
        ({"priority": 2**40}, {}, "priority"),
        ({}, {"top_p": 2}, "sampling_params.top_p"),
        ({}, {"logprobs": 129}, "sampling_params.logprobs"),
        ({}, {"stop_token_ids": [VOCAB_SIZE]}, "sampling_params.stop_token_ids"),
        ({}, {"structured_outputs": {"regex": "("}}, "sampling_params.structured_outputs.regex"),
        ({}, {"n": 1024, "logprobs": 128, "max_tokens": None}, "sampling_params.max_tokens"),
        ({}, {"use_beam_search": True}, "use_beam_search"),
    ],
)
def test_a_bad_field_is_named(server, body, params, param):
    assert generate(server, body, 400, **params)["error"]["param"] == param


def test_a_get_shows_that_the_route_exists(server):
    assert server.http.get(GENERATE).status_code == 405


def test_every_route_scores_a_prompt_as_transformers_does(server, logits_of):
    chat = described(server, CHAT, messages=HELLO, max_tokens=1, n=2, prompt_logprobs=100, **AS_IDS)
    prompt = chat["prompt_token_ids"]
    assert prompt == chat["choices"][1]["prompt_token_ids"]
    teacher = {"prompt": [prompt, PROMPT], "max_tokens": 1, "prompt_logprobs": 100}
    scored, other = described(server, TEXT, **teacher)["choices"]
    assert (len(other["prompt_logprobs"]), other["logprobs"]) == (len(PROMPT), None)
    generated = generate(server, {"token_ids": prompt}, prompt_logprobs=100)
    assert scored["prompt_logprobs"] == chat["prompt_logprobs"] == generated["prompt_logprobs"]

    first, *positions = scored["prompt_logprobs"]
    assert first is None
    for token, position, row in zip(prompt[1:], positions, logits_of(prompt)[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        expected = [token, *(other for other in order[:100] if other != token)]
        assert [*map(int, position)] == expected
        assert [each["rank"] for each in position.values()] == [
            order.index(t) + 1 for t in expected
        ]
        logprobs = [each["logprob"] for each in position.values()]
        assert logprobs == pytest.approx(row.log_softmax(0)[expected].tolist(), abs=1e-3)
    own = [next(iter(position.values())) for position in positions]
    assert "Hello" in "".join(each["decoded_token"] for each in own)
    assert max(each["rank"] for each in own) > 101


@pytest.mark.parametrize(("echoed", "scored"), [(1, 5), (5, 1)])
def test_echo_and_prompt_logprobs_each_keep_their_own_count(server, echoed, scored):
    def choice(**fields):
        return described(server, TEXT, prompt=PROMPT, max_tokens=0, **fields)["choices"][0]

    both = choice(echo=True, logprobs=echoed, prompt_logprobs=scored)
    assert both["logprobs"] == choice(echo=True, logprobs=echoed)["logprobs"]
    assert both["prompt_logprobs"] == choice(prompt_logprobs=scored)["prompt_logprobs"]


def test_tokens_spelled_as_ids_keep_an_entry_inside_a_stop_string(server):
    tokens = server.post("/tokenize", prompt="QXZ", add_special_tokens=False).json()["tokens"]
    body = {"logits_processor_args": {"spell": tokens}, "stop": "XZ", "logprobs": True} | AS_IDS
    spelled = [f"token_id:{token}" for token in tokens]
    (text,) = described(server, TEXT, prompt=PROMPT, **body)["choices"]
    assert (text["text"], text["token_ids"], text["logprobs"]["tokens"]) == ("Q", tokens, spelled)
    (chat,) = described(server, CHAT, messages=HELLO, top_logprobs=1, **body)["choices"]
    content = chat["logprobs"]["content"]
    assert [entry["token"] for entry in content] == spelled
    assert [entry["top_logprobs"][0]["token"] for entry in content] == spelled
    assert [bytes(entry["bytes"]) for entry in content] == [b"Q", b"", b""]


@pytest.mark.parametrize("name", ["token_ids", "allowed_token_ids"])
def test_the_routes_lists_of_ids_count_as_token_ids(name):
    def body(count):
        fields = {name: [0] * count}
        return fields if name == "token_ids" else {"sampling_params": fields}

    limits.check_parsed(body(limits.MAX_TOKEN_IDS))
    with pytest.raises(RequestError, match="over the limit"):
        limits.check_parsed(body(limits.MAX_TOKEN_IDS + limits.MAX_VALUES))


def test_only_many_alternatives_limit_an_answers_length():
    def check(logprobs, max_tokens):
        params = SamplingParams(n=2, logprobs=logprobs, max_tokens=max_tokens)
        limits.check_alternatives(fan_out("id", [PROMPT], params), 1 << 20)

    check(20, None)
    check(128, 1 << 15)
    with pytest.raises(RequestError, match="the limit is 8388608"):
        check(128, (1 << 15) + 1)


def test_a_batch_of_rollouts_keeps_each_seed_and_verifies(tiny_model, tmp_path):
    local = Local(model=str(tiny_model()), device="cpu", replay_cache_mb=0)
    rows = [
        {"custom_id": name, "url": GENERATE, "body": {"token_ids": PROMPT, "sampling_params": own}}
        for name, own in [("own", {"max_tokens": 4, "seed": 5}), ("none", {"max_tokens": 4})]
    ]
    source = write(tmp_path / "in", rows)
    results = {each["custom_id"]: each for each in local.batch(source, tmp_path / "out")}
    assert results["own"]["seed"] == body_of(results["own"])["seed"] == 5
    assert results["none"]["seed"] == body_of(results["none"])["seed"]
    assert body_of(results["own"])["choices"][0]["sampling_mask"] is None
    assert local.verify(source, tmp_path / "out")
    edited = copy.deepcopy(results["none"])
    body_of(edited)["choices"][0]["token_ids"][-1] += 1
    assert not local.verify(source, write(tmp_path / "edited", [results["own"], edited]))
