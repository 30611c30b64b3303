"""Refuses a `tensor_parallel_size` before any weights are fetched or any actor is placed."""

from dovetail_serve.settings import Settings


def check_ranks(settings: Settings) -> None:
    """Raise a `ModelError` that lists the sizes that would do."""
    if settings.tensor_parallel_size > 1:
        from dovetail_engine.loader.checkpoint import Checkpoint  # It imports torch.

        Checkpoint(settings.model, settings.revision).check_ranks(settings.tensor_parallel_size)
