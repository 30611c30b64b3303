"""The server's settings, and how they are read from flags, variables and files."""

from dovetail_serve.settings.loading import SettingsError, load_settings, unknown_name
from dovetail_serve.settings.schema import Settings

__all__ = ["Settings", "SettingsError", "load_settings", "unknown_name"]
