"""`dovetail verify` passes a file only if each request has one true answer."""

import json

import pytest

from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_serve.cli.batching.lines import BatchError
from tests.schemas import TOOLS
from tests.serve.cli.jobs import COMPLETIONS, Local, body_of, edited_fields, line, read, write

SCHEMA = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 3, "maxItems": 9}
KINDS = [
    {"temperature": 0.9, "top_p": 0.9},
    {"frequency_penalty": 0.8, "repetition_penalty": 1.2, "logprobs": True, "top_logprobs": 2},
    {"structured_outputs": {"json": SCHEMA}, "thinking_token_budget": 6},
    {"thinking_token_budget": 9, "n": 2},
    {"allowed_token_ids": [70, 71], "max_tokens": 100, "stop": "zzz"},
    {"tools": TOOLS[2:], "tool_choice": "required", "thinking_token_budget": 0, "max_tokens": 90},
]


@pytest.fixture(scope="module")
def recorded(thinker, tmp_path_factory):
    """96 mixed answers, from a full batch that drafts."""
    folder = tmp_path_factory.mktemp("recorded")
    source = write(folder / "in.jsonl", [line(str(n), **KINDS[n % len(KINDS)]) for n in range(96)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepCost, "of_next_row", lambda *_: 0)
        Local(**thinker, trace_file=str(folder / "trace")).batch(source, folder / "out.jsonl")
    assert (folder / "trace").read_text().count('"draft"') > 200
    return source, folder / "out.jsonl"


def test_verify_passes_answers_made_under_load_with_drafts(local, recorded, capsys):
    choices = [c for result in read(recorded[1]) for c in result["response"]["body"]["choices"]]
    assert {"budget"} <= {choice["thinking_closed_by"] for choice in choices}
    assert {"stop", "length", "tool_calls"} == {choice["finish_reason"] for choice in choices}
    assert local.verify(*recorded)
    assert "96 of 96 answers" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True, "max_batch_tokens": 20}])
def test_an_answer_is_checked_many_tokens_to_a_step(thinker, recorded, tmp_path, options):
    (result,) = (r for r in read(recorded[1]) if r["custom_id"] == "4")
    checker = Local(**thinker, **options, trace_file=str(trace := tmp_path / "trace"))
    assert checker.verify(recorded[0], write(tmp_path / "one", [result]), partial=True)
    labels = [row["verification"] for row in read(trace)]
    assert (len(labels), labels.count("accepted") >= 90) == (100, True)


def tamper(choice, what):
    if what == "token":
        choice["token_ids"][7] ^= 1
    elif what == "word":
        text = choice["message"]["reasoning"]
        choice["message"]["reasoning"] = text[:5] + "X" + text[6:]
    elif what == "ending":
        del choice["token_ids"][-2:]
    elif what == "reason":
        choice["finish_reason"] = "stop"


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("token", "in choice 0, token 7 is recorded as"),
        ("word", "in choice 0, token 5 reads"),
        ("ending", "token 98 is recorded as nothing"),
        ("reason", 'its choices[0].finish_reason is recorded as "stop", but should be "length"'),
        ("seed", "its seed is recorded as"),
    ],
)
def test_verify_names_the_first_token_that_was_changed(
    local, recorded, tmp_path, capsys, what, message
):
    results = sorted(read(recorded[1]), key=lambda result: int(result["custom_id"]))[:6]
    tamper(results[4]["response"]["body"]["choices"][0], what)
    results[4]["seed"] += what == "seed"
    assert not local.verify(recorded[0], write(tmp_path / "changed", results), partial=True)
    finding, summary, _ = capsys.readouterr().out.splitlines()
    assert finding.startswith("Line 5 ('4'): ")
    assert message in finding
    assert summary.startswith("5 of 6 answers")


def test_verify_catches_q8_0_passed_off_as_bf16(thinker, local, tmp_path, capsys):
    source = write(
        tmp_path / "in", [line(str(n), max_tokens=100, ignore_eos=True) for n in range(12)]
    )
    results = Local(**thinker, quantize="q8_0").batch(source, tmp_path / "q8")
    (honest,) = {result["system_fingerprint"] for result in local.batch(source, tmp_path / "bf16")}
    forged = [result | {"system_fingerprint": honest} for result in results]
    assert not local.verify(source, write(tmp_path / "forged", forged))
    assert capsys.readouterr().out.count("but the model gives") >= 3


@pytest.fixture(scope="module")
def job(local, tmp_path_factory):
    """A short answer from each route that generates, with thoughts and tool calls."""
    folder = tmp_path_factory.mktemp("job")
    short = {"max_tokens": 4, "thinking_token_budget": 1}
    calling = {"max_tokens": 90, "thinking_token_budget": 0}
    function = {"type": "function", "name": "now"}
    responding = {"tool_choice": function, "max_output_tokens": 90, "thinking_token_budget": 0}
    tool = {"name": "now", "input_schema": {"type": "object", "additionalProperties": False}}
    rows = [
        line("chat", **short),
        line("list", COMPLETIONS, prompt=["a", "a"], max_tokens=2, logprobs=0),
        line("response", "/v1/responses", input="Hi", max_output_tokens=4, thinking_token_budget=1),
        line("message", "/v1/messages", **short),
        line("chat call", tools=TOOLS[2:], tool_choice="required", **calling),
        line("response call", "/v1/responses", input="Hi", tools=[function], **responding),
        line("message call", "/v1/messages", tools=[tool], tool_choice={"type": "any"}, **calling),
    ]
    source = write(folder / "in", rows)
    assert local.succeeds(source, folder / "out", concurrency=1)
    return source, folder / "out"


def test_answers_of_every_protocol_pass_although_their_ids_are_new(local, job):
    calls = [json.dumps(result) for result in read(job[1])[4:]]
    assert all('"call_' in text for text in calls)
    assert local.verify(*job)


@pytest.mark.parametrize("number", range(4))
def test_an_edit_of_any_field_is_caught(local, job, tmp_path, number):
    results = read(job[1])
    for path, edited in edited_fields(results[number]):
        assert not local.verify(job[0], write(tmp_path / "out", [edited, results[4]]), True), path


def test_a_field_that_was_added_or_given_twice_is_caught(local, job, tmp_path, capsys):
    first, *rest = read(job[1])
    text = json.dumps(first)
    for forged, message in [
        (text.replace('"usage":', '"score": 1, "usage":'), "its score is recorded as 1"),
        (text.replace('"usage":', '"choices": [], "usage":'), "the same key twice"),
    ]:
        (tmp_path / "out").write_text("\n".join([forged, *map(json.dumps, rest)]))
        assert not local.verify(job[0], tmp_path / "out")
        assert message in capsys.readouterr().out


def test_a_count_of_cached_tokens_may_be_any_that_is_possible(local, job, tmp_path):
    chat, _, response, message, *_ = results = read(job[1])
    body_of(chat)["usage"]["prompt_tokens_details"]["cached_tokens"] = 3
    body_of(response)["usage"]["input_tokens_details"]["cached_tokens"] = 3
    body_of(message)["usage"]["cache_read_input_tokens"] += 3
    body_of(message)["usage"]["input_tokens"] -= 3
    assert local.verify(job[0], write(tmp_path / "out", results))


def error_for(result):
    error = {"message": "Line 1: It broke.", "param": None, "code": None, "line": 1}
    return {"id": result["id"], "custom_id": result["custom_id"], "response": None, "error": error}


@pytest.mark.parametrize(
    ("replace", "message", "is_a_part"),
    [
        (lambda first: [], "The request on line 1 ('chat') has no result.", True),
        (lambda first: [error_for(first)], "it is an error", True),
        (lambda first: [first, first], "line 1 is a result for the same request", False),
        (lambda first: [error_for(first), first], "line 1 is a result for the same", False),
        (lambda first: [first, first | {"custom_id": "x"}], "has no such request", False),
        (lambda first: [first, error_for(first) | {"custom_id": "x"}], "no such request", False),
        (lambda first: [first | {"error": error_for(first)["error"]}], "its error is", False),
    ],
    ids=["missing", "error", "repeated", "both", "stray", "stray error", "answer as an error"],
)
def test_each_request_needs_one_answer(local, job, tmp_path, capsys, replace, message, is_a_part):
    first, *rest = read(job[1])
    target = write(tmp_path / "out", [*replace(first), *rest])
    assert not local.verify(job[0], target)
    assert message in capsys.readouterr().out
    assert local.verify(job[0], target, partial=True) == is_a_part


def test_a_file_that_was_cut_is_a_part_and_an_empty_one_is_not(local, job, tmp_path):
    (target := tmp_path / "out").write_bytes(job[1].read_bytes()[:-20])
    assert not local.verify(job[0], target)
    assert local.verify(job[0], target, partial=True)
    with pytest.raises(BatchError, match="holds no answer"):
        local.verify(job[0], write(target, []), partial=True)


def test_an_input_line_that_cannot_run_has_no_answer(local, job, tmp_path):
    (source := tmp_path / "in").write_text(job[0].read_text() + "not JSON\n")
    assert not local.verify(source, job[1])


@pytest.mark.parametrize("number", range(4))
def test_the_true_answer_of_another_seed_is_not_this_lines(local, job, tmp_path, capsys, number):
    row, honest = read(job[0])[number], read(job[1])[number]
    row["body"]["seed"] = 5
    (picked,) = local.batch(write(tmp_path / "seeded", [row]), tmp_path / "picked")
    for forged in (picked | {"id": honest["id"]}, honest | {"response": picked["response"]}):
        assert not local.verify(job[0], write(tmp_path / "out", [forged]), partial=True)
    assert "its seed is recorded as 5" in capsys.readouterr().out


def test_a_request_that_was_edited_since_is_not_the_one_that_was_answered(local, job, tmp_path):
    rows = read(job[0])
    rows[0]["body"]["user"] = "someone else"
    assert not local.verify(write(tmp_path / "in", rows), job[1])


def test_a_model_that_has_another_name_now_passes_once_it_is_given_its_old_one(
    thinker, job, capsys
):
    assert not Local(**thinker, served_model_name="moved").verify(*job)
    assert "--served-model-name" in capsys.readouterr().out
    assert Local(**thinker, served_model_name=["moved", thinker["model"]]).verify(*job)
