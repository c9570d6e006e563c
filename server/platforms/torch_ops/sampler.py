"""The `Sampler` for `torch.Tensor`. No method reads a value back from the device.

Penalties and log-probabilities are torch operators. The device supplies a `TokenSelector` for the
rest, which is all that most requests need.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import (
    LogprobTensors,
    NewRequest,
    SamplerLimits,
    SamplerOutput,
    SamplingBatch,
    needs_logits_processor,
    prepare_logprobs,
)
from server.platforms.torch_ops.logits_processor import LogitsProcessor, ProcessorPlan

if TYPE_CHECKING:
    from server.platforms.torch_ops.device import TorchBackedDevice


class TokenSelector(Protocol):
    """Applies masks, temperature, top-k, top-p and min-p. The methods are those of `Sampler`."""

    def add_request(self, index: int, sampling: Sampling) -> None: ...

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> Any: ...

    def select(
        self, logits: Tensor, plan: Any, tensors: Mapping[str, Tensor], masks: Mapping[int, bytes]
    ) -> Tensor:
        """Return each row's token as int32, or -1 if the row is not finite before its mask."""

    def argmax(self, logits: Tensor) -> Tensor: ...

    def warm_up(self) -> None: ...


class _SamplingPlan(NamedTuple):
    selector: Any  # from `TokenSelector.prepare`
    processor: ProcessorPlan | None
    top_count: int  # the most that any row's logprobs ask for


class TorchSampler:
    def __init__(
        self, device: "TorchBackedDevice", limits: SamplerLimits, selector: TokenSelector
    ) -> None:
        self._selector, self._processor = selector, LogitsProcessor(device, limits)
        self._processed: set[int] = set()  # the request indices that need the processor

    def add_request(self, request: NewRequest) -> None:
        self._selector.add_request(request.index, request.sampling)
        self._processed.discard(request.index)
        if needs_logits_processor(request.sampling):
            self._processed.add(request.index)
            self._processor.add_request(request)

    def prepare(self, batch: SamplingBatch, arrays: HostArrays) -> _SamplingPlan:
        processor, indices = None, batch.request_indices
        if not self._processed.isdisjoint(indices):
            rows = [row for row, index in enumerate(indices) if index in self._processed]
            processor = self._processor.prepare(batch, rows, arrays)
        selector = self._selector.prepare(batch, arrays)
        return _SamplingPlan(selector, processor, prepare_logprobs(batch, arrays))

    def sample(
        self,
        logits: Tensor,
        plan: _SamplingPlan,
        tensors: Mapping[str, Tensor],
        masks: Mapping[int, bytes],
    ) -> SamplerOutput[Tensor]:
        if (rows := tensors.get("logprob_rows")) is None:
            return SamplerOutput(self._sample_tokens(logits, plan, tensors, masks), None)
        logprobs = logits.index_select(0, rows).log_softmax(1)  # before the logits are overwritten
        tokens = self._sample_tokens(logits, plan, tensors, masks)
        if (token_ids := tensors.get("logprob_token_ids")) is not None:
            token_ids = token_ids.view(len(rows), -1)
        return SamplerOutput(tokens, _gather(logprobs, tokens[rows], plan.top_count, token_ids))

    def score(
        self, logits: Tensor, targets: Tensor, top_count: int, token_ids: Tensor | None
    ) -> SamplerOutput[Tensor]:
        logprobs = _gather(logits.log_softmax(1), targets, top_count, token_ids)
        return SamplerOutput(self.argmax(logits), logprobs)

    def argmax(self, logits: Tensor) -> Tensor:
        return self._selector.argmax(logits)

    def warm_up(self) -> None:
        self._selector.warm_up()

    def _sample_tokens(
        self,
        logits: Tensor,
        plan: _SamplingPlan,
        tensors: Mapping[str, Tensor],
        masks: Mapping[int, bytes],
    ) -> Tensor:
        if plan.processor is None:
            return self._selector.select(logits, plan.selector, tensors, masks)
        token_lists = self._processor.apply(logits, plan.processor, tensors)
        tokens = self._selector.select(logits, plan.selector, tensors, masks)
        self._processor.count(tokens, token_lists, plan.processor, tensors)
        return tokens


def _gather(
    logprobs: Tensor, tokens: Tensor, top_count: int, token_ids: Tensor | None
) -> LogprobTensors[Tensor]:
    """Select the log-probabilities to report. `token_ids` has a row for each row, or one in all."""
    top = logprobs.topk(min(top_count, logprobs.shape[1]))
    chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])  # a failed row's token is -1
    named = chosen[:, :0]
    if token_ids is not None:
        named = logprobs.gather(1, token_ids.long().expand(len(logprobs), -1))
    return LogprobTensors(chosen, top.values, top.indices.int(), named)
