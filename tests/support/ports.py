"""Chooses loopback ports for the servers that tests and benchmarks start."""

import socket


def reserve_port():
    """Return a free port that the kernel will give to nobody else for the next minute.

    A port that was only probed can be handed out again before its server binds it. The end of a
    connection that closes first stays in TIME_WAIT instead. The kernel skips such a port when it
    chooses one, but a server that sets SO_REUSEADDR can still bind it.

    Reserve the client's port, and not the listener's. A child that another thread is spawning holds
    every open socket until its exec, so the listener may still be open after this returns.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        client.bind(("127.0.0.1", 0))
        client.connect(listener.getsockname())
        port = client.getsockname()[1]
        client.shutdown(socket.SHUT_WR)
        with listener.accept()[0] as accepted:
            accepted.recv(1)  # Wait for the client's close to arrive.
    return port
