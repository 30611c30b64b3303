"""Asking every replica of a deployment the same question."""

from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle


async def ask_all(replicas: DeploymentHandle, method: str, timeout_s: float = 3) -> list[Any]:
    """Collect the replies that come in time. This does not wake a deployment scaled to zero."""
    try:
        replies = await replicas.broadcast(method).results_async(
            timeout_s=timeout_s, return_exceptions=True
        )
    except (TimeoutError, DeploymentUnavailableError):
        return []
    return [each for each in replies if each is not None and not isinstance(each, BaseException)]


async def tell_all(replicas: DeploymentHandle, method: str, argument: object) -> list[Any]:
    """Wait for every replica's reply, or for the error of its death."""
    try:
        return await replicas.broadcast(method, argument).results_async(return_exceptions=True)
    except DeploymentUnavailableError:
        return []
