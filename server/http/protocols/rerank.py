"""/v1/rerank in SGLang's shape and in Cohere's, Cohere's /v2/rerank, and vLLM's /rerank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from msgspec import Struct
from pydantic import Field

from server.core.config import PoolingTask
from server.frontend.pooling import RerankJob, relevance_of
from server.frontend.sequence import SequenceState
from server.http.bodies.encoding import one_at_a_time
from server.http.bodies.replies import PendingReply
from server.http.bodies.schemas import Batch, LenientBody, Unsupported, example
from server.http.context import ServerContext
from server.http.protocols.pooling import PoolingFormatter, PoolingRequest, count_prompt_tokens

_Shape = Literal["sglang", "cohere", "vllm"]


class RerankDocument(LenientBody):
    text: str


class RerankRequest(PoolingRequest):
    model_config = example(query="What do bees make?", documents=["Honey.", "Paris is a city."])

    query: str = Field(min_length=1)
    documents: Batch[str | RerankDocument]
    instruct: str | None = Field(default=None, description="What makes a document relevant.")
    top_n: int | None = Field(default=None, ge=1, description="Return only this many documents.")
    return_documents: bool | None = Field(
        default=None, description="By default, true in SGLang's shape and false in Cohere's."
    )
    max_tokens_per_doc: int | None = Field(
        default=None, ge=1, description="Score only the start of a longer document."
    )

    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("truncate_prompt_tokens", "chat_template_kwargs", "instruction"), ()),
        "max_chunks_per_doc": (1,),
        "rank_fields": (["text"],),
        "use_activation": (True,),
    }


class VllmRerankRequest(RerankRequest):
    top_n: int | None = Field(default=None, ge=0, description="0 returns every document.")
    return_documents: bool | None = True


class RankedDocument(Struct):
    index: int
    score: float
    document: str | None
    meta_info: dict[str, int]


class CohereDocument(Struct):
    text: str


class CohereResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: CohereDocument | None = None


class CohereTokens(Struct):
    input_tokens: int


class CohereMeta(Struct):
    tokens: CohereTokens


class CohereRanking(Struct):
    id: str
    results: list[CohereResult]
    meta: CohereMeta


class VllmUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class VllmRanking(Struct):
    id: str
    model: str
    usage: VllmUsage
    results: list[CohereResult]


async def rerank(
    context: ServerContext, request: RerankRequest
) -> PendingReply[list[RankedDocument] | CohereRanking, None]:
    """Sort the documents, most relevant first. A body that names a model gets Cohere's shape.

    A model that was launched with vLLM's classifier_from_token replies as /rerank does.
    """
    return _rerank(context, request, None)


async def rerank_v2(
    context: ServerContext, request: RerankRequest
) -> PendingReply[CohereRanking, None]:
    """Sort the documents, most relevant first, and reply in Cohere's shape."""
    return _rerank(context, request, "cohere")


async def rerank_vllm(
    context: ServerContext, request: VllmRerankRequest
) -> PendingReply[VllmRanking, None]:
    """Sort the documents, most relevant first, and reply in vLLM's shape."""
    return _rerank(context, request, "vllm")


def _rerank(
    context: ServerContext, request: RerankRequest, shape: _Shape | None
) -> PendingReply[Any, None]:
    texts = [doc if isinstance(doc, str) else doc.text for doc in request.documents]
    job = RerankJob(
        query=request.query,
        instruct=request.instruct,
        max_document_tokens=request.max_tokens_per_doc,
    )
    formatter = _RerankFormatter(request, texts, shape)
    return request.pending_reply(context, job, formatter, texts, prompt_param="documents")


@dataclass
class _RerankFormatter(PoolingFormatter):
    request: RerankRequest
    texts: list[str]
    shape: _Shape | None  # None lets the model and the request decide

    def body(self, sequences: Sequence[SequenceState]) -> object:
        scored = [(sequence, relevance_of(sequence)) for sequence in sequences]
        best = sorted(scored, key=lambda pair: -pair[1])[: self.request.top_n or None]
        shape = self.shape or self._default_shape(sequences[0].model.task)
        if shape == "sglang":
            return one_at_a_time((self._sglang_item(*pair) for pair in best), len(best))
        results = one_at_a_time((self._cohere_item(*pair, shape) for pair in best), len(best))
        rid, tokens = self.request.rid, count_prompt_tokens(sequences)
        if shape == "vllm":
            return VllmRanking(rid, sequences[0].model.name, VllmUsage(tokens, tokens), results)
        return CohereRanking(rid, results, CohereMeta(CohereTokens(tokens)))

    def _default_shape(self, task: PoolingTask | None) -> _Shape:
        if task is not None and task.follows_vllm:
            return "vllm"
        return "sglang" if self.request.model is None else "cohere"

    def _sglang_item(self, sequence: SequenceState, score: float) -> RankedDocument:
        text = None if self.request.return_documents is False else self.texts[sequence.index]
        return RankedDocument(sequence.index, score, text, {"prompt_tokens": len(sequence.prompt)})

    def _cohere_item(self, sequence: SequenceState, score: float, shape: _Shape) -> CohereResult:
        text, asked = self.texts[sequence.index], self.request.return_documents
        has_document = shape == "vllm" if asked is None else asked
        document = CohereDocument(text) if has_document else None
        return CohereResult(sequence.index, score, document)
