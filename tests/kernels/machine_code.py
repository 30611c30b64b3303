"""Reads a compiled kernel's machine code, with Triton's own `nvdisasm`."""

import re
import subprocess
import tempfile
from collections import Counter

import triton

TENSOR_CORE_OPCODES = ("HMMA", "HGMMA", "QGMMA")

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)(.*)")
_LABEL = re.compile(r"\s*(\.L_x_\d+):")
_TARGET = re.compile(r"`\((\.L_x_\d+)\)")


def loops_of(compiled, shortest_path=False):
    """The opcodes in each loop, counted, in the order of the loops' ends.

    With `shortest_path`, what a branch inside the loop can jump over is left out.
    """
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    opcodes = []
    labels = {}
    loops = []
    jumps = []
    for line in printed.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction[1])
            target = _TARGET.search(instruction[2])
            if instruction[1] == "BRA" and target and target[1] in labels:
                body = set(range(labels[target[1]], len(opcodes)))
                for start, end in jumps:
                    if shortest_path and start in body and end in labels:
                        body -= set(range(start + 1, labels[end]))
                loops.append(Counter(opcodes[index] for index in body))
            elif instruction[1] == "BRA" and target:
                jumps.append((len(opcodes) - 1, target[1]))
    # A wait for a barrier lies after the kernel's end and jumps back, but is no loop.
    return [loop for loop in loops if not loop["EXIT"]]


def product_loops(compiled, shortest_path=False):
    """The loops that use tensor cores, shortest first."""
    loops = loops_of(compiled, shortest_path)
    using = (loop for loop in loops if any(map(loop.get, TENSOR_CORE_OPCODES)))
    return sorted(using, key=Counter.total)
