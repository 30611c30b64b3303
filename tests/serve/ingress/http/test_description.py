"""The OpenAPI description, against the routes and answers of the real server."""

import collections
import contextlib

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st
from playwright.sync_api import expect
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from dovetail_serve.ingress.control import routes as control
from dovetail_serve.ingress.routes import API, OPERATIONS
from tests.schemas import TOOLS
from tests.serve.browsing import CHROMIUM, chromium
from tests.serve.protocols import FAIL_IN_MID_STREAM, call, described, script

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
POOLING = [each.path for each in OPERATIONS if each.call and each.call.task != "generate"]
"""This server refuses these. tests/serve/test_models.py holds their answers to the description."""
CONTROL = [each.path for each in control.routes.operations]
"""These are off on this server. ingress/control/test_description.py has them on."""
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_the_description_is_valid_and_has_every_route(schema):
    schema.validate()
    served = {
        (route.path_format, method.lower())
        for routes in API
        for route in routes.router.routes
        for method in route.methods
    }
    assert served == {(p, m) for p, methods in schema.raw_schema["paths"].items() for m in methods}


def test_each_example_is_answered_as_described(server, schema):
    for path, methods in schema.raw_schema["paths"].items():
        if "requestBody" not in methods.get("post", ()):
            continue
        example = methods["post"]["requestBody"]["content"]["application/json"].get("example")
        if path in POOLING:
            assert example is None and "This server has no model" in methods["post"]["description"]
        elif path not in CONTROL:
            assert described(server, path, stop=" ", stop_sequences=[" "], **example)


@pytest.mark.parametrize("stream", [False, True])
def test_choices_with_every_optional_part_are_as_described(server, stream):
    body = {"stream": stream, "stream_options": {"include_usage": True}, "return_token_ids": True}
    chat = {"messages": HELLO, "tools": TOOLS[2:], "logprobs": True, "top_logprobs": 1}
    fields = script(server, "So" + call("now", "{}"))
    assert "tool_calls" in str(described(server, "/v1/chat/completions", **body | chat | fields))
    body |= {"prompt": "a b", "echo": True, "logprobs": 1, "max_tokens": 4}
    assert "text_offset" in str(described(server, "/v1/completions", **body))
    failed = described(
        server, "/v1/completions", 200 if stream else 500, **body | FAIL_IN_MID_STREAM
    )
    assert "generation_failed" in str(failed)


SELDOM_VALID = (
    *("model", "logit_bias", "logits_processor_args", "structured_outputs", "tool_choice"),
    *("allowed_token_ids", "stop_token_ids", "response_format", "top_logprobs"),
    *("expected_token_ids", "continue_final_message", "add_generation_prompt"),
)


def bound(body, limit):
    """Keep a request cheap."""
    for name, most in [(limit, 3), ("max_completion_tokens", 3), ("min_tokens", 1), ("n", 2)]:
        with contextlib.suppress(TypeError, ValueError):
            if float(body.get(name)) > most:  # The server also takes 500.0 and "500".
                body[name] = most
    if body.get(limit) is None:
        body[limit] = 3


def ease(body):
    """Let a request past the checks that random values nearly always fail."""
    for name in SELDOM_VALID:
        body.pop(name, None)
    for name, filled in [("prompt", "a"), ("input", "a"), ("messages", HELLO)]:
        if body.get(name) in ("", []):
            body[name] = filled


def bound_generate(body, eased):
    """This route has its sampling parameters in an object of their own."""
    params = body["sampling_params"] = body.get("sampling_params") or {}
    if isinstance(params, dict):
        bound(params, "max_tokens")
    if eased:
        body |= {"token_ids": [5], "sampling_params": {"max_tokens": 3, "logprobs": 1}}


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("path", "method"),
    [(each.path, each.method) for each in OPERATIONS if each.path not in CONTROL],
)
def test_schemathesis_finds_no_server_error_and_no_answer_unlike_its_description(
    schema, path, method, examples
):
    operation = schema[path][method]
    valid, invalid = (operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode)
    statuses = collections.Counter()

    @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(valid | invalid if operation.body else valid, st.sampled_from([True, False]))
    def send(case, eased):
        if isinstance(case.body, dict):
            bound(case.body, "max_output_tokens" if path == "/v1/responses" else "max_tokens")
            if eased:
                ease(case.body)
            if path == "/inference/v1/generate":
                bound_generate(case.body, eased)
            if eased and path == "/tokenize":  # It needs a prompt or messages, but not both.
                case.body |= {"prompt": case.body.get("prompt") or "a", "messages": None}
        statuses[case.call_and_validate(checks=CHECKS, timeout=120).status_code] += 1

    send()
    print(path, dict(statuses))
    assert statuses[400 if path in POOLING else 200] or "{" in path


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_shows_every_operation_and_loads_nothing_from_elsewhere(server):
    elsewhere = []

    def guard(route):
        if route.request.url.startswith(server.url):
            return route.continue_()
        elsewhere.append(route.request.url)
        return route.abort()

    with chromium() as browser:
        page = browser.new_page()
        page.route("**/*", guard)
        page.goto(f"{server.url}/docs")
        expect(page.locator(".opblock")).to_have_count(len(OPERATIONS), timeout=60_000)
        page.get_by_text("Turn a text or a chat into token ids").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"count"', timeout=60_000)
    assert not elsewhere
