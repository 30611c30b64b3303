"""A plug-in that can be imported anywhere but in a Serve replica."""

import ray

actor = ray.get_runtime_context().get_actor_name() if ray.is_initialized() else None
if actor and "SERVE_REPLICA" in actor:
    raise ImportError("Not in a replica.")


def unchanged(logits, *_):
    return logits
