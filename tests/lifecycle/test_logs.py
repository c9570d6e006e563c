"""A log that nobody reads holds nothing up."""

import logging
import os
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from launcher.logs import BACKLOG_LINES, logging_to_stderr
from tests.support.ports import reserve_port
from tests.support.process import COMMAND, wait_for


class StalledStream:
    def __init__(self):
        self.text, self.flowing = "", threading.Event()

    def write(self, text):
        assert self.flowing.wait(20)
        self.text += text

    def flush(self):
        pass


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_backlog_is_bounded_and_each_line_is_written_or_counted(monkeypatch, log_format):
    monkeypatch.setattr(sys, "stderr", stream := StalledStream())
    with logging_to_stderr("error", log_format):
        for number in range(5000):
            logging.getLogger("server").error("line %d %s", number, "x" * 1000)
        stream.flowing.set()
    written = [int(number) for number in re.findall(r"line (\d+)", stream.text)]
    dropped = sum(map(int, re.findall(r"(\d+) log lines were dropped", stream.text)))
    assert (written, written[-1], len(written) + dropped) == (sorted(written), 4999, 5000)
    assert len(written) <= BACKLOG_LINES + 1  # One line was being written.


@pytest.mark.filterwarnings("always")
def test_what_libraries_print_takes_the_same_way(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := StalledStream())
    with logging_to_stderr("info", "text"):
        logging.Logger("with no handler, like asyncio's").error("from a logger")
        warnings.warn("from a warning", stacklevel=1)
        stream.flowing.set()
    assert re.search("ERROR +from a logger\n.*WARNING .*from a warning", stream.text)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_full_pipe_stops_no_route_and_still_gets_the_last_error(tiny_folder, blocking):
    port, (ours, theirs) = reserve_port(), os.pipe()
    os.set_blocking(theirs, blocking)
    command = [*COMMAND, tiny_folder, "--port", str(port)]
    with (
        open(ours) as log,
        subprocess.Popen(command, stderr=theirs) as front,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as http,
    ):
        os.close(theirs)
        try:
            wait_for(lambda: psutil.Process(front.pid).net_connections())
            body = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}
            assert http.post("/generate", json=body).status_code == 200
            for _ in range(BACKLOG_LINES + 50):  # more than the pipe and the backlog hold
                assert http.get("/" + "x" * 7000).status_code == 404
            assert http.post("/generate", json=body).status_code == 200
            psutil.Process(front.pid).children()[0].kill()
            assert front.wait(20) == 1
        finally:
            front.kill()
        lines = log.read().splitlines()
    assert any("log lines were dropped" in line for line in lines)
    assert "Rank 0 was killed" in lines[-1]


def test_servers_may_end_in_any_order_and_the_loggers_are_then_as_they_were(capfd):
    ours = logging.getLogger("server")

    def state():
        return (
            ours.level,
            ours.propagate,
            [*ours.handlers],
            logging.lastResort,
            warnings.showwarning,
        )

    before = state()
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(logging_to_stderr("error", "text"))
        second.enter_context(logging_to_stderr("info", "text"))
        first.close()
        ours.info("a line")
    assert (state(), capfd.readouterr().err.count("a line")) == (before, 1)


def test_the_programs_own_warnings_are_left_alone():
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        shown = []
        warnings.showwarning = lambda message, *rest: shown.append(str(message))
        with logging_to_stderr("error", "text"), ThreadPoolExecutor() as pool:
            pool.submit(warnings.warn, "theirs").result()
    assert shown == ["theirs"]
