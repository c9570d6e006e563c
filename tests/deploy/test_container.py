"""The server as a restricted pod runs it: PID 1, an unknown user, and nowhere to write."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.deploy.manifests import ROOT
from tests.support.process import COMMAND, ServerProcess, wait_for

UID = 1_000_770_000  # as OpenShift hands them out
UNSHARE = ["unshare", "--mount", "--pid", "--fork"]


@pytest.fixture(scope="module")
def model(tiny_folder, tmp_path_factory):
    """A copy that any user may read."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("container") / "model")
    for path in folder, *folder.iterdir():
        path.chmod(0o755)
    return folder


@pytest.fixture
def container(model, tmp_path):
    """The start of a command line that runs the rest in isolation."""
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("needs root and unshare, to become another user in new namespaces")
    trial = subprocess.run([*UNSHARE, "--mount-proc", "true"], capture_output=True, check=False)
    if trial.returncode:
        pytest.skip(f"namespaces are not permitted here: {trial.stderr.decode().strip()}")
    # Each is mounted by itself, since its parent may be a home that the user cannot enter.
    folders = [sys.base_prefix, ROOT, sys.prefix, model]
    script = Path(__file__).with_name("container.sh")
    environment = ["env", "-i", f"PYTHONPATH={ROOT}", "OMP_NUM_THREADS=1"]
    return [*UNSHARE, "sh", script, tmp_path, str(UID), *folders, "--", *environment]


@contextmanager
def serving(container, *args):
    """The server, and its front as the host sees it."""
    with ServerProcess(*args, command=[*container, *COMMAND]) as server:
        (front,) = wait_for(psutil.Process(server.process.pid).children)
        try:
            yield server, front
        finally:
            with suppress(psutil.NoSuchProcess):
                front.kill()  # the kernel ends a namespace's other processes with its PID 1


def test_the_container_is_as_bare_as_it_claims(container):
    script = """
        echo $$ $(id -u) ${HOME-homeless} $(getent passwd $(id -u) || echo nameless)
        find / /tmp -maxdepth 1 -type d -writable
        df --output=size -BM /dev/shm | tail -1
    """
    output = subprocess.check_output([*container, "/bin/sh", "-c", script], text=True)
    assert output.split() == ["1", str(UID), "homeless", "nameless", "64M"]


@pytest.mark.parametrize("tp_size", [1, 2])
def test_it_serves_and_stops_on_sigterm(container, model, tp_size):
    with serving(container, model, "--device", "cpu", "--tp-size", tp_size) as (server, front):
        assert len(server.wait_ready().generate("Hello", ignore_eos=True)["output_ids"]) == 8
        front.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
        assert "Traceback" not in server.log


def test_sigterm_stops_it_as_soon_as_the_port_is_open(container, model):
    """The kernel drops a signal to PID 1 that has no handler yet."""

    def listening():
        assert server.process.poll() is None, server.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == 0

    with serving(container, model, "--device", "cpu") as (server, front):
        wait_for(listening)
        front.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
