"""The request keys and the reply handling that the embedding and reranking routes share."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from server.errors import UnavailableError
from server.frontend.generation import PoolingJob
from server.frontend.request import SamplingParams
from server.frontend.sequence import SequenceState
from server.http.bodies.replies import Formatter, PendingReply
from server.http.bodies.schemas import Rid, SchedulingFields
from server.http.context import ServerContext


class PoolingRequest(SchedulingFields):
    rid: Rid = Field(
        default_factory=lambda: os.urandom(16).hex(), description="An id, for /abort_request."
    )

    misplaced: ClassVar[Mapping[str, str]] = {
        "sampling_params": "Only /generate takes this. This route does not sample, so leave it out"
    }

    def pending_reply(
        self,
        context: ServerContext,
        job: PoolingJob,
        formatter: Formatter,
        prompts: Sequence[str | list[int]],
        **fields: Any,
    ) -> PendingReply[Any, None]:
        """Make one request for each prompt, with these `GenerationRequest` fields."""
        rids = [f"{self.rid}_{i}" for i in range(len(prompts))] if prompts[1:] else [self.rid]
        requests = [
            self.generation_request(rid=rid, prompt=prompt, params=SamplingParams(), **fields)
            for rid, prompt in zip(rids, prompts, strict=True)
        ]
        frontend = context.frontends.pick(self.model)
        return PendingReply(frontend, requests, formatter, self.rid, pooling_job=job)


class PoolingFormatter(Formatter):
    @abstractmethod
    def body(self, sequences: Sequence[SequenceState]) -> object:
        """Build the reply from sequences that all have a result."""

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        # Unlike text, a vector or a score has no partial result to return after an abort.
        if not all(sequence.pooled or sequence.completion_tokens for sequence in sequences):
            raise UnavailableError("The request was aborted.")
        return self.body(sequences)


def count_prompt_tokens(sequences: Sequence[SequenceState]) -> int:
    return sum(len(sequence.prompt) for sequence in sequences)
