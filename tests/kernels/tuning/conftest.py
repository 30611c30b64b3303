import pytest
import torch

from tests import backends


@pytest.fixture
def triton_device(monkeypatch):
    return torch.device(backends.select("triton", monkeypatch))
