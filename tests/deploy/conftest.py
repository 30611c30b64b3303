import pytest

from tests.deploy.manifests import Overlay


@pytest.fixture(params=["cpu", "gpu", "gpu-70b", "rag"])
def overlay(request):
    return Overlay(request.param)
