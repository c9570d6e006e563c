"""Checks what commit wrote: that it covers every row, matches the files, and is finite."""

from collections import defaultdict
from collections.abc import Iterable

from launcher.worker.weights.commit import Transfer
from launcher.worker.weights.readers import Reader
from launcher.worker.weights.storage import Storage
from server.core.buffer import Buffer, dtype_name
from server.errors import LaunchError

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
    """Compare both ends of each transfer with a fresh read of the checkpoint.

    A buffer that was reused too early is wrong at its start, and a short read at its end.
    """
    for transfer in written:
        for sample in transfer.ends():
            stored = storage.target(sample)
            expected = reader.ops.empty(stored.shape, dtype_name(stored))
            reader.fill(sample.piece, expected)
            if reader.ops.to_bytes(stored) != reader.ops.to_bytes(expected):
                reader.files.check_unchanged()
                raise LaunchError(
                    f"The content check failed for {transfer.parameter}: near row {sample.row} it "
                    f"differs from {sample.piece.source.name} in the checkpoint. "
                    "Start again; if it recurs, suspect the storage or the memory."
                )


def check_finite(transfer: Transfer, values: Buffer, reader: Reader) -> None:
    if dtype_name(values) == "int32":
        _check_indices(transfer, values, reader)
    elif not reader.ops.is_finite(values):
        source = transfer.piece.source
        where = f" in {reader.files.files[source.file].path}" if source.file >= 0 else ""
        advice = "The"
        if dtype_name(values) == "float16" and source.dtype != "float16":
            advice = "If they only overflow float16, use --dtype bfloat16. Otherwise the"
        raise LaunchError(
            f"{source.name}{where} holds values that are not finite (NaN or infinity). "
            f"{advice} checkpoint is damaged: download or export it again."
        )


def _check_indices(transfer: Transfer, values: Buffer, reader: Reader) -> None:
    """Check group indices. The kernels clamp them, so a bad one would silently change answers."""
    source, bound = transfer.piece.source, transfer.piece.bound
    if bound and not all(0 <= index < bound for index in reader.ops.value_range(values)):
        raise LaunchError(
            f"{source.name} in {reader.files.files[source.file].path} names a group that does not "
            "exist. The checkpoint is damaged: download or export it again."
        )
