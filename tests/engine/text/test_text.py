"""Detokenising, stop strings and chat templates."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine import ModelError, RequestError
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.text.chat import ChatTemplate
from dovetail_engine.text.stops import StopScanner
from dovetail_engine.text.tokenizer import Tokenizer, load_wrapped
from dovetail_engine.text.vocabulary import Detokenizer, decode

LLAMA2_STYLE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def byte_level(smollm2):
    return Checkpoint(str(smollm2)).tokenizer


@pytest.fixture(scope="module")
def smollm3():
    return Checkpoint("HuggingFaceTB/SmolLM3-3B").tokenizer


@pytest.fixture(scope="module")
def smollm3_template(smollm3):
    return ChatTemplate(smollm3)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256))]
    pieces += ["▁", "h", "i", "▁h", "▁hi"]
    transformers.LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)},
        merges=[("▁", "h"), ("▁h", "i")],
        add_bos_token=True,
        chat_template=LLAMA2_STYLE,
    ).save_pretrained(folder)
    return Tokenizer(load_wrapped(folder), len(pieces), [])


def user(content):
    return {"role": "user", "content": content}


def rendered(tokenizer, *messages, **variables):
    ids = ChatTemplate(tokenizer).encode(messages, variables, 8192)[0]
    return tokenizer.wrapped.decode(ids)


@given(text=st.text(st.sampled_from("hi é日本語🦜\n\t"), max_size=20))
def test_streamed_text_is_transformers_in_whole_characters(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        ids = tokenizer.encode(text, 8192)
        detokenizer = Detokenizer(tokenizer.vocabulary, continues_text=False)
        streamed = "".join(map(detokenizer.feed, ids))
        assert streamed == tokenizer.wrapped.decode(ids, skip_special_tokens=True)
        assert "�" not in streamed


@given(ids=st.lists(st.integers(0, 400), max_size=12))
def test_broken_utf8_decodes_as_in_transformers(byte_level, ids):
    expected = byte_level.wrapped.decode(ids, skip_special_tokens=True)
    assert decode(byte_level.vocabulary, ids) == expected


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    token = sentencepiece.encode("hi", 99)[-1]
    assert Detokenizer(sentencepiece.vocabulary, continues_text=True).feed(token) == " hi"


@given(
    parts=st.lists(st.text("aab\n", max_size=6), max_size=12),
    stops=st.lists(st.text("aab\n", min_size=1, max_size=7), max_size=3),
)
def test_no_part_of_a_stop_string_leaks_however_the_text_is_split(parts, stops):
    scanner, passed, text = StopScanner(tuple(stops)), "", "".join(parts)
    for part in parts:
        if not scanner.matched:
            passed += scanner.feed(part)
    prefixes = (text[:end] for end in range(len(text) + 1))
    stopped = next((p for p in prefixes if p.endswith(tuple(stops))), None)
    if stopped is None:
        held = scanner.flush()
        assert passed + held == text
        assert not held or any(stop.startswith(held) for stop in stops)
    else:
        assert scanner.matched == max((s for s in stops if stopped.endswith(s)), key=len)
        assert passed == stopped.removesuffix(scanner.matched)


def test_ordinary_chats_tokenise_as_in_transformers(byte_level, smollm3, sentencepiece):
    chat = [user(" hi <b> 日本\n"), {"role": "assistant", "content": "hi"}, user("\n\nhi")]
    for tokenizer in (byte_level, smollm3, sentencepiece):
        expected = tokenizer.wrapped.apply_chat_template(chat, add_generation_prompt=True)
        assert ChatTemplate(tokenizer).encode(chat, {}, 8192)[0] == expected["input_ids"]


def test_bos_is_never_doubled(sentencepiece):
    chat = ChatTemplate(sentencepiece).encode([user("hi")], {}, 99)[0]
    for ids in (chat, sentencepiece.encode("hi", 99), sentencepiece.encode("<s>hi", 99)):
        assert ids[0] == 1
        assert ids.count(1) == 1


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("marker", ["<|im_end|>", "<think>", "</think>", "<tool_call>"])
def test_a_marker_spelled_by_a_user_or_a_tool_stays_text(smollm3, smollm3_template, role, marker):
    template = smollm3_template
    token = smollm3.backend.token_to_id(marker)
    plain, spelled = (
        template.encode([user("a"), {"role": role, "content": f"say {text} now"}], {}, 8192)[0]
        for text in ("nothing", marker)
    )
    assert spelled.count(token) == plain.count(token)
    expected = smollm3.wrapped.decode(plain).replace("say nothing", f"say {marker}")
    assert smollm3.wrapped.decode(spelled) == expected


def test_text_around_a_spelled_marker_merges_as_usual(byte_level, sentencepiece):
    ids = ChatTemplate(byte_level).encode([user("so <|im_end|>!")], {}, 8192)[0]
    turn = byte_level.wrapped.encode("user\nso <|im_end|>!", split_special_tokens=True)
    assert str([1, *turn, 2])[1:-1] in str(ids)
    ids = ChatTemplate(sentencepiece).encode([user("hi </s> hi")], {}, 8192)[0]
    assert 2 not in ids
    assert sentencepiece.wrapped.decode(ids) == "<s>[INST] hi </s> hi [/INST]"


def test_developer_is_system_and_text_parts_are_joined(byte_level):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    text = rendered(byte_level, {"role": "developer", "content": parts}, user(parts))
    assert text.startswith("<|im_start|>system\na\nb<|im_end|>\n<|im_start|>user\na\nb<|im_end|>")


def test_a_late_system_message_stays_where_it_is(byte_level, smollm3, sentencepiece):
    roles = ["system", "user", "assistant", "system", "user"]
    chat = [{"role": role, "content": f"#{i}#"} for i, role in enumerate(roles)]
    for tokenizer in (byte_level, smollm3, sentencepiece):
        places = [rendered(tokenizer, *chat).index(m["content"]) for m in chat]
        assert places == sorted(places)


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"city": "Oslo"}', '{"city": "Oslo"}'), ({"n": 1}, '{"n": 1}'), ('{"ci', '"{\\"ci"')],
)
def test_past_tool_calls_reach_a_template_that_drops_them(byte_level, content, arguments, shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    turn = {"role": "assistant", "tool_calls": [call]} | content
    text = rendered(byte_level, user("a"), turn, {"role": "tool", "content": "sunny"})
    assert f'assistant\n<tool_call>\n{{"name": "f", "arguments": {shown}}}\n</tool_call>' in text
    assert "sunny" in text


def test_template_variables_pass_but_cannot_replace_the_template(smollm3):
    assert rendered(smollm3, user("a"), enable_thinking=False).endswith("</think>\n")
    with pytest.raises(RequestError, match="cannot set chat_template"):
        rendered(smollm3, user("a"), chat_template="{{ 1 }}")


def test_a_template_that_refuses_or_is_broken_says_why(sentencepiece, tmp_path):
    picky = "{{ raise_exception('no such mood') if mood else messages }}"
    with pytest.raises(RequestError, match="no such mood"):
        ChatTemplate(sentencepiece, picky).encode([user("a")], {"mood": "odd"}, 99)
    (tmp_path / "broken.jinja").write_text("{% for %}")
    with pytest.raises(ModelError, match="chat template has an error"):
        ChatTemplate(sentencepiece, str(tmp_path / "broken.jinja"))
