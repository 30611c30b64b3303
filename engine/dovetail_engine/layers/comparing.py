"""Compares two models that have no weights yet, by all that their layers were built with."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor


def differences(first: object, second: object, name: str = "model") -> Iterator[str]:
    """A sentence's worth on each setting that differs, apart from the type of stored weights."""
    if isinstance(first, torch.dtype):
        return
    if type(first) is not type(second):
        yield f"{name} is {second!r:.60}, not {first!r:.60}"
    elif isinstance(first, Tensor) and isinstance(second, Tensor):
        if not first.equal(second):
            yield f"{name} differs"
    elif (ours := _parts(first)) is None or (theirs := _parts(second)) is None:
        if first != second:
            yield f"{name} is {second!r:.60}, not {first!r:.60}"
    elif ours.keys() != theirs.keys():
        yield f"{name} has {len(theirs)} parts, not {len(ours)}"
    else:
        for key, part in ours.items():
            yield from differences(part, theirs[key], f"{name}.{key}".replace("._", "."))


def _parts(value: object) -> Mapping[object, object] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return getattr(value, "__dict__", None)
