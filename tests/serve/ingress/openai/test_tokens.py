"""The tokenizer's routes, against transformers."""

import pytest
import transformers

from tests.serve.protocols import described

TEXT = "<|im_start|> naïve 🦜\n\n日本語 "


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return transformers.AutoTokenizer.from_pretrained(smollm2)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("text", [TEXT, "", " a" * 3000], ids=["mixed", "empty", "past the window"])
def test_text_goes_to_ids_and_back(server, tokenizer, text, special):
    ids = tokenizer.encode(text, add_special_tokens=special)
    answer = described(server, "/tokenize", prompt=text, add_special_tokens=special)
    assert (answer["tokens"], answer["count"]) == (ids, len(ids))
    assert described(server, "/detokenize", tokens=ids) == {"prompt": text}


def test_the_tokenizer_is_described(server, tokenizer):
    info = server.http.get("/tokenizer_info").json()
    for name in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(tokenizer, name)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {"prompt": ["a"]}, "prompt"),
        ("/tokenize", {"prompt": "a " * (1 << 20), "add_special_tokens": False}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/detokenize", {"tokens": [5, 49152]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [1.5]}, "tokens[0]"),
        ("/detokenize", {"tokens": [1] * (2**20 + 1)}, "tokens"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_a_400_that_names_it(server, path, body, param):
    assert described(server, path, 400, **body)["error"]["param"] == param
