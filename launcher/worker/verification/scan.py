"""Scans an update's checkpoint for values that verification would refuse, before any write."""

from collections.abc import Mapping, Sequence
from functools import partial

from launcher.checkpoint.plan import LoadPlan
from launcher.worker.verification.verify import check_finite
from launcher.worker.weights.commit import OnProgress, Transfer, transfers
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader, open_stream_reader
from server.core.buffer import BufferOps
from server.layers.parameters import Parameter


def scan(
    plan: LoadPlan, layout: Sequence[Parameter], ops: BufferOps, threads: int, report: OnProgress
) -> None:
    reader = (
        open_stream_reader(plan, layout, ops) if plan.stream else Reader(OpenFiles(plan.files), ops)
    )
    dtypes = {parameter.name: parameter.dtype for parameter in layout}
    reader.run(partial(_check, reader, dtypes), list(transfers(layout)), threads, report)


def _check(reader: Reader, dtypes: Mapping[str, str], transfer: Transfer) -> None:
    shape = (transfer.height, *transfer.pieces[0].shape[1:])
    reader.read(transfer, values := reader.ops.empty(shape, dtypes[transfer.parameter]))
    check_finite(transfer, values, reader)
