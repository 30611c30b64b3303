"""Dovetail on Ray Serve: `serve run dovetail_serve:app model=MODEL`."""

from dovetail_serve.app import app
from dovetail_serve.ingress.errors import ApiError

__all__ = ["ApiError", "app"]
