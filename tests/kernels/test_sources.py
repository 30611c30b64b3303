"""The digest of the GPU kernels follows all of their source, and nothing else."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import dovetail_kernels
from dovetail_kernels.sources import gpu_source_digest

PACKAGE = Path(dovetail_kernels.__file__).parent


def test_it_changes_with_the_kernels_and_what_they_import_but_not_with_the_cpus(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "a", ignore=shutil.ignore_patterns("__pycache__"))
    kernels = [*copy.glob("gpu/**/*.py")]
    imports = re.findall(r"from dovetail_kernels\b.*", "".join(p.read_text() for p in kernels))
    imported = {copy / f"{word}.py" for line in imports for word in re.findall(r"\w+", line)}
    shared = [path for path in imported if path.exists()]
    assert copy / "draw.py" in shared
    digests = [gpu_source_digest(copy)]
    for path in [*kernels, *shared, copy / "cpu/backend.py"]:
        path.write_text(path.read_text() + "CHANGED = 1\n", newline="\r\n")
        digests.append(gpu_source_digest(copy))
    assert digests[0] == gpu_source_digest()
    assert digests[-1] == digests[-2]
    assert len(set(digests)) == len(digests) - 1


def test_it_does_not_import_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "from dovetail_kernels.sources import gpu_source_digest; print(gpu_source_digest())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == gpu_source_digest()
