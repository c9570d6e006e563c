"""The server as a restricted pod runs it: PID 1, an unknown user, and nowhere to write."""

import signal
import socket
import subprocess

import pytest

from tests.support.container import UID, serving
from tests.support.process import wait_for


def test_the_container_is_as_bare_as_it_claims(container):
    script = """
        echo $$ $(id -u) ${HOME-homeless} $(getent passwd $(id -u) || echo nameless)
        find / /tmp -maxdepth 1 -type d -writable
        df --output=size -BM /dev/shm | tail -1
    """
    output = subprocess.check_output([*container, "/bin/sh", "-c", script], text=True)
    assert output.split() == ["1", str(UID), "homeless", "nameless", "64M"]


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_it_serves_and_stops_on_sigterm(container, public_folder, tp_size):
    flags = ("--device", "cpu", "--tp-size", tp_size)
    with serving(container, public_folder, *flags) as (server, front):
        assert len(server.wait_ready().generate("Hello", ignore_eos=True)["output_ids"]) == 8
        front.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
        assert "Traceback" not in server.log


def test_sigterm_stops_it_as_soon_as_the_port_is_open(container, public_folder):
    """The kernel drops a signal to PID 1 that has no handler yet."""

    def listening():
        assert server.process.poll() is None, server.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == 0

    with serving(container, public_folder, "--device", "cpu") as (server, front):
        wait_for(listening)
        front.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
