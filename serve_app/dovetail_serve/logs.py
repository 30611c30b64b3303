"""Where Dovetail's own log lines go."""

import logging
import sys


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.__stderr__)  # Serve may have sent sys.stderr to a file.
    for package in ("dovetail_serve", "dovetail_engine", "dovetail_kernels"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
