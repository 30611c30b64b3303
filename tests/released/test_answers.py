"""Under `precise`, a seeded request gets the tokens and logprob bits of the first release."""

import pytest

from tests.released import lost, recorded
from tests.released.answers import answers

RECORDED = recorded("answers")


@pytest.mark.parametrize("case", RECORDED)
def test_tokens_and_logprob_bits_are_those_of_the_release(case, tmp_path, request):
    found = answers(case, tmp_path, lambda: request.getfixturevalue("smollm2"), precision="precise")
    assert lost(RECORDED[case], found) == []
