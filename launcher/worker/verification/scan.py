"""Scans an update's checkpoint for values that verification would refuse, before any write."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from launcher.checkpoint.plan import LoadPlan
from launcher.worker.verification.verify import check_finite
from launcher.worker.weights.commit import OnProgress, Transfer, transfers
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader, open_stream_reader, torch_dtype
from server.layers.parameters import Parameter


def scan(plan: LoadPlan, layout: Sequence[Parameter], threads: int, report: OnProgress) -> None:
    reader = open_stream_reader(plan, layout) if plan.stream else Reader(OpenFiles(plan.files))
    dtypes = {parameter.name: torch_dtype(parameter.dtype) for parameter in layout}
    reader.run(partial(_check, reader, dtypes), list(transfers(layout)), threads, report)


def _check(reader: Reader, dtypes: Mapping[str, torch.dtype], transfer: Transfer) -> None:
    values = torch.empty(transfer.piece.shape, dtype=dtypes[transfer.parameter])
    reader.fill(transfer.piece, values)
    check_finite(transfer, values, reader)
