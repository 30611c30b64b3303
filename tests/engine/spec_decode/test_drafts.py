"""What is guessed, and how many guesses are run."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dovetail_engine.spec_decode.drafters import DraftToken, SuffixDrafter
from dovetail_engine.spec_decode.speculator import Speculator
from dovetail_engine.spec_decode.step_cost import StepCost


def after_longest_matches(tokens):
    """By brute force: each token that follows an earlier occurrence of the longest such suffix."""
    for length in range(len(tokens) - 1, 0, -1):
        ends = [e for e in range(length, len(tokens)) if tokens[e - length : e] == tokens[-length:]]
        if ends:
            return {tokens[end] for end in ends}
    return set()


@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 0xD800, 151_000]), min_size=1, max_size=3), max_size=10
    )
)
def test_a_guess_follows_the_longest_suffix_match(pieces):
    drafter, tokens = SuffixDrafter(), []
    for piece in pieces:
        tokens += piece
        guesses, expected = [*drafter.propose(tokens, 1)], after_longest_matches(tokens)
        assert guesses[0].token in expected if expected else guesses == []


def test_a_cycle_is_continued_past_the_end():
    assert [g.token for g in SuffixDrafter().propose([9, 1, 2, 1, 2], 5)] == [1, 2, 1, 2, 1]


def test_chances_follow_what_came_true():
    def chance_after(tokens):
        drafter = SuffixDrafter()
        drafts = [[*drafter.propose(tokens[:end], 1)] for end in range(1, len(tokens) + 1)]
        return drafts[-1][0].chance

    # After 0 comes something new each time, while each of 1 to 30 is followed as it was before.
    assert chance_after([t for i in range(1, 30) for t in (0, i)] + [0]) < 0.05
    assert chance_after([*range(30)] * 4) > 0.95


def test_the_knee_is_found_through_noise():
    cost = StepCost()
    for slowdown in (3, 1, 1.5):
        for rows in (200, 16, 1, 3):
            cost.record(rows, slowdown * 0.01 * math.hypot(7, rows))
    assert cost.knee == pytest.approx(7)


def test_with_experts_a_second_row_is_priced_by_the_weights_that_it_brings():
    def read(rows):
        return 4 * (1 - 0.75**rows)

    def seconds(rows):
        return 0.01 * math.hypot(7 * read(rows), rows)

    cost = StepCost(read)
    for rows in (200, 16, 1, 3):
        cost.record(rows, seconds(rows))
    assert cost.knee == pytest.approx(7)
    assert cost.of_next_row(1) == pytest.approx(seconds(2) / seconds(1) - 1, rel=0.01)


class Ready(SimpleNamespace):
    awaited = 0
    __hash__, __eq__ = object.__hash__, object.__eq__


def speculator_with(propose):
    drafter = SimpleNamespace(propose=propose)
    with mock.patch("dovetail_engine.spec_decode.speculator.SuffixDrafter", lambda: drafter):
        return Speculator(can_resample=True)


def drafted(batch, chance, left=100, room=100):
    speculator = speculator_with(lambda tokens, limit: [DraftToken(1, chance)] * limit)
    state = {"max_tokens": left, "generated": 0, "stateful": False, "tokens": []}
    ready = [Ready(**state) for _ in range(batch)]
    drafts = speculator.drafts(ready, batch, min(room, 32 - batch))
    return sum(map(len, drafts.values()))


def test_drafts_shorten_with_acceptance_and_load_down_to_nothing():
    assert drafted(1, 0.99) > drafted(1, 0.7) > drafted(1, 0.3) > drafted(1, 0.05) == 0
    assert drafted(4, 0.7) > drafted(16, 0.7) == 0


def test_in_a_large_batch_a_sequence_with_a_match_is_found_and_then_drafts_in_every_step():
    asked = []

    def propose(tokens, limit):
        asked.append(tokens)
        return [DraftToken(1, 1.0)] if tokens == [77] else []

    state = {"max_tokens": 100, "generated": 0, "stateful": False}
    ready = [Ready(**state, tokens=[number]) for number in range(256)]
    speculator = speculator_with(propose)
    speculator.cost.knee = 1000
    drafts = [speculator.drafts(ready, 256, 64) for _ in range(16)]
    assert drafts[7:] == [{ready[77]: [1]}] * 9
    assert len(asked) <= 16 * 33


def test_a_draft_fits_the_step_and_the_answer():
    assert (drafted(1, 1.0, room=3), drafted(1, 1.0, left=3), drafted(1, 1.0, left=1)) == (3, 2, 0)
