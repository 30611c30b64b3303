"""What a compiled kernel uses of a chip, as Triton's own `cuobjdump` reads it from the cubin."""

import re
import subprocess
import tempfile

import triton

from tests.kernels.arithmetic import arithmetic_of


def resources_of(compiled):
    """`spilled` is the bytes of each thread that ptxas has put in memory, for want of registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        printed = subprocess.check_output(command, text=True)
    used = {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", printed)}
    source = compiled.src
    constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
    return {
        "kernel": compiled.name,
        "chip": compiled.metadata.target.arch,
        "types": [kind for kind in source.signature.values() if kind != "constexpr"],
        "constants": repr(constants),
        "arithmetic": arithmetic_of(compiled),
        "warps": compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
    }
