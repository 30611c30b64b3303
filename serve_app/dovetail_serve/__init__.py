"""Dovetail on Ray Serve: `serve run dovetail_serve:app model=MODEL`."""

from dovetail_serve.app import app

__all__ = ["app"]
