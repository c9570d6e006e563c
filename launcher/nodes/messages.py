"""What the nodes' fronts say to each other, and to the relays that carry it.

Node 0 leads. A *run* is one piece of work for every node: the start, and then each `Order`. The
nodes go through its phases side by side, and meet at the points where they need each other.
"""

from typing import Literal

from msgspec import Struct

from launcher.ipc.messages import Advanced, Done, Failed
from launcher.tasks.timeline import Operation
from server.frontend.lifecycle import PhaseReport, PublicState

LEADER_MAILBOX = "front/leader"

Facts = dict[str, str]  # what must be the same on every node, by the name that a refusal gives it
Point = Literal["join", "capture", "verify", "end"]


class Hello(Struct, frozen=True, tag=True):
    """This, `Bye` and `Signed` keep their form, so that another version can be told why not."""

    node: int
    host: str
    address: str  # from which it reaches node 0
    facts: Facts


class Bye(Struct, frozen=True, tag=True):
    error: str | None


class NodeStatus(Struct, frozen=True, tag=True):
    """A follower's heartbeat."""

    mode: str
    phases: list[PhaseReport]
    is_fetching: bool  # it is in a phase that --startup-timeout does not count
    stall: str  # what its own watchdog would say of its ranks


class Reached(Struct, frozen=True, tag=True):
    run: int
    point: Point
    facts: Facts


class GaveUp(Struct, frozen=True, tag=True):
    run: int
    error: str


class RankReport(Struct, frozen=True, tag=True):
    """A rank's answer to a command of node 0's."""

    rank: int
    report: Done | Advanced | Failed


class Leaving(Struct, frozen=True, tag=True):
    """This node was asked to stop, and works on until node 0 has drained."""


FromFollower = Hello | Bye | NodeStatus | Reached | GaveUp | RankReport | Leaving


class Signed(Struct, frozen=True):
    mailbox: str  # the sender's
    message: FromFollower


class GroupStatus(Struct, frozen=True, tag=True):
    """Node 0's heartbeat."""

    state: PublicState
    missing: list[int]  # the nodes that have not come
    is_fetching: bool  # any node


class Passed(Struct, frozen=True, tag=True):
    run: int
    point: Point


class CheckUpdate(Struct, frozen=True, tag=True):
    """The checkpoint is then known by the number of this run. That of the start is 0."""

    model_path: str
    serving: int  # the checkpoint that it would replace
    is_asleep: bool


class Load(Struct, frozen=True, tag=True):
    checkpoint: int
    operation: Operation  # an update, a restore or a wake


class ReadAdapter(Struct, frozen=True, tag=True):
    id: int
    name: str
    path: str
    serving: int


class Rest(Struct, frozen=True, tag=True):
    """No work, so all it does is end the run before."""


Work = CheckUpdate | Load | ReadAdapter | Rest


class Order(Struct, frozen=True, tag=True):
    """It cancels the run before, if that is still going."""

    run: int
    work: Work


class Settled(Struct, frozen=True, tag=True):
    """No rank needs that checkpoint's files any longer."""

    checkpoint: int


ToFollower = Bye | GroupStatus | Passed | Order | Settled


# Between a front and its relay:


class Post(Struct, frozen=True, tag=True):
    mailbox: str
    body: bytes
    confirm: bool = False


class Unreachable(Struct, frozen=True, tag=True):
    """The relay goes on trying."""

    cause: str


class Linked(Struct, frozen=True, tag=True):
    store: str  # its address
    address: str  # ours


class Delivered(Struct, frozen=True, tag=True):
    body: bytes


class Confirmed(Struct, frozen=True, tag=True):
    """The store has that post."""


class Broken(Struct, frozen=True, tag=True):
    pass


FromRelay = Unreachable | Linked | Delivered | Confirmed | Broken
