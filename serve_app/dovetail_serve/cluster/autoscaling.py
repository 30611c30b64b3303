"""Scaling on the engines' own queue depth. This runs in Serve's controller: keep imports light."""

import math
from typing import Any

DEPTH = "queue_depth"
ADAPTERS = "adapters"
"""The keys of what a replica reports."""


def follow_queue_depth(context: Any) -> tuple[int, dict[str, Any]]:
    """Ask for enough replicas to meet the target depth. Serve applies the bounds and delays.

    Running sequences count too, or a full replica with an empty queue would be scaled away.
    """
    if not context.running_replicas:  # The first is still loading: let it finish.
        return context.target_num_replicas, {}
    depths = (context.aggregated_metrics or {}).get(DEPTH, {})
    total = sum(depths.get(replica, 0) for replica in context.running_replicas)
    wanted = (total + context.total_queued_requests) / context.config.target_ongoing_requests
    return math.ceil(wanted), {}
