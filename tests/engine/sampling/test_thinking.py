"""Thinking control, on a model scripted to give chosen logits."""

from dataclasses import replace

import pytest
import torch

from dovetail_engine.builder import load_engine
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.text.spelling import Speller
from tests.engine.driving import PLAIN, metric, request, run

SURE, UNSURE = 20.0, 3.0
WORDS = "bcdfgijklmnpqsvwxy" * 12  # One token a letter, with no sentence end.


class Scripted:
    """At each position it wants its script's token, else `z`. A capital is an unsure letter."""

    def __init__(self, folder, whole_markers=True, **options):
        checkpoint = Checkpoint(str(folder))
        if not whole_markers:
            checkpoint.tokenizer.vocabulary = replace(checkpoint.tokenizer.vocabulary, size=298)
        self.engine = load_engine(checkpoint, EngineOptions(**PLAIN | options))
        self._spell = Speller(self.engine.vocabulary).spell
        sampler = self.engine.executor.worker.sampler
        sampler.logits, sampler._plain.takes = self._logits, lambda batch: False

    def _logits(self, hidden, batch=None):
        row = torch.zeros(1, self.engine.vocabulary.size)
        row[0, self._spell("z")] = 2.0
        (sequence,) = self.engine.scheduler.running
        token, logit = (self._script[sequence.generated :] or [(1, SURE)])[0]
        row[0, token] = logit
        return row

    def __call__(self, *pieces, phase="inside", events=(), **params):
        """A string is read a character at a time; a list holds whole pieces."""
        self._script = [
            (token, UNSURE if part.isupper() else SURE)
            for piece in pieces
            for part in piece
            for token in self._spell(part.lower())
        ]
        defaults = {"max_tokens": 500, "temperature": 0, "ignore_eos": False}
        asked = replace(request("a", [5], **defaults | params), turn=Turn(phase), events=events)
        result = run(self.engine, asked)["a"]
        result.reasoning = "".join(output.reasoning for output in result.outputs)
        result.ending = result.outputs[-1].reasoning_tokens, result.outputs[-1].thinking_closed_by
        result.raw = b"".join(map(self.engine.vocabulary.bytes_of, result.tokens)).decode()
        return result


@pytest.fixture(scope="module", params=[True, False], ids=["one token", "several tokens"])
def model(tiny_model, request):
    return Scripted(
        tiny_model(), whole_markers=request.param, thinking_budget=40, prefix_cache=False
    )


def test_a_free_thought_is_split_from_its_answer(model):
    result = model("\n", ["<think>"], "\nbc.\n", ["</think>"], "\n\nfg", phase="before", stop="c")
    assert (result.reasoning, result.text, result.ending) == ("bc.", "fg", (5, "model"))
    late = model("b", ["<think>"], "c", phase="before")
    assert (late.reasoning, late.text, late.ending) == ("", "b<think>c", (0, None))


def test_a_thought_cut_off_stays_reasoning(model):
    result = model("bc\n</th", max_tokens=7)
    assert (result.reasoning, result.text, result.ending[1]) == ("bc\n</th", "", None)


@pytest.mark.parametrize(("boundary", "closed_at"), [(29, 40), (30, 30), (35, 35)])
def test_a_budget_arms_a_quarter_early_and_is_a_hard_cap(model, boundary, closed_at):
    result = model(WORDS[: boundary - 1], "!", WORDS, thinking_token_budget=40)
    assert result.ending == (closed_at, "budget")
    assert result.raw[closed_at:].startswith("\n</think>")
    assert result.reasoning == result.raw[:closed_at]


def test_a_large_budget_arms_64_tokens_early(model):
    assert model("b\n" * 200, thinking_token_budget=400).ending == (336, "budget")


@pytest.mark.parametrize(("effort", "budget"), [("none", 0), ("minimal", 10), ("xhigh", 160)])
def test_effort_is_a_multiple_of_the_setting(model, effort, budget):
    assert model(WORDS, reasoning_effort=effort).ending == (budget, "budget")


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 12, 30])
def test_the_cap_leaves_room_for_the_close_down_to_one_token(model, max_tokens):
    result = model(WORDS, thinking_token_budget=999, max_tokens=max_tokens)
    close = 1 + len(model._spell("</think>"))
    assert result.ending[0] == len(result.reasoning) == max(0, max_tokens * 9 // 10 - close)
    assert len(result.tokens) == max_tokens


def test_the_confidence_stop_arms_at_exactly_its_counts(model):
    assert model("\n" * 460, confidence_stop=True).ending == (430, "confidence")
    small = {"min_thinking_tokens": 10, "run_length": 5}
    assert model("\n" * 30, confidence_stop=small).ending == (15, "confidence")
    assert model("\n" * 14, "B", "\n" * 30, confidence_stop=small).ending == (20, "confidence")


@pytest.mark.parametrize(
    ("text", "closed_at"),
    [
        ("bc3.5!", 6),
        ('bc."', 3),
        ("b。", 4),
        ("```\nb.\n```\n", 11),
        ("```\n" + "b.\n" * 40, 65),
        (WORDS, 65),
    ],
    ids=["digit", "quote", "wide", "fence", "open fence", "no end"],
)
def test_an_armed_close_waits_for_a_boundary_outside_a_fence(model, text, closed_at):
    at_once = {"min_thinking_tokens": 0, "run_length": 1}
    assert model(text, WORDS, confidence_stop=at_once).ending == (closed_at, "confidence")


def test_the_loop_check_needs_three_repeats_and_48_tokens(model):
    assert model("bc\n\n" * 30, loop_stop=True).ending == (48, "loop")
    varied = "".join(f"{n}," for n in range(100, 115))
    assert model(varied, "bcdf\n" * 9, loop_stop=True).ending == (75, "loop")


def test_watchdogs_can_be_turned_off_and_models_that_do_not_think_ignore_all(tiny_model):
    model = Scripted(tiny_model(), thinking_watchdogs=False)
    eager = {"min_thinking_tokens": 0, "run_length": 1}
    assert model("b\n" * 40, confidence_stop=eager, loop_stop=True).ending == (80, None)
    assert model("bcd", phase=None, thinking_token_budget=0).text == "bcd"


def test_guards_mask_only_the_token_that_would_complete_a_marker(model):
    def completed(marker, *before):
        raw = model(*before, [marker], thinking_token_budget=300).raw
        return raw.endswith(marker)

    assert completed("</think>", "b.")
    assert not completed("</think>", "b")
    assert model("<tool_call>", thinking_token_budget=300).raw == "<tool_callz"
    assert completed("<tool_call>", "b.", ["</think>"])
    assert not completed("<think>", "b.", ["</think>"])
    assert model("b", ["</think>"]).ending == (1, "model")  # With no limit there is no guard.


def test_a_request_resumed_at_any_token_behaves_the_same(model):
    script = ["<think>"], "bcD```\nfg.```", WORDS[:4], ".", WORDS[:15]
    params = {"phase": "before", "confidence_stop": {"min_thinking_tokens": 1, "run_length": 3}}
    whole = model(*script, **params)
    assert whole.ending == (18, "confidence")
    for known in range(len(whole.events)):
        assert model(*script, events=whole.events[:known], **params).outputs == whole.outputs
    assert metric(model.engine, "copy_bytes_total", path="host") == 0
    assert metric(model.engine, "thinking_closed_total", reason="confidence") >= len(whole.events)


def test_a_grammar_starts_where_the_answer_starts(model):
    number = {"structured_outputs": {"regex": "[0-9]{2}"}, "phase": "before"}
    thinking = model(["<think>"], "b.", ["</think>"], "\n427", **number)
    assert (thinking.reasoning, thinking.text) == ("b.", "42")
    assert thinking.outputs[-1].finish_reason == "stop"
    assert (model("427", **number).text, len(model("427", **number).tokens)) == ("42", 2)
    # The model would end its turn inside the thought, but an answer is owed.
    assert model(["<think>"], "b", thinking_token_budget=8, **number).text.isdigit()


def test_adaptive_sampling_sets_each_zones_temperature_and_goes_by_the_host(tiny_model):
    model, seen = Scripted(tiny_model()), []
    sample = model.engine.executor.worker.sampler.host.inline.sample
    model.engine.executor.worker.sampler.host.inline.sample = lambda raw, rows: (
        seen.extend(rows) or sample(raw, rows)
    )
    # At this temperature only the switch to greedy can keep the model on its script.
    result = model("b.", ["</think>"], WORDS[:33], temperature=50, adaptive_sampling=True)
    assert result.text == WORDS[:33]
    assert [row.greedy_from for row in seen[:5]] == [0.95, 0.95, 0.95, 0.9, 0.9]
    warmth = [round(row.temperature - 50, 3) for row in seen]
    assert warmth == [0] * 8 + [0.1] * 8 + [0.2] * 16 + [0.3] * 5
    seen.clear()
    letters = {"structured_outputs": {"regex": "[a-z]{6}"}, "phase": None}
    assert model("BBBBBB", temperature=50, adaptive_sampling=True, **letters).text != "bbbbbb"
    assert {(row.temperature, row.greedy_from) for row in seen} == {(30, 0.85)}
    seen.clear()
    assert (model("BC", phase=None, adaptive_sampling=True).text, seen) == ("bc", [])
