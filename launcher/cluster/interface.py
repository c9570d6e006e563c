"""What loading and the lifecycle ask of the other nodes: broadcast, barrier and agreement.

Node 0 is the leader, and only it has a lifecycle. It broadcasts each operation, every node runs
that operation's phase graph on its own files, and the nodes meet at barriers. A single node has
nobody to wait for, so the classes here are also the local implementation, which does nothing.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from launcher.checkpoint.plan import AdapterPlan
from launcher.checkpoint.weights import WeightSet
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation
from server.errors import LaunchError
from server.frontend.lifecycle import NodeReport, PublicState, StartupReport

# Values that must be the same on every node, by the name that an error message gives each.
Facts = Mapping[str, str]


class AdapterSource(Struct, frozen=True):
    id: int
    name: str
    path: str


class Work(Struct, frozen=True, kw_only=True):
    """An operation on a model, with all that a follower needs to run it as the leader does."""

    operation: Operation
    model_index: int
    updates: int = 0  # how many updates of this model the leader has accepted
    adapter_ids: tuple[int, ...] | None = None  # that the leader still holds; None at the start
    is_loaded: bool = False  # whether the ranks hold the model
    lacks_weights: bool = False  # a trainer is to send them, so a load need not read the files
    has_pools: bool = True  # whether a load allocates the KV pool and captures the graphs
    model_path: str = ""  # for CHECK_UPDATE
    weight_version: str | None = None  # for CHECK_UPDATE
    is_repair: bool = False  # for CHECK_UPDATE: the model cannot be loaded, so any may replace it
    scans_tower: bool = False  # for CHECK_UPDATE: the model has a working vision tower to lose
    adapter: AdapterSource | None = None  # for LOAD_ADAPTER
    reuse_target: int | None = None  # for UNLOAD: the model that gets the storage and the graphs


class Run:
    """One operation, as it runs on every node."""

    async def barrier(
        self, name: str, facts: Facts, then: Callable[[], Awaitable[Any]] | None = None
    ) -> Any:
        """Wait for every node, and fail unless their `facts` agree.

        The leader then calls `then`, and every node returns its result.
        """
        return await then() if then else None

    async def watch(self) -> None:
        """Raise the error of the first follower that fails in this run."""

    def cancel(self) -> None:
        """Stop the followers' part in this run."""


class Node(Protocol):
    """What a cluster needs of the server on its own node."""

    @property
    def state(self) -> PublicState: ...

    def report(self) -> StartupReport: ...

    def fail(self, error: BaseException) -> None: ...

    async def execute(self, work: Work, run: Run) -> None: ...


class Cluster:
    is_leader = True
    has_peers = False
    # Seconds during which only other nodes were downloading. --startup-timeout does not count them.
    excused_seconds = 0.0

    def __init__(self) -> None:
        self.node_waits = defaultdict[str, float](float)  # seconds, by who was late

    async def open(self, node: Node, stop: Callable[[], None]) -> None:
        """Start to talk to the other nodes. `stop` begins a drain, as SIGTERM does."""

    async def close(self, error: LaunchError | None) -> None:
        """Tell the other nodes that this one is stopping, and why."""

    def broadcast(self, work: Work) -> Run:
        """Have the followers run `work`, after any earlier work on the same model."""
        return Run()

    async def join(self, facts: Facts, progress: Progress) -> None:
        """Wait for every node, and have all their ranks form one process group."""

    async def wait_for_all_nodes(self) -> None:
        """Wait until every node has reached the leader."""

    async def follow_start(self) -> LaunchError | None:
        """Load the first model on a follower, without waiting to be asked. Return any error."""
        return None

    async def wait_for_leader(self) -> None:
        """Wait on a follower until the leader is ready."""

    async def leave(self) -> None:
        """Ask the leader to drain, on a follower, and wait until it has."""

    # The next three return facts for a barrier to compare. They block, so call them on a thread.

    def describe_plan(self, weights: WeightSet) -> Facts:
        return {}

    def sample_weights(self, weights: WeightSet, progress: Progress) -> Facts:
        return {}

    def sample_adapter(self, plan: AdapterPlan) -> Facts:
        return {}

    def public_state(self, own_state: PublicState) -> PublicState:
        """Return what this node's probes say. A follower repeats the leader's state."""
        return own_state

    def publish_state(self) -> None:
        """Tell the followers at once that the leader's state has changed."""

    def node_reports(self, own_report: StartupReport) -> list[NodeReport]:
        return []

    def waiting_for(self) -> str | None:
        """Return which nodes this one is waiting for, as the end of an error message."""
        return None

    def explain(self, error: LaunchError) -> LaunchError:
        """Name the node that is probably the cause of `error`, if there is one."""
        return error
