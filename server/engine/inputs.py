"""From a step's rows to the tensors that the model reads."""

from collections.abc import Callable

import torch
from torch import Tensor

from server.core.config import PAGE_SIZE
from server.core.device import Device
from server.core.forward_batch import ForwardBatch, PrefillChunk, StateIndices
from server.engine.batch import EMPTY_STATE, IN_FLIGHT, PREVIOUS_ROW, Row, SchedulerOutput
from server.engine.transfer import Upload


def stage_rows(
    rows: list[Row], pages: list[list[int]], upload: Upload
) -> Callable[[Tensor], ForwardBatch]:
    """`pages` has all of each row's. The result makes the batch, given the rows' page table."""
    tokens: list[int] = []
    positions, slots, lengths, chunks = [], [], [], []
    for row, own in zip(rows, pages, strict=True):
        first, count = row.position, len(row.tokens)
        if count == 1:
            positions.append(first)
            slots.append(own[first // PAGE_SIZE] * PAGE_SIZE + first % PAGE_SIZE)
        else:
            chunks.append(PrefillChunk(len(tokens), count, first + count))
            positions += (span := range(first, first + count))
            slots += [own[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in span]
        tokens += row.tokens
        lengths.append(first + count)
    a, b, c, d = map(upload.ints, (tokens, positions, slots, lengths))
    states = _stage_states(rows, upload) if rows[0].state else lambda: None
    run = _longest_run(rows) if rows[0].state else 1
    if not chunks:
        return lambda table: ForwardBatch(
            a(),
            b(),
            c(),
            d(),
            table,
            host_seq_lens=lengths,
            state_indices=states(),
            max_state_chain=run,
        )
    edges = [chunk.start for chunk in chunks] + [len(tokens)]
    starts = upload.ints([edge - edges[0] for edge in edges])
    return lambda table: ForwardBatch(
        a(), b(), c(), d(), table, tuple(chunks), starts(), lengths, None, states(), run
    )


def _longest_run(rows: list[Row]) -> int:
    longest = run = 1
    for row in rows:
        run = run + 1 if row.state and row.state.read == PREVIOUS_ROW else 1
        longest = max(longest, run)
    return longest


def _stage_states(rows: list[Row], upload: Upload) -> Callable[[], StateIndices]:
    reads, writes = [], list[int]()
    for row in rows:
        assert row.state is not None
        reads.append(row.state.read)
        first = len(writes)
        writes += [EMPTY_STATE] * len(row.tokens)
        for offset, slot in row.state.writes:
            writes[first + offset] = slot
    staged_reads, staged_writes = upload.ints(reads), upload.ints(writes)
    return lambda: StateIndices(staged_reads(), staged_writes())


class RequestTable:
    """Each running request's pages and last sampled token, kept on the device by its index."""

    def __init__(self, device: Device, requests: int, context_length: int) -> None:
        self._page_table = device.zeros((requests, -(-context_length // PAGE_SIZE)), torch.int32)
        self._last_tokens = device.zeros((requests,), torch.int32)
        self._pages: dict[int, list[int]] = {}  # the host's copy, for the slots

    @staticmethod
    def nbytes(requests: int, context_length: int) -> int:
        return 4 * requests * (-(-context_length // PAGE_SIZE) + 1)

    def stage(self, batch: SchedulerOutput, upload: Upload) -> Callable[[], ForwardBatch]:
        """The result writes the new pages into the table, and gives the model's inputs."""
        rows = batch.rows
        for request in batch.new_requests:
            self._pages[request.index] = []
        indices = [row.index for row in rows]
        pages = [self._pages[index] for index in indices]
        grown = [(row, own) for row, own in zip(rows, pages, strict=True) if row.new_pages]
        write_pages = self._stage_pages(grown, upload) if grown else None
        width = max(map(len, pages))
        make_batch, staged_indices = stage_rows(rows, pages, upload), upload.ints(indices)
        has_in_flight = any(row.tokens[0] == IN_FLIGHT for row in rows)

        def inputs() -> ForwardBatch:
            if write_pages:
                write_pages()
            # Past its own pages a row has an earlier request's, which its length keeps unread.
            inputs = make_batch(self._page_table[:, :width].index_select(0, staged_indices()))
            if has_in_flight:  # only in rows of one token, which come first
                tokens = inputs.input_ids[: len(rows)]
                last = self._last_tokens.index_select(0, staged_indices())
                torch.where(tokens == IN_FLIGHT, last, tokens, out=tokens)
            return inputs

        return inputs

    def slot(self, index: int, position: int) -> int:
        return self._pages[index][position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def keep_tokens(self, indices: Tensor, tokens: Tensor) -> None:
        """For the next step's `IN_FLIGHT` rows."""
        self._last_tokens[indices] = tokens

    def _stage_pages(
        self, grown: list[tuple[Row, list[int]]], upload: Upload
    ) -> Callable[[], object]:
        indices: list[int] = []
        columns: list[int] = []
        pages: list[int] = []
        for row, own in grown:
            indices += [row.index] * len(row.new_pages)
            columns += range(len(own), len(own) + len(row.new_pages))
            pages += row.new_pages
            own.extend(row.new_pages)
        index, column, page = map(upload.ints, (indices, columns, pages))
        return lambda: self._page_table.index_put_((index(), column()), page())
