"""The interface from logits to tokens. The model runner calls it, and each platform provides it."""

from array import array
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol

from msgspec import Struct

from server.core.buffer import B
from server.core.device import HostArrays
from server.core.protocol import Sampling

MAX_PROCESSED_REQUESTS = 512  # only request indices below this can use the logits processor
MAX_NAMED_TOKENS = 8192  # the most logit biases and stop tokens that one request can have
MIN_WEIGHT = 1e-34  # a token that is less likely than this, relative to the best, is never sampled
_GREEDY_TEMPERATURE = 1e-5
# A token's state is a sum of these, with `GENERATED` once for each time that it was generated.
IS_STOP, IN_PROMPT, GENERATED = 1, 2, 4


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_TEMPERATURE or sampling.top_k == 1


def has_penalty(sampling: Sampling) -> bool:
    is_additive = sampling.frequency_penalty or sampling.presence_penalty
    return bool(is_additive or sampling.repetition_penalty != 1)


def needs_logits_processor(sampling: Sampling) -> bool:
    bans_stop_tokens = sampling.min_new_tokens and sampling.stop_token_ids
    return has_penalty(sampling) or bool(sampling.logit_bias or bans_stop_tokens)


class SamplerLimits(NamedTuple):
    vocab_size: int
    max_running_requests: int = 0
    context_length: int = 0

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The int32 words that a sampler may keep: three for each distinct token of a request."""
        tokens = min(self.vocab_size, self.context_length + MAX_NAMED_TOKENS)
        return min(self.max_running_requests, MAX_PROCESSED_REQUESTS), 3, tokens


class LogprobsRequest(Struct, frozen=True, array_like=True):
    """The log-probabilities to report at each position, besides that of the token itself."""

    top_count: int = 0  # the most likely tokens
    token_ids: tuple[int, ...] = ()  # and then these


class NewRequest(Struct, frozen=True):
    """A request that starts to run in this step, or runs again after a preemption."""

    index: int
    sampling: Sampling
    logprobs: LogprobsRequest | None = None
    prompt_length: int = 0
    history: list[int] = []  # the prompt and the output so far; only sent with a penalty


def token_list(request: NewRequest, vocab_size: int) -> "tuple[array[int], ...]":
    """List the distinct tokens whose logits a request changes, their states and their biases.

    A bias is given as the bits of a float32. The list begins with token 0, so it is never empty.
    """
    sampling, history = request.sampling, request.history
    biases = dict(sampling.logit_bias)
    states = dict.fromkeys([0, *biases], 0)
    states |= dict.fromkeys(history[: request.prompt_length], IN_PROMPT)
    for token in history[request.prompt_length :]:
        states[token] = states.get(token, 0) + GENERATED
    for token in sampling.stop_token_ids if sampling.min_new_tokens else ():
        if token < vocab_size:
            states[token] = states.get(token, 0) | IS_STOP
    bias_bits = array("f", [biases.get(token, 0) for token in states]).tobytes()
    return array("i", states), array("i", states.values()), array("i", bias_bits)


class SamplingBatch(NamedTuple):
    """The rows of one step's logits. Each list has an entry for each row."""

    request_indices: list[int]
    seq_lens: list[int]
    uniforms: list[float]  # in (0, 1]: the point at which to invert the cumulative distribution
    draft_tokens: dict[int, int]  # by row: the guess at the previous row's token, its input
    logprobs: dict[int, LogprobsRequest]  # by row


def prepare_logprobs(batch: SamplingBatch, arrays: HostArrays) -> int:
    """Add the rows that ask for logprobs to the upload, and return their largest `top_count`."""
    if not (requests := batch.logprobs.values()):
        return 0
    arrays.int32["logprob_rows"] = list(batch.logprobs)
    if width := max(len(request.token_ids) for request in requests):
        padded = [(*request.token_ids, *[0] * width)[:width] for request in requests]
        arrays.int32["logprob_token_ids"] = [token for row in padded for token in row]
    return max(request.top_count for request in requests)


class LogprobTensors(NamedTuple, Generic[B]):
    """Log-probabilities of the unprocessed logits. Rows are padded to the widest request."""

    chosen: B  # [rows, 1]
    top_values: B  # [rows, top_count]
    top_ids: B
    named_values: B  # [rows, len(token_ids)]


class SamplerOutput(NamedTuple, Generic[B]):
    tokens: B  # int32, and -1 for a row whose logits are not finite
    logprobs: LogprobTensors[B] | None  # for the rows that asked


class Sampler(Protocol[B]):
    """No method waits for the device, and no row's token depends on the other rows."""

    def add_request(self, request: NewRequest) -> None:
        """Keep a request's settings until another request takes its index."""

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> Any:
        """Add what `sample` needs to the step's upload, and return the plan to pass to it."""

    def sample(
        self, logits: B, plan: Any, tensors: Mapping[str, B], masks: Mapping[int, bytes]
    ) -> SamplerOutput[B]:
        """Sample a token from each row of `logits`, which may be overwritten.

        `tensors` is the step's upload. `masks` has, by row, a bit for each token that a grammar
        allows, least significant first.
        """

    def score(self, logits: B, targets: B, top_count: int, token_ids: B | None) -> SamplerOutput[B]:
        """Compute the log-probability of each row's target. The tokens are those of `argmax`."""

    def argmax(self, logits: B) -> B:
        """Return each row's most likely token as int32, or -1 if the row is not finite."""

    def warm_up(self) -> None:
        """Load the kernels, which would otherwise delay the first request."""
