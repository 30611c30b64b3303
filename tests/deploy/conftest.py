import pytest

from tests.deploy.manifests import Overlay


@pytest.fixture(params=["cpu", "gpu"])
def overlay(request):
    return Overlay(request.param)
