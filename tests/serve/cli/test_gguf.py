"""`dovetail serve` on a GGUF file."""

import pytest

from dovetail_engine import LLM, SamplingParams
from tests.gguf_files import WIDE, convert, save_twin
from tests.serve.cli.test_starting import failure
from tests.serve.running import dovetail_serve


@pytest.fixture
def file(tmp_path):
    return convert(save_twin(tmp_path / "twin", "llama", **WIDE), tmp_path / "model", "Q4_K")


@pytest.mark.slow
def test_a_quantised_file_is_served_as_the_library_runs_it(file, tmp_path):
    chat = [{"role": "user", "content": "the quick brown fox"}]
    (expected,) = LLM(file).chat(chat, SamplingParams(max_tokens=20, seed=3))
    with dovetail_serve(tmp_path, file) as server:
        answer = server.client.chat.completions.create(
            model=str(file), messages=chat, max_tokens=20, seed=3
        )
    assert answer.choices[0].message.content == expected.outputs[0].text != ""


def test_a_file_that_is_cut_short_is_one_line_before_anything_starts(file):
    file.write_bytes(file.read_bytes()[:-1])
    assert "is cut short" in failure(file)
