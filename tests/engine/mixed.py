"""A batch that uses every rule, and every way to draw."""

from tests.engine.driving import random_prompt

MIXED_PARAMS = [
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.95, "temperature": 0.8},
    {"top_p": 0.7, "min_p": 0.02},
    {"top_k": 100, "repetition_penalty": 1.4},
    {"presence_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 3},
    {"logit_bias": {40: 6.0, 41: -100.0}, "min_tokens": 5, "stop_token_ids": [40]},
    {"allowed_token_ids": list(range(50, 90)), "top_k": 5},
    {"allowed_token_ids": [77], "logprobs": 1},
    {"allowed_token_ids": [78]},
    {"allowed_token_ids": [57, 58, 59], "bad_words": ["XX", "YZY"]},
    {"top_k": 30, "top_p": 0.9, "return_sampling_mask": True},
]

MIXED = [
    (random_prompt(3 + i, i), {"seed": i, "max_tokens": 12} | params)
    for i, params in enumerate(MIXED_PARAMS)
]
