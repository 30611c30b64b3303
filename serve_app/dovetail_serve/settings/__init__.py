"""The server's settings, and how they are read from flags, variables and files."""

from dovetail_serve.settings.errors import SettingsError
from dovetail_serve.settings.loading import load_settings
from dovetail_serve.settings.schema import Settings

__all__ = ["Settings", "SettingsError", "load_settings"]
