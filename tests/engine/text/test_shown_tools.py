"""A template that shows tools in a notation of its own loses none of their parameters."""

import enum
import json
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.text.chat import Chat, ChatTemplate
from dovetail_engine.text.formats.registry import TOOL_FORMATS
from dovetail_engine.text.tokenizer import Tokenizer, load_wrapped
from tests import tiny
from tests.chat_models import HARMONY
from tests.engine.text.parsing.reading import read, turn_of

ASK = [{"role": "user", "content": "a"}]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
# As gpt-oss's, it shortens lists of objects, and can print only text as the default of a choice.
TYPED = """\
{%- macro kind(s) %}
{%- if s.type == 'array' %}{{ 'any' if s['items'].properties else kind(s['items']) }}[]
{%- elif s.oneOf %}{% for each in s.oneOf %}|{{ kind(each) }}{% endfor %}
{%- elif s.type == 'string' and s.enum %}{{ s.enum | join('/') }}
{%- elif s.type == 'object' %}({% for n, p in (s.properties or {}).items() %}{{ n }}={{ kind(p) }} {% endfor %})
{%- elif s.type is string %}{{ s.type }}
{%- elif s.type %}{{ s.type | join(' | ') }}
{%- else %}any{% endif %}{% endmacro %}
{%- for t in tools or [] %}tool {{ t.function.name }} {{ t.function.description + '\\n' }}
{%- for n, p in (t.function.parameters.properties or {}).items() %}{{ n }}: {{ kind(p) }}
{%- if p.default is defined and (p.enum or p.oneOf) %}{{ ' = ' + p.default }}{% endif %}
{{- ' # ' + p.description if p.description }};
{% endfor %}{% endfor %}"""  # noqa: E501
# As Gemma 4's first, it knows no union, and skips a parameter that is named as a keyword is.
DECLARED = """\
{%- macro fields(s) %}{% for n, p in (s.properties or {}).items() if n != 'description' -%}
{{ n }}:{{ p.type | upper }}{{ p.enum if p.type == 'string' }}{{ p.description }}
({{ fields(p) }}{{ fields(p['items'] or {}) }}){% endfor %}{% endmacro %}
{%- for t in tools or [] %}tool {{ t.function.name }} {{ t.function.description }}
{{ fields(t.function.parameters) }}{% endfor %}"""
SOURCES = {"typed": TYPED + TURNS, "declared": DECLARED + TURNS}


class Scale(enum.StrEnum):
    COLD = "kelvin"
    WARM = "rankine"


class Floor(enum.IntEnum):
    LOW = 4141
    HIGH = 5252


class Place(pydantic.BaseModel):
    street: str = pydantic.Field(description="Without its number")


class Stop(pydantic.BaseModel):
    platform: int


class Branch(pydantic.BaseModel):
    twigs: list["Branch"]


class Bus(pydantic.BaseModel):
    kind: Literal["omnibus"]


class Ferry(pydantic.BaseModel):
    kind: Literal["steamer"]
    berth: int


class Fare(pydantic.BaseModel):
    pence: int


class Trip(pydantic.BaseModel):
    start: Place
    stops: list[Stop] | None = None
    scale: Scale | None = None
    floor: Floor = Floor.LOW
    seats: int | None = None
    gate: int | str = 7
    route: Branch
    vehicle: Bus | Ferry = pydantic.Field(discriminator="kind")
    fares: dict[str, Fare]
    description: str = pydantic.Field(description="Why it is made")


def tool(schema):
    return {
        "type": "function",
        "function": {"name": "plan", "description": "", "parameters": schema},
    }


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.save_tokenizer(folder)
    return Tokenizer(load_wrapped(folder), 300, [])


@pytest.fixture(scope="module")
def shown(tokenizer):
    templates = {name: ChatTemplate(tokenizer, source) for name, source in SOURCES.items()}

    def show(name, schema):
        ids, _ = templates[name].prompt(Chat(ASK, {}, [tool(schema)]), SamplingParams(), 10**7)
        text = tokenizer.backend.decode(ids)
        assert text.startswith("tool plan"), "The template's own notation was given up."
        return text

    return show


@pytest.mark.parametrize("name", SOURCES)
def test_every_name_choice_and_description_of_a_pydantic_model_is_shown(shown, name):
    schema = Trip.model_json_schema()
    text = shown(name, schema)
    words = ["street", "Without its number", "platform", "kelvin", "rankine", "4141", "5252"]
    words += ["twigs", "omnibus", "steamer", "berth", "pence", "Why it is made", *Trip.model_fields]
    assert [word for word in words if word not in text] == []
    assert schema == Trip.model_json_schema()


def test_references_and_unions_are_shown_in_the_templates_own_notation(shown):
    lines = shown("typed", Trip.model_json_schema()).splitlines()
    assert "scale: kelvin/rankine = null;" in lines
    assert "seats: number | null;" in lines
    assert "gate: |integer|string = 7;" in lines
    assert "vehicle: |(kind=omnibus )|(kind=steamer berth=integer );" in lines


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/a~1b", "definitions": {"a/b": Fare.model_json_schema()}},
        {"allOf": [Fare.model_json_schema(), Stop.model_json_schema()]},
        {"anyOf": [Fare.model_json_schema(), Stop.model_json_schema()]},
    ],
)
def test_parameters_behind_the_root_are_shown(shown, schema):
    assert "pence: integer;" in shown("typed", schema).splitlines()


@pytest.mark.parametrize("source", [*SOURCES.values(), "{{ tools | tojson }}" + TURNS])
def test_what_a_template_can_show_is_rendered_as_transformers_renders_it(tokenizer, source):
    words = {"type": "array", "items": {"type": "string"}, "description": "Some"}
    plain = {"type": "object", "properties": {"a": words, "b": {"type": "string", "enum": ["x"]}}}
    tools = [tool(plain if source in SOURCES.values() else Trip.model_json_schema())]
    expected = tokenizer.wrapped.apply_chat_template(
        ASK, tools=tools, chat_template=source, tokenize=False
    )
    ids, _ = ChatTemplate(tokenizer, source).encode(ASK, {}, 10**6, tools)
    assert tokenizer.backend.decode(ids) == expected


def test_references_that_double_at_each_level_are_written_out_only_so_far(shown):
    def level(n):
        return {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "ab"}}

    definitions = {str(n): level(n) for n in range(40)} | {"40": Fare.model_json_schema()}
    schema = level(-1) | {"$defs": definitions}
    text = shown("typed", schema)
    assert "pence" in text
    assert len(text) < 30 * len(json.dumps(schema))


KEYWORDS = ["type", "properties", "items", "anyOf", "oneOf", "allOf", "enum", "const", "default"]
KEYWORDS += ["$ref", "$defs", "a"]
ANY_SCHEMA = st.recursive(
    st.sampled_from([None, True, 1, "a", "object", "array", "null", "#", "#/$defs/a", "#/oneOf/0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=12,
)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(KEYWORDS), ANY_SCHEMA), ANY_SCHEMA)
def test_no_schema_is_too_odd_to_be_offered(tokenizer, typed_template, root, parameter):
    for schema in (root, root | {"properties": {"a": parameter}}):
        ids, _ = typed_template.encode(ASK, {}, 10**6, [tool(schema)])
        assert "plan" in tokenizer.backend.decode(ids)


@pytest.fixture(scope="module")
def typed_template(tokenizer):
    return ChatTemplate(tokenizer, SOURCES["typed"])


SIGNS = {
    "harmony": "<|start|><|channel|><|message|>",
    "gemma4": '<|tool_call><|"|>',
    "phi4": "<|tool|><|/tool|>",
    "xml": "<tool_call><function=<parameter=",
    "hermes": "",
    "granite": "<|tool_call|><|start_of_role|>",
    "mistral_args": "[TOOL_CALLS][ARGS]",
    "mistral": "[TOOL_CALLS]",
    "llama3": "ipython",
}


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_a_template_that_drops_tools_shows_calls_in_the_format_that_is_read(tokenizer, form):
    template = ChatTemplate(tokenizer, "{# " + SIGNS[form] + " #}" + TURNS)
    arguments = {"title": 'a "b"', "tags": [1, {"c": None}]}
    call = {"id": "1", "function": {"name": "write", "arguments": arguments}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}]
    ids, turn = template.prompt(Chat(messages, {}, [tool({})]), SamplingParams(), 9999)
    instructions, _, written = tokenizer.backend.decode(ids).partition("\nassistant: ")

    assert turn.tool_use.format == form
    assert read(turn_of(form), [written]).parsed_calls == [("write", arguments)]
    assert (TOOL_FORMATS[form].call_sign or '"parameters": <') in instructions
    assert ("<tool_call>" in instructions) == (form in ("hermes", "xml"))


def test_harmony_is_shown_both_the_thought_and_the_text_before_a_call(tokenizer):
    call = {"id": "1", "function": {"name": "plan", "arguments": {}}}
    past = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    ids, _ = ChatTemplate(tokenizer, HARMONY).encode([*ASK, past], {}, 9999, [tool({})])
    assert (
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant to=functions.plan<|channel|>"
    ) in tokenizer.backend.decode(ids, skip_special_tokens=False)
