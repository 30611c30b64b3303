import pytest

from tests import backends


@pytest.fixture
def device(monkeypatch):
    return backends.select("triton", monkeypatch)
