"""Anthropic's protocol, through its official client."""

import anthropic
import pytest
import transformers

from tests.schemas import WEATHER, Closed, Colour
from tests.serve.protocols import (
    FAIL_IN_MID_STREAM,
    anthropic_client,
    call,
    described,
    same_prompt,
    script,
)

PATH = "/v1/messages"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "smol", "messages": QUESTION, "max_tokens": 100}
TOOLS = [{"name": "weather", "description": "Today's", "input_schema": WEATHER}]
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def messages(server):
    return anthropic_client(server).messages


def both_ways(messages, **options):
    """The whole message, which the client's fold of the stream must equal."""
    whole = messages.create(**ASK | options)
    with messages.stream(**ASK | options) as stream:
        folded = stream.get_final_message()
    one, other = (
        [block.model_dump(include={"type", "text", "name", "input"}) for block in message.content]
        for message in (whole, folded)
    )
    assert one == other
    assert (whole.stop_reason, whole.stop_sequence) == (folded.stop_reason, folded.stop_sequence)
    assert whole.usage.output_tokens == folded.usage.output_tokens
    return whole


def test_a_message_is_answered(messages):
    message = both_ways(messages, extra_body=GREEDY)
    assert "Paris" in message.content[0].text
    assert (message.model, message.stop_reason) == ("smol", "end_turn")


def test_events_are_named_and_come_in_order(server):
    events = described(server, PATH, **ASK | GREEDY | {"max_tokens": 2, "stream": True})
    assert [event["type"] for event in events] == [
        "message_start",
        *("content_block_start", *["content_block_delta"] * 2, "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_a_stop_sequence_is_cut_out_and_named(messages):
    message = both_ways(messages, stop_sequences=["al of Fr"], extra_body=GREEDY)
    assert message.content[0].text == "The capit"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "al of Fr")


def test_the_seed_header_gives_the_answer_again(server):
    body = ASK | {"temperature": 2, "min_p": 0.01, "max_tokens": 12, "ignore_eos": True}
    first = server.post(PATH, **body)
    seed = int(first.headers["x-seed"])
    assert server.post(PATH, seed=seed, **body).json()["content"] == first.json()["content"]
    assert server.post(PATH, seed=seed + 1, **body).json()["content"] != first.json()["content"]


def test_tokens_are_counted_as_transformers_does_even_past_the_window(messages, smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    long = [{"role": "user", "content": " a" * 3000}]
    chat = [{"role": "system", "content": "Be brief."}, *long]
    count = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    options = {"model": "smol", "messages": long, "system": "Be brief."}
    assert messages.count_tokens(**options).input_tokens == count
    words = f"prompt is too long: {count} tokens > 2048 maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        messages.create(max_tokens=5, stream=True, **options)


def test_usage_adds_up_to_the_count_and_a_billing_line_does_not_spoil_the_cache(messages):
    def ask(number):
        texts = [f"x-anthropic-billing-header: cch={number};", "Answer in one word. " * 12]
        system = [{"type": "text", "text": text} for text in texts]
        return {"model": "smol", "messages": QUESTION, "system": system, "tools": TOOLS}

    usage = [messages.create(max_tokens=1, **ask(number)).usage for number in (1, 2)][1]
    count = messages.count_tokens(**ask(3)).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert usage.cache_read_input_tokens > count / 2


def test_parse_returns_the_pydantic_model(messages):
    class Flag(Closed):
        colour: Colour
        striped: bool

    assert isinstance(messages.parse(output_format=Flag, **ASK).parsed_output, Flag)


@pytest.mark.parametrize(
    "choice",
    [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}],
    ids=str,
)
def test_a_forced_tool_is_called_once_within_its_schema(messages, choice):
    message = both_ways(messages, tools=TOOLS, tool_choice=choice, extra_body={"seed": 1})
    (block,) = message.content
    assert (message.stop_reason, block.name) == ("tool_use", "weather")
    assert isinstance(block.input["city"], str)


def test_text_and_calls_are_blocks_in_the_order_written(server, messages):
    calls = call("weather", '{"city": "Tromsø"}') + call("weather", "{}")
    fields = script(server, f"Let me see.\n{calls} Done.")
    before, first, second, after = both_ways(messages, tools=TOOLS, extra_body=fields).content
    assert (before.text, after.text) == ("Let me see.", " Done.")
    assert (first.input, second.input) == ({"city": "Tromsø"}, {})
    assert first.id != second.id
    assert described(server, PATH, tools=TOOLS, stream=True, **ASK | fields)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("{city: Oslo}", {"city": "Oslo"}),
        ('{"n": NaN}', {"n": "NaN"}),
        ('{"n": 1e999}', {"INVALID_JSON": '{"n": 1e999}'}),
    ],
)
def test_input_is_mended_or_else_kept_as_text(server, messages, arguments, expected):
    message = both_ways(messages, tools=TOOLS, extra_body=script(server, call("f", arguments)))
    assert message.content[0].input == expected


def test_a_call_cut_off_keeps_its_finished_fields(server, messages):
    fields = script(server, '<tool_call>{"name": "f", "arguments": {"a": 1, "b": "x', end=False)
    limit = len(fields["logits_processor_args"]["spell"])
    message = both_ways(messages, tools=TOOLS, max_tokens=limit, extra_body=fields)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"a": 1})


def test_an_agents_history_is_the_chat_that_it_stands_for(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
    thoughts = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Snow"}]},
        {"type": "tool_result", "tool_use_id": "2", "content": "Busy", "is_error": True, **cached},
        {"type": "text", "text": "Go on.", "citations": None},
    ]
    body = {
        "system": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief.", **cached}],
        "messages": [
            {"role": "user", "content": "Hello."},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": [*thoughts, use | {"id": "1"}, use | {"id": "2"}]},
            {"role": "user", "content": results},
            {"role": "system", "content": "Hurry."},
        ],
        "tools": [TOOLS[0] | cached],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "me"},
    }
    calls = [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}] * 2
    chat = [
        {"role": "system", "content": "Be\nbrief."},
        {"role": "user", "content": "Hello.\nWeather?"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "Snow"},
        {"role": "tool", "content": "The call failed.\nBusy"},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Hurry."},
    ]
    function = {"name": "weather", "description": "Today's", "parameters": WEATHER}
    tools = [{"type": "function", "function": function}]
    assert same_prompt(server, PATH, body, messages=chat, tools=tools)


def said(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (said(IMAGE), "messages[0].content[0] is an image. This model reads only text"),
        (said({"type": "document"}), "messages[0].content[0]: The type 'document' is not supp"),
        (said({"type": "text"}), "messages[0].content[0].text: Field required"),
        (said({"type": "tool_use", "id": "1", "name": "f"}), "user cannot hold tool_use"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0]: The type 'web_search_20250305'"),
        ({"tools": [{"name": "a b"}]}, "tools[0].name must"),
        (
            {"tools": [{"name": "f", "strict": True, "input_schema": {"$ref": "#/no"}}]},
            "tools[0].input_schema cannot be compiled",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers is not supported"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences can hold"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"n": 2}, "n is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_in_anthropics_shape_that_names_the_cause(server, fields, words):
    error = described(server, PATH, 400, stream=True, **ASK | fields)["error"]
    assert error["type"] == "invalid_request_error"
    assert words in error["message"]


def test_a_failure_in_mid_stream_is_an_error_event(server, messages):
    *_, before, last = described(server, PATH, stream=True, **ASK | FAIL_IN_MID_STREAM)
    assert (before["type"], last["error"]["type"]) == ("content_block_delta", "api_error")
    with pytest.raises(anthropic.APIStatusError, match="on purpose"):
        list(messages.create(stream=True, extra_body=FAIL_IN_MID_STREAM, **ASK))
    with pytest.raises(anthropic.InternalServerError, match="on purpose"):
        messages.create(extra_body=FAIL_IN_MID_STREAM, **ASK)
