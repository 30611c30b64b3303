"""Triton's launches as no-ops, on a machine with no GPU. It needs `TRITON_INTERPRET` to be off."""

from triton.backends.compiler import GPUTarget


class AbsentChip:
    """As much of a driver as Triton needs to choose a kernel's variant, and to compile it."""

    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0
