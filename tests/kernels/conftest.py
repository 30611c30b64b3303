import pytest
import torch

from dovetail_kernels.backends import new_kernels


@pytest.fixture
def kernels(device):
    return new_kernels(torch.device(device), threads=2)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
