"""All that the HTTP side knows of the launcher."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, NotRequired, Protocol, TypedDict

if TYPE_CHECKING:
    from server.core.config import PoolingTask
    from server.frontend.adapters import Adapters
    from server.frontend.engine_client import EngineClient
    from server.frontend.text.tokenizer import Tokenizer

PublicState = Literal["starting", "ready", "sleeping", "draining", "failed"]
ModelStatus = Literal["unloaded", "loading", "ready", "sleeping", "failed"]
PhaseState = Literal["pending", "running", "done", "failed", "cancelled"]


class Admission(Enum):
    """What happens to new work. The launcher's table of states decides it."""

    ADMIT = auto()
    HOLD = auto()  # it waits for a state that admits or refuses it
    REFUSE = auto()


class PhaseReport(TypedDict):
    name: str
    state: PhaseState
    executor: str
    start_s: float | None
    end_s: float | None
    bytes_done: int
    bytes_total: int


class ModelReport(TypedDict):
    name: str
    state: ModelStatus
    error: str | None  # of its last load
    loads: int
    failed_loads: int
    phases: list[PhaseReport]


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
    elapsed_s: float  # stands still once ready
    phases: list[PhaseReport]  # the latest run of each
    models: NotRequired[list[ModelReport]]  # if they are loaded on demand
    nodes: NotRequired[list[NodeReport]]  # on node 0 of several


@dataclass(frozen=True)
class ServedModel:
    """The means to generate. Only a verification that passed makes one."""

    name: str
    engine: "EngineClient"
    tokenizer: "Tokenizer"
    vocab_size: int
    context_length: int  # the most that a prompt and its output may total
    info: Mapping[str, object]  # the body of `/model_info`
    task: "PoolingTask | None" = None  # of an embedding model or a reranker
    hidden_size: int = 0

    @property
    def generates(self) -> bool:
        """A reranker that answers yes or no is a language model too."""
        return self.task is None or self.task.answers is not None


class Lifecycle(Protocol):
    """The server as a whole."""

    @property
    def state(self) -> PublicState:
        """`failed` covers a dead engine and a hung one."""

    @property
    def models(self) -> Mapping[str, "ModelLifecycle"]:
        """By name, in the order given. The names never change."""

    def report(self) -> StartupReport: ...

    async def sleep(self) -> None:
        """This and `wake` are for every model."""

    async def wake(self) -> None: ...


class ModelLifecycle(Protocol):
    """The three operations raise `LaunchError` to refuse, and leave the server as it was."""

    @property
    def status(self) -> ModelStatus: ...

    @property
    def engine(self) -> "EngineClient": ...

    @property
    def adapters(self) -> "Adapters | None":
        """None if the model has no slots for any."""

    @property
    def current_model(self) -> ServedModel | None:
        """The last verified model, without waiting. One that is not loaded may have none."""

    async def model(self) -> ServedModel:
        """Wait out a load. Raises `UnavailableError`, with the cause, if failed or asleep."""

    def use(self) -> AbstractAsyncContextManager[ServedModel]:
        """The same. The model stays loaded in the block, and while what it submitted runs."""

    async def flush_cache(self) -> None: ...

    async def update_weights(
        self, model_path: str, version: str | None, on_pause: Callable[[], None]
    ) -> None:
        """`on_pause` is called once the new weights are checked, and new sequences are held."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...
