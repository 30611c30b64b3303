"""The report of `dovetail doctor`: the machine, the kernels that it uses, and a check of each."""

import platform
from collections import defaultdict
from importlib import metadata

import torch
from llvmlite import binding

from dovetail_engine import machine
from dovetail_engine.cache.capacity import GIB
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.worker.device import choose_device, choose_dtype
from dovetail_kernels import checks
from dovetail_kernels.backends import interpreting, new_kernels
from dovetail_kernels.cpu.linear import tiles
from dovetail_kernels.cpu.runtime.native import LANES
from dovetail_kernels.quantised import SCHEMES
from dovetail_serve.settings import Settings

_PACKAGES = ("dovetail-serve", "torch", "numba", "triton", "transformers", "ray")
_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "neon": "NEON", "sse2": "SSE2"}
_SAMPLING = {
    "auto": "on the device; plug-ins and adaptive sampling on the host or in the pool",
    "host": "on the host",
    "pool": "in the pool of Ray actors",
}


def examine(settings: Settings) -> list[str]:
    """Print the report, each line as soon as it is known. Returns the checks that failed."""
    _say("versions", ", ".join([f"python {platform.python_version()}", *map(_version, _PACKAGES)]))
    options = settings.engine_options()
    device = choose_device(options)
    cores = machine.available_cores()
    threads = settings.local_threads()
    try:
        interpreted = device.type == "cpu" and interpreting()
        kernels = new_kernels(
            device,
            threads,
            options.batch_invariant,
            options.precision,
            options.tuning_dir,
            options.kv_cache_dtype,
        )
    except (ValueError, ImportError) as error:
        raise ModelError(f"The kernels cannot be loaded: {error}") from error
    dtype = choose_dtype(options, torch.bfloat16)

    _say("device", _gpu(device) if device.type == "cuda" else _processor())
    _say("vectors", _vectors())
    _say("threads", f"{threads} for each replica, of {cores} usable cores")
    _say("path", _path(device, interpreted, options.batch_invariant))
    _say("sampling", _SAMPLING[options.sampling_path])
    print("\nThe first run compiles the kernels, which may take a few minutes.", flush=True)
    _say("tiles", kernels.tuning.describe_table() if kernels.tuning else _tiles(options.precision))
    weights = str(dtype).removeprefix("torch.")
    cache = " and an FP8 KV cache" if kernels.kv_cache_dtype == "fp8" else ""
    print(f"Each kernel against its reference, with {weights} weights{cache}.")

    failed = []
    target = checks.CheckTarget(kernels, dtype)
    for check in checks.CHECKS:
        passed, detail = checks.run(check, target)
        print(f"  {'ok' if passed else 'FAILED':<8}{check.name:<25}{detail}", flush=True)
        if not passed:
            failed.append(check.name)
    if kernels.tuning:
        none = "the interpreter checks no tile" if interpreted else "no tile of these shapes"
        for warning in kernels.tuning.dropped_tiles() or [none]:
            _say("dropped", warning)
    if not failed:
        print(f"All {len(checks.CHECKS)} checks pass.")
    return failed


def _say(label: str, text: str) -> None:
    print(f"{label:<10}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _processor() -> str:
    name = f"{platform.machine()} {binding.get_host_cpu_name()}"
    room = machine.available_memory()
    return f"cpu: {name}, {room / GIB:.1f} GiB available"


def _gpu(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    kind = f"sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"
    return f"{device}: {gpu.name}, {kind}, {gpu.total_memory / GIB:.1f} GiB"


def _vectors() -> str:
    features = binding.get_host_cpu_features()
    name = next((name for flag, name in _VECTORS.items() if features.get(flag)), "generic")
    return f"{name}; the CPU kernels work on {LANES} floats at a time"


def _tiles(precision: str) -> str:
    if precision == "precise":
        return "precision is precise: fp32 for float weights, and int16 for quantised ones"
    used: defaultdict[str, list[str]] = defaultdict(list)
    for name, stored in {"bf16": torch.bfloat16, **SCHEMES}.items():
        used[tiles.fast_tile(stored) or "fp32"].append(name)
    return "; ".join(f"{tile} for {', '.join(names)}" for tile, names in used.items())


def _path(device: torch.device, interpreted: bool, batch_invariant: bool) -> str:
    if device.type == "cuda":
        kernels = "Triton kernels" if batch_invariant else "Triton kernels and cuBLAS"
        return f"{kernels}, with decode steps replayed from CUDA graphs"
    if interpreted:
        return "Triton kernels in Triton's interpreter, which is slow and meant for tests"
    if torch.cuda.is_available():
        return "Numba kernels on the CPU, as asked, though there is a GPU"
    why = "torch sees no GPU" if torch.version.cuda else "this torch is a CPU-only build"
    return f"Numba kernels on the CPU ({why})"
