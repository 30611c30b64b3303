"""The router that Serve runs in each ingress replica, to choose among the engines."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from dovetail_serve.cluster import ray_compat
from dovetail_serve.cluster.affinity import PrefixAffinity
from dovetail_serve.cluster.autoscaling import ADAPTERS, DEPTH
from dovetail_serve.cluster.messages import GenerateCall, ImagePiece


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._affinity = PrefixAffinity()
        self._sent: dict[str, tuple[str, int]] = {}
        """For each call in progress from here, its replica and its number of sequences.

        A call that has become a feed goes on counting, which adds little to a replica in use.
        """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        job = pending_request.args[0] if pending_request else None
        if pending_request is None or not isinstance(job, GenerateCall | ImagePiece):
            return [candidate_replicas]
        ray_compat.back_off_between_tries(pending_request)
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if isinstance(job, ImagePiece):  # If its replica has gone, any other one says so.
            return [[replicas[job.replica]] if job.replica in replicas else candidate_replicas]
        call = ray_compat.call_id(pending_request)
        self._sent.pop(call, None)
        sent_from_here = Counter[str]()
        for name, sequences in self._sent.values():
            sent_from_here[name] += sequences
        # A replica's report covers other ingresses but is a second old; our own count is current.
        untried = replicas.keys() - job.declined_by or replicas.keys()
        loads = {
            name: max(sent_from_here[name], replicas[name].routing_stats.get(DEPTH, 0))
            for name in untried - job.failed_on or untried
        }
        first = job.requests[0]
        adapter = first.adapter.digest if first.adapter else ""
        holders = {n for n in loads if adapter in replicas[n].routing_stats.get(ADAPTERS, ())}
        chosen = self._affinity.choose(first.prompt, loads, adapter, holders, first.images)
        self._sent[call] = chosen, len(job.requests)
        pending_request.future.add_done_callback(
            lambda routed: routed.cancelled() and self._sent.pop(call, None)
        )
        return [[replicas[chosen]], candidate_replicas]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._sent.pop(internal_request_id, None)
