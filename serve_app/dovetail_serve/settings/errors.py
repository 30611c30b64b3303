"""The error of everything that reads settings."""


class SettingsError(ValueError):
    """Settings are unknown or have bad values. The message has one line for each."""
