"""The server's port, and those of the tests, stay theirs until something listens."""

import errno
import socket
import subprocess
import sys

import pytest

from dovetail_serve.cli.ports import reserved_port
from dovetail_serve.settings import SettingsError
from tests.serve.running import ROOT, free_port


def test_a_port_is_taken_from_the_check_on_though_nothing_listens_yet():
    port = free_port()
    with reserved_port("127.0.0.1", port):
        with pytest.raises(SettingsError, match="already in use"), reserved_port("127.0.0.1", port):
            pass
        with socket.socket() as other, pytest.raises(OSError) as raised:
            other.bind(("127.0.0.1", port))
        assert raised.value.errno == errno.EADDRINUSE
        socket.create_server(("127.0.0.1", port), reuse_port=True).close()  # As the ingress binds.
    with reserved_port("127.0.0.1", port):
        pass


def test_a_tests_port_is_given_to_no_other_process():
    port = free_port()
    code = f"from tests.serve import running as r; r.PORTS = [{port}]; r.free_port()"
    other = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert f"Every port of [{port}] is taken" in other.stderr
