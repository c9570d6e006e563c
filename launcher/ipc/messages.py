"""The messages between the front process and the ranks.

The front sends every message to rank 0, which forwards it. All ranks therefore see the same order
of commands and batches, and enter the same collectives. Each rank answers the front directly.

With several nodes, a `LocalTask` comes from each node's own front, through that node's first rank.
"""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from launcher.checkpoint.plan import AdapterPlan, LoadPlan, LoraCapacity, StoredTensor
from launcher.ipc.prefix_messages import PrefixStoreConfig, PrefixTask, PrefixTransfer
from server.core.config import DType, ModelConfig
from server.core.protocol import Abort, FlushCache, StepResult, Submit
from server.engine.batch import EncodeSlice, SchedulerOutput
from server.frontend.training import FromFile, FromGroup, GroupOptions, SentTensor

LEADER_MAILBOX = "front/leader"

# `if_leased` maps a file only if a lease keeps writers out until the weights have been copied.
FileMapping = Literal["never", "if_leased", "always"]
Deferred = Literal["detach", "capture_rest"]  # the phase that a load leaves for after ready


class NodeConfig(Struct, frozen=True, kw_only=True):
    """One node's place among several."""

    count: int
    rank: int
    host: str  # with the port, the address of node 0's TCP store
    port: int
    mailbox: str  # the queue in that store which holds the messages for this node's front


class RankConfig(Struct, frozen=True, kw_only=True):
    """The settings that a rank needs for one model, with every default filled in."""

    device: str
    attention_backend: str
    tp_size: int = 1
    base_gpu_id: int = 0
    rendezvous_port: int = 0
    commit_threads: int = 8
    use_mmap: bool = True
    require_quantization: bool = False
    dequantize: bool = False
    offload_bytes: int = 0
    cuda_graph_max_bs: int = 0  # 0 turns graphs off
    host_memory: int  # bytes that were available when the server started
    mem_fraction_static: float | None = None
    gpu_memory_utilization: float | None = None
    max_total_tokens: int | None = None
    context_length: int | None = None
    max_running_requests: int
    chunked_prefill_size: int
    disable_chunked_prefill: bool = False
    draft_tokens: int = 0  # the limit for one sequence in one step; 0 turns speculation off
    low_priority_first: bool = False
    prefix_cache: bool = True
    prefix_store: PrefixStoreConfig | None = None
    seed: int | None = None
    has_several_models: bool = False
    node: NodeConfig | None = None  # None if there is only one

    @property
    def local_size(self) -> int:
        """How many of the ranks are on this node."""
        return self.tp_size // (self.node.count if self.node else 1)


class Start(Struct, frozen=True, tag=True):
    """Open the device. The models' configs differ only in the settings that belong to a model."""

    configs: list[RankConfig]  # by model index


class Join(Struct, frozen=True, tag=True):
    """Form the process group with the other nodes."""

    store: str  # the address at which this node reaches node 0's store
    peer: str  # the address of another node


class SettlePools(Struct, frozen=True, tag=True):
    """Use the smallest of the pools that the nodes have allocated, each by its own memory."""


class Describe(Struct, frozen=True, tag=True):
    """List the tensors in pickled files, which takes torch."""

    paths: list[str]
    use_mmap: bool


class Measure(Struct, frozen=True, tag=True):
    """Size the pools of a model that gets one of `shares` shares, and return its footprint."""

    plan: LoadPlan
    shares: int
    lora: LoraCapacity | None = None


class Allocate(Struct, frozen=True, tag=True):
    """Make the storage for a model, and free any that it had."""

    plan: LoadPlan
    mapping: FileMapping
    lora: LoraCapacity | None = None
    has_pools: bool = True


class ReplacePools(Struct, frozen=True, tag=True):
    """Free the pools and the graphs, and keep the weights. `Capture` must follow."""

    has_pools: bool  # allocate them again; otherwise only the canary has room


class Capture(Struct, frozen=True, tag=True):
    defer: bool  # leave to `CaptureRest` the graphs that serving can do without


class Commit(Struct, frozen=True, tag=True):
    plan: LoadPlan
    plain_reads: bool = False


class CheckStorage(Struct, frozen=True, tag=True):
    """Check identity and coverage. Every rank must pass before any enters the canary."""


class CheckValues(Struct, frozen=True, tag=True):
    """Run the canary, and compare samples of the weights with the files."""


class CaptureRest(Struct, frozen=True, tag=True):
    """Capture the remaining graphs, between steps."""


class Detach(Struct, frozen=True, tag=True):
    """Copy the mapped weights to private memory, and close their files."""


class Scan(Struct, frozen=True, tag=True):
    """Look for values that are not finite in another checkpoint, without touching the model."""

    plan: LoadPlan
    is_tower: bool = False


class CommitTower(Struct, frozen=True, tag=True):
    """Write the vision tower's weights, while the model serves text."""

    plan: LoadPlan
    is_urgent: bool  # something is waiting for it, so it may take cores from the steps


class CheckTower(Struct, frozen=True, tag=True):
    """Compare samples of the vision tower with its files, and encode a tiny image."""


class JoinTrainer(Struct, frozen=True, tag=True):
    options: GroupOptions
    timeout: float


class LeaveTrainer(Struct, frozen=True, tag=True):
    group_name: str


class Receive(Struct, frozen=True, tag=True):
    """Receive and check a trainer's tensors, without touching the model."""

    plan: LoadPlan | None  # None discards them
    tensors: list[SentTensor]
    source: FromGroup | FromFile
    timeout: float  # for each tensor


class CommitReceived(Struct, frozen=True, tag=True):
    """Write what `Receive` has checked, and compare samples of it."""


class DropReceived(Struct, frozen=True, tag=True):
    """Free what `Receive` has checked, since another rank has refused it."""


class ReadAdapters(Struct, frozen=True, tag=True):
    """Read adapters into host memory, whether or not the model is loaded."""

    plans: dict[int, AdapterPlan]  # by id
    config: ModelConfig
    dtype: DType


class CheckAdapters(Struct, frozen=True, tag=True):
    """Commit each adapter to an adapter slot, and run the canary with it."""

    ids: list[int]


class DropAdapter(Struct, frozen=True, tag=True):
    id: int


class Release(Struct, frozen=True, tag=True):
    """Free the model's weights, pools and graphs."""


class HandOver(Struct, frozen=True, tag=True):
    """Like `Release`, but another model gets the storage and the graphs for its own weights."""

    model_index: int


class Ping(Struct, frozen=True, tag=True):
    """Every rank whose loop is running answers this."""


Task = (
    Start
    | Join
    | SettlePools
    | Describe
    | Measure
    | Allocate
    | ReplacePools
    | Capture
    | Commit
    | CheckStorage
    | CheckValues
    | CaptureRest
    | Detach
    | Scan
    | CommitTower
    | CheckTower
    | JoinTrainer
    | LeaveTrainer
    | Receive
    | CommitReceived
    | DropReceived
    | ReadAdapters
    | CheckAdapters
    | DropAdapter
    | Release
    | HandOver
    | Ping
    | PrefixTask
)


# These wait on files or on a trainer and leave the model alone, so one that stalls harms only its
# own operation.
Inspection = Describe | Scan | ReadAdapters | JoinTrainer | LeaveTrainer | Receive
# These run on a thread of their own, while the rank goes on with other work, and can be cancelled.
BackgroundTask = Inspection | Commit | CommitTower | CommitReceived | Detach
# These have collectives. A rank that fails in one may leave the others waiting for ever, so it ends
# the server. After any other task, the front hears from every rank before it sends the next.
CollectiveTask = Join | SettlePools | Capture | CheckValues | CheckAdapters
# These name one node's files or addresses, so they never leave that node.
LocalTask = Start | Join | Describe | Allocate | Commit | CommitTower | Scan | ReadAdapters


class Command(Struct, frozen=True, tag=True):
    id: int
    task: Task


class Cancel(Struct, frozen=True, tag=True):
    """The front has given up on that command."""

    id: int


class CaptureNext(Struct, frozen=True, tag=True):
    """Capture one deferred graph. Rank 0 sends this to the others, since it has collectives."""


class Allocation(Struct, frozen=True):
    context_length: int
    kv_tokens: int
    notes: list[str]  # for the log


class Footprint(Struct, frozen=True):
    nbytes: int  # of a rank's memory, while the model is loaded
    capacity: int  # what all the loaded models may take together
    shape: str  # the same for models that can run in each other's storage and graphs


class Done(Struct, frozen=True, tag=True):
    id: int
    allocation: Allocation | None = None
    footprint: Footprint | None = None
    tensors: list[list[StoredTensor]] | None = None
    finite: bool = True  # False if the weights are finite, but the canary's logits are not
    faulty_adapter: int | None = None  # the id of one that makes the logits overflow
    refusal: str = ""  # why the tensors of a `Receive` must not be written
    deferred: Deferred | None = None
    compiled_kernels: int = 0  # that a `Capture` did not find in a cache
    compile_seconds: float = 0.0
    notes: list[str] = []
    warnings: list[str] = []
    facts: dict[str, str] = {}  # about a started rank; they must be the same on every node


class DeviceMemory(Struct, frozen=True, tag=True):
    """Sent when the bytes that a rank's allocator holds have changed."""

    reserved: int
    capacity: int


class Advanced(Struct, frozen=True, tag=True):
    id: int
    bytes_done: int
    bytes_total: int


class Failed(Struct, frozen=True, tag=True):
    id: int | None  # of the command; None if the rank cannot go on
    message: str
    traceback: str = ""
    expected: bool = True


ModelMessage = (
    Command
    | Submit
    | Abort
    | FlushCache
    | SchedulerOutput
    | EncodeSlice
    | CaptureNext
    | PrefixTransfer
)
_Message = TypeVar("_Message", bound=ModelMessage | StepResult, covariant=True)


class ModelEnvelope(Struct, Generic[_Message], frozen=True, tag=True):
    """A message for or from one of several models. The first model's messages need no envelope."""

    model_index: int
    message: _Message


def for_model(model_index: int, message: Any) -> Any:
    return ModelEnvelope(model_index, message) if model_index else message


ToRank = ModelMessage | Cancel | ModelEnvelope[ModelMessage]
FromRank = Done | Advanced | DeviceMemory | Failed | StepResult | ModelEnvelope[StepResult]
