"""A grammar's text is written exactly, or refused, whatever the tokenizer would make of it."""

import json
import re

import pytest

from dovetail_engine import LLM, RequestError, SamplingParams
from tests.schemas import tool

ASK = [{"role": "user", "content": "Go."}]
UNWRITABLE = "\U00054c70"  # Its first byte is in none of SmolLM2's tokens.
CHANGED = ["cafe\u0301 noir", "5 \u2126", "\u095b", "a <|im_start|> b", "<|im_end|>"]
FORMS = {
    "choice": lambda text: {"choice": [text]},
    "regex": lambda text: {"regex": "[ab]" + re.escape(text)},
    "escapes": lambda text: {"regex": "".join(f"\\x{{{ord(each):x}}}" for each in text)},
    "const": lambda text: {"json": {"const": text}},
    "enum": lambda text: {"json": {"enum": [f"a{text}", f"b{text}"]}},
    "pattern": lambda text: {"json": {"type": "string", "pattern": f"^{re.escape(text)}$"}},
    "property": lambda text: {"json": one_property(text)},
}


def one_property(name):
    properties = {name: {"type": "null"}}
    return {
        "type": "object",
        "properties": properties,
        "required": [name],
        "additionalProperties": False,
    }


@pytest.fixture(scope="module")
def llm(smollm2, tmp_path_factory):
    """SmolLM2, with the normaliser that Qwen's tokenizers have."""
    folder = tmp_path_factory.mktemp("normalising")
    for file in smollm2.iterdir():
        if file.name != "tokenizer.json":
            (folder / file.name).symlink_to(file)
    saved = json.loads((smollm2 / "tokenizer.json").read_bytes())
    (folder / "tokenizer.json").write_text(json.dumps(saved | {"normalizer": {"type": "NFC"}}))
    config = json.loads((smollm2 / "tokenizer_config.json").read_bytes())
    (folder / "tokenizer_config.json").unlink()
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # This class keeps the file's normaliser.
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return LLM(folder, device="cpu")


def params(structure=None):
    return SamplingParams(temperature=0, max_tokens=60, structured_outputs=structure)


@pytest.mark.parametrize("form", FORMS)
def test_a_text_that_the_tokenizer_would_change_is_written_exactly(llm, form):
    results = llm.generate(["So"] * len(CHANGED), [params(FORMS[form](text)) for text in CHANGED])
    for text, result in zip(CHANGED, results, strict=True):
        (answer,) = result.outputs
        assert answer.finish_reason == "stop", answer
        assert text in answer.text


def test_so_is_one_in_a_tool(llm):
    tools = [tool(CHANGED[2], one_property(CHANGED[3]))]
    (result,) = llm.chat(
        ASK, params(), tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    (call,) = result.outputs[0].tool_calls
    assert call.name == CHANGED[2]
    assert json.loads(call.arguments) == {CHANGED[3]: None}


@pytest.mark.parametrize("form", FORMS)
def test_a_character_that_no_tokens_spell_is_refused_by_name(llm, form):
    with pytest.raises(RequestError, match=r"holds U\+54C70, which the model has no tokens"):
        llm.generate("So", params(FORMS[form](f"a{UNWRITABLE}=")))


@pytest.mark.parametrize(
    ("structure", "text"),
    [
        ({"regex": r"[^\x04b-\x{10ffff}\x00-`]"}, "a"),
        ({"json": {"const": "\x04"}}, r'"\u0004"'),
        ({"json": {"const": 1, "description": UNWRITABLE}}, "1"),
    ],
)
def test_such_a_character_may_stand_where_it_need_not_be_written(llm, structure, text):
    assert llm.generate("So", params(structure))[0].outputs[0].text == text
