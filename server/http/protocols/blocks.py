"""The reply structure that Responses and Messages share: blocks, streamed one after another."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from server.frontend.events import (
    Finished,
    ReasoningDelta,
    SequenceEvent,
    Started,
    TextDelta,
    ToolArgumentsDelta,
    ToolCallStarted,
)
from server.frontend.sequence import SequenceState
from server.http.bodies.replies import StreamFormatter

NamedEvent = dict[str, Any]  # a server-sent event, named by its `type`
BlockKind = Literal["reasoning", "text", "call"]
_KINDS: dict[type, BlockKind] = {
    ReasoningDelta: "reasoning",
    TextDelta: "text",
    ToolArgumentsDelta: "call",
}


@dataclass(slots=True)
class ReplyBlock:
    kind: BlockKind
    index: int
    name: str  # the tool's name, if the block is a call
    id: str
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Return the block's text, which for a call is its JSON arguments."""
        return "".join(self.pieces)


class BlockFormatter(StreamFormatter):
    """Groups one sequence's events into blocks. A subclass writes each change in its protocol.

    Only the last block is open. The `on_` methods must be generators, so that a reply that is not
    streamed can skip their work.
    """

    end_of_stream = b""

    def __init__(self) -> None:
        self.blocks: list[ReplyBlock] = []
        self.finished: Finished | None = None

    @abstractmethod
    def body(self, sequence: SequenceState) -> object:
        """Build the reply from the blocks so far."""

    @abstractmethod
    def on_start(self, sequence: SequenceState) -> Iterable[NamedEvent]: ...

    @abstractmethod
    def on_block_start(self, block: ReplyBlock) -> Iterable[NamedEvent]: ...

    @abstractmethod
    def on_block_delta(self, block: ReplyBlock, text: str) -> Iterable[NamedEvent]: ...

    @abstractmethod
    def on_block_end(self, block: ReplyBlock) -> Iterable[NamedEvent]: ...

    @abstractmethod
    def on_finish(self, sequence: SequenceState) -> Iterable[NamedEvent]: ...

    def reply(self, sequences: Sequence[SequenceState]) -> object:
        (sequence,) = sequences
        for _ in self._apply(sequence, sequence.take_events()):
            pass
        return self.body(sequence)

    def chunks(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> Iterator[NamedEvent]:
        for change in self._apply(sequence, events):
            yield from change

    def chunk_prefix(self, chunk: NamedEvent) -> bytes:
        return f"event: {chunk['type']}\ndata: ".encode()

    def _apply(
        self, sequence: SequenceState, events: Sequence[SequenceEvent]
    ) -> Iterator[Iterable[NamedEvent]]:
        blocks = self.blocks
        for event in events:
            if isinstance(event, Started):
                yield self.on_start(sequence)
            elif isinstance(event, Finished):
                self.finished = event
                if blocks:
                    yield self.on_block_end(blocks[-1])
                yield self.on_finish(sequence)
            elif isinstance(event, ToolCallStarted):
                yield from self._open("call", event.name)
            elif event.text:
                if not blocks or blocks[-1].kind != _KINDS[type(event)]:
                    yield from self._open(_KINDS[type(event)])
                blocks[-1].pieces.append(event.text)
                yield self.on_block_delta(blocks[-1], event.text)

    def _open(self, kind: BlockKind, name: str = "") -> Iterator[Iterable[NamedEvent]]:
        if self.blocks:
            yield self.on_block_end(self.blocks[-1])
        self.blocks.append(ReplyBlock(kind, len(self.blocks), name, os.urandom(12).hex()))
        yield self.on_block_start(self.blocks[-1])
