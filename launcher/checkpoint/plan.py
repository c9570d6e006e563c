"""The load plan: every parameter of every rank, and the stored bytes that fill it.

The front process builds the plan from file headers, without torch, and sends it to the ranks.
"""

from typing import Literal

from msgspec import Struct

from server.core.buffer import ITEMSIZE
from server.core.config import DType, ModelConfig
from server.layers.parameters import Parameter, Span
from server.layers.quantization.method import QuantConfig
from server.models.spec import ModelSpec

Format = Literal["safetensors", "fastsafetensors", "pt", "npcache", "mistral", "dummy"]
DRAFT_MODEL = "draft."  # the prefix of a separate draft model's parameter names
IN_MEMORY = -2  # the `file` of a source that a trainer has sent


class LocalFile(Struct, frozen=True, tag=True):
    """A file that this machine can open, as it was when its header was read."""

    path: str
    size: int
    mtime_ns: int


class RemoteFile(Struct, frozen=True, tag=True):
    """A file that has to be downloaded or streamed before it can be read."""

    path: str  # only for messages: a URL, or the file's future path in the hub cache
    size: int


WeightFile = LocalFile | RemoteFile


class StoredTensor(Struct, frozen=True):
    """A tensor as its file describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # of the first element, in bytes from the start of the file
    stride: tuple[int, ...] | None = None  # in elements; None means row-major


class LoraCapacity(Struct, frozen=True):
    """The number and size of a model's adapter slots."""

    slots: int
    max_rank: int
    kinds: tuple[str, ...]  # the modules that an adapter may change, such as `q_proj`
    saved: tuple[str, ...] = ()  # the modules that it may replace: `embed_tokens` and `lm_head`


class AdaptedModule(Struct, frozen=True):
    a: StoredTensor  # `a` and `b` are the two LoRA matrices
    b: StoredTensor
    rank: int
    scale: float


class AdapterPlan(Struct, frozen=True):
    name: str
    file: WeightFile
    modules: dict[str, AdaptedModule]  # keyed by the module's name in the model
    saved: dict[str, StoredTensor]  # the whole matrices that replace the base model's
    changes_vision: bool  # Those changes are not applied, so the adapter takes no images.


class FileRange(Struct, frozen=True, array_like=True):
    """The bytes of a remote file that one request fetches."""

    file: int
    start: int
    stop: int


class StreamPlan(Struct, frozen=True):
    """Tells the ranks how to read files that are still being downloaded."""

    staging_paths: dict[int, str]  # the staging file of each such file, by its index in the plan
    ranges: tuple[FileRange, ...]  # in download order
    tracker_path: str  # the shared memory of the `RangeTracker`
    readers: int  # how many ranks release ranges; 0 if every range is kept


class Draft(Struct, frozen=True):
    """The draft model for speculation. Its parameters and files are in the served model's plan."""

    config: ModelConfig
    dtype: DType
    quantization: QuantConfig | None
    is_mtp: bool = False  # the draft is a multi-token-prediction layer of the served checkpoint


class LoadPlan(Struct, frozen=True, kw_only=True):
    config: ModelConfig
    dtype: DType  # of the unquantized parameters in memory, whatever the files hold
    format: Format
    quantization: QuantConfig | None = None
    files: tuple[WeightFile, ...] = ()
    ranks: tuple[tuple[Parameter, ...], ...]  # each rank's parameters, in order of use
    stream: StreamPlan | None = None
    draft: Draft | None = None
    # The stage that is committed after the model is ready. It is set if `config.vision` is.
    tower: "LoadPlan | None" = None

    def spec(self, rank: int = 0) -> ModelSpec:
        return ModelSpec(self.config, rank, len(self.ranks))

    def kv_bytes_per_token(self) -> int:
        """Return the KV cache bytes per token on one rank, including the draft model's."""
        nbytes = self.spec().kv_bytes_per_token(self.dtype)
        if draft := self.draft:
            nbytes += ModelSpec(draft.config, 0, len(self.ranks)).kv_bytes_per_token(draft.dtype)
            if draft.is_mtp:  # an MTP layer also keeps the served model's last hidden state
                nbytes += draft.config.hidden_size * ITEMSIZE[draft.dtype]
        return nbytes

    def weight_bytes(self, rank: int) -> int:
        """Return the size of a rank's weights, counting quantized ones at their stored size."""
        if not (self.quantization or (self.draft and self.draft.quantization)):
            return sum(parameter.nbytes for parameter in self.ranks[rank])
        from server.layers.quantization.packed import stored_bytes

        return sum(map(stored_bytes, self.ranks[rank]))

    def used_spans(self) -> list[tuple[int, Span]]:
        """Return the file index and byte span of every tensor that is read, in order of use."""
        pieces = (piece for rank in self.ranks for parameter in rank for piece in parameter.pieces)
        sources = dict.fromkeys(source for piece in pieces for source in piece.sources)
        return [(source.file, source.byte_span((0, source.shape[0]))) for source in sources]
