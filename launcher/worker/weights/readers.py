"""Readers that copy a piece of the load plan into a host buffer. All of them are thread-safe."""

import math
import mmap
import struct
import threading
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache, partial
from typing import Any

from launcher.checkpoint.plan import LoadPlan
from launcher.worker.weights.commit import OnProgress, Transfer, Work, commit_pool, ends_of
from launcher.worker.weights.open_files import OpenFiles
from server.core.buffer import ITEMSIZE, Buffer, BufferOps, Shape, dtype_name, memory_of, row_major
from server.errors import LaunchError
from server.layers.parameters import OrderedIndices, Parameter, Piece, Source, Span

_MIN_DIVISOR = 2.0**-127  # the reciprocal of a much smaller float32 overflows


def is_verbatim(piece: Piece, dtype: str) -> bool:
    """Return True if the piece is one range of the file's bytes that needs no conversion."""
    source = piece.source
    return (
        source.file >= 0
        and source.dtype == dtype
        and piece.scale is None
        and not piece.interleaved
        and not piece.reciprocal
        and _has_whole_rows(source.shape, source.stride, piece.spans[1:])
    )


@lru_cache(256)
def _has_whole_rows(shape: Shape, stride: Shape, inner_spans: tuple[Span, ...]) -> bool:
    steps = zip(shape, stride, row_major(shape), strict=True)
    is_contiguous = all(size == 1 or step == packed for size, step, packed in steps)
    return is_contiguous and inner_spans == tuple((0, size) for size in shape[1:])


def invert(scale: Buffer) -> None:
    """Replace a float32 on the host by its reciprocal, or by NaN, which verification names."""
    (value,) = struct.unpack("f", memory := memory_of(scale))
    is_valid = _MIN_DIVISOR <= abs(value) < math.inf
    struct.pack_into("f", memory, 0, 1 / value if is_valid else math.nan)


class Reader:
    """Reads with `pread`. Subclasses get the bytes in other ways."""

    _reads_verbatim = True  # A piece that needs no conversion is read straight into its target.

    def __init__(self, files: OpenFiles, ops: BufferOps) -> None:
        self.files, self.ops = files, ops

    def run(
        self, work: Work, items: list[Transfer], threads: int, report: OnProgress
    ) -> list[Transfer]:
        """Run `work` on each transfer while reporting progress, and return those that finished."""
        sizes = {(transfer.parameter, transfer.row): transfer.nbytes for transfer in items}
        finished, done, total = [], 0, sum(sizes.values())

        def report_now() -> None:
            report(done, total)

        for transfer in self.for_each(work, items, threads, report_now):
            finished.append(transfer)
            done += sizes[transfer.parameter, transfer.row]
            report_now()
        return finished

    def _batches(self, work: list[Transfer]) -> list[list[Transfer]]:
        """Group the transfers. Each group finishes before the next begins."""
        return [work]

    def for_each(
        self, work: Work, items: list[Transfer], threads: int, on_wait: Callable[[], None]
    ) -> Generator[Transfer, None, None]:
        """Run `work` on each transfer, and yield the transfers in order as they finish.

        The first failure cancels the rest. `on_wait` is called while bytes are still being
        downloaded, and may raise to end the wait.
        """
        for batch in self._batches(items):
            with commit_pool(threads, self.ops) as pool:
                yield from pool.map(partial(self._run_transfer, work), batch)

    def _run_transfer(self, work: Work, transfer: Transfer) -> Transfer:
        with self.ops.inference_mode():
            work(transfer)
        return transfer

    def read(self, transfer: Transfer, out: Buffer) -> None:
        """Write a transfer's pieces into a contiguous host buffer."""
        row, dtype, memory = 0, dtype_name(out), memory_of(out)
        row_bytes = len(memory) // out.shape[0]
        for piece in transfer.pieces:
            start, row = row, row + piece.height
            if self._reads_verbatim and not piece.ordered and is_verbatim(piece, dtype):
                self._read_into(
                    piece.source, piece.rows, memory[start * row_bytes : row * row_bytes]
                )
            else:
                self.fill(piece, out[start:row])

    def fill(self, piece: Piece, out: Buffer) -> None:
        """Write the piece, cast, scaled and reordered as planned, into a contiguous host buffer."""
        try:
            if piece.ordered:  # The content check brings a mapped piece here too.
                self._check_order(piece.ordered)
            self._fill(piece, out)
        except (OSError, ValueError) as error:
            raise self._unreadable(piece.source, error) from error

    def read_ends(self, piece: Piece, dtype: str) -> bytes:
        """Return the bytes that the rows in `ends_of(piece)` should have in memory."""
        if piece.ordered or not is_verbatim(piece, dtype):
            parts = [piece.part(rows) for rows in ends_of(piece)]
            buffers = [self.ops.empty(part.shape, dtype) for part in parts]
            for part, buffer in zip(parts, buffers, strict=True):
                self.fill(part, buffer)
            return self.ops.join_bytes(buffers)
        source, first = piece.source, piece.rows[0]
        spans = [source.byte_span((first + start, first + stop)) for start, stop in ends_of(piece)]
        try:
            return b"".join([self.files.read(source.file, span) for span in spans])
        except OSError as error:
            raise self._unreadable(source, error) from error

    def _unreadable(self, source: Source, error: Exception) -> LaunchError:
        self.files.check_unchanged()  # the likeliest cause, and the better message
        return LaunchError(f"Cannot read {source.name} from {self._where(source)}: {error}")

    def _where(self, source: Source) -> str:
        return self.files.files[source.file].path

    def _read_indices(self, indices: OrderedIndices) -> bytes:
        return self.files.read(indices.source.file, indices.byte_span)

    def _check_order(self, indices: OrderedIndices) -> None:
        source = indices.source
        if not indices.accepts(self._read_indices(indices)):
            self.files.check_unchanged()
            raise LaunchError(
                f"{source.name} in {self._where(source)} is not in order, but the "
                "config does not say that the model has act-order. In its quantization_config, set "
                'desc_act to true for GPTQ, or actorder to "group" for compressed-tensors.'
            )

    def _fill(self, piece: Piece, out: Buffer) -> None:
        if self._reads_verbatim and is_verbatim(piece, dtype_name(out)):
            self._read_into(piece.source, piece.rows, memory_of(out))
            return
        if piece.scale is None:
            values = self._block(piece)
        else:
            from launcher.worker.weights.dequantize import dequantize

            values = dequantize(piece, self._block, self._scale_block, self.ops)
        if not (head_size := piece.interleaved):
            out.copy_(values)
            if piece.reciprocal:
                invert(out)
            return
        for head in range(0, len(out), head_size):
            middle, stop = head + head_size // 2, head + head_size
            out[head:middle].copy_(values[head:stop:2])
            out[middle:stop].copy_(values[head + 1 : stop : 2])

    def _block(self, piece: Piece) -> Buffer:
        """View the piece's part of its source, as it is stored."""
        source, inner = piece.source, (slice(*span) for span in piece.spans[1:])
        shape = (piece.shape[0], *source.shape[1:])
        rows = self.ops.wrap(self._bytes(source, piece.rows), source.dtype, shape, source.stride)
        return rows[(slice(None), *inner)]

    def _scale_block(self, piece: Piece) -> Buffer:
        """Read plainly, since scales may lie in another file than a subclass has loaded."""
        return Reader(self.files, self.ops)._block(piece)

    def _bytes(self, source: Source, rows: Span) -> memoryview:
        start, stop = source.byte_span(rows)
        raw = self.ops.empty((stop - start,), "uint8")
        self._read_into(source, rows, memory := memory_of(raw))
        return memory

    def _read_into(self, source: Source, rows: Span, out: memoryview) -> None:
        try:
            self.files.read_into(source.file, source.byte_span(rows)[0], out)
        except OSError as error:
            raise self._unreadable(source, error) from error


class MappedReader(Reader):
    """Maps a piece that needs converting, and only meanwhile, so few pages count as resident."""

    def _bytes(self, source: Source, rows: Span) -> memoryview:
        start, stop = source.byte_span(rows)
        if start % ITEMSIZE[source.dtype]:
            return super()._bytes(source, rows)
        skip = start % mmap.PAGESIZE
        memory = mmap.mmap(
            self.files.descriptors[source.file],
            stop - start + skip,
            access=mmap.ACCESS_COPY,
            offset=start - skip,
        )
        return memoryview(memory)[skip:]


class FastSafetensorsReader(Reader):
    """The library loads whole files, so this holds one file at a time."""

    _reads_verbatim = False

    def __init__(self, files: OpenFiles, ops: BufferOps) -> None:
        super().__init__(files, ops)
        self._lock = threading.Lock()
        self._loaded: tuple[int, Any] | None = None

    def _batches(self, work: list[Transfer]) -> list[list[Transfer]]:
        by_file: list[list[Transfer]] = [[] for _ in self.files.files]
        for transfer in work:
            by_file[transfer.pieces[0].source.file].append(transfer)
        return by_file

    def _bytes(self, source: Source, rows: Span) -> memoryview:
        from fastsafetensors import SafeTensorsFileLoader

        with self._lock:
            if self._loaded is None or self._loaded[0] != source.file:
                self._loaded = None
                loader = SafeTensorsFileLoader(None, "cpu", nogds=True)
                loader.add_filenames({0: [self.files.files[source.file].path]})
                self._loaded = source.file, loader.copy_files_to_device()
                loader.close()
            tensor: Buffer = self._loaded[1].get_tensor(source.name)
        return memory_of(tensor)[source.byte_span(rows)[0] - source.offset :]


def open_reader(
    plan: LoadPlan, files: OpenFiles, ops: BufferOps, *, plain: bool, seed: int
) -> Reader:
    if plan.format == "dummy":
        from launcher.worker.weights.dummy import DummyReader

        return DummyReader(files, ops, plan, seed)
    if plain:
        return Reader(files, ops)
    return (
        FastSafetensorsReader(files, ops)
        if plan.format == "fastsafetensors"
        else MappedReader(files, ops)
    )


def open_stream_reader(plan: LoadPlan, layout: Sequence[Parameter], ops: BufferOps) -> Reader:
    from launcher.worker.weights.arriving import ArrivingReader

    assert plan.stream is not None
    return ArrivingReader(plan.files, plan.stream, layout, ops)
