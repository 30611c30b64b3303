"""The routes, request fields and metrics of the first release are all still there."""

import pytest

from tests.released import lost, recorded, surface

RECORDED = recorded("http")


def test_every_route_keeps_its_request_fields_and_their_defaults(server):
    assert lost(RECORDED["routes"], surface.routes(server.http)) == []


@pytest.mark.parametrize("route", RECORDED["routes"])
def test_every_route_answers(server, route):
    method, path = route.format(name="smol").split()
    body, status = ([], 400) if method == "POST" else (None, 200)
    assert server.http.request(method, path, json=body).status_code == status


def test_every_metric_keeps_its_type_and_labels(server):
    assert lost(RECORDED["metrics"], surface.metrics(server.http)) == []
