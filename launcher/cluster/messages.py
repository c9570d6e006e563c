"""What the nodes' front processes say to each other.

A run is one operation on every node. Two runs begin without a command, since no node waits for
the others to start: the one that forms the process group, and the first model's load.
"""

from typing import Any

from msgspec import Struct

from launcher.cluster.interface import Facts, Work
from launcher.ipc.messages import Advanced, Done, Failed
from server.frontend.lifecycle import PhaseReport, PublicState

JOIN_RUN, START_RUN = 0, 1


# `Hello`, `Shutdown` and `Envelope` must keep their form on the wire, so that a node of another
# version can be told why it is refused.


class Hello(Struct, frozen=True, tag=True):
    node: int
    host: str
    address: str  # from which it reaches the leader
    facts: Facts  # its version and settings


class Shutdown(Struct, frozen=True, tag="Bye"):
    error: str | None


class FollowerHeartbeat(Struct, frozen=True, tag=True):
    mode: str
    phases: list[PhaseReport]
    running: list[str]  # the phases of any model that are running
    is_fetching: bool  # it is in a phase that --startup-timeout does not count
    stall: str  # what its own watchdog would say about its ranks


class BarrierReached(Struct, frozen=True, tag=True):
    run: int
    barrier: str
    facts: Facts


class RunFailed(Struct, frozen=True, tag=True):
    run: int
    error: str


class RankReport(Struct, frozen=True, tag=True):
    """A rank's answer to a task that the leader has sent to all ranks."""

    rank: int
    report: Done | Advanced | Failed


class DrainRequest(Struct, frozen=True, tag=True):
    """The follower was asked to stop. It goes on working until the leader has drained."""


FromFollower = (
    Hello | Shutdown | FollowerHeartbeat | BarrierReached | RunFailed | RankReport | DrainRequest
)


class Envelope(Struct, frozen=True):
    mailbox: str  # the sender's
    message: FromFollower


class LeaderHeartbeat(Struct, frozen=True, tag=True):
    state: PublicState
    missing: list[int]  # the nodes that have not come
    is_fetching: bool  # on any node


class RunCommand(Struct, frozen=True, tag=True):
    run: int
    work: Work


class CancelRun(Struct, frozen=True, tag=True):
    run: int


class BarrierPassed(Struct, frozen=True, tag=True):
    run: int
    barrier: str
    result: Any


ToFollower = Shutdown | LeaderHeartbeat | RunCommand | CancelRun | BarrierPassed
