"""The front's handle on one model's engine, which runs in the ranks. Event loop only."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from server.core.config import Pooling
from server.core.protocol import (
    Abort,
    EngineStats,
    FlushCache,
    Grammar,
    Output,
    Sampling,
    StepResult,
    Submit,
)
from server.errors import UnavailableError
from server.frontend.lifecycle import Admission

if TYPE_CHECKING:
    from server.frontend.grammar.client import GrammarProcess
    from server.frontend.grammar.constraint import Constraint
    from server.frontend.text.tokenizer import Tokenizer

OutputCallback = Callable[[Output], None]


class EngineClient:
    """Routes the engine's outputs to whoever submitted each sequence."""

    def __init__(self, send: Callable[[Submit | Abort | FlushCache], None]) -> None:
        self.stats = EngineStats()
        self.weight_version = "0"  # of the weights in the ranks; it changes only while idle
        self.on_idle: Callable[[], None] = lambda: None
        self._send = send
        self._ids = itertools.count()
        self._sinks: dict[int, OutputCallback] = {}
        self._held: dict[int, Submit] = {}
        self._admission, self._refusal = Admission.ADMIT, ""
        self._grammars: GrammarProcess | None = None

    @property
    def busy(self) -> bool:
        """Whether the engine has an unfinished sequence. Held ones do not count."""
        return len(self._sinks) > len(self._held) and self._admission is not Admission.REFUSE

    def submit(
        self,
        prompt: list[int],
        sampling: Sampling,
        sink: OutputCallback,
        *,
        logprobs: int | None = None,
        prompt_logprobs_from: int | None = None,
        token_ids_logprob: tuple[int, ...] = (),
        grammar: Grammar | None = None,
        cache_salt: str = "",
        priority: int = 0,
        pooling: Pooling | None = None,
        adapter: int = 0,
    ) -> int:
        """Start a sequence. `sink` is called later with each output, up to one that finishes it."""
        message = Submit(
            id=next(self._ids),
            prompt=prompt,
            sampling=sampling,
            logprobs=logprobs,
            prompt_logprobs_from=prompt_logprobs_from,
            token_ids_logprob=token_ids_logprob,
            grammar=grammar,
            cache_salt=cache_salt,
            priority=priority,
            pooling=pooling,
            adapter=adapter,
        )
        self._sinks[message.id] = sink
        if self._admission is Admission.REFUSE:
            refusal = Output(message.id, finish="unavailable", message=self._refusal)
            asyncio.get_running_loop().call_soon(self._deliver, refusal)
        elif self._admission is Admission.HOLD:
            self._held[message.id] = message
        else:
            self._send(message)
        return message.id

    async def compile(
        self, constraint: "Constraint", tokenizer: "Tokenizer", vocab_size: int
    ) -> Grammar:
        """Compile a grammar. Keep the result until every sequence that uses it has ended."""
        from server.frontend.grammar.client import GrammarProcess

        if self._admission is Admission.REFUSE:
            raise UnavailableError(self._refusal)
        if self._grammars is not None and tokenizer is not self._grammars.tokenizer:
            self._grammars.close()  # An update has brought another vocabulary.
        if self._grammars is None or self._grammars.is_closed:
            self._grammars = GrammarProcess(tokenizer, vocab_size)
        return await self._grammars.compile(constraint)

    def abort(self, sequence: int) -> None:
        """Free a sequence; its sink is not called again. Harmless if it has already finished."""
        if sequence in self._sinks:
            if sequence not in self._held:
                self._send(Abort(sequence))
            self._forget(sequence)

    def flush_cache(self) -> None:
        self._send(FlushCache())

    def receive(self, result: StepResult) -> None:
        self.stats = result.stats
        for output in result.outputs:
            self._deliver(output)

    def set_admission(self, admission: Admission, refusal: str) -> None:
        """Decide what becomes of new sequences, and of those that are held.

        `REFUSE` also ends the running ones. Each refused sequence gets `refusal` as its error,
        and the grammar process ends with them.
        """
        self._admission, self._refusal = admission, refusal
        if admission is Admission.ADMIT:
            held, self._held = self._held, {}
            for message in held.values():
                self._send(message)
        elif admission is Admission.REFUSE:
            for sequence, sink in list(self._sinks.items()):
                if sequence in self._sinks:  # an earlier sink may have aborted it
                    self.abort(sequence)
                    sink(Output(sequence, finish="unavailable", message=refusal))
            if self._grammars is not None:
                self._grammars.close()
            self._grammars = None

    def _deliver(self, output: Output) -> None:
        if (sink := self._sinks.get(output.id)) is not None:
            if output.finish is not None:
                self._forget(output.id)
            sink(output)

    def _forget(self, sequence: int) -> None:
        del self._sinks[sequence]
        self._held.pop(sequence, None)
        if not self.busy:
            self.on_idle()
