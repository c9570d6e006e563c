"""Tests run in parallel, so a server's port must stay its own until the server has bound it."""

import socket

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
