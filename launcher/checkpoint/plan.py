"""The load plan: each parameter of each rank, and the bytes and transforms that fill it."""

from typing import Literal

from msgspec import Struct

from server.core.config import DType, ModelConfig
from server.layers.parameters import ITEMSIZE, Parameter
from server.layers.quantization import QuantConfig
from server.models.spec import ModelSpec

Format = Literal["safetensors", "fastsafetensors", "pt", "npcache", "mistral", "dummy"]
DRAFT_MODEL = "draft."  # what the names of a separate draft model's parameters begin with


class WeightFile(Struct, frozen=True):
    path: str  # where it is, or where it will be once downloaded
    size: int
    mtime_ns: int = 0  # when its header was read; 0 until it has been downloaded


class LoraCapacity(Struct, frozen=True):
    """The adapter slots of a model."""

    slots: int
    max_rank: int
    kinds: tuple[str, ...]  # of the modules that have room, such as `q_proj`


class AdaptedModule(Struct, frozen=True):
    a: str  # the stored names of its two matrices
    b: str
    rank: int
    scale: float


class AdapterPlan(Struct, frozen=True):
    name: str
    file: WeightFile
    modules: dict[str, AdaptedModule]  # by the model's name for each


class StoredTensor(Struct, frozen=True):
    """A tensor as its file describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # of its first element, in bytes from the start of the file
    stride: tuple[int, ...] | None = None  # in elements; None is row-major


class Chunk(Struct, frozen=True, array_like=True):
    """The bytes of a remote file that one request fetches."""

    file: int
    start: int
    stop: int


class FeedPlan(Struct, frozen=True):
    """How the ranks read files that are still on their way."""

    spools: dict[int, str]  # for each such file, a path at which its bytes land in their places
    chunks: tuple[Chunk, ...]  # in the order that they are fetched
    ledger: str  # the path of a `Ledger`
    readers: int  # the ranks that report to it; 0 if every chunk is kept


class Draft(Struct, frozen=True):
    """The model that guesses tokens. Its parameters and files are in the plan with the others."""

    config: ModelConfig
    dtype: DType
    quantization: QuantConfig | None
    is_mtp: bool = False  # a layer of the served checkpoint


class LoadPlan(Struct, frozen=True, kw_only=True):
    config: ModelConfig
    dtype: DType  # of the unquantized parameters, whatever the files hold
    format: Format
    quantization: QuantConfig | None
    files: tuple[WeightFile, ...]
    ranks: tuple[tuple[Parameter, ...], ...]  # each in the order of use
    feed: FeedPlan | None = None
    draft: Draft | None = None

    def spec(self, rank: int = 0) -> ModelSpec:
        return ModelSpec(self.config, rank, len(self.ranks))

    def kv_bytes_per_token(self) -> int:
        """On each rank, with the draft's. An MTP layer keeps the model's output as well."""
        nbytes = self.spec().kv_bytes_per_token(self.dtype)
        if draft := self.draft:
            nbytes += ModelSpec(draft.config, 0, len(self.ranks)).kv_bytes_per_token(draft.dtype)
            nbytes += draft.is_mtp * draft.config.hidden_size * ITEMSIZE[draft.dtype]
        return nbytes

    def weight_bytes(self, rank: int) -> int:
        """With the quantized ones as they are stored."""
        if not (self.quantization or (self.draft and self.draft.quantization)):
            return sum(parameter.nbytes for parameter in self.ranks[rank])
        from server.layers.quantization.packed import stored_bytes

        return sum(map(stored_bytes, self.ranks[rank]))
