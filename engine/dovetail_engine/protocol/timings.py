"""Where a step's time went."""

from typing import NamedTuple


class SampleTiming(NamedTuple):
    """One sampling path's share of a step."""

    sample_seconds: float = 0.0
    copy_seconds: float = 0.0
    copy_bytes: int = 0
    sampled_rows: int = 0


class StageTiming(NamedTuple):
    """One pipeline stage's share of a step."""

    compute_seconds: float
    queue_wait_seconds: float = 0.0
    encode_seconds: float = 0.0
    send_seconds: float = 0.0
    downstream_wait_seconds: float = 0.0
    activation_bytes: int = 0
    gather_seconds: float = 0.0

    @property
    def own_seconds(self) -> float:
        handing_on = self.encode_seconds + self.send_seconds
        return self.queue_wait_seconds + self.compute_seconds + handing_on
