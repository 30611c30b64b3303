"""Python's garbage collector, in a process that makes a few short-lived objects for each token."""

import gc


def collect_garbage_less_often() -> None:
    """Call this once the process has loaded what it keeps."""
    # A collection walks every object that is not frozen, and the libraries have a great many.
    gc.collect()
    gc.freeze()
    # At the default of 700, a step's outputs are walked several times before they are freed.
    gc.set_threshold(10_000)


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames can hold images, in a cycle that only a rare full collection would free."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__
