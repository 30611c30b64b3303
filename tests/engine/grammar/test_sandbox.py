"""No grammar can crash or hold the engine."""

import itertools
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

from dovetail_engine import LLM, RequestError, SamplingParams
from dovetail_engine.core import metadata_builder, step
from dovetail_engine.grammar.compiler import GrammarCompiler
from dovetail_engine.grammar.limits import CompileLimits
from dovetail_engine.grammar.process import SandboxProcess, busy_error
from dovetail_engine.protocol.constraints import StructuredOutput, parse_tool_use
from tests.engine.driving import answers, engine_for, request, submit
from tests.schemas import tool


def wide(count):
    return {"properties": {f"p{i}": {"type": "string"} for i in range(count)}}


def chain(length):
    links = {f"n{i}": {"items": {"$ref": f"#/$defs/n{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/n0", "$defs": links | {f"n{length}": {"type": "null"}}}


SLOW = {"anyOf": [wide(5000 - i) for i in range(5)]}


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engine_for(tiny_model())


@pytest.fixture
def compiles():
    real = SandboxProcess.compile
    with mock.patch.object(SandboxProcess, "compile", autospec=True, side_effect=real) as spy:
        yield spy


def compiler(engine, **limits):
    return GrammarCompiler(engine.vocabulary, 1, CompileLimits(**limits))


def build(grammars, **given):
    return grammars.compile(StructuredOutput.parse(given), None)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_slow_compile_is_stopped_and_remembered_and_holds_no_cached_one(engine, compiles):
    grammars = compiler(engine, cpu_seconds=1, at_once=1, queue_seconds=0)
    cached = build(grammars, regex="a")
    sandbox = psutil.Process(grammars._sandbox._process.pid)
    with ThreadPoolExecutor(3) as pool:
        slow = [pool.submit(build, grammars, json=SLOW) for _ in range(3)]
        wait_until(lambda: compiles.call_count == 2)
        assert build(grammars, regex="a") is cached
        with pytest.raises(RequestError) as busy:
            build(grammars, regex="b")
        assert busy.value.code == "grammar_busy"
        assert all("did not compile within 1 s" in str(each.exception()) for each in slow)
    wait_until(lambda: not sandbox.children(recursive=True))
    with pytest.raises(RequestError, match="did not compile"):
        build(grammars, json=SLOW)
    assert compiles.call_count == 2
    assert not build(grammars, regex="b").is_error()


def test_a_compile_that_overflows_its_stack_or_memory_is_refused(engine):
    rules = "".join(f"A{i}: A{i + 1}\n" for i in range(60_000))
    with pytest.raises(RequestError, match="nested too deeply"):
        build(compiler(engine), grammar=f'start: A0\n{rules}A60000: "a"')
    with pytest.raises(RequestError, match="needs over 32 MiB"):
        build(compiler(engine, memory_bytes=32 << 20), json={"enum": list(range(100_000))})


def test_limits_are_named_and_leave_room_for_real_requests(engine):
    grammars = compiler(engine)
    with pytest.raises(RequestError, match="limit of 512 deep"):
        build(grammars, json=chain(3000))
    with pytest.raises(RequestError, match="limit of 5,000"):
        build(grammars, json=wide(5001))
    with pytest.raises(RequestError, match="limit of 1,024"):
        parse_tool_use("hermes", [tool(f"f{i}", {}) for i in range(1025)], "auto", True)
    with pytest.raises(RequestError, match="surrogate"):
        build(grammars, regex="\ud800")
    assert not build(grammars, json=chain(250)).is_error()
    assert not build(grammars, choice=["", *map(str, range(10_000))]).is_error()
    tools = [tool(f"f{i}", wide(50 + i % 3), strict=True) for i in range(100)]
    assert not grammars.compile(None, parse_tool_use("hermes", tools, "required", True)).is_error()


def test_the_cache_is_bounded_and_a_dead_sandbox_is_replaced(engine, compiles):
    grammars = compiler(engine, cache_bytes=1)
    build(grammars, regex="a")
    grammars._sandbox._process.kill()
    grammars._sandbox._process.wait()
    for regex in "bba":
        build(grammars, regex=regex)
    assert compiles.call_count == 3


def test_the_sandbox_is_light_and_dies_with_a_killed_engine(tiny_model):
    script = """
import sys
from dovetail_engine.grammar.compiler import *
source = open(sys.argv[1]).read()
grammars = GrammarCompiler(Vocabulary(300, frozenset([0]), lambda _: b"", False, lambda: source), 1)
grammars.warm_up()
print(flush=True)
grammars.compile(StructuredOutput.parse(dict(json=sys.stdin.read())), None)
"""
    command = [sys.executable, "-c", script, tiny_model() / "tokenizer.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (sandbox,) = psutil.Process(owner.pid).children()
        wait_until(lambda: not sandbox.children())
        owner.stdin.write(StructuredOutput.of_schema(SLOW, "").source.encode())
        owner.stdin.close()
        wait_until(lambda: len(sandbox.children(recursive=True)) == 2)
        family = [sandbox, *sandbox.children(recursive=True)]
        assert all(member.nice() >= 10 for member in family)
        assert not any("torch" in each.path for each in sandbox.memory_maps())
        owner.kill()

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, family)))


def test_llm_starts_no_process_until_it_must_and_waits_when_busy(tiny_model):
    llm = LLM(tiny_model(), device="cpu")
    grammars = llm._frontend.engine.intake.rules.grammars
    assert grammars._sandbox._process is None
    grammars.limits, grammars._turns = CompileLimits(queue_seconds=0.01), threading.Semaphore(0)

    def busy_once():
        grammars._turns.release()
        return busy_error()

    with mock.patch("dovetail_engine.grammar.compiler.busy_error", side_effect=busy_once) as busy:
        (result,) = llm.generate("a", SamplingParams(structured_outputs={"regex": "b{3}"}))
    assert (result.outputs[0].text, busy.call_count) == ("bbb", 1)


def test_an_engine_warms_up_without_llguidance(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    engine = engine_for(tiny_model())
    engine.warm_up()
    assert len(answers(engine, request("r", [5], max_tokens=2))["r"].tokens) == 2


def test_an_explosive_grammar_fails_alone_and_at_the_same_token(engine):
    def ambiguous(name):
        grammar = {"grammar": 'start: s "!"\ns: s s s | s s | "a"'}
        bias = {t: -100 for t in range(300) if engine.vocabulary.bytes_of(t) == b"!"}
        return request(name, [5], max_tokens=100, structured_outputs=grammar, logit_bias=bias)

    plain = request("plain", [7], max_tokens=60)
    results = answers(engine, ambiguous("a"), ambiguous("b"), plain)
    assert "too many readings" in results["a"].outputs[-1].stop_reason
    assert results["a"].tokens == results["b"].tokens
    assert results["plain"].tokens == answers(engine, plain)["plain"].tokens


@pytest.mark.parametrize(
    "given",
    [
        {"grammar": "start: L{300}\nL: /a{300}/"},
        {"regex": "(a{300}){300}"},
        {"json": {"type": "array", "minItems": 300, "items": {"const": "a" * 300}}},
    ],
)
def test_a_long_forced_text_is_not_worked_out_at_once(engine, given):
    grammars = compiler(engine)
    assert build(grammars, **given).compute_ff_tokens() == []
    assert build(grammars, regex="a{30}").compute_ff_tokens() != []


def test_masks_past_a_steps_time_are_put_off_fairly_and_change_no_token(engine, monkeypatch):
    def ask(name, index):
        structure = {"regex": "[a-z]{6}"}
        return request(name, [5, 6], seed=index, index=index, structured_outputs=structure)

    def by_sequence(outputs):
        ordered = sorted(outputs, key=lambda output: (output.request_id, output.sequence))
        return "".join(output.text for output in ordered)

    requests = [*(ask("many", index) for index in range(4)), ask("one", 0)]
    expected = by_sequence(o for each in answers(engine, *requests).values() for o in each.outputs)
    clock = mock.Mock(monotonic=itertools.count().__next__)  # Each mask takes a second.
    monkeypatch.setattr(metadata_builder, "time", clock)
    monkeypatch.setattr(step, "time", clock)
    monkeypatch.setattr(step, "MASK_SECONDS", 2.5)
    monkeypatch.setattr(engine.intake.rules.grammars, "threads", 1)
    submit(engine, *requests)
    steps = []
    while engine.load:
        steps.append(engine.step())
    assert [sorted(o.request_id for o in each) for each in steps[:3]] == [["many", "one"]] * 3
    assert by_sequence(itertools.chain(*steps)) == expected
    assert re.fullmatch("[a-z]{30}", expected)
