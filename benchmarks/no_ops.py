"""The GPU engine on a machine with no GPU, with every launch as a no-op.

Triton still binds each launch's arguments and looks its variant up, so `TRITON_INTERPRET` must be
off. Tensors are in the host's memory, where weights and KV pages are never touched and so take
none. Small tensors start as zeros, so every token that is drawn is 0.
"""

import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.shapes import SHAPES, RandomWeights
from dovetail_engine.builder import build_engine
from dovetail_engine.cache import sizing
from dovetail_engine.core.engine import Engine
from dovetail_engine.layers.linear_methods import Matrix
from dovetail_engine.layers.mtp import MTP_MARK
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.text.vocabulary import Vocabulary
from dovetail_engine.worker.loading import ModelSource
from dovetail_kernels.gpu.backend import triton_kernels
from dovetail_kernels.gpu.runtime import TritonRuntime
from dovetail_kernels.interface import Kernels
from dovetail_kernels.interface.linear import Weight
from dovetail_kernels.quantised import SCHEMES
from dovetail_kernels.random_weights import random_quantised

PADDED_VOCABULARY = Vocabulary(151_669, frozenset(), lambda token: b"x")
"""Qwen3's tokenizer has fewer ids than its head has rows."""

CHIPS = {80: (108, 163), 86: (84, 99), 89: (142, 99), 90: (132, 227), 100: (148, 227)}
"""For a card of each capability, its multiprocessors and a program's KiB of shared memory."""

_CPU = torch.device("cpu")
_META = torch.device("meta")
_H100 = mock.Mock(multi_processor_count=132)
_ZEROED_BYTES = 1 << 16


class AbsentChip:
    """As much of a driver as Triton needs to choose a kernel's variant, and to compile it."""

    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)
        multiprocessors, shared_kib = CHIPS[capability]
        properties = {"multiprocessor_count": multiprocessors, "max_shared_mem": shared_kib << 10}
        self.utils = mock.Mock(get_device_properties=lambda device: properties)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


class Launch(NamedTuple):
    """A Triton kernel, a torch operator or a graph's replay. Tensors are left out."""

    name: str
    grid: tuple[int, ...] = ()
    scalars: tuple[object, ...] = ()


REPLAY = Launch("replay")


class _TorchLaunches(TorchDispatchMode):
    """Notes each operator that would be a kernel or a copy on a GPU."""

    def __init__(self, launches: "Launches") -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if not operator.is_view and "empty" not in operator.name():
            self._launches.add(operator.name())
        return operator(*arguments, **keywords or {})


class Launches:
    def __init__(self) -> None:
        self.variants: list[Variant] = []
        """Those that Triton would have compiled, in order."""
        self._log: list[Launch] | None = None

    @contextlib.contextmanager
    def recorded(self) -> Iterator[list[Launch]]:
        """The launches in this block, with torch's own. An outer block does not see them."""
        outer = self._log
        self._log = []
        try:
            with _TorchLaunches(self) if outer is None else contextlib.nullcontext():
                yield self._log
        finally:
            self._log = outer

    def add(self, name: str, grid: tuple[int, ...] = (), arguments: tuple[Any, ...] = ()) -> None:
        if self._log is not None:
            values = tree_leaves(arguments)
            scalars = tuple(v for v in values if not isinstance(v, Tensor | TensorDescriptor))
            self._log.append(Launch(name, grid, scalars))


@dataclass
class Variant:
    """Stands in for a compiled kernel in Triton's cache."""

    name: str
    key: str
    compile: Callable[[], Any]
    launches: Launches
    function = packed_metadata = None

    def launch_metadata(self, *_: object) -> None:
        pass

    def run(self, *arguments: Any) -> None:
        # Six arguments for the driver come between the grid and the kernel's own.
        self.launches.add(self.name, arguments[:3], arguments[9:])


class NoOpRuntime(TritonRuntime):
    """Its kernels choose tiles and grids as they would for an H100."""

    def __init__(self, launches: Launches) -> None:
        properties = mock.Mock(return_value=_H100)
        with mock.patch.multiple(torch.cuda, Stream=mock.Mock(), get_device_properties=properties):
            super().__init__(torch.device("cuda"))
        self.device = _CPU
        self._on_gpu = False
        self.launches = launches

    def capture(self, operations: Callable[[], object]) -> Callable[[], object]:
        operations()
        return functools.partial(self.launches.add, REPLAY.name)


@dataclass(frozen=True)
class _UntouchedMethod:
    """A linear method whose matrices are only shapes, and whose weights are never written."""

    scheme: str | None

    def concatenate(self, shapes: list[tuple[int, int]]) -> tuple[int, int]:
        return sum(rows for rows, _ in shapes), shapes[0][1]

    def select(self, data: tuple[int, int], rows: Tensor) -> tuple[int, int]:
        return len(rows), data[1]

    def equal(self, a: object, b: object) -> bool:
        return False

    def pack(self, kernels: Kernels, data: Any, bias: Tensor | None, dtype: torch.dtype) -> Weight:
        return replace(_untouched(self.scheme, data, dtype), bias=bias)

    def pack_stack(
        self, kernels: Kernels, shapes: list[Any], biases: Tensor | None, dtype: torch.dtype
    ) -> Weight:
        one = _untouched(self.scheme, shapes[0], dtype)
        return replace(one, data=one.data.expand(len(shapes), -1, -1), bias=biases)


@functools.cache  # The layers share their weights, which saves address space too.
def _untouched(scheme: str | None, shape: tuple[int, int], dtype: torch.dtype) -> Weight:
    if scheme is None:
        matrix: Any = torch.empty(shape, dtype=dtype, device=_META)
    else:
        matrix = random_quantised(SCHEMES[scheme], *shape, _META)
    weight = triton_kernels(_META).linear.pack(matrix)
    return replace(weight, data=torch.empty_like(weight.data, device=_CPU))


class _UntouchedWeights(RandomWeights):
    def __contains__(self, name: str) -> bool:
        return name == MTP_MARK

    def take_matrix(
        self, name: str, rows: int, columns: int, selected: Tensor | None = None
    ) -> Matrix:
        return Matrix(_UntouchedMethod(self.scheme), (rows, columns)).select(selected)


def _zeroing(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def zeroed(*arguments: Any, **keywords: Any) -> Tensor:
        tensor = allocate(*arguments, **keywords)
        if tensor.is_cpu and tensor.nbytes <= _ZEROED_BYTES:
            ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)  # `zero_` would count as a launch.
        return tensor

    return zeroed


@contextlib.contextmanager
def no_op_launches(capability: int = 90) -> Iterator[Launches]:
    """In this block, Triton compiles and launches nothing, and torch multiplies no matrices."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Launches cannot be no-ops under TRITON_INTERPRET=1.")
    triton.runtime.driver.set_active(AbsentChip(capability))
    launches = Launches()
    real_compile = triton.JITFunction._do_compile
    caches = []

    def new_variant(kernel: Any, key: str, signature: Any, device: int, *rest: Any) -> Variant:
        compile_it = functools.partial(real_compile, kernel, key, signature, device, *rest)
        launches.variants.append(variant := Variant(kernel.__name__, key, compile_it, launches))
        caches.append(cache := kernel.device_caches[device][0])
        cache[key] = variant
        return variant

    def product(*matrices: Tensor, out: Tensor, **_: object) -> None:
        launches.add("cuBLAS", out.shape)

    def embed(*_: object, out: Tensor) -> None:
        launches.add("index_select", out.shape)  # The kernel before it has not filled in the ids.

    empty = _zeroing(torch.empty)
    empty_like = _zeroing(torch.empty_like)
    try:
        with (
            mock.patch.object(triton.JITFunction, "_do_compile", new_variant),
            mock.patch.multiple(torch, mm=product, addmm=product, index_select=embed),
            mock.patch.multiple(torch, empty=empty, empty_like=empty_like),
            mock.patch.multiple(Tensor, is_cuda=True, new_empty=_zeroing(Tensor.new_empty)),
        ):
            yield launches
    finally:
        for cache in caches:
            cache.clear()


def no_op_kernels(launches: Launches, batch_invariant: bool = True) -> Kernels:
    runtime = NoOpRuntime(launches)
    with mock.patch("dovetail_kernels.gpu.backend.TritonRuntime", return_value=runtime):
        return triton_kernels(_CPU, batch_invariant)


def no_op_engine(
    launches: Launches,
    config: dict[str, Any] = SHAPES["Qwen3-8B"],
    scheme: str | None = None,
    vocabulary: Vocabulary = PADDED_VOCABULARY,
    **settings: Any,
) -> Engine:
    """A warmed-up engine with a GPU's defaults. `scheme` names a type of quantised weights."""
    gc.collect()  # An earlier engine's activations take real memory.
    model = model_from_config(config)
    source = ModelSource(model, _UntouchedWeights(_CPU, model, scheme), vocabulary)
    defaults = {"device": "cpu", "kv_cache_gb": 32, "async_scheduling": True, "threads": 1}
    options = EngineOptions(**defaults | settings)
    kernels = no_op_kernels(launches, options.batch_invariant)
    with (
        mock.patch("dovetail_engine.worker.loading.new_kernels", return_value=kernels),
        mock.patch("dovetail_engine.machine.available_memory", return_value=80 << 30),
        mock.patch.dict(sizing._BATCH_DEFAULTS, cpu=sizing._BATCH_DEFAULTS["cuda"]),
        # The host's own sampler launches nothing, and would wait for Numba.
        mock.patch("dovetail_engine.sampling.host.sampler.HostSampler.warm_up"),
    ):
        return build_engine(source, options)
