"""The interface between the server and the launcher, which implements these protocols."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NotRequired, Protocol, TypedDict

if TYPE_CHECKING:
    from server.core.config import PoolingTask, VisionConfig
    from server.frontend.adapters import Adapters
    from server.frontend.engine_client import EngineClient
    from server.frontend.text.tokenizer import Tokenizer
    from server.frontend.training import Trainer

PublicState = Literal["starting", "ready", "sleeping", "draining", "failed"]
ModelStatus = Literal["unloaded", "loading", "ready", "sleeping", "failed"]
PhaseState = Literal["pending", "running", "done", "failed", "cancelled"]
BottleneckKind = Literal["store", "disk", "cpu_quota", "compile", "node", "none"]
MemoryParts = frozenset[Literal["weights", "kv_cache"]]  # The graphs go with the KV pool.
ALL_MEMORY: MemoryParts = frozenset({"weights", "kv_cache"})


class Admission(Enum):
    """What happens to new work. The launcher's table of states decides it."""

    ADMIT = auto()
    HOLD = auto()  # The work waits for a state that admits or refuses it.
    REFUSE = auto()


class PhaseReport(TypedDict):
    name: str
    state: PhaseState
    executor: str
    start_s: float | None
    end_s: float | None
    bytes_done: int
    bytes_total: int


class BottleneckReport(TypedDict):
    """What a load spent most of its time waiting for."""

    operation: str  # start, load, wake or update
    kind: BottleneckKind
    seconds: float
    bytes_per_second: int | None  # of a store or a disk
    detail: str
    advice: str | None


class ModelReport(TypedDict):
    name: str
    state: ModelStatus
    error: str | None  # of its last load
    loads: int
    failed_loads: int
    phases: list[PhaseReport]
    bottleneck: BottleneckReport | None  # None until its first load begins


class NodeReport(TypedDict):
    node_rank: int
    host: str | None
    state: PublicState | Literal["missing"]
    mode: str | None
    phases: list[PhaseReport]  # by that node's own clock


class StartupReport(TypedDict):
    """The body of `/startup`. Times are seconds since the process was created."""

    state: PublicState
    mode: str
    elapsed_s: float  # fixed once the server is ready
    phases: list[PhaseReport]  # the latest run of each phase
    bottleneck: BottleneckReport | None  # of the first model's latest load
    download_retries: int  # of all models, since the process was created
    models: NotRequired[list[ModelReport]]  # if they are loaded on demand
    nodes: NotRequired[list[NodeReport]]  # on node 0 of several


class TowerStage(Protocol):
    """The stage of a load that brings up the vision tower, after the model is ready for text."""

    async def wait_until_verified(self) -> None: ...


@dataclass(frozen=True)
class ServedVision:
    """What image requests need of one version of a model."""

    config: "VisionConfig"
    preprocessor: Mapping[str, Any]  # the image processor's keys; empty if the model has none
    stage: TowerStage

    async def wait_until_verified(self) -> None:
        """Wait for the tower, within `use`. Raise `UnavailableError` if it has failed."""
        await self.stage.wait_until_verified()


@dataclass(frozen=True)
class ServedModel:
    """One verified version of a model. A request binds to one, and uses nothing else."""

    name: str
    engine: "EngineClient"
    tokenizer: "Tokenizer"
    vocab_size: int
    context_length: int  # the most that a prompt and its output may total
    info: Mapping[str, object]  # the body of `/model_info`
    task: "PoolingTask | None" = None  # of an embedding model or a reranker
    hidden_size: int = 0
    vision: ServedVision | None = None  # None if the model takes only text
    vision_error: str | None = None  # why `vision` is None, if the model's own tower is faulty

    @property
    def generates(self) -> bool:
        """True for a language model, and for a reranker that answers yes or no."""
        return self.task is None or self.task.answers is not None


class LoadedVersion(NamedTuple):
    """What an update has loaded."""

    weight_version: str
    commit: str | None  # of a hub model
    fingerprint: str  # of the files' names and versions
    status: ModelStatus  # of the model when the update ended; only a ready one has the weights yet


class RankMemory(NamedTuple):
    """One rank's memory in bytes. A rank on the CPU has no figures for a device."""

    rank: int
    resident: int
    device_reserved: int | None = None
    device_capacity: int | None = None


class Lifecycle(Protocol):
    """The server as a whole."""

    @property
    def state(self) -> PublicState:
        """The state is `failed` if a rank has died or hung."""

    @property
    def models(self) -> Mapping[str, "ModelLifecycle"]:
        """The models by name, in the order given. The names never change."""

    def report(self) -> StartupReport: ...

    def rank_memory(self) -> list[RankMemory]:
        """Return the memory of each rank on this node."""

    async def sleep(self, parts: MemoryParts) -> None:
        """Release the memory of every model."""

    async def wake(self, parts: MemoryParts) -> None: ...


class ModelLifecycle(Protocol):
    """One model. To refuse, an operation raises `LaunchError` and leaves the model as it was."""

    @property
    def status(self) -> ModelStatus: ...

    @property
    def engine(self) -> "EngineClient": ...

    @property
    def adapters(self) -> "Adapters | None":
        """None if the model has no adapter slots."""

    @property
    def trainer(self) -> "Trainer": ...

    @property
    def current_model(self) -> ServedModel | None:
        """The last verified version, if any. A request that may generate must call `use`."""

    async def model(self) -> ServedModel:
        """Wait for any load or update. Raise `UnavailableError` if failed or asleep."""

    def use(self) -> AbstractAsyncContextManager[ServedModel]:
        """Wait as `model` does. That version stays until the block and its sequences end."""

    async def flush_cache(self) -> str | None:
        """Return a warning if saved prefixes could not be deleted."""

    async def update_weights(
        self, model_path: str, version: str | None, on_pause: Callable[[], None]
    ) -> LoadedVersion:
        """Call `on_pause` once the new files have been checked, and new requests are held."""

    async def sleep(self, parts: MemoryParts) -> None: ...

    async def wake(self, parts: MemoryParts) -> None: ...


async def run_all(operations: Iterable[Awaitable[None]]) -> None:
    """Let an operation on each of several models end, and then raise the first failure."""
    for outcome in await asyncio.gather(*operations, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
