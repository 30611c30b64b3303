"""A study's shortcuts give what running each arm from the start gives."""

import shutil
import statistics
from dataclasses import replace

import pytest

from dovetail_engine import LLM, SamplingParams
from dovetail_engine.protocol.params import ConfidenceStop
from dovetail_engine.study import Study
from dovetail_serve.cli.benchmarking import early_stop
from dovetail_serve.cli.benchmarking.load import BenchError
from tests import tiny


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>")
    return str(folder)


def test_forked_arms_equal_independent_runs(thinker):
    chats = [[{"role": "user", "content": text}] for text in "abcd"]
    params = SamplingParams(
        max_tokens=None, seed=3, thinking_token_budget=200, structured_outputs={"regex": "[0-9]{4}"}
    )
    study, llm = Study(thinker, chats, params, lambda tokens: None), LLM(thinker)
    for changes in (
        {"confidence_stop": ConfidenceStop(20, 0.02, 4)},
        {"thinking_token_budget": 30},
    ):
        trials = study.arm(**changes)
        alone = llm.chat(chats, [replace(params, seed=3 + i, **changes) for i in range(4)])
        assert [t[:2] for t in trials] == [
            (r.outputs[0].text, r.outputs[0].reasoning_tokens) for r in alone
        ]
        assert any(trial.stopped for trial in trials)
    assert study.budget_for(statistics.fmean(t.thinking_tokens for t in trials)) in range(24, 31)


def test_the_report_has_an_arm_for_each_stop_and_its_budget(thinker, tmp_path):
    (tmp_path / "q.jsonl").write_text('{"question": "a", "answer": "2 + 2 #### 1,004"}\n' * 3)
    questions = early_stop.read_questions(tmp_path / "q.jsonl", 2)
    assert questions == [("a", 1004)] * 2
    arms = early_stop.run(thinker, questions, [ConfidenceStop(0, 0, 1)], None, 150, 0)
    assert [arm.name.split()[0] for arm in arms] == ["no", "confidence", "budget"]
    assert arms[1].saved[0] == arms[0].tokens[0] - arms[1].tokens[0] > 0
    assert early_stop.wilson(8, 10) == pytest.approx((0.8, 0.490, 0.943), abs=1e-3)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"question": "a", "answer": 1,}', "is not JSON"),
        ('["a", 1]', "must be an object"),
        ('{"question": null, "answer": 1}', "needs a question that is text, not null"),
        ('{"question": " ", "answer": 1}', "needs a question"),
        ('{"question": "a"}', "needs an answer"),
        ('{"question": "a", "answer": "four"}', 'needs an answer .* not "four"'),
        ('{"question": "a", "answer": [1, 2]}', "needs an answer"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    file = tmp_path / "q.jsonl"
    file.write_text(f'{{"question": "a", "answer": 1e-5}}\r\n\r\n{row}\r\n', "utf-8-sig")
    assert early_stop.read_questions(file, 1) == [("a", 0.00001)]
    with pytest.raises(BenchError, match=f"Line 3 of .*q.jsonl {cause}"):
        early_stop.read_questions(file, 2)
