import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.gate import Gate, is_gone
from tests.support.process import ServerProcess, wait_for

BODY = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 20, "ignore_eos": True}}


@pytest.mark.parametrize("second_signal", [False, True])
def test_sigterm_drains_and_a_second_signal_does_not(tiny_folder, tmp_path, second_signal):
    gate = Gate(tmp_path, "serving")
    flags = (tiny_folder, "--shutdown-timeout", 600)
    with ThreadPoolExecutor() as pool, ServerProcess(*flags, env=gate.env) as server:
        (rank,) = server.wait_ready().ranks()
        accepted = pool.submit(httpx.post, f"{server.url}/generate", json=BODY, timeout=60)
        gate.wait(server)
        rank.terminate()  # as a supervisor that signals the whole group would
        server.process.terminate()
        wait_for(lambda: server.startup()["state"] == "draining")
        assert server.http.get("/readyz").status_code == 503
        assert server.http.get("/livez").status_code == 200
        late = server.http.post("/generate", json=BODY)
        assert (late.status_code, "retry-after" in late.headers) == (503, True)
        if second_signal:
            server.process.send_signal(signal.SIGINT)
            assert accepted.result().status_code == 503
        else:
            gate.open()
            assert len(accepted.result().json()["output_ids"]) == 20
        assert server.process.wait(20) == 0
        assert is_gone(rank)


def test_a_delay_sends_clients_elsewhere_before_any_is_refused(tiny_folder):
    with ServerProcess(tiny_folder, "--shutdown-delay", 2) as server:
        assert "connection" not in server.wait_ready().http.post("/generate", json=BODY).headers
        with socket.create_connection(("127.0.0.1", server.port), 20) as idle:
            idle.sendall(b"GET /livez HTTP/1.1\r\nhost: a\r\n\r\n")
            assert idle.recv(4096).startswith(b"HTTP/1.1 200")
            server.process.terminate()
            wait_for(lambda: "Stopping in 2 s" in server.log)
            reply = server.http.post("/generate", json=BODY)
            assert (reply.status_code, reply.headers["connection"]) == (200, "close")
            assert b"HTTP" not in idle.makefile("rb").read()
        assert server.process.wait(20) == 0


def test_clients_that_give_up_do_not_hide_a_hung_engine(tiny_folder):
    with ServerProcess(tiny_folder, "--watchdog-timeout", 2) as server:
        server.wait_settled().ranks()[0].suspend()
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/generate", json=BODY, timeout=0.3)
        assert server.process.wait(20) == 1
        assert "--watchdog-timeout" in server.log


def test_ctrl_c_just_after_the_spawn_prints_no_traceback(tiny_folder):
    with ServerProcess(tiny_folder, process_group=0) as server:
        wait_for(server.ranks)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def test_a_trace_that_can_no_longer_be_written_only_warns(tiny_folder, tmp_path):
    with ServerProcess(tiny_folder, "--startup-trace", tmp_path / "trace.json") as server:
        server.wait_settled()
        tmp_path.rename(tmp_path.with_suffix(".moved"))
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Cannot write --startup-trace" in server.log
