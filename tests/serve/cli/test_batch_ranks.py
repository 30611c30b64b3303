"""A batch job does not depend on the number of ranks that made it."""

import pytest

from tests.serve.cli.jobs import COMPLETIONS, Local, answers, line, write


@pytest.fixture
def engines(tiny_model):
    settings = {"model": str(tiny_model()), "device": "cpu", "max_model_len": 256}
    engines = [Local(tensor_parallel_size=size, **settings) for size in (1, 2)]
    yield engines
    for engine in engines:
        engine.close()


def test_a_job_made_at_one_degree_verifies_at_another(engines, tmp_path):
    rows = [line("chat", logprobs=True), line("text", COMPLETIONS, prompt="Once", logprobs=2, n=2)]
    source = write(tmp_path / "input.jsonl", rows)
    whole, split = engines
    by_one, by_two = tmp_path / "one.jsonl", tmp_path / "two.jsonl"
    assert whole.succeeds(source, by_one) and split.succeeds(source, by_two)
    assert answers(by_one) == answers(by_two)
    assert split.verify(source, by_one) and whole.verify(source, by_two)
