"""What the benchmarks share: a timed process, a light HTTP client, and the order of runs."""

import http.client
import json
import os
import platform
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from tests.support.ports import reserve_port

LAUNCH_SERVER = [sys.executable, "-m", "launcher"]


def latin_square(items, rounds):
    """Order the rounds so that each item takes every place, and follows every other, equally often.

    This is a Williams design. The predecessor matters, since a run inherits its free memory.
    """
    items = list(items)
    count = len(items)
    first = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(count)]
    for turn in range(rounds):
        order = first[::-1] if count % 2 and turn // count % 2 else first
        yield from (items[(index + turn) % count] for index in order)


def ratio(ours, theirs):
    """Return the median of each round's ratio, which cancels the machine's drift."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


def stolen_seconds():
    """Return the CPU time that a virtual machine's host has taken from it since it booted."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def print_table(header, rows):
    rows = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def request(port, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1800)
    try:
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(
            "GET" if body is None else "POST", path, body and json.dumps(body), headers
        )
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


class Process:
    """A child process, timed from just before its exec. A server's command gets a `--port`."""

    def __init__(self, command, *, server=True, env=None, cwd=None, before_exec=None):
        self.port = reserve_port()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.began = time.perf_counter()
        self.child = subprocess.Popen(
            [*map(str, command), *(["--port", str(self.port)] if server else [])],
            stdin=None if server else subprocess.PIPE,
            stdout=self.log if server else subprocess.PIPE,
            stderr=self.log,
            # Without cached bytecode, every start would compile its imports.
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {}),
            cwd=cwd,
            preexec_fn=before_exec,  # noqa: PLW1509
            process_group=0,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        while self._group_lives():
            time.sleep(0.01)
        self.log.close()

    def _group_lives(self):
        for stat in Path("/proc").glob("[0-9]*/task/*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.child.pid and state != "Z":
                    return True
        return False

    def elapsed(self):
        return time.perf_counter() - self.began

    def wait_port(self):
        while True:
            self._check_alive()
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return self.elapsed()
            time.sleep(0.005 if self.elapsed() < 1 else 0.02)

    def wait_log(self, text):
        while text.encode() not in os.pread(self.log.fileno(), 1 << 20, 0):
            self._check_alive()
            time.sleep(0.01)

    def until_ok(self, path, body=None, headers=None):
        try:
            while (answer := request(self.port, path, body, headers))[0] == 503:
                self._check_alive()
                time.sleep(0.005 if self.elapsed() < 1 else 0.01)
        except ConnectionError as error:
            raise RuntimeError(f"{self.child.args} stopped answering:\n{self.output()}") from error
        if answer[0] != 200:
            raise RuntimeError(f"{path}: {answer}")
        return json.loads(answer[1] or "null")

    def wait_settled(self):
        """Wait until launch-server is ready and has finished its background phases."""
        self.wait_port()
        self.until_ok("/readyz")
        while any(p["end_s"] is None for p in self.until_ok("/startup")["phases"]):
            time.sleep(0.1)
        # The child that loads a large vocabulary exits once the server has been idle for a while.
        deadline = self.elapsed() + 30
        while any("proxy_process" in command for command in self._read("cmdline")):
            if self.elapsed() > deadline:
                raise RuntimeError("the tokenizer's child process did not exit")
            time.sleep(0.1)

    def memory_bytes(self, kind="Pss_Anon"):
        """Sum a field of smaps_rollup over the process and its children. Pss counts a page once."""
        found = (re.search(rf"^{kind}:\s*(\d+)", text, re.M) for text in self._read("smaps_rollup"))
        return sum(int(match[1]) * 1024 for match in found if match)

    def mapped_files(self):
        """Return the files that the process and its children have mapped."""
        return {Path(path) for maps in self._read("maps") for path in re.findall(r" (/.*)", maps)}

    def output(self):
        """Return the end of the log."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")[-3000:]

    def cpu_seconds(self):
        """Return the CPU time of the process and its children, as the scheduler counts it."""
        tasks = (task for pid in self._pids() for task in Path(f"/proc/{pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def _read(self, name):
        for pid in self._pids():
            with suppress(FileNotFoundError, ProcessLookupError):  # a helper has just exited
                yield Path(f"/proc/{pid}/{name}").read_text()

    def _pids(self):
        pid = self.child.pid
        return [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def _check_alive(self):
        if self.child.poll() is not None:
            raise RuntimeError(f"{self.child.args} ended:\n{self.output()}")


def first_line(arguments, before_exec=None):
    """Run Python, and return the first line that it prints and the seconds until it did."""
    command = [sys.executable, *arguments]
    with Process(command, server=False, before_exec=before_exec) as process:
        if not (line := process.child.stdout.readline()):
            raise RuntimeError(f"{command} failed:\n{process.output()}")
        return line, process.elapsed()
