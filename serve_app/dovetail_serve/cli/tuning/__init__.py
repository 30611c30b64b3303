"""The work of `dovetail tune`."""
