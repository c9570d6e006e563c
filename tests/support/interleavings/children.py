"""Finds the helper processes of a server that the test has started."""

from contextlib import suppress
from pathlib import Path

import psutil

GRAMMAR, PREFETCH = "server.frontend.grammar.process", "prefetch_process.py"


def find_children(server, command):
    """Return the server's own children that have `command` in their command line.

    `psutil.Process.children` reads all of /proc, which takes longer than a prefetch child lives.
    """
    children = []
    with suppress(OSError):  # A thread may end meanwhile.
        for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
            for pid in (thread / "children").read_text().split():
                with suppress(psutil.Error):
                    child = psutil.Process(int(pid))
                    if command in " ".join(child.cmdline()) and child.ppid() == server.process.pid:
                        children.append(child)
    return children
