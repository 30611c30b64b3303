"""The work of `dovetail batch` and `dovetail verify`."""
