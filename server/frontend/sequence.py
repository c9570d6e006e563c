"""Converts the engine's outputs for one sequence into events."""

import time
from array import array
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from server.core.protocol import Output, PackedLogprobs
from server.errors import UnavailableError
from server.frontend import events
from server.frontend.errors import GenerationError, InvalidRequestError
from server.frontend.inputs import TokenizedRequest
from server.frontend.metrics import RequestMetrics
from server.frontend.text.detokenizer import Detokenizer, StopStringMatcher

_SEED_STRIDE = 0x9E3779B97F4A7C15  # from SplitMix64; a stride of 1 would overlap nearby seeds


class SequenceSummary(NamedTuple):
    """A sequence's counts, and its times by `time.monotonic`, for the access log and the traces."""

    index_in_batch: int
    arrived_at: float
    admitted_at: float  # known only with the first output
    first_output_at: float | None
    ended_at: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class SequenceState:
    """Buffers a sequence's outputs until they are read, so the engine never waits for a client.

    Invariants:
    - `take_events` returns each event exactly once.
    - `on_update` is called after every change, and exactly once with `done` set.
    """

    def __init__(
        self,
        tokenized: TokenizedRequest,
        metrics: RequestMetrics,
        *,
        index: int,
        sample_index: int,
        arrived_at: float,
        on_update: Callable[["SequenceState"], None],
    ) -> None:
        request, params = tokenized.request, tokenized.request.params
        self.model = model = tokenized.model
        self.request = request
        self.prompt = tokenized.prompt
        self.index = index  # within the batch
        self.sample_index = sample_index  # among the prompt's `n` samples
        self.id = request.sample_id(sample_index)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.weight_version = model.engine.weight_version
        self.pooled = b""  # a float32 vector
        self.new_text_bytes = 0  # added by the latest output
        self.error: Exception | None = None
        self.done = False

        self._tokenized = tokenized
        self._engine_id = -1
        self._metrics = metrics
        self._on_update = on_update
        self._arrived_at = self._admitted_at = self._updated_at = arrived_at
        self._first_output_at: float | None = None
        self._start_reported = False
        self._finish_reason: events.FinishReason | None = None
        # Unread output is stored packed, because a whole reply can have millions of tokens.
        self._prompt_logprobs = PackedLogprobs()
        self._text = bytearray()
        self._token_ids = array("i")
        self._logprobs = PackedLogprobs()
        reply = tokenized.reply_format
        self._parser = reply.parser() if reply else None  # if set, buffers instead of `_text`
        self._detokenizer = Detokenizer(
            model.tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            markers=reply.markers if reply else (),
        )
        self._stop_strings = StopStringMatcher(params.stop, keep_match=params.no_stop_trim)

    def submit(self, prompt: list[int]) -> None:
        """Submit the sequence. `prompt` is `self.prompt` as a list, which all samples share."""
        request, params = self.request, self.request.params
        if (seed := params.seed) is not None:
            seed = (seed + self.sample_index * _SEED_STRIDE) % 2**63
        if (logprobs := request.logprobs) is not None:
            logprobs = min(logprobs, self.model.vocab_size)
        scored_from = len(self.prompt)
        if request.prompt_logprobs_from is not None:
            scored_from = max(request.prompt_logprobs_from, 1)  # The first token has no logprob.
        self._engine_id = self.model.engine.submit(
            prompt,
            structs.replace(self._tokenized.sampling, seed=seed),
            self._receive,
            logprobs=logprobs,
            prompt_logprobs_from=scored_from if scored_from < len(self.prompt) else None,
            token_ids_logprob=request.token_ids_logprob,
            grammar=self._tokenized.grammar,
            thinking_budget=self._tokenized.thinking_budget,
            cache_salt=request.cache_salt,
            priority=request.priority,
            pooling=request.pooling,
            adapter=request.adapter_id,
            images=self._tokenized.images,
        )

    @property
    def latency(self) -> float:
        """Return the seconds from the request's arrival to its latest output."""
        return self._updated_at - self._arrived_at

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def summary(self) -> SequenceSummary:
        """Summarize the sequence. An unfinished one counts as ending now."""
        return SequenceSummary(
            self.index,
            self._arrived_at,
            self._admitted_at,
            self._first_output_at,
            self._updated_at if self.done and self.error is None else time.monotonic(),
            len(self.prompt),
            self.cached_tokens,
            self.completion_tokens,
        )

    def take_events(self) -> list[events.SequenceEvent]:
        taken: list[events.SequenceEvent] = [] if self._start_reported else [self._started_event()]
        text = self._text.decode()
        if self._parser and (deltas := self._parser.take()):
            if isinstance(last := deltas[-1], events.TextDelta):
                text = last.text
                deltas.pop()
            taken += deltas
        if self._token_ids or text:
            taken.append(events.TextDelta(text, self._token_ids, self._logprobs))
            self._text, self._token_ids, self._logprobs = bytearray(), array("i"), PackedLogprobs()
        if self._finish_reason is not None:
            has_calls = self._parser is not None and self._parser.has_calls
            has_stopped = isinstance(self._finish_reason, events.Stopped)
            taken.append(events.Finished(self._finish_reason, has_calls and has_stopped))
            self._finish_reason = None
        return taken

    def abort(self, message: str) -> None:
        if not self.done:
            self._updated_at = time.monotonic()
            self._finish(events.Aborted(message))
            self._on_update(self)

    def _started_event(self) -> events.Started:
        self._start_reported = True
        if (start := self.request.prompt_logprobs_from) is None:
            return events.Started(self._tokenized.echo)
        logprobs, self._prompt_logprobs = self._prompt_logprobs, PackedLogprobs()
        # A sequence that was aborted before its first output may lack some or all logprobs.
        end = max(start, 1) + len(logprobs)
        return events.Started(self._tokenized.echo, self.prompt[start:end], logprobs)

    def _receive(self, output: Output) -> None:
        if output.is_partial:
            assert output.prompt_logprobs is not None
            self._prompt_logprobs.extend(output.prompt_logprobs)
            return
        if output.finish in ("grammar", "error", "unavailable"):
            self.error = self._error_for(output)
            self._finish(None)
        else:
            self._record_output(output)
            if output.token is not None:
                self._append_token(output.token, output)
            has_all_calls = self._parser is not None and self._parser.is_done
            if self._stop_strings.matched is not None:
                self._finish(events.Stopped(self._stop_strings.matched))
            elif (output.finish == "stop" or has_all_calls) and output.token is not None:
                self._finish(events.Stopped(output.token))
            elif output.finish is not None:
                self._finish(events.ReachedLength(self.completion_tokens))
        self._on_update(self)

    def _error_for(self, output: Output) -> Exception:
        if output.finish == "grammar" and (constraint := self.request.params.constraint):
            where = f"in {constraint.param} failed after {self.completion_tokens} tokens"
            return InvalidRequestError(constraint.param, f"The grammar {where}: {output.message}")
        error_class = UnavailableError if output.finish == "unavailable" else GenerationError
        return error_class(output.message)

    def _record_output(self, output: Output) -> None:
        now, metrics = time.monotonic(), self._metrics
        if self._first_output_at is not None:
            metrics.inter_token_latency.observe(now - self._updated_at)
        else:
            self._admitted_at, self._first_output_at = output.admitted_at, now
            self.cached_tokens, self.pooled = output.cached_tokens, output.pooled
            self.weight_version = self.model.engine.weight_version  # in case an update held it
            self._prompt_logprobs = output.prompt_logprobs or self._prompt_logprobs
            metrics.prompt_tokens += len(self.prompt)
            metrics.queue_time.observe(max(0, output.admitted_at - self._arrived_at))
            metrics.first_token_latency.observe(now - self._arrived_at)
        self._updated_at = metrics.last_token_at = now

    def _append_token(self, token: int, output: Output) -> None:
        self.completion_tokens += 1
        self._metrics.generation_tokens += 1
        self._token_ids.append(token)
        if output.logprobs is not None:
            self._logprobs.append(output.logprobs)
        params = self.request.params
        if output.finish != "stop" or params.no_stop_trim:
            text = self._detokenizer.push(token)
            may_stop = self.completion_tokens > params.min_new_tokens
            text = self._stop_strings.push(text) if may_stop else text
            encoded = text.encode()
            if self._parser:
                self._parser.push(text)
            else:
                self._text += encoded
            self.new_text_bytes = len(encoded)

    def _finish(self, reason: events.FinishReason | None) -> None:
        self.done, self._finish_reason = True, reason
        self.model.engine.abort(self._engine_id)
        stops = self._stop_strings
        rest = "" if stops.matched else stops.flush() + self._detokenizer.flush()
        if self._parser:
            self._parser.finish(rest)
        else:
            self._text += rest.encode()
        self._metrics.record_end(reason, self.latency, len(self.prompt), self.completion_tokens)
