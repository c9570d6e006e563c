"""Readers that copy a piece of the load plan into a host tensor. All of them are thread-safe."""

import ctypes
import mmap
import threading
import zlib
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.checkpoint.plan import LoadPlan
from launcher.worker.weights.commit import OnProgress, Transfer, Work, commit_pool
from launcher.worker.weights.open_files import OpenFiles
from server.errors import LaunchError
from server.layers.parameters import (
    ITEMSIZE,
    OrderedIndices,
    Parameter,
    Piece,
    Scale,
    Source,
    Span,
    row_major,
)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def host_bytes(tensor: Tensor) -> memoryview:
    """View a contiguous host tensor's memory. The view does not keep the tensor alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def is_verbatim(piece: Piece, dtype: torch.dtype) -> bool:
    """Return True if the piece is one range of the file's bytes that needs no conversion."""
    source = piece.source
    steps = zip(source.shape, source.stride, row_major(source.shape), strict=True)
    return (
        source.file >= 0
        and torch_dtype(source.dtype) == dtype
        and piece.shape[1:] == source.shape[1:]
        and all(size == 1 or step == packed for size, step, packed in steps)
        and piece.scale is None
        and not piece.interleaved
    )


class Reader:
    """Reads with `pread`. Subclasses get the bytes in other ways."""

    def __init__(self, files: OpenFiles) -> None:
        self.files = files

    def run(
        self, work: Work, items: list[Transfer], threads: int, report: OnProgress
    ) -> list[Transfer]:
        """Run `work` on each transfer while reporting progress, and return those that finished."""
        finished, done, total = [], 0, sum(transfer.piece.nbytes for transfer in items)

        def report_now() -> None:
            report(done, total)

        for transfer in self.for_each(work, items, threads, report_now):
            finished.append(transfer)
            done += transfer.piece.nbytes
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
            with commit_pool(threads) as pool:
                yield from pool.map(partial(_run, work), batch)

    def fill(self, piece: Piece, out: Tensor) -> None:
        """Write the piece, cast, scaled and reordered as planned, into a contiguous host tensor."""
        try:
            if piece.ordered:  # The content check brings a mapped piece here too.
                self._check_order(piece.ordered)
            self._fill(piece, out)
        except (OSError, ValueError) as error:
            self.files.check_unchanged()  # the likeliest cause, and the better message
            path = self.files.files[piece.source.file].path
            raise LaunchError(f"Cannot read {piece.source.name} from {path}: {error}") from error

    def _check_order(self, indices: OrderedIndices) -> None:
        source, (start, stop) = indices.source, indices.byte_span
        content = bytearray(stop - start)
        self.files.read_into(source.file, start, memoryview(content))
        if not indices.accepts(bytes(content)):
            self.files.check_unchanged()
            raise LaunchError(
                f"{source.name} in {self.files.files[source.file].path} is not in order, but the "
                "config does not say that the model has act-order. In its quantization_config, set "
                'desc_act to true for GPTQ, or actorder to "group" for compressed-tensors.'
            )

    def _fill(self, piece: Piece, out: Tensor) -> None:
        if type(self) is Reader and is_verbatim(piece, out.dtype):
            self._read_into(piece.source, piece.rows, out)
            return
        if piece.int4:
            from launcher.worker.weights.int4 import dequantize_piece

            values = dequantize_piece(piece, self._block)
        elif piece.scale is not None:
            values = self._block(piece).float().mul_(self._scales(piece.scale, piece.spans))
        else:
            values = self._block(piece)
        if piece.interleaved:
            values = values.unflatten(0, (-1, piece.interleaved // 2, 2)).transpose(1, 2)
        out.view(values.shape).copy_(values)

    def _block(self, piece: Piece) -> Tensor:
        inner = (slice(*span) for span in piece.spans[1:])
        return self._rows(piece.source, piece.rows)[(slice(None), *inner)]

    def _rows(self, source: Source, rows: Span) -> Tensor:
        start, stop = source.byte_span(rows)
        raw = torch.empty(stop - start, dtype=torch.uint8)
        self._read_into(source, rows, raw)
        return _as_rows(raw, source, rows)

    def _read_into(self, source: Source, rows: Span, out: Tensor) -> None:
        self.files.read_into(source.file, source.byte_span(rows)[0], host_bytes(out))

    def _scales(self, scale: Scale, spans: tuple[Span, ...]) -> Tensor:
        """Expand the scales by position in the whole tensor, so a slice may cut through a block."""
        table = Reader._rows(self, scale.source, (0, scale.source.shape[0])).float()
        for dimension, (span, block) in enumerate(zip(spans, scale.block, strict=True)):
            if table.shape[dimension] > 1:
                table = table.index_select(dimension, torch.arange(*span) // block)
        return table


class MappedReader(Reader):
    """Maps each piece only while it is copied, so that few pages count as resident."""

    def _rows(self, source: Source, rows: Span) -> Tensor:
        start, stop = source.byte_span(rows)
        if start % ITEMSIZE[source.dtype]:
            return super()._rows(source, rows)
        skip = start % mmap.PAGESIZE
        memory = mmap.mmap(
            self.files.descriptors[source.file],
            stop - start + skip,
            access=mmap.ACCESS_COPY,
            offset=start - skip,
        )
        return _as_rows(torch.frombuffer(memory, dtype=torch.uint8, offset=skip), source, rows)


class FastSafetensorsReader(Reader):
    """The library loads whole files, so this holds one file at a time."""

    def __init__(self, files: OpenFiles) -> None:
        super().__init__(files)
        self._lock = threading.Lock()
        self._loaded: tuple[int, Any] | None = None

    def _batches(self, work: list[Transfer]) -> list[list[Transfer]]:
        by_file: list[list[Transfer]] = [[] for _ in self.files.files]
        for transfer in work:
            by_file[transfer.piece.source.file].append(transfer)
        return by_file

    def _rows(self, source: Source, rows: Span) -> Tensor:
        from fastsafetensors import SafeTensorsFileLoader

        with self._lock:
            if self._loaded is None or self._loaded[0] != source.file:
                self._loaded = None
                loader = SafeTensorsFileLoader(None, "cpu", nogds=True)
                loader.add_filenames({0: [self.files.files[source.file].path]})
                self._loaded = source.file, loader.copy_files_to_device()
                loader.close()
            tensor: Tensor = self._loaded[1].get_tensor(source.name)
        return tensor.view(-1).as_strided(source.shape, source.stride)[slice(*rows)]


class DummyReader(Reader):
    """Makes each row a window on one pool of noise, so that any rank can reproduce any slice."""

    _STEP, _STARTS = 7, 1 << 16

    def __init__(self, files: OpenFiles, plan: LoadPlan, seed: int) -> None:
        super().__init__(files)
        longest = max(max(piece.source.shape) for p in plan.ranks[0] for piece in p.pieces)
        # Not `torch.Generator()`, which needs a part of torch that a rank leaves out.
        generator = torch.default_generator.clone_state().manual_seed(seed)
        noise = torch.randn(self._STARTS + longest * (self._STEP + 1), generator=generator)
        self._pool = (noise * 0.02).to(torch_dtype(plan.dtype))

    def _rows(self, source: Source, rows: Span) -> Tensor:
        start = zlib.crc32(source.name.encode()) % self._STARTS
        stride = (*[self._STEP] * (len(source.shape) - 1), 1)
        values = self._pool.as_strided(source.shape, stride, start)[slice(*rows)]
        return values + 1 if source.name.endswith("norm.weight") else values


def open_reader(plan: LoadPlan, files: OpenFiles, *, plain: bool, seed: int) -> Reader:
    if plan.format == "dummy":
        return DummyReader(files, plan, seed)
    if plain:
        return Reader(files)
    return FastSafetensorsReader(files) if plan.format == "fastsafetensors" else MappedReader(files)


def open_stream_reader(plan: LoadPlan, layout: Sequence[Parameter]) -> Reader:
    from launcher.worker.weights.arriving import ArrivingReader

    assert plan.stream is not None
    return ArrivingReader(plan.files, plan.stream, layout)


def _run(work: Work, transfer: Transfer) -> Transfer:
    with torch.inference_mode():
        work(transfer)
    return transfer


def _as_rows(raw: Tensor, source: Source, rows: Span) -> Tensor:
    shape = (rows[1] - rows[0], *source.shape[1:])
    return raw.view(torch_dtype(source.dtype)).as_strided(shape, source.stride)
