"""A running request's state stays in its slot, and a step carries only what has changed."""

import pickle
import pickletools
import sys
from collections import Counter

import pytest

from tests.engine.driving import answers, engine_for, random_prompt, request, submit

PLAIN_ROWS = [{}, {"repetition_penalty": 1.2, "presence_penalty": 0.5}]


def decoding(folder, batch, **extra):
    """An engine whose plain rows are all past their prompts, and far from the end of a page."""
    engine = engine_for(folder, threads=1)
    params = {"max_tokens": 99, "temperature": 0.8, "top_p": 0.95} | extra
    submit(engine, *(request(str(i), [5 + i], i, **params) for i in range(batch)))
    for _ in range(3):
        engine.step()
    return engine


def constructed_in(call):
    """How many objects of each class that has a constructor in Python are made during a call."""
    counts = Counter()

    def count(frame, event, _):
        code = frame.f_code
        if (
            event == "call"
            and code.co_name in ("__init__", "__new__", "<lambda>")
            and code.co_argcount
        ):
            first = frame.f_locals[code.co_varnames[0]]
            if code.co_name == "__init__" or isinstance(first, type):
                counts[(first if isinstance(first, type) else type(first)).__name__] += 1

    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
    return counts


def messages_of_a_step(engine):
    executor, messages = engine.executor, []
    execute, sample, collect = executor.execute, executor.sample, executor.collect
    executor.execute = lambda step: messages.append(step) or execute(step)
    executor.sample = lambda inputs: messages.append(inputs) or sample(inputs)
    executor.collect = lambda: messages.append(collect()) or messages[-1]
    engine.step()
    executor.execute, executor.sample, executor.collect = execute, sample, collect
    return messages


@pytest.mark.parametrize("extra", PLAIN_ROWS)
def test_a_plain_decode_row_costs_no_object_but_its_output(tiny_model, extra):
    decoding(tiny_model(), 12, **extra).step()  # A token's event is made once, and then shared.
    few, many = (constructed_in(decoding(tiny_model(), batch, **extra).step) for batch in (2, 12))
    assert many == few
    few, many = (constructed_in(decoding(tiny_model(), n, logprobs=0).step) for n in (2, 12))
    assert (many - few)["SamplingMetadata"] == 10


@pytest.mark.parametrize("extra", PLAIN_ROWS)
def test_the_executors_messages_hold_as_many_objects_for_any_number_of_plain_rows(
    tiny_model, extra
):
    few, many = (messages_of_a_step(decoding(tiny_model(), batch, **extra)) for batch in (2, 12))
    assert (len(few[0].slots), len(many[0].slots)) == (2, 12)
    assert len({len([*pickletools.genops(pickle.dumps(each))]) for each in (few, many)}) == 1


def test_settings_and_pages_are_sent_once(tiny_model):
    engine = engine_for(tiny_model())
    submit(engine, request("a", random_prompt(40), max_tokens=60, top_k=9))
    steps = [messages_of_a_step(engine)[0] for _ in range(60)]
    assert [len(step.new_requests) for step in steps] == [1] + [0] * 59
    indices = [index for step in steps for index in step.page_updates[2::4]]
    assert indices == list(range(engine.capacity.pages_for(99)))


def test_a_reused_slot_counts_penalties_from_nothing(tiny_model):
    asked = request("a", [5], 3, max_tokens=40, repetition_penalty=2, frequency_penalty=1)
    engine = engine_for(tiny_model(), max_batch_size=1)
    answers(engine, request("b", random_prompt(90), 9, repetition_penalty=3))
    # On the host, penalties come from a list that the sequence keeps.
    expected = answers(engine_for(tiny_model(), sampling_path="host"), asked)["a"].tokens
    assert answers(engine, asked)["a"].tokens == expected


@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.6, "min_p": 0.1}])
def test_a_reused_slot_keeps_nothing_of_its_last_request(tiny_model, params):
    engine, asked = engine_for(tiny_model(), max_batch_size=1), request("a", [5], 3, **params)
    answers(engine, request("b", random_prompt(90), 9, temperature=2, top_k=2, min_p=0.5))
    # With logprobs a row brings its own settings, and does not read those in its slot.
    described = request("a", [5], 3, logprobs=0, **params)
    expected = answers(engine_for(tiny_model()), described)["a"].tokens
    assert answers(engine, asked)["a"].tokens == expected
