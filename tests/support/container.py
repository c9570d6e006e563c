"""Runs the server as a restricted pod does: as PID 1 and an unknown user, with nowhere to write."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.process import COMMAND, ServerProcess, wait_for

ROOT = Path(__file__).parents[2]
UID = 1_000_770_000  # as OpenShift hands them out
UNSHARE = ["unshare", "--mount", "--pid", "--fork"]


@pytest.fixture(scope="module")
def public_folder(tiny_folder, tmp_path_factory):
    """Copy the tiny model to a folder that any user may read."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("container") / "model")
    for path in folder, *folder.iterdir():
        path.chmod(0o755)
    return folder


@pytest.fixture
def container(public_folder, tmp_path):
    """Return a command prefix that runs the command after it in isolation."""
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("needs root and unshare, to become another user in new namespaces")
    trial = subprocess.run([*UNSHARE, "--mount-proc", "true"], capture_output=True, check=False)
    if trial.returncode:
        pytest.skip(f"namespaces are not permitted here: {trial.stderr.decode().strip()}")
    # Mount each folder separately: its parent may be a home that the user cannot enter.
    folders = [sys.base_prefix, ROOT, sys.prefix, public_folder]
    script = Path(__file__).with_name("container.sh")
    environment = ["env", "-i", f"PYTHONPATH={ROOT}", "OMP_NUM_THREADS=1"]
    return [*UNSHARE, "sh", script, tmp_path, str(UID), *folders, "--", *environment]


@contextmanager
def serving(container, *args):
    """Start a server in the container. Yield it, and its front process as the host sees it."""
    with ServerProcess(*args, command=[*container, *COMMAND]) as server:
        (front,) = wait_for(psutil.Process(server.process.pid).children)
        try:
            yield server, front
        finally:
            with suppress(psutil.NoSuchProcess):
                front.kill()  # the kernel ends a namespace's other processes with its PID 1
