"""Chooses loopback ports for the servers that tests and benchmarks start."""

import socket


def reserve_port():
    """Return a free port that the kernel will give to nobody else for the next minute.

    A port that was only probed can be handed out again before its server binds it. Closing an
    accepted connection first leaves the port in TIME_WAIT instead. The kernel skips such a port
    when it chooses one, but a server that sets SO_REUSEADDR can still bind it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]
