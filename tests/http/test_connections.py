"""What a client can hold before its key is checked, over real sockets."""

import contextlib
import http.client
import inspect
import json
import resource
import shutil
import socket
import subprocess
import time

import psutil
import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server.http.connections import limits
from server.http.connections.protocol import HttpConnection
from tests.support.process import COMMAND, ServerProcess, wait_for
from tests.support.scripted import metrics, send_raw

PROBE = b"GET /livez HTTP/1.1\r\n"
POST = b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n"


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=10)
    connection.sendall(sent)
    return connection


def answer(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def test_uvicorns_internals_are_where_we_expect_them(server):
    ours = {name for name, value in vars(HttpConnection).items() if inspect.isfunction(value)}
    hooks = {name for name in ours if name.startswith("on_")}
    assert hooks | {"_unset_keepalive_if_required", "shutdown"} <= vars(HttpToolsProtocol).keys()
    server.limit_steps(0)
    with send_raw(server.port, "/generate", {"text": "a"}):
        wait_for(lambda: server.engine.running)
        connections = server.call(list, server.server._pool._connections)
        (connection,) = [each for each in connections if each.has_request]
        assert {"url", "headers", "scope", "parser", "loop"} <= vars(connection).keys()
        assert "self.timeout_keep_alive_task" in inspect.getsource(HttpToolsProtocol.__init__)
        cycle = {"scope", "more_body", "response_started", "disconnected", "message_event"}
        assert cycle <= vars(connection.cycle).keys()
        assert connection.flow.write_paused is False
        assert type(connection.transport).max_size > connection.transport.max_size


def test_a_client_that_connects_before_the_probes_start_gets_no_delay_either(start, monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr(socket, "create_server", lambda _: listener)
    with socket.create_connection(listener.getsockname(), timeout=10) as client:
        server = start(load_app=False)
        client.sendall(PROBE + b"\r\n")
        answer(client)
        (connection,) = server.call(list, server.server._pool._connections)
        accepted = connection.transport.get_extra_info("socket")
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_connections_outlast_a_load_balancer_and_do_not_delay_small_writes(server):
    with connect(server, PROBE + b"\r\n") as client:
        answer(client)
        connections = server.call(list, server.server._pool._connections)
        (connection,) = [each for each in connections if each.client == client.getsockname()]
        assert connection.timeout_keep_alive == limits.IDLE_SECONDS > 60
        accepted = connection.transport.get_extra_info("socket")
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize(
    "sent",
    [
        PROBE + b"A: " + b"a" * limits.HEAD_BYTES + b"\r\n\r\n",
        PROBE + b"Endless: " + b"a" * 2**22,
        PROBE + b"A: a\r\n" * (limits.HEADER_LINES + 1) + b"\r\n",
        b"GET /" + b"a" * 2**20,
        b"\r\n" * 2**20,
        b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: "
        + b"a" * 2**20,
    ],
    ids=["long", "endless", "many", "url", "blank", "trailer"],
)
def test_too_much_head_is_431(server, sent):
    with connect(server, sent) as connection:
        status, body = answer(connection)
    assert (status, body["error"]["code"]) == (431, 431)


def test_each_request_on_a_connection_may_have_a_large_head(server):
    for _ in range(3):
        assert server.http.get("/livez", headers={"Cookie": "a" * 32_000}).is_success


@pytest.mark.parametrize("sent", [PROBE, POST % 99 + b"{"], ids=["head", "body"])
def test_a_request_that_trickles_is_408(server, monkeypatch, sent):
    monkeypatch.setattr(limits, "RECEIVE_SECONDS", 0.1)
    with connect(server, sent) as connection:
        for _ in range(5):
            connection.sendall(b"a")
            time.sleep(0.04)
        assert answer(connection)[0] == 408


def test_a_refused_body_is_counted_as_it_was_answered(start, monkeypatch):
    server = start()
    monkeypatch.setattr(limits, "RECEIVE_SECONDS", 0.1)
    chunked = b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\n"
    for sent, status in ((POST % 99, 408), (chunked, 400)):
        with connect(server, sent) as connection:
            assert answer(connection)[0] == status
    counts = metrics(server.http)
    assert [counts.get(f"http_responses_total:{each}") for each in (400, 408, 499)] == [1, 1, None]


def test_a_slow_answer_and_a_steady_upload_are_not_timed_out(server, monkeypatch):
    monkeypatch.setattr(limits, "RECEIVE_SECONDS", 0.3)
    server.limit_steps(0)
    with connect(server, POST % (10 * limits.RECEIVE_BYTES + 12)) as connection:
        for _ in range(10):
            connection.sendall(b" " * limits.RECEIVE_BYTES)
            time.sleep(0.05)
        connection.sendall(b'{"text":"a"}')
        time.sleep(0.7)
        server.limit_steps(None)
        assert answer(connection)[0] == 200


def test_a_connection_that_never_sends_is_closed(server, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.05)
    with connect(server) as connection:
        assert connection.recv(1) == b""


def test_half_sent_bodies_share_a_budget(server, monkeypatch):
    monkeypatch.setattr(limits, "PARTIAL_BODY_BYTES", 2**18)
    with connect(server, POST % 2**20 + b" " * (2**18 + 1)) as connection:
        assert answer(connection)[0] == 503
    assert server.generate(text="a", padding=" " * 2**17).is_success


def test_pipelining_works_up_to_its_limit(server):
    def answers(count):
        last = PROBE + b"Connection: close\r\n\r\n"
        with connect(server, (PROBE + b"\r\n") * (count - 1) + last) as connection:
            with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as reader:
                return reader.read().count(b"200 OK")
            return 0

    assert answers(limits.PIPELINED_REQUESTS) == limits.PIPELINED_REQUESTS
    assert answers(1000) < limits.PIPELINED_REQUESTS


def test_a_disconnect_is_seen_behind_a_pipelined_request(server):
    server.limit_steps(0)
    with connect(server, POST % 12 + b'{"text":"a"}' + PROBE + b"\r\n"):
        wait_for(lambda: server.engine.running)
    assert wait_for(lambda: not server.engine.running, timeout=10)


@pytest.mark.parametrize("padding", [0, 2**17])
def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(server, padding):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    body = {"text": "Hi", "padding": " " * padding}
    with send_raw(server.port, "/generate", body, offer) as connection:
        assert answer(connection)[1]["text"] == "ok"
        connection.sendall(PROBE + offer.encode() + b"\r\n")
        assert answer(connection)[0] == 200


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_http2(server):
    command = ["curl", "-s", "--noproxy", "*", "--http2", f"{server.url}/generate"]
    reply = subprocess.check_output([*command, "-d", '{"text":"a"}'], timeout=30)
    assert json.loads(reply)["text"] == "ok"


@pytest.mark.parametrize("sent", [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"nonsense\r\n\r\n"])
def test_what_is_not_a_request_for_us_is_400(server, sent):
    with connect(server, sent) as connection:
        assert answer(connection)[0] == 400


def test_requests_sent_before_a_drain_are_served_though_not_yet_read(start):
    server = start()
    server.say("ok")
    idle, half_sent = connect(server), connect(server, PROBE)
    server.http.get("/livez")

    def send_then_drain():  # On the server's loop, so that it can read nothing in between.
        idle.sendall(POST % 12 + b'{"text":"a"}')
        early = [send_raw(server.port, "/generate", {"text": "a"}) for _ in range(40)]
        server.drain()
        return [idle, *early], send_raw(server.port, "/generate", {"text": "a"})

    early, late = server.call(send_then_drain)
    server.run(server.server.drained())
    assert metrics(server.http)["http_responses_total:200"] == 41
    assert [answer(each)[0] for each in (*early, late)] == [200] * 41 + [503]
    for connection in (*early, late, half_sent):
        connection.close()


def test_long_requests_leave_connections_for_probes(start, monkeypatch):
    monkeypatch.setattr(limits, "SPARE_CONNECTIONS", 0)
    server = start(max_running_requests=1, max_queued_requests=39)
    server.limit_steps(0)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(send_raw(server.port, "/generate", {"text": "a"}))
        assert server.http.get("/livez", timeout=10).is_success
        assert 0 < len(server.engine.running) <= 24


def test_probes_answer_when_descriptors_run_short(tiny_folder):
    # Not `preexec_fn`: this process has threads, and Python code in a fork of it can deadlock.
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *COMMAND]
    with ServerProcess(tiny_folder, command=command) as server, contextlib.ExitStack() as stack:
        server.wait_settled()
        for descriptors in (256, 100):  # The second is as if files had taken the rest.
            psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE, (descriptors, 256))
            for sent in (b"", PROBE, POST % 99) * 100:
                stack.enter_context(connect(server, sent))
            with connect(server, PROBE + b"\r\n") as probe:
                assert answer(probe)[0] == 200
            with send_raw(server.port, "/generate", {"text": "a"}) as request:
                assert answer(request)[0] == 200
        assert ("Traceback" in server.log, server.log.count("ulimit")) == (False, 1)


def test_a_lack_of_descriptors_while_handlers_are_preloaded_ends_nothing(tiny_folder):
    with ServerProcess(tiny_folder) as server:
        front = psutil.Process(server.wait_ready(interval=0.02).process.pid)
        soft, hard = front.rlimit(resource.RLIMIT_NOFILE)
        front.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        time.sleep(2)  # Idle, it tries to import the handlers.
        front.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert server.generate("a")["output_ids"], server.log
