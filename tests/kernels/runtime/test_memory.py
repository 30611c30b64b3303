import torch

from dovetail_kernels.cpu.runtime.memory import Arena

HUGE_PAGE = 2 << 20


def test_staggered_tensors_spread_over_a_huge_page_even_if_each_has_its_own_mapping():
    arena = Arena()
    tensors = [arena.zeros((200 << 20,), torch.uint8, staggered=True) for _ in range(16)]
    eighths = {tensor.data_ptr() % HUGE_PAGE * 8 // HUGE_PAGE for tensor in tensors}
    assert len(eighths) > 4
