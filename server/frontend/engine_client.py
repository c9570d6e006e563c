"""The front's handle on one model's engine, which runs in the ranks. Event loop only."""

import asyncio
import itertools
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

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
from server.frontend.errors import InvalidRequestError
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
        self.weight_version = "0"  # changes only while the engine is idle
        self.refused_adapters: dict[int, str] = {}  # why each was dropped while requests were held
        self.text_only_adapters: Container[int] = ()  # adapters that change the vision tower
        self.on_idle: Callable[[], None] = lambda: None
        self.on_stats: Callable[[EngineStats], None] | None = None
        self._send = send
        self._ids = itertools.count()
        self._callbacks: dict[int, OutputCallback] = {}
        self._held: dict[int, Submit] = {}
        self._admission, self._refusal = Admission.ADMIT, ""
        self._grammars: GrammarProcess | None = None

    @property
    def busy(self) -> bool:
        """Return True if the engine has an unfinished sequence. Held ones do not count."""
        return len(self._callbacks) > len(self._held) and self._admission is not Admission.REFUSE

    def submit(
        self, prompt: list[int], sampling: Sampling, callback: OutputCallback, **options: Any
    ) -> int:
        """Start a sequence, and return its id. `options` are the other fields of `Submit`.

        `callback` is called later with each output, up to the one that finishes the sequence.
        """
        message = Submit(id=next(self._ids), prompt=prompt, sampling=sampling, **options)
        if message.images and message.adapter in self.text_only_adapters:
            raise InvalidRequestError(
                "model",
                "This adapter changes the vision tower, which is served unchanged, so it takes no "
                "images. Merge it into its base model (PEFT's merge_and_unload), and serve that.",
            )
        self._callbacks[message.id] = callback
        if self._admission is Admission.REFUSE or message.adapter in self.refused_adapters:
            reason = self.refused_adapters.get(message.adapter, self._refusal)
            refusal = Output(message.id, finish="unavailable", message=reason)
            asyncio.get_running_loop().call_soon(self._deliver, refusal)
        elif self._admission is Admission.HOLD:
            self._held[message.id] = message
        else:
            self._send(message)
        return message.id

    async def compile(
        self, constraint: "Constraint", tokenizer: "Tokenizer", vocab_size: int, sequences: int
    ) -> Grammar:
        """Compile a grammar. Keep the result until every sequence that uses it has ended."""
        from server.frontend.grammar.client import GrammarProcess

        if self._admission is Admission.REFUSE:
            raise UnavailableError(self._refusal)
        if self._grammars is not None and tokenizer is not self._grammars.tokenizer:
            self._grammars.close()  # A weight update has replaced the tokenizer.
        if self._grammars is None or self._grammars.is_closed:
            self._grammars = GrammarProcess(tokenizer, vocab_size)
        return await self._grammars.compile(constraint, sequences)

    def abort(self, sequence_id: int) -> None:
        """Free a sequence, unless it has finished. Its callback is not called again."""
        if sequence_id in self._callbacks:
            if sequence_id not in self._held:
                self._send(Abort(sequence_id))
            self._forget(sequence_id)

    def flush_cache(self) -> None:
        self._send(FlushCache())

    def receive(self, result: StepResult) -> None:
        self.stats = result.stats
        if self.on_stats:
            self.on_stats(result.stats)
        for output in result.outputs:
            self._deliver(output)

    def set_admission(self, admission: Admission, refusal: str) -> None:
        """Set whether new and held sequences are sent to the engine, held or refused.

        `REFUSE` also ends the running ones. Each refused sequence gets `refusal` as its error,
        and the grammar process is closed.
        """
        self._admission, self._refusal = admission, refusal
        if admission is Admission.ADMIT:
            held, self._held = self._held, {}
            for message in held.values():
                self._send(message)
        elif admission is Admission.REFUSE:
            for sequence_id, callback in list(self._callbacks.items()):
                if sequence_id in self._callbacks:  # an earlier callback may have aborted it
                    self.abort(sequence_id)
                    callback(Output(sequence_id, finish="unavailable", message=refusal))
            if self._grammars is not None:
                self._grammars.close()
            self._grammars = None

    def _deliver(self, output: Output) -> None:
        if (callback := self._callbacks.get(output.id)) is not None:
            if output.finish is not None:
                self._forget(output.id)
            callback(output)

    def _forget(self, sequence_id: int) -> None:
        del self._callbacks[sequence_id]
        self._held.pop(sequence_id, None)
        if not self.busy:
            self.on_idle()
