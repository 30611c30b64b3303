"""Finds what a CUDA graph cannot hold, in a function that is about to be captured."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# On a CPU tensor these reach no operator, so the dispatcher would not see them.
_COPIES_TO_HOST = {"tolist", "numpy", "cpu", "__array__"}


class CaptureError(AssertionError):
    """It is not a RuntimeError, after which the engine would go on without graphs."""


def _storages(values):
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.allocations = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        waits = bool(_WAITS_FOR_VALUES & {*operator.tags})
        if operator is aten.index.Tensor:  # Only a mask makes its shape depend on values.
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits:
            raise CaptureError(f"{operator} reads the device's values on the host.")
        if operator is aten.lift_fresh.default:
            raise CaptureError("A tensor is made from the host's values, which a replay keeps.")
        result = operator(*arguments, **keywords or {})
        if not operator.is_view:
            inputs = _storages([arguments, keywords])
            new = (tensor for at, tensor in _storages(result).items() if at not in inputs)
            self.allocations += [(str(operator), tensor.nbytes) for tensor in new]
        return result


class _Methods(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in _COPIES_TO_HOST:
            raise CaptureError(f"{function.__name__} reads the device's values on the host.")
        return function(*arguments, **keywords or {})


def allocations_of(operations):
    """Run a function, and list the operator and bytes of each tensor that it allocates."""
    with _Methods(), _Operators() as operators:
        operations()
    return operators.allocations


def checked_capture(runtime, operations, allocations):
    """`capture` for `NoOpRuntime`. Each replay must launch just what the function would then."""
    operations()
    with runtime.launches.recorded() as captured:
        allocations.append(allocations_of(operations))

    def replay():
        with runtime.launches.recorded() as wanted:
            operations()
        if wanted != captured:
            stale = next((a for a, b in zip(wanted, captured, strict=False) if a != b), "a launch")
            raise CaptureError(f"The step needs {stale}, which its graph does not hold.")
        runtime.launches.add("replay")

    return replay
