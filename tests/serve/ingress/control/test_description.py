"""The trainers' routes, against the OpenAPI description."""

import hypothesis
import pytest
import schemathesis

from dovetail_serve.ingress.control.routes import routes
from tests.adapters import save_adapter
from tests.serve.ingress.http.test_description import CHECKS


@pytest.fixture
def schema(trainer):
    return schemathesis.openapi.from_url(f"{trainer.server.url}/openapi.json")


def test_each_example_is_answered_as_described(trainer, schema):
    trainer.step(1)
    save_adapter(trainer.root / "adapters" / "step-1", trainer.root / "base")
    for each in routes.operations:
        body = {"body": each.endpoint.example, "media_type": "application/json"}
        case = schema[each.path][each.method].Case(**body if each.body else {})
        assert case.call_and_validate(checks=CHECKS).status_code == 200


@pytest.mark.parametrize("examples", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(schema, examples):
    for each in routes.operations:
        operation = schema[each.path][each.method]
        valid, invalid = (
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        )

        @hypothesis.settings(
            max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(valid | invalid)
        def send(case):
            assert case.call_and_validate(checks=CHECKS).status_code in (200, 400, 404)

        send()
