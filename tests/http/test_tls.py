"""TLS, together with the keys, the limits on connections and the drain."""

import http.client
import json
import socket
import ssl
from pathlib import Path

import httpx
import pytest

from server.errors import LaunchError
from server.http.certificates import check_tls_files
from server.http.connections import limits
from server.http.options import TlsFiles
from tests.support.certificates import Authority
from tests.support.process import run_command, wait_for
from tests.support.scripted import error_of, events

BODY = json.dumps({"text": "Hi"}).encode()
POST = b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def files(ca):
    return TlsFiles(*ca.issue("server"))


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=10)


def secure(ca, connection):
    return ca.client_context().wrap_socket(connection, server_hostname="127.0.0.1")


def status_of(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def client(server, context):
    return httpx.Client(base_url=server.url, verify=context, trust_env=False)


def connections(server):
    return server.call(list, server.server._pool._connections)


def test_probes_streams_and_keys_work_over_tls(start, ca, files):
    server = start(tls=files, api_key="key", ready=False, load_app=False)
    with client(server, ca.client_context()) as https:
        assert [https.get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
        server.server.load_app()
        server.call(server.lifecycle.become, "ready")
        server.say("ok")
        body = {"text": "Hi", "stream": True, "ignored": "x" * 300_000}
        error_of(https.post("/generate", json=body), 401)
        reply = https.post("/generate", json=body, headers={"x-api-key": "key"})
        assert events(reply)[-1]["text"] == "ok"
        error_of(https.get("/livez", headers={"x-long": "x" * limits.HEAD_BYTES}), 431)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{server.port}/livez", trust_env=False)
    wait_for(lambda: not connections(server))


def test_client_certificates_guard_everything_but_the_probes(start, ca, files, tmp_path):
    server = start(tls=files._replace(ca_certs=ca.path), api_key="key")
    key = {"x-api-key": "key"}
    with client(server, ca.client_context()) as anonymous:
        assert [anonymous.get(path).status_code for path in ("/readyz", "/metrics")] == [200, 200]
        for path in ("/v1/models", "/docs"):
            assert "certificate" in error_of(anonymous.get(path, headers=key), 403)["message"]
    with client(server, ca.client_context(*ca.issue("known"))) as known:
        assert known.get("/v1/models", headers=key).status_code == 200
        error_of(known.get("/v1/models"), 401)
    other = ca.client_context(*Authority(tmp_path, "other").issue("stranger"))
    with client(server, other) as stranger, pytest.raises((httpx.TransportError, ssl.SSLError)):
        stranger.get("/v1/models", headers=key)


def test_a_stalled_handshake_times_out(start, files, monkeypatch):
    monkeypatch.setattr(limits, "RECEIVE_SECONDS", 0.1)
    server = start(tls=files)
    with connect(server) as stalled:
        assert stalled.recv(1) == b""
    wait_for(lambda: not connections(server))


def test_stalled_handshakes_give_way_to_requests_and_to_the_stop(start, ca, files):
    server = start(tls=files)
    server.server._pool._limit = 24
    stalled = [connect(server) for _ in range(40)]
    with secure(ca, connect(server)) as connection:
        connection.sendall(POST)
        assert status_of(connection) == 200
        assert len(connections(server)) <= 24
        assert all(
            len(each.transport._ssl_protocol._ssl_buffer) <= 2**15
            for each in connections(server)
            if each.transport
        )
    server.run(server.server.stop())
    for connection in stalled:
        with connection:
            assert connection.recv(1) == b""


def test_a_drain_serves_a_client_that_had_connected_and_does_not_wait_for_a_silent_one(
    start, ca, files
):
    server = start(tls=files)
    server.limit_steps(0)
    with secure(ca, connect(server)) as running, connect(server) as early, connect(server):
        running.sendall(POST)
        wait_for(lambda: server.engine.running)
        server.call(server.drain)
        with secure(ca, early) as connected:
            connected.sendall(POST)
            with secure(ca, connect(server)) as late:
                late.sendall(POST)
                assert status_of(late) == 503
            server.limit_steps(None)
            assert (status_of(running), status_of(connected)) == (200, 200)
        server.run(server.server.drained())


def test_a_disconnect_aborts_the_request(start, ca, files):
    server = start(tls=files)
    server.limit_steps(0)
    with secure(ca, connect(server)) as connection:
        connection.sendall(POST)
        wait_for(lambda: server.engine.running)
    wait_for(lambda: not server.engine.running and not connections(server))


def test_each_bad_file_is_named(ca, files, tmp_path):
    both, junk = tmp_path / "both.pem", tmp_path / "junk.pem"
    both.write_text(Path(files.certfile).read_text() + Path(files.keyfile).read_text())
    junk.write_text("junk")
    check_tls_files(TlsFiles(str(both), None, ca.path))
    for bad, message in (
        (files._replace(certfile="absent"), "Cannot read --ssl-certfile absent: No such file"),
        (files._replace(keyfile="absent"), "Cannot read --ssl-keyfile absent: No such file"),
        (files._replace(ca_certs=str(junk)), "--ssl-ca-certs .* holds no valid certificate"),
        (files._replace(certfile=files.keyfile), "--ssl-certfile .* holds no valid certificate"),
        (files._replace(keyfile=str(junk)), "--ssl-keyfile .* holds no private key"),
        (files._replace(keyfile=None), "holds no private key in PEM format. Give --ssl-keyfile"),
        (files._replace(keyfile=ca.issue("second")[1]), "is not the key of the certificate"),
        (TlsFiles(*ca.issue("locked", password=b"secret")), "key is encrypted"),
        (TlsFiles(*ca.issue("old", days=-1)), "has expired"),
    ):
        with pytest.raises(LaunchError, match=message):
            check_tls_files(bad)


def test_a_bad_certificate_fails_the_command_before_it_loads_anything():
    result = run_command("/absent/model", "--port", 0, "--ssl-certfile", "absent.pem")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "Cannot read --ssl-certfile absent.pem" in line
