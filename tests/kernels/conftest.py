import pytest
import torch

from dovetail_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="session")
def kernels():
    return CpuKernels(threads=2)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
