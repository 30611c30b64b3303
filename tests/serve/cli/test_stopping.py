"""What `dovetail serve` has done by the end of the shared server's life, and what it leaves."""

import re
import socket

import psutil
import pytest

pytestmark = pytest.mark.usefixtures("stopped_server")


def test_start_up_says_what_it_chose_on_a_line_of_its_own(server):
    line = r"^Running on cpu in bfloat16, with a window of 2048 tokens and 0\.25 GiB of KV cache"
    assert re.search(line, server.log.read_text(), re.MULTILINE)


def test_ray_adds_no_warning_of_its_own_to_a_whole_life(server):
    assert not re.findall(r"^(?:WARNING|ERROR) .* serve \d+ .*", server.log.read_text(), re.M)


def test_the_port_is_free_again_at_once(server):
    with socket.create_server(("127.0.0.1", server.port)) as listener:
        assert listener.getsockname()[1] == server.port


def test_sigterm_finishes_the_streams_and_leaves_no_process(stopped_server):
    assert stopped_server.chunks[-1].choices[0].finish_reason == "length"
    assert stopped_server.status == 0
    assert len(stopped_server.processes) > 5
    assert psutil.wait_procs(stopped_server.processes, timeout=5)[1] == []


def test_the_server_contacts_nothing_beyond_loopback_and_leaves_home_alone(server):
    folder = server.log.parent
    assert not list((folder / "home").iterdir())
    if not (folder / "strace").exists():
        pytest.skip("strace is not installed")
    peers = re.findall(r'htons\((\d+)\).*?"([^"]+)"', (folder / "strace").read_text())
    assert len(peers) > 10
    assert {host.removeprefix("::ffff:") for _, host in peers} <= {"127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in peers}


def test_every_socket_of_the_server_is_on_loopback(stopped_server):
    assert stopped_server.exposed_sockets == []
