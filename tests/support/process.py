"""The real command in a real process, on a loopback port."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import httpx
import psutil

from tests.support.ports import reserve_port

COMMAND = [sys.executable, "-m", "launcher"]
# Each poll of /startup costs the client and the server about 3 ms of CPU time, and a start on a
# busy machine takes seconds.
STARTUP_POLL_SECONDS = 0.1
# Loading the certificate authorities takes 35 ms, so all clients share one context.
_tls_context = functools.cache(functools.partial(httpx.create_ssl_context, trust_env=False))


def run_command(*args, env=None, timeout=120):
    """For a command that ends by itself."""
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def wait_for(condition, timeout=60, interval=0.02):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(interval)
    return value


class ServerProcess:
    """Starts at once. As a context manager, it kills on exit whatever is still running."""

    def __init__(self, *args, env=None, command=COMMAND, **popen):
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, verify=_tls_context()
        )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "--port", str(self.port), *map(str, args)],
            env=os.environ | (env or {}),
            stdout=self._log,
            stderr=self._log,
            **popen,
        )

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type is not None:
            self._print_diagnosis()
        self.process.kill()
        self.process.wait()
        self.http.close()
        self._log.close()

    def _print_diagnosis(self):
        """Print what a failed test needs: the cause may be in a server that it never looked at."""
        status = self.process.poll()
        print(f"Server on port {self.port}, exit status {status}:\n{self.log[-4000:]}")
        if status is None:
            with suppress(httpx.HTTPError):
                print(self.http.get("/startup", timeout=2).text)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def ranks(self):
        ranks = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # the one that prefetches may just have ended
                ranks += [child] * ("launcher.worker" in child.cmdline())
        return sorted(ranks, key=lambda child: child.pid)

    def startup(self):
        """The body of /startup, or None while the port is not open yet."""
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/startup").json()
        except httpx.TransportError:
            return None

    def wait_ready(self, interval=STARTUP_POLL_SECONDS):
        wait_for(lambda: (self.startup() or {}).get("state") == "ready", 120, interval)
        return self

    def wait_settled(self):
        """Ready, and done with what follows that, such as detaching from the files."""
        self.wait_ready()
        busy = {"pending", "running"}
        wait_for(lambda: not busy & {phase["state"] for phase in self.startup()["phases"]}, 120)
        return self

    def generate(self, prompt, **sampling):
        """Greedy, unless told otherwise. The prompt is text or ids."""
        key = "text" if isinstance(prompt, str) else "input_ids"
        sampling = {"temperature": 0, "max_new_tokens": 8} | sampling
        response = self.http.post("/generate", json={key: prompt, "sampling_params": sampling})
        assert response.status_code == 200, response.text
        return response.json()
