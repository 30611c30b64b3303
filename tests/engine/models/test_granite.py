"""Dense Granite's multipliers are read from GGUF, and hold across stages."""

import pytest

from tests import tiny
from tests.engine.driving import answers, engine_for, random_prompt, request
from tests.engine.models.oracle import assert_gives_transformers_logits
from tests.engine.staging import staged_engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("granite"), "granite", tiny.GRANITE)


def test_gguf_gives_transformers_logits(folder, tmp_path):
    pytest.importorskip("gguf")
    from tests.gguf_files import convert

    assert_gives_transformers_logits(engine_for(convert(folder, tmp_path)), folder, 2e-5)


def test_the_last_residual_of_a_stage_is_scaled_too(folder):
    asked = request("a", random_prompt(9), logprobs=2)
    assert answers(staged_engine(folder, stages=2)[0], asked) == answers(engine_for(folder), asked)
