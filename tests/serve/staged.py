"""Requests that a server with pipeline stages must answer as one stage does."""

from concurrent.futures import ThreadPoolExecutor

from dovetail_engine import LLM, SamplingParams

_SHARED = "The list of what we packed: a tent, two maps, a stove, a lamp, rope and dry socks. " * 3
ASKS = [
    {"prompt": f"{_SHARED}The list of what we", "temperature": 0},
    {"prompt": _SHARED, "temperature": 0, "allowed_token_ids": [70]},  # Its drafts are all right.
    *({"prompt": f"{_SHARED}{i}.", "seed": i, "frequency_penalty": i % 2 / 2} for i in range(4)),
]


def tokens_of_one_stage(model):
    llm = LLM(model, device="cpu", prefix_cache=False, speculation="off")
    settings = [{k: v for k, v in ask.items() if k != "prompt"} for ask in ASKS]
    params = [SamplingParams(max_tokens=32, **own) for own in settings]
    results = llm.generate([ask["prompt"] for ask in ASKS], params)
    return [result.outputs[0].token_ids for result in results]


def tokens(server, ask):
    answer = server.post("/v1/completions", max_tokens=32, return_token_ids=True, **ask).json()
    return answer["choices"][0]["token_ids"]


def assert_as_one_stage(server, expected, stages):
    alone = [tokens(server, ask) for ask in ASKS[:2]]
    with ThreadPoolExecutor(len(ASKS)) as threads:
        together = list(threads.map(lambda ask: tokens(server, ask), ASKS[2:]))
    assert alone + together == expected
    assert server.metric("prefix_cache_hits_total")
    assert server.metric("spec_decode_num_accepted_tokens_total")
    steps = server.metric("forward_seconds_count")
    for stage in map(str, range(stages)):
        assert server.metric("stage_compute_seconds_count", stage=stage) == steps
    assert server.metric("stage_activation_bytes_total", stage="0")
