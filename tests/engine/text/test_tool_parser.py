"""Tool calls in each format, at every split point."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine.protocol.constraints import Tool, ToolUse
from dovetail_engine.text.formats.registry import TOOL_FORMATS

TRICKY = '{"a": "}\\" </tool_call>", "b": [{}]}'
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{}}'
BOTH = [("f", TRICKY), ("g", "{}")]


def parse(tool_format, *parts, parallel=True):
    tools = tuple(Tool(name, "{}", False, "") for name in "fg")
    parser, content, calls = (
        TOOL_FORMATS[tool_format].parser(ToolUse(tool_format, tools, "auto", parallel), "id"),
        "",
        {},
    )
    for part in [*parts, None]:
        parser.finish(cut_off=True) if part is None else parser.read(part)
        text, deltas = parser.take()
        content += text
        for delta in deltas:
            assert (delta.call not in calls) == (delta.id is not None) == (delta.name is not None)
            name, arguments = calls.get(delta.call, (delta.name, ""))
            calls[delta.call] = name, arguments + delta.arguments
    return content, [*calls.values()]


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (
            "hermes",
            f"Hm <b>\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "Hm <b>",
            BOTH,
        ),
        (
            "hermes",
            '<tool_call>{"arguments": {"x": 1}, "name": "f"}</tool_call>',
            "",
            [("f", '{"x": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "g"}</tool_call> Done.', " Done.", [("g", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
        ("hermes", "<<tool_call> is a tag <tool_c", None, []),
        ("hermes", "a <tool_call>{oops}</tool_call> \n", None, []),
        ("hermes", '<tool_call>{"name": "", "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": " ", "arguments": {"a": 1}}</tool_call>', None, []),
        ("mistral", '[TOOL_CALLS][{"arguments": {}, "name": ""}]', None, []),
        ("xml", f"Hm\n<tool_call>{F}</tool_call><tool_call><function=g></tool_call>", "Hm", BOTH),
        ("llama3", f"{F}; {G}".replace("arguments", "parameters"), "", BOTH),
        ("llama3", '{"name": "Ann", "parameters": {}} is JSON', None, []),
        ("llama3", f"Try {G}", None, []),
        ("granite", f"a <tool_call>[{F}, {G}]", "a", BOTH),
        ("granite", f"So [x]<|tool_call|>[{F}, {G}]", "So [x]", BOTH),
        ("granite", f"<|tool_call|>[{F}]\n<|tool_call|>[{G}]", "", BOTH),
        ("mistral", f"So [x][TOOL_CALLS] [{F}, {G}]", "So [x]", BOTH),
        (
            "mistral_args",
            f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}",
            "",
            BOTH,
        ),
    ],
)
def test_calls_are_found_at_every_split(tool_format, text, content, calls):
    expected = text if content is None else content, calls
    for split in range(len(text)):
        assert parse(tool_format, text[:split], text[split:]) == expected


def test_without_parallel_calls_the_first_is_the_last():
    text = f"<tool_call>{F}</tool_call><tool_call>{G}</tool_call>"
    assert parse("hermes", text, parallel=False) == ("", BOTH[:1])


FRAGMENTS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "f[ARGS]", G, F[:27], *'{}[]",;\\ \n<a']
FRAGMENTS += ["<function=f>", "<parameter=a>", "</parameter>", "</function>"]


@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_split_and_whole_agree_and_text_without_a_call_is_kept(tool_format, parts):
    content, calls = parse(tool_format, "".join(parts))
    assert parse(tool_format, *parts) == (content, calls)
    drops_tags = tool_format == "xml" and "<tool_call>" in parts
    assert calls or drops_tags or content == "".join(parts)
