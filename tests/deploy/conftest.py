import pytest

from tests.deploy.manifests import Overlay


@pytest.fixture(params=["cpu", "gpu", "rag"])
def overlay(request):
    return Overlay(request.param)
