"""Turns a batch's rows into host arrays, and the uploaded arrays into a `ForwardBatch`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from server.core.buffer import Buffer
from server.core.config import PAGE_SIZE
from server.core.device import Device, HostArrays
from server.core.forward_batch import ForwardBatch, ImageFeatures, PrefillChunk, StateIndices
from server.engine.batch import (
    EMPTY_STATE,
    IN_FLIGHT,
    PREVIOUS_ROW,
    ImageSpan,
    Row,
    SchedulerOutput,
    StateSlots,
)

NO_IMAGES: Mapping[int, Buffer] = {}


class BatchShape(NamedTuple):
    """The facts about a batch that stay on the host."""

    chunks: tuple[PrefillChunk, ...]
    request_indices: list[int]
    seq_lens: list[int]
    max_state_chain: int
    image_spans: list[ImageSpan]  # with offsets in the batch


class RequestTable:
    """Keeps each running request's pages and last sampled token on the device, by request index."""

    def __init__(self, device: Device, max_running_requests: int, context_length: int) -> None:
        self._device = device
        self._page_table = device.int_zeros(max_running_requests, -(-context_length // PAGE_SIZE))
        self._last_tokens = device.int_zeros(max_running_requests)
        self._pages = defaultdict[int, list[int]](list)  # the host's copy, for the slot mapping

    @staticmethod
    def nbytes(max_running_requests: int, context_length: int) -> int:
        return 4 * max_running_requests * (-(-context_length // PAGE_SIZE) + 1)

    def start_request(self, request_index: int) -> None:
        self._pages[request_index] = []

    def prepare(self, batch: SchedulerOutput, arrays: HostArrays) -> BatchShape:
        """Record the batch's new pages, and add the model's inputs to `arrays`."""
        rows, ints = batch.rows, arrays.int32
        input_ids: list[int] = []
        cells = []  # (request index, column, page)
        positions, slots, seq_lens, chunks = [], [], [], []
        for row in rows:
            pages, first, count = self._pages[row.request_index], row.position, len(row.tokens)
            for page in row.new_pages:
                cells.append((row.request_index, len(pages), page))
                pages.append(page)
            if count == 1:
                positions.append(first)
                slots.append(pages[first // PAGE_SIZE] * PAGE_SIZE + first % PAGE_SIZE)
            else:
                chunks.append(PrefillChunk(len(input_ids), count, first + count))
                positions += (span := range(first, first + count))
                slots += [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in span]
            input_ids += row.tokens
            seq_lens.append(first + count)
        ints.update(input_ids=input_ids, positions=positions, slots=slots, seq_lens=seq_lens)
        indices = ints["request_indices"] = [row.request_index for row in rows]
        if cells:
            ints["page_requests"], ints["page_columns"], ints["pages"] = zip(*cells, strict=True)
        if chunks:
            starts = [chunk.start for chunk in chunks] + [len(input_ids)]
            ints["chunk_starts"] = [start - starts[0] for start in starts]
        # Rows of one token come first, so such a row's number is also its token's index.
        if in_flight := [number for number, row in enumerate(rows) if row.tokens[0] == IN_FLIGHT]:
            ints["in_flight_rows"] = in_flight
            ints["in_flight_requests"] = [indices[number] for number in in_flight]
        max_state_chain = _add_state_indices(rows, arrays) if rows[0].state else 1
        has_images = any(row.images or row.rope_offset for row in rows)
        image_spans = _add_rope_positions(rows, arrays) if has_images else []
        return BatchShape(tuple(chunks), indices, seq_lens, max_state_chain, image_spans)

    def forward_batch(
        self,
        shape: BatchShape,
        tensors: Mapping[str, Buffer],
        features: Mapping[int, Buffer] = NO_IMAGES,
    ) -> ForwardBatch:
        """Write the uploaded pages into the table, and assemble the model's inputs.

        `features` has the encoded images, by id.
        """
        device = self._device
        if "pages" in tensors:
            cells = tensors["page_requests"], tensors["page_columns"]
            device.scatter(self._page_table, cells, tensors["pages"])
        if "in_flight_rows" in tensors:
            tokens = device.gather(self._last_tokens, tensors["in_flight_requests"])
            device.scatter(tensors["input_ids"], (tensors["in_flight_rows"],), tokens)
        states = None
        if "state_reads" in tensors:
            states = StateIndices(tensors["state_reads"], tensors["state_writes"])
        rope_positions = tensors.get("rope_positions")
        if shape.image_spans:
            rope_positions = tensors["rope_positions"].view((len(tensors["positions"]), 3))
        # A short row ends with stale pages of an earlier request, but `seq_lens` keeps them unread.
        table = self._page_table[:, : -(-max(shape.seq_lens) // PAGE_SIZE)]
        return ForwardBatch(
            input_ids=tensors["input_ids"],
            positions=tensors["positions"],
            slot_mapping=tensors["slots"],
            seq_lens=tensors["seq_lens"],
            page_table=device.gather(table, tensors["request_indices"]),
            chunks=shape.chunks,
            chunk_starts=tensors.get("chunk_starts"),
            host_seq_lens=shape.seq_lens,
            adapter_slots=tensors.get("adapter_slots"),
            state_indices=states,
            max_state_chain=shape.max_state_chain,
            rope_positions=rope_positions,
            images=tuple(
                ImageFeatures(
                    span.offset, features[span.image_id][span.first : span.first + span.count]
                )
                for span in shape.image_spans
            ),
        )

    def slot(self, request_index: int, position: int) -> int:
        return self._pages[request_index][position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def keep_tokens(self, request_indices: Buffer, tokens: Buffer) -> None:
        """Store sampled tokens for the next batch's `IN_FLIGHT` rows."""
        self._device.scatter(self._last_tokens, (request_indices,), tokens)


def build_forward_batch(rows: list[Row], device: Device) -> ForwardBatch:
    """Build a batch from rows that belong to no request, and so list all of their pages."""
    rows = [
        replace(row, request_index=index, state=row.state or StateSlots())
        for index, row in enumerate(rows)
    ]
    context_length = PAGE_SIZE * max(len(row.new_pages) for row in rows)
    table, arrays = RequestTable(device, len(rows), context_length), HostArrays()
    shape = table.prepare(SchedulerOutput(rows), arrays)
    return table.forward_batch(shape, device.upload(arrays))


def _add_rope_positions(rows: list[Row], arrays: HostArrays) -> list[ImageSpan]:
    """Add RoPE's positions to `arrays`, and return the batch's image spans."""
    axes = 3 if any(row.images for row in rows) else 1
    positions, spans = list[int](), list[ImageSpan]()
    for row in rows:
        if row.images:
            start = len(positions) // axes
            spans += (replace(span, offset=start + span.offset) for span in row.images.spans)
            positions += row.images.rope_positions
        else:
            first = row.position + row.rope_offset
            positions += (at for at in range(first, first + len(row.tokens)) for _ in range(axes))
    arrays.int32["rope_positions"] = positions
    return spans


def _add_state_indices(rows: list[Row], arrays: HostArrays) -> int:
    """Add the recurrent state slots to `arrays`, and return the batch's `max_state_chain`."""
    reads, writes = list[int](), list[int]()
    chain = longest = 1
    for row in rows:
        assert row.state is not None
        if row.state.read == PREVIOUS_ROW:
            chain = chain + 1 if reads[-1] == PREVIOUS_ROW else 2
            longest = max(longest, chain)
        reads.append(row.state.read)
        first = len(writes)
        writes += [EMPTY_STATE] * len(row.tokens)
        for offset, state_slot in row.state.writes:
            writes[first + offset] = state_slot
    arrays.int32.update(state_reads=reads, state_writes=writes)
    return longest
