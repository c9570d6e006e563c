"""OpenAI's /v1/embeddings, and SGLang's /encode."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from msgspec import Struct
from pydantic import Field

from server.frontend.pooling import EmbeddingJob, embedding_of
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import one_at_a_time
from server.http.bodies.replies import Formatter, PendingReply
from server.http.bodies.schemas import (
    Batch,
    KeepLastTokens,
    PromptIds,
    Unsupported,
    example,
    split_prompts,
    text_or_input_ids,
)
from server.http.context import ServerContext
from server.http.protocols.pooling import PoolingFormatter, PoolingRequest, count_prompt_tokens


class _VectorRequest(PoolingRequest):
    dimensions: int | None = Field(default=None, ge=1, description="Truncate vectors to this size.")
    prompt_name: str | None = Field(
        default=None, description="Names one of the model's prompts, to put before each text."
    )
    truncate_prompt_tokens: KeepLastTokens = None

    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("messages", "image_data", "audio_data", "video_data", "input_embeds"), ()),
        **dict.fromkeys(("normalize", "use_activation", "truncation_side"), ()),
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "is_cross_encoder_request": (False,),
    }

    def embed(
        self,
        context: ServerContext,
        formatter: Formatter,
        prompts: Sequence[str | list[int]],
        param: str,
    ) -> PendingReply[Any, None]:
        job = EmbeddingJob(dimensions=self.dimensions, prompt_name=self.prompt_name)
        fields = {"prompt_param": param, "keep_last_tokens": self.truncate_prompt_tokens}
        return self.pending_reply(context, job, formatter, prompts, **fields)


class EmbeddingRequest(_VectorRequest):
    model_config = example(input=["Hello, world", "Good morning"])

    input: str | PromptIds | Batch[str] | Batch[PromptIds]
    encoding_format: Literal["float", "base64"] = "float"


class EncodeRequest(_VectorRequest):
    model_config = example(text="Hello, world")

    text: str | Batch[str] | None = None
    input_ids: PromptIds | Batch[PromptIds] | None = None


class EmbeddingItem(Struct):
    index: int
    embedding: list[float] | str
    object: str = "embedding"


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct):
    data: list[EmbeddingItem]
    model: str
    usage: EmbeddingUsage
    object: str = "list"


class EncodeInfo(Struct):
    id: str
    prompt_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: float


class EncodeReply(Struct):
    embedding: list[float]
    meta_info: EncodeInfo


async def embeddings(
    context: ServerContext, request: EmbeddingRequest
) -> PendingReply[EmbeddingList, None]:
    """Return a vector for each text or list of token ids."""
    prompts, _ = split_prompts(request.input)
    return request.embed(context, _EmbeddingsFormatter(request), prompts, "input")


async def encode(
    context: ServerContext, request: EncodeRequest
) -> PendingReply[EncodeReply | list[EncodeReply], None]:
    """Return the vectors of /v1/embeddings in SGLang's shape. A batch gets a list."""
    param, prompts, is_batch = text_or_input_ids(request.text, request.input_ids)
    return request.embed(context, _EncodeFormatter(request.dimensions, is_batch), prompts, param)


@dataclass
class _EmbeddingsFormatter(PoolingFormatter):
    request: EmbeddingRequest

    def body(self, sequences: Sequence[SequenceState]) -> EmbeddingList:
        data = one_at_a_time(map(self._item, sequences), len(sequences))
        tokens = count_prompt_tokens(sequences)
        return EmbeddingList(data, sequences[0].model.name, EmbeddingUsage(tokens, tokens))

    def _item(self, sequence: SequenceState) -> EmbeddingItem:
        vector = embedding_of(sequence, self.request.dimensions)
        if self.request.encoding_format == "base64":
            return EmbeddingItem(sequence.index, b64encode(vector).decode())
        return EmbeddingItem(sequence.index, vector.tolist())


@dataclass
class _EncodeFormatter(PoolingFormatter):
    dimensions: int | None
    is_batch: bool

    def body(self, sequences: Sequence[SequenceState]) -> object:
        items = one_at_a_time(map(self._item, sequences), len(sequences))
        return items if self.is_batch else items[0]

    def _item(self, sequence: SequenceState) -> EncodeReply:
        info = EncodeInfo(
            id=sequence.id,
            prompt_tokens=len(sequence.prompt),
            cached_tokens=sequence.cached_tokens,
            weight_version=sequence.weight_version,
            e2e_latency=sequence.latency,
        )
        return EncodeReply(embedding_of(sequence, self.dimensions).tolist(), info)
