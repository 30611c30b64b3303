import pytest
import torch

from dovetail_kernels.backends import new_kernels


@pytest.fixture
def kernels(device):
    """The back end under its defaults, which on a CPU include the precision `fast`."""
    return new_kernels(torch.device(device), threads=2)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
