"""What the choice of a tile needs to know of a GPU."""

from typing import NamedTuple

import triton


class Chip(NamedTuple):
    capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may have."""

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply FP8."""
        return self.capability >= 89

    @property
    def has_tma(self) -> bool:
        """Whether it is a data-centre chip with a copy engine for tiles: Hopper or Blackwell."""
        return 90 <= self.capability < 120


_INTERPRETER = Chip(capability=90, multiprocessors=1, shared_bytes=227 << 10)


def current_chip() -> Chip:
    """The chip that Triton compiles for. The interpreter stands for a Hopper multiprocessor."""
    if triton.knobs.runtime.interpret:
        return _INTERPRETER
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Chip(
        capability=driver.get_current_target().arch,
        multiprocessors=properties["multiprocessor_count"],
        shared_bytes=properties["max_shared_mem"],
    )
