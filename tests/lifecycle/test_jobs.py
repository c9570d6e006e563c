"""A do-and-exit run exits 0 only if it did its job."""

import signal
import sys
from tempfile import TemporaryDirectory

import pytest

from tests.support.editing import to_pickle
from tests.support.fake_hub import NAME, FakeHub
from tests.support.gate import Gate
from tests.support.models import copy_checkpoint
from tests.support.process import COMMAND, ServerProcess, run_command

THROUGH_SERVE = """
import signal, sys, launcher
from launcher.settings.parse import parse
try:
    launcher.serve(parse(sys.argv[1:], {}))
except launcher.LaunchError as error:
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    sys.exit(str(error))
"""


@pytest.mark.parametrize(
    ("command", "number"),
    [(COMMAND, signal.SIGTERM), ([sys.executable, "-c", THROUGH_SERVE], signal.SIGINT)],
    ids=["command", "serve"],
)
@pytest.mark.parametrize(
    ("job", "phase"),
    [("--dry-run", "resolve"), ("--download-only", "download"), ("--warm-cache", "resolve")],
)
def test_a_job_that_is_stopped_fails(tiny_folder, tmp_path, command, number, job, phase):
    gate = Gate(tmp_path, phase)
    with ServerProcess(tiny_folder, job, env=gate.env, command=command) as run:
        gate.wait(run)
        run.process.send_signal(number)
        assert run.process.wait(20) == 1
        assert f"Stopped by a signal before {job} was done" in run.log.splitlines()[-1]
        assert "Traceback" not in run.log


@pytest.mark.parametrize("job", [["--download-only"], []])
def test_a_download_that_stands_still_has_a_deadline(tiny_folder, job):
    with FakeHub() as hub, TemporaryDirectory() as cache:
        hub.publish(tiny_folder)
        hub.flowing.clear()
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        flags = ("--download-dir", cache, "--watchdog-timeout", 0.5, "--port", 0)
        result = run_command(NAME, *job, *flags, env=env, timeout=30)
    assert result.returncode == 1
    assert "(--watchdog-timeout) during download" in result.stderr.splitlines()[-1]


def test_warm_cache_fails_on_a_full_disk(tiny_folder, tmp_path):
    to_pickle(folder := copy_checkpoint(tiny_folder, tmp_path / "model"))
    gate = Gate(tmp_path)
    gate.fill_the_disk()
    flags = ("--warm-cache", "--load-format", "npcache", "--cache-dir", tmp_path / "cache")
    result = run_command(folder, *flags, env=gate.env)
    assert result.returncode == 1
    assert "No space left on device" in result.stderr.splitlines()[-1]
    assert "--cache-dir" in result.stderr.splitlines()[-1]
