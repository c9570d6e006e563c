"""vLLM's `prompt_logprobs`, which chats and completions share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from server.core.protocol import TokenLogprobs
from server.frontend.errors import InvalidRequestError
from server.frontend.events import SequenceEvent, Started
from server.frontend.request import GenerationRequest
from server.frontend.sequence import SequenceState
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies.encoding import lazy
from server.http.bodies.schemas import TopLogprobs
from server.http.protocols.openai import OpenAIRequest


class RankedLogprob(Struct):
    logprob: float
    rank: int | None  # from 1; None if the token is not among the alternatives
    decoded_token: str


# For each position, the candidates by token id.
PromptLogprobs = list[dict[str, RankedLogprob] | None] | UnsetType


class PromptLogprobsRequest(OpenAIRequest):
    """The engine scores as many alternatives for the prompt as for the output.

    So a request asks it for the larger number, and each part of the reply keeps its own number.
    """

    prompt_logprobs: TopLogprobs | None = Field(
        default=None, description="Score each token of the prompt, and this many alternatives."
    )

    def generation_request(self, **fields: Any) -> GenerationRequest:
        if self.prompt_logprobs is not None:
            if self.stream:
                raise InvalidRequestError("prompt_logprobs", "A stream has no prompt_logprobs.")
            alternatives = max(fields["logprobs"] or 0, self.prompt_logprobs)
            fields |= {"logprobs": alternatives, "prompt_logprobs_from": 0}
        return super().generation_request(**fields)

    def format_prompt_logprobs(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> PromptLogprobs:
        if self.prompt_logprobs is None:
            return UNSET
        started = next((event for event in events if isinstance(event, Started)), Started())
        candidates = partial(_candidates, sequence.model.tokenizer, self.prompt_logprobs)
        positions = map(candidates, started.token_ids, started.scores())
        return lazy(positions, len(started.token_ids), 1 + self.prompt_logprobs)


def _candidates(
    tokenizer: Tokenizer, alternatives: int, token: int, scores: TokenLogprobs | None
) -> dict[str, RankedLogprob] | None:
    if scores is None:
        return None
    top = scores.top[:alternatives]
    ranks = {candidate: rank for rank, (_, candidate) in enumerate(top, 1)}
    # As in vLLM, the prompt's own token comes first. Some clients read it by position.
    return {
        str(candidate): RankedLogprob(
            logprob, ranks.get(candidate), tokenizer.token_bytes(candidate).decode(errors="replace")
        )
        for logprob, candidate in ((scores.logprob, token), *top)
    }
