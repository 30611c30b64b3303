"""Outside programs for the deployment checks, which skip where one is missing."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.serve.waiting import wait_until

ROOT = Path(__file__).parents[2]

_PACKAGES = {
    "etcd": "conda-forge's etcd",
    "kube-apiserver": "conda-forge's kubernetes-server",
    "kubectl": "conda-forge's kubernetes-client",
    "openssl": "Debian's openssl",
    "prometheus": "Debian's prometheus",
    "promtool": "Debian's prometheus",
}


def require(*names):
    for name in names:
        if not shutil.which(name):
            pytest.skip(f"{name} is not on PATH: it comes with {_PACKAGES[name]}")


def run(name, *arguments, stdin=None, check=True):
    require(name)
    command = [name, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextlib.contextmanager
def daemon(name, *arguments, folder, ready):
    require(name)
    log = folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen([name, *arguments], stdout=output, stderr=output, cwd=folder)
    try:
        wait_until(lambda: process.poll() is not None or ready())
        assert process.poll() is None, log.read_text()
        yield
    finally:
        process.kill()
        process.wait()
