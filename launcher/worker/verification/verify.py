"""Checks what commit wrote: that it covers every row, matches the files, and is finite."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from launcher.worker.weights.commit import Transfer, ends_of
from launcher.worker.weights.readers import Reader
from launcher.worker.weights.storage import Storage
from server.core.buffer import INTEGERS, Buffer, dtype_name, split_rows
from server.errors import LaunchError
from server.layers.parameters import Piece

_BUG = "This is a bug in launch-server; please report it."


def check_coverage(storage: Storage, written: Iterable[Transfer]) -> None:
    """Check that every row of every parameter was written exactly once."""
    spans = defaultdict(list)
    for transfer in written:
        spans[transfer.parameter].append((transfer.row, transfer.row + transfer.height))
    for name, blocks in storage.blocks.items():
        height, reached = sum(block.shape[0] for block in blocks), 0
        for start, stop in [*sorted(spans[name]), (height, height)]:
            if start != reached:
                how = "never written" if start > reached else "written twice"
                first, last = sorted((start, reached))
                raise LaunchError(
                    f"The coverage check failed for {name}: "
                    f"rows {first} to {last} were {how}. {_BUG}"
                )
            reached = stop


def check_content(storage: Storage, written: Iterable[Transfer], reader: Reader) -> None:
    """Compare both ends of each piece with a fresh read of the checkpoint.

    A buffer that was reused too early is wrong at its start, and a short read at its end. A GPU
    reads back once for each parameter, and piece by piece only to name the one that differs.
    """
    for name, group in groupby(written, attrgetter("parameter")):
        if _ends_match(storage, transfers := list(group), reader):
            continue
        reader.files.check_unchanged()
        singles = [single for transfer in transfers for single in transfer.split()]
        wrong = next(
            (one for one in singles if not _ends_match(storage, [one], reader)), singles[0]
        )
        raise LaunchError(
            f"The content check failed for {name}: between rows {wrong.row} and "
            f"{wrong.row + wrong.height} it differs from {wrong.pieces[0].source.name} in the "
            "checkpoint. Start again; if it recurs, suspect the storage or the memory."
        )


def _ends_match(storage: Storage, transfers: list[Transfer], reader: Reader) -> bool:
    stored, expected = [], []
    for transfer in transfers:
        target, row = storage.target(transfer), 0
        dtype = dtype_name(target)
        for piece in transfer.pieces:
            stored += [target[row + start : row + stop] for start, stop in ends_of(piece)]
            expected.append(reader.read_ends(piece, dtype))
            row += piece.height
    return reader.ops.join_bytes(stored) == b"".join(expected)


def check_finite(transfer: Transfer, values: Buffer, reader: Reader) -> None:
    if dtype_name(values) in INTEGERS or not reader.ops.is_finite(values):
        heights = [piece.height for piece in transfer.pieces]
        for piece, rows in zip(transfer.pieces, split_rows(values, heights), strict=True):
            _check_piece(piece, rows, reader)


def _check_piece(piece: Piece, values: Buffer, reader: Reader) -> None:
    if dtype_name(values) in INTEGERS:
        _check_indices(piece, values, reader)
    elif not reader.ops.is_finite(values):
        source = piece.source
        where = f" in {reader.files.files[source.file].path}" if source.file >= 0 else ""
        advice = "The"
        if dtype_name(values) == "float16" and source.dtype != "float16":
            advice = "If they only overflow float16, use --dtype bfloat16. Otherwise the"
        raise LaunchError(
            f"{source.name}{where} holds values that are not finite (NaN or infinity). "
            f"{advice} checkpoint is damaged: download or export it again."
        )


def _check_indices(piece: Piece, values: Buffer, reader: Reader) -> None:
    """Check group indices. The kernels clamp them, so a bad one would silently change answers."""
    source, bound = piece.source, piece.bound
    if bound and not all(0 <= index < bound for index in reader.ops.value_range(values)):
        raise LaunchError(
            f"{source.name} in {reader.files.files[source.file].path} names a group that does not "
            "exist. The checkpoint is damaged: download or export it again."
        )
