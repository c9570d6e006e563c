"""Checks what commit wrote: that it covers every row, matches the files, and is finite."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from launcher.worker.weights.commit import Transfer
from launcher.worker.weights.readers import Reader, host_bytes
from launcher.worker.weights.storage import Storage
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
            stored = storage.target(sample).cpu()
            expected = torch.empty_like(stored)
            reader.fill(sample.piece, expected)
            if host_bytes(stored).tobytes() != host_bytes(expected).tobytes():
                reader.files.check_unchanged()
                raise LaunchError(
                    f"The content check failed for {transfer.parameter}: near row {sample.row} it "
                    f"differs from {sample.piece.source.name} in the checkpoint. "
                    "Start again; if it recurs, suspect the storage or the memory."
                )


def check_finite(transfer: Transfer, values: Tensor, reader: Reader) -> None:
    if not values.is_floating_point():
        _check_indices(transfer, values, reader)
        return
    if values.dtype == torch.float8_e4m3fn:  # its two NaNs are the largest signed and unsigned byte
        signed, unsigned = values.view(torch.int8), values.view(torch.uint8)
        finite = bool(signed.max() < 0x7F and unsigned.max() < 0xFF)
    else:
        # This is much faster than `isfinite`, and it propagates NaN.
        finite = bool(torch.stack(torch.aminmax(values)).isfinite().all())
    if not finite:
        source = transfer.piece.source
        where = f" in {reader.files.files[source.file].path}" if source.file >= 0 else ""
        advice = "The"
        if values.dtype == torch.float16 and source.dtype != "float16":
            advice = "If they only overflow float16, use --dtype bfloat16. Otherwise the"
        raise LaunchError(
            f"{source.name}{where} holds values that are not finite (NaN or infinity). "
            f"{advice} checkpoint is damaged: download or export it again."
        )


def _check_indices(transfer: Transfer, values: Tensor, reader: Reader) -> None:
    """Check group indices. The kernels clamp them, so a bad one would silently change answers."""
    source, bound = transfer.piece.source, transfer.piece.bound
    if bound and (values.min() < 0 or values.max() >= bound):
        raise LaunchError(
            f"{source.name} in {reader.files.files[source.file].path} names a group that does not "
            "exist. The checkpoint is damaged: download or export it again."
        )
