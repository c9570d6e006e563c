"""Tests run in parallel, so a server's port must stay its own until the server has bound it."""

import socket
from contextlib import ExitStack

import pytest

from tests.support.ports import reserve_port


def probe_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_the_kernel_does_not_hand_out_a_reserved_port():
    reserved = {reserve_port() for _ in range(50)}
    assert len(reserved) == 50
    # The kernel chooses among about 7,000 ports, so without a reservation some 35 would match.
    assert reserved.isdisjoint(probe_port() for _ in range(5000))


def test_a_reserved_port_refuses_connections_until_a_server_binds_it():
    address = "127.0.0.1", reserve_port()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address), socket.create_connection(address) as client:
        assert client.getpeername() == address


def test_a_child_that_holds_the_listener_does_not_keep_the_port_open(monkeypatch):
    create_server = socket.create_server
    with ExitStack() as copies:

        def create_and_copy(address):
            listener = create_server(address)
            copies.enter_context(listener.dup())
            return listener

        monkeypatch.setattr(socket, "create_server", create_and_copy)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", reserve_port()))
