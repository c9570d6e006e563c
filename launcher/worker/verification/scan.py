"""Looks through a checkpoint for what `verify` would refuse, before any of it is written."""

from collections.abc import Sequence

import torch

from launcher.checkpoint.plan import LoadPlan
from launcher.worker.verification.verify import check_finite
from launcher.worker.weights.commit import OnProgress, Transfer, transfers
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader, torch_dtype
from server.layers.parameters import Parameter


def scan(plan: LoadPlan, layout: Sequence[Parameter], threads: int, report: OnProgress) -> None:
    if plan.stream:
        from launcher.worker.weights.arriving import ArrivingReader

        reader: Reader = ArrivingReader(plan.files, plan.stream, layout)
    else:
        reader = Reader(OpenFiles(plan.files))
    dtypes = {parameter.name: torch_dtype(parameter.dtype) for parameter in layout}

    def look(transfer: Transfer) -> None:
        values = torch.empty(transfer.piece.shape, dtype=dtypes[transfer.parameter])
        reader.fill(transfer.piece, values)
        check_finite(transfer, values, reader)

    work = list(transfers(layout))
    done, total = 0, sum(transfer.nbytes for transfer in work)

    def on_wait() -> None:
        report(done, total)

    for transfer in reader.for_each(look, work, threads, on_wait):
        done += transfer.nbytes
        report(done, total)
