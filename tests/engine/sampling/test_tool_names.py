"""Under `tool_choice: auto`, a call can only name a tool that is on offer."""

from dataclasses import replace

import pytest
import torch

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.constraints import Turn, parse_tool_use
from dovetail_engine.text.spelling import Speller
from tests.engine.driving import answers, engine_for, request
from tests.schemas import tool

CALLS = {
    "hermes": '<tool_call>\n{"name": "%s", "arguments": {"name": "x"}}\n</tool_call>',
    "mistral": '[TOOL_CALLS][{"name": "got", "arguments": {}}, {"name": "%s", "arguments": {}}]',
    "granite": '<|tool_call|>[{"name": "%s", "arguments": {}}]',
    "mistral_args": "[TOOL_CALLS]%s[ARGS]{}",
    "xml": "<tool_call>\n<function=%s>\n</function>\n</tool_call>",
    "gemma4": "<|tool_call>call:%s{}<tool_call|>",
}


@pytest.fixture(scope="module", params=[False, True], ids=["in order", "async"])
def engine(tiny_model, request):
    return engine_for(tiny_model(), speculation="ngram", async_scheduling=request.param)


@pytest.fixture
def say(engine, monkeypatch):
    """Runs a model that wants to write a text byte by byte, and then to end."""
    vocabulary, sampler = engine.vocabulary, engine.executor.worker.sampler
    ids = {vocabulary.bytes_of(token): token for token in range(vocabulary.size)}
    real_sample = sampler.sample

    def run(text, form, thinking=None, thinking_format="think_tags", **params):
        script = [*(ids[bytes([byte])] for byte in text.encode()), min(vocabulary.end_tokens)]

        def sample(hidden, inputs, *rest):
            rows = torch.zeros(len(inputs.rows), vocabulary.size)
            rows[:, [ids[bytes([byte])] for byte in range(256)]] = 1
            for row, position in zip(rows, inputs.positions, strict=True):
                row[script[min(position, len(script) - 1)]] = 30
            monkeypatch.setattr(sampler, "logits", lambda *_: rows)
            return real_sample(hidden, inputs, *rest)

        monkeypatch.setattr(sampler, "sample", sample)
        monkeypatch.setattr(sampler._plain, "takes", lambda batch: False)
        use = parse_tool_use(form, [tool(name, {}) for name in ("got", "méta")], "auto", True)
        asked = request("a", [5], ignore_eos=False, temperature=0, **params)
        outputs = answers(engine, replace(asked, turn=Turn(thinking, use, thinking_format)))[
            "a"
        ].outputs
        written = b"".join(vocabulary.bytes_of(output.event.token) for output in outputs)
        return written.decode()

    return run


@pytest.mark.parametrize("form", CALLS)
@pytest.mark.parametrize(("wanted", "given"), [("gut", "got"), ("mèta", "méta"), ("got", "got")])
def test_a_name_is_held_to_the_tools_on_offer(say, form, wanted, given):
    assert say("So. " + CALLS[form] % wanted, form, max_tokens=100) == "So. " + CALLS[form] % given


@pytest.mark.parametrize("header", ["<|channel|>analysis to=functions.%s ", " to=functions.%s"])
def test_a_name_in_a_harmony_header_is_held_too(say, header):
    call = header + "<|message|>{}"
    assert say(call % "gut", "harmony", "before", "harmony", max_tokens=100) == call % "got"


def test_a_thought_and_plain_json_stay_free(say):
    draft, call = f"<think>{CALLS['xml'] % 'gut'}</think>", CALLS["xml"]
    assert say(draft + call % "gut", "xml", "before", max_tokens=120) == draft + call % "got"
    for form in ("hermes", "llama3"):
        assert say('{"name": "Ann"}', form, max_tokens=30) == '{"name": "Ann"}'


def test_a_stop_string_that_holds_text_back_hides_no_name(say):
    call = CALLS["hermes"]
    assert say(call % "gut", "hermes", stop='"gzz', max_tokens=100) == call % "got"


def test_the_tokens_that_start_a_text_are_all_found(smollm2):
    vocabulary = Checkpoint(str(smollm2)).tokenizer.vocabulary
    pieces, speller = list(map(vocabulary.bytes_of, range(vocabulary.size))), Speller(vocabulary)
    for text in (b'"', b'weather"'):
        fits = [t for t, p in enumerate(pieces) if p and (text.startswith(p) or p.startswith(text))]
        assert sorted(speller.starters(text)) == fits
