"""One call's tensors from a trainer, which a rank holds between `Receive` and `CommitReceived`."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

from launcher.checkpoint.plan import IN_MEMORY
from launcher.worker.weights.commit import OnProgress, Transfer
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader
from server.core.buffer import INTEGERS, Buffer, BufferOps, dtype_name, extent, row_major
from server.errors import LaunchError
from server.layers.parameters import OrderedIndices, Parameter, Piece, Source

_LARGEST = {"float16": 65504.0, "bfloat16": 3.3895e38, "float32": 3.4028e38}


class ReceivedReader(Reader):
    """Reads pieces from whole tensors, which are on the host or on this rank's GPU."""

    def __init__(self, tensors: Mapping[str, Buffer], ops: BufferOps) -> None:
        super().__init__(OpenFiles(()), ops)
        self._tensors = tensors

    def check(
        self, layout: Sequence[Parameter], work: list[Transfer], threads: int, report: OnProgress
    ) -> None:
        """Refuse any value that would not be valid in the model, before a single one is written."""
        dtypes = {parameter.name: parameter.dtype for parameter in layout}
        self.run(partial(self._check_transfer, dtypes), work, threads, report)

    def _check_transfer(self, dtypes: Mapping[str, str], transfer: Transfer) -> None:
        dtype = dtypes[transfer.parameter]
        for piece in transfer.pieces:
            if piece.scale or piece.ordered or piece.reciprocal:
                self.fill(piece, values := self.ops.empty(piece.shape, dtype))
            else:
                values = self._block(piece)
            if dtype in INTEGERS:
                indices = self.ops.value_range(values) if piece.bound else ()
                if not all(0 <= index < piece.bound for index in indices):
                    raise LaunchError(f"{piece.source.name} names a group that does not exist.")
            elif not self._is_finite_as(values, dtype):
                raise LaunchError(
                    f"{piece.source.name} holds values that are not finite (NaN or infinity) "
                    f"in {dtype}."
                )

    def _is_finite_as(self, values: Buffer, dtype: str) -> bool:
        if dtype_name(values) == dtype:
            return self.ops.is_finite(values)
        return all(abs(value) <= _LARGEST[dtype] for value in self.ops.value_range(values))

    def _block(self, piece: Piece) -> Buffer:
        # The plan may view a tensor in another shape, such as a stack of experts as one matrix.
        source, tensor = piece.source, self._tensors[piece.source.name]
        assert source.file == IN_MEMORY
        spans = tuple(slice(*span) for span in piece.spans)
        count = prod(tensor.shape)
        if source.stride == row_major(source.shape) and prod(source.shape) == count:
            return tensor.view(source.shape)[spans]
        # This is one expert of a transposed stack, or one scale that is repeated for each row.
        stop = source.start + extent(source.shape, source.stride)
        content = bytearray(self.ops.to_bytes(tensor.view((count,))[source.start : stop]))
        return self.ops.wrap(content, source.dtype, source.shape, source.stride)[spans]

    def _scale_block(self, piece: Piece) -> Buffer:
        return self._block(piece)

    def _read_indices(self, indices: OrderedIndices) -> bytes:
        return self.ops.to_bytes(self._tensors[indices.source.name])

    def _where(self, source: Source) -> str:
        return "the trainer's tensors"
