"""`LLM` and `AsyncLLM` beyond one blocking call: streams, early errors, prefill and closing."""

import asyncio
import io
import threading
import weakref

import pytest

from dovetail_engine import LLM, AsyncLLM, RequestError, SamplingParams
from tests import chat_models
from tests.engine.driving import metric

PROMPTS = ["the fox", [5, 6, 7], {"messages": [{"role": "user", "content": "a dog"}]}]
PARAMS = [
    SamplingParams(seed=n, max_tokens=n, ignore_eos=True, n=2, logprobs=1) for n in (30, 4, 17)
]
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model(), replay_cache_mb=0, speculation="off")


def test_results_come_as_they_finish_even_if_the_caller_makes_other_calls(llm):
    expected, got = llm.generate(PROMPTS, PARAMS), []
    for result in llm.as_completed(PROMPTS, PARAMS):
        got.append(result)
        assert llm.generate(PROMPTS[1], PARAMS[1]) == expected[1:2]
    assert [result.index for result in got] == [1, 2, 0]
    assert got == [expected[result.index] for result in got]


def test_deltas_join_to_the_results(llm):
    deltas = list(llm.stream(PROMPTS, PARAMS))
    for result in llm.generate(PROMPTS, PARAMS):
        for choice in result.outputs:
            own = [d for d in deltas if (d.index, d.choice) == (result.index, choice.index)]
            assert "".join(delta.text for delta in own) == choice.text
            assert [(d.token_id, d.logprobs) for d in own] == [
                *zip(choice.token_ids, choice.logprobs, strict=True)
            ]
            assert [delta.finish_reason for delta in own][-2:] == [None, "length"]


def test_a_stream_that_is_dropped_is_aborted(llm):
    stream = llm.stream("a", ENDLESS)
    next(stream)
    assert llm._frontend.engine.load == 1
    del stream
    assert llm._frontend.engine.load == 0


@pytest.mark.parametrize(
    "bad",
    ["", "a " * 600, [999], [1.5], None, "\ud800", {"messages": []}, {"messages": [], "tool": 1}],
    ids=lambda bad: f"{bad!r:.20}",
)
def test_a_bad_prompt_is_named_before_any_work_starts(llm, bad):
    before = metric(llm._frontend.engine, "forward_seconds_count")
    for call in (llm.generate, llm.as_completed, llm.stream):
        with pytest.raises(RequestError, match=r"^Prompt 2: ") as caught:
            call(["a", "b", bad, "c"])
        assert caught.value.index == 2
    assert metric(llm._frontend.engine, "forward_seconds_count") == before
    assert llm._frontend.engine.load == 0


@pytest.mark.parametrize(("terminal", "asked"), [(True, True), (True, False), (False, True)])
def test_a_terminal_gets_a_progress_bar(llm, monkeypatch, terminal, asked):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr("sys.stderr", screen := Screen())
    llm.generate(PROMPTS, PARAMS, use_tqdm=asked)
    assert ("3/3" in screen.getvalue()) == (terminal and asked)


def test_threads_share_one_model(llm):
    expected, got = llm.generate(PROMPTS, PARAMS), []
    work = lambda: got.append(llm.generate(PROMPTS, PARAMS))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(4)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert got == [expected] * 4


def test_closing_frees_the_model_and_later_calls_say_so(tiny_model):
    with LLM(tiny_model()) as llm:
        llm.generate("a", SamplingParams(structured_outputs={"regex": "b+"}))
        worker = weakref.ref(llm._frontend.engine.executor.worker)
        next(stream := llm.stream("a", ENDLESS))
    assert worker() is None
    for call in (lambda: llm.generate("a"), lambda: list(stream)):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    llm.close()


def test_async_calls_share_a_batch_and_can_be_cancelled(llm, tiny_model):
    async def scenario():
        async with AsyncLLM(tiny_model(), replay_cache_mb=0, speculation="off") as model:
            engine = model._frontend.engine
            endless = model.stream("a", ENDLESS)
            await anext(endless)
            calls = [*map(model.generate, PROMPTS[:2], PARAMS)]
            calls.append(model.chat(PROMPTS[2]["messages"], PARAMS[2]))
            assert [r for (r,) in await asyncio.gather(*calls)] == llm.generate(PROMPTS, PARAMS)
            await endless.aclose()
            assert [r.index async for r in model.as_completed(PROMPTS, PARAMS)] == [1, 2, 0]
            call = asyncio.create_task(model.generate(["a"] * 999, ENDLESS))
            while not engine.load:
                await asyncio.sleep(0.01)
            call.cancel()
            assert len([delta async for delta in model.stream("a", PARAMS[1])]) == 8
            assert engine.load == 0
            with pytest.raises(RequestError, match="Prompt 1"):
                await model.generate(["a", ""])
            call = asyncio.create_task(model.generate(["a"] * 999, ENDLESS))
            while not engine.load:
                await asyncio.sleep(0.01)
        with pytest.raises(RuntimeError, match="closed"):
            await call

    asyncio.run(asyncio.wait_for(scenario(), 120))


def prefilled(llm, text, **params):
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": text}]
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=6, **params)
    return chat, llm.chat(chat, params, continue_final_message=True)[0]


def test_a_prefill_is_rendered_as_transformers_renders_it_and_is_continued(smollm2):
    llm = LLM(smollm2)
    chat, result = prefilled(llm, "One, two, three,")
    wrapped = llm._frontend.processor.tokenizer.wrapped
    expected = wrapped.apply_chat_template(chat, continue_final_message=True, return_dict=False)
    assert result.prompt_token_ids == expected
    assert result.outputs[0].text.startswith(" four, five")
    assert prefilled(llm, "")[1].prompt_token_ids == llm.chat(chat[:1])[0].prompt_token_ids
    with pytest.raises(RequestError, match="must end with the assistant's text"):
        llm.chat(chat[:1], continue_final_message=True)
    with pytest.raises(RequestError, match="if a format or a tool call is required"):
        prefilled(llm, "[", structured_outputs={"json": {"type": "array"}})


@pytest.mark.parametrize(
    ("model", "text", "thinks"),
    [
        ("qwen3_5", "<think>So", True),
        ("qwen3_5", "<think>So.</think>It is", False),
        ("qwen3_5", "It is", False),
        ("harmony", "It is", False),
        ("gemma4", "It is", False),
    ],
)
def test_a_prefill_goes_on_inside_its_thought_or_its_answer(tmp_path, model, text, thinks):
    llm = LLM(chat_models.save_chat_model(tmp_path, model))
    _, result = prefilled(llm, text, allowed_token_ids=[64])
    assert llm._frontend.processor.tokenizer.wrapped.decode(result.prompt_token_ids).endswith(text)
    choice = result.outputs[0]
    assert (choice.reasoning, choice.text) == (("a" * 6, "") if thinks else ("", "a" * 6))


def test_a_pooling_call_refuses_the_keywords_of_the_other(llm):
    with pytest.raises(TypeError, match=r"embed\(\) got an unexpected .* 'instruction'"):
        llm.embed("a", instruction="b")
    with pytest.raises(TypeError, match=r"score\(\) got an unexpected .* 'dimensions'"):
        llm.score("a", "b", dimensions=2)
