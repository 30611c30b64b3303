"""Turns what users send into requests. The server and the Python API both use `InputProcessor`."""
