"""Tokens a second on published shapes, beside vLLM, published figures and the targets."""

import contextlib
import copy
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks.contender import MARK, WARNING, Job, Load
from benchmarks.shapes import SHAPES, kv_bytes, toy_sized, weight_bytes
from dovetail_engine.loader.config import model_from_config
from dovetail_engine.protocol.options import EngineOptions

_GIB = 2**30
_WORKING_BYTES = 3 * _GIB  # This stands for activations, graphs and kernels.
_LOG_LINES = 40
_RUNS = 3


class Row(NamedTuple):
    """A load, with figures for an H100. The published one is without batch invariance."""

    load: Load
    published: int
    target: int
    publisher: str = "vLLM"


@dataclass(frozen=True)
class Case:
    name: str
    config: dict[str, Any]
    rows: list[Row]
    scheme: str | None = None
    quantised: str = "layers."
    """As in published checkpoints, the embedding and the head stay floats."""


def _streams(count: int) -> Load:
    return Load(count, prompt=128, output=1024)


_QWEN3_8B = SHAPES["Qwen3-8B"] | {"architectures": ["Qwen3ForCausalLM"]}
CASES = [
    Case(
        "Qwen3-8B bf16",
        _QWEN3_8B,
        [
            Row(_streams(1), published=146, target=170),
            Row(_streams(32), published=3_910, target=4_200),
            Row(_streams(256), published=13_567, target=13_600),
            Row(Load(1, prompt=8192, output=1), published=32_300, target=32_300),
        ],
    ),
    Case("Qwen3-8B FP8", _QWEN3_8B, [Row(_streams(1), published=214, target=250)], "FP8"),
    Case(
        "Qwen3-8B int4",
        _QWEN3_8B,
        [Row(_streams(1), published=255, target=320, publisher="SGLang, Llama-3.1-8B")],
        "INT4",
    ),
    Case(
        "Qwen3-30B-A3B bf16",
        SHAPES["Qwen3-30B-A3B"] | {"architectures": ["Qwen3MoeForCausalLM"]},
        [Row(_streams(1), published=223, target=280)],
    ),
    Case(
        "gpt-oss-20b MXFP4",
        SHAPES["gpt-oss-20b"] | {"architectures": ["GptOssForCausalLM"]},
        [Row(_streams(1), published=248, target=300)],
        "MXFP4",
        quantised=".experts.",
    ),
]

_QUANTIZATION_CONFIGS = {
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "INT4": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        # vLLM would learn these from the weights' files, and there are none.
        "modules_in_block_to_quantize": [
            [f"self_attn.{name}_proj" for name in "qkvo"],
            [f"mlp.{name}_proj" for name in ("gate", "up", "down")],
        ],
    },
    "MXFP4": {"quant_method": "mxfp4"},
}


def toy(case: Case) -> Case:
    """The same family and format, small enough for the interpreter."""

    def small(load: Load) -> Load:
        return Load(load.streams.bit_length() // 4 + 1, prompt=2, output=min(load.output, 2))

    rows = [row._replace(load=small(row.load)) for row in case.rows]
    return replace(case, config=toy_sized(case.config), rows=rows)


def bytes_needed(case: Case, load: Load) -> int:
    model = model_from_config(case.config)
    cache = load.streams * (load.prompt + load.output) * kv_bytes(model)
    return weight_bytes(model, case.scheme) + cache + _WORKING_BYTES


def write_config(case: Case, folder: str) -> None:
    """A checkpoint with no weights, from which vLLM makes random ones."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(case.config))
    if case.scheme:
        config.quantization_config = _QUANTIZATION_CONFIGS[case.scheme]
    config.save_pretrained(folder)


class Entrant(NamedTuple):
    name: str
    engine: str
    python: str = sys.executable
    batch_invariant: bool = True


DEFAULT = Entrant("Dovetail", "dovetail")
NOT_INVARIANT = Entrant("Dovetail with `--no-batch-invariant`", "dovetail", batch_invariant=False)


def _environment(entrant: Entrant) -> dict[str, str]:
    """vLLM runs tools of its own environment. Unless told, it reports its use over the network."""
    path = os.pathsep.join([str(Path(entrant.python).parent), os.environ.get("PATH", os.defpath)])
    return os.environ | {"PATH": path, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def _output_of(entrant: Entrant, job: Job, seconds: float) -> Iterator[str]:
    """Each line as it is printed. An engine's own processes end with it, and so free the card."""
    process = subprocess.Popen(
        [entrant.python, "-m", "benchmarks.contender", json.dumps(job._asdict())],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=_environment(entrant),
        process_group=0,
    )
    late = threading.Event()

    def end_group() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def watch() -> None:
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            late.set()
        end_group()

    threading.Thread(target=watch, daemon=True).start()
    with process:
        try:
            yield from process.stdout or ()
        except BaseException:
            end_group()
            raise
    yield "Stopped: out of time.\n" if late.is_set() else f"Exit status {process.returncode}.\n"


class Race:
    """One engine runs at a time. Dovetail's figures come first, since a run may be cut short."""

    def __init__(
        self, cases: list[Case], card_bytes: float, vllm_python: str | None, runs: int = _RUNS
    ) -> None:
        self._cases = cases
        self._room = card_bytes * EngineOptions.gpu_memory_utilization
        self._vllm = Entrant("vLLM", "vllm", vllm_python) if vllm_python else None
        self._runs = runs
        self._rates: dict[tuple[Entrant, str, Load], list[float]] = {}
        self._warnings: list[str] = []
        self.failures: dict[tuple[Entrant, str], str] = {}
        """The last lines that an entrant printed, by it and the case's name."""

    def run(self, seconds: float) -> Iterator[str]:
        """Says what happens as it does. `seconds` is the limit for one engine on one model."""
        for entrant in filter(None, (DEFAULT, self._vllm, NOT_INVARIANT)):
            for case in self._cases:
                if loads := [row.load for row in case.rows if not self._misfit(case, row.load)]:
                    yield f"Starting {entrant.name} on {case.name}."
                    yield from self._time(entrant, case, loads, seconds)

    def _time(
        self, entrant: Entrant, case: Case, loads: list[Load], seconds: float
    ) -> Iterator[str]:
        log: deque[str] = deque(maxlen=_LOG_LINES)
        with tempfile.TemporaryDirectory() as folder:
            write_config(case, folder)
            job = Job(
                engine=entrant.engine,
                config=case.config,
                scheme=case.scheme,
                quantised=case.quantised,
                folder=folder,
                batch_invariant=entrant.batch_invariant,
                window=self._window(case, loads),
                loads=loads,
                runs=self._runs,
            )
            for line in _output_of(entrant, job, seconds):
                if line.startswith(WARNING):
                    self._warnings.append(f"- On {case.name}, {line.strip()}")
                if not line.startswith(MARK):
                    log.append(line)
                    continue
                sizes, times = json.loads(line.removeprefix(MARK))
                load = Load(*sizes)
                self._rates[entrant, case.name, load] = [load.timed_tokens / t for t in times]
                yield f"{_describe(load)}: {self._figure(entrant, case, load)} tokens a second."
        if any((entrant, case.name, load) not in self._rates for load in loads):
            self.failures[entrant, case.name] = "".join(log)
            yield f"{entrant.name} failed on {case.name}."

    def _window(self, case: Case, loads: list[Load]) -> int | None:
        """vLLM does not start unless its cache holds the whole window."""
        whole = Load(1, prompt=case.config["max_position_embeddings"], output=0)
        if self._misfit(case, whole):
            return max(load.prompt + load.output for load in loads)
        return None

    def _misfit(self, case: Case, load: Load) -> str | None:
        needed = bytes_needed(case, load)
        if needed <= self._room:
            return None
        return f"skipped: needs {needed / _GIB:.0f} GiB, and may use {self._room / _GIB:.0f}"

    def _median(self, entrant: Entrant | None, case: Case, load: Load) -> float | None:
        rates = entrant and self._rates.get((entrant, case.name, load))
        return statistics.median(rates) if rates else None

    def _figure(self, entrant: Entrant | None, case: Case, load: Load) -> str:
        if entrant is None:
            return "not installed"
        if rates := self._rates.get((entrant, case.name, load)):
            return f"{statistics.median(rates):,.0f} ({min(rates):,.0f}–{max(rates):,.0f})"
        return "failed" if (entrant, case.name) in self.failures else "not run yet"

    def _cells(self, case: Case, row: Row) -> list[str]:
        load = row.load
        known = [f"{row.published:,} ({row.publisher})", f"{row.target:,}"]
        if misfit := self._misfit(case, load):
            return [case.name, _describe(load), misfit, "", "", *known, "", "", ""]
        ours = self._median(DEFAULT, case, load)
        return [
            case.name,
            _describe(load),
            self._figure(DEFAULT, case, load),
            self._figure(self._vllm, case, load),
            _ratio(ours, self._median(self._vllm, case, load)),
            *known,
            _ratio(ours, row.target),
            self._figure(NOT_INVARIANT, case, load),
            _ratio(self._median(NOT_INVARIANT, case, load), ours),
        ]

    def markdown(self) -> str:
        columns = ["model", "load", "Dovetail", "vLLM", "Dovetail ÷ vLLM", "published, H100"]
        columns += ["target, H100", "Dovetail ÷ target", "`--no-batch-invariant`", "its gain"]
        rows = [self._cells(case, row) for case in self._cases for row in case.rows]
        lines = [
            f"Tokens a second on random weights: the median and range of {self._runs} runs, after "
            "one to warm up. A run is timed from the arrival of all its requests to their last "
            "token. Both engines get the same prompts and sampler, and have default settings, "
            "but for a context window that is cut if the card cannot hold it. Only Dovetail's "
            "defaults give the same bits in any batch.\n",
            *(f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows]),
        ]
        if self._warnings:
            lines += ["", *dict.fromkeys(self._warnings)]
        for (entrant, name), log in self.failures.items():
            lines.append(f"\n### {entrant.name} failed on {name}\n\n```\n{log}```")
        return "\n".join(lines)


def _describe(load: Load) -> str:
    if load.output == 1:
        return f"a prompt of {load.prompt:,}"
    return f"{load.streams} × {load.prompt} in, {load.output:,} out"


def _ratio(a: float | None, b: float | None) -> str:
    return f"{a / b:.2f}×" if a and b else ""
