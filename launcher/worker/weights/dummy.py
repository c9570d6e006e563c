"""The reader of `--load-format dummy`, which makes random weights."""

import zlib

import numpy as np

from launcher.checkpoint.plan import LoadPlan
from launcher.worker.weights.arrays import from_numpy
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader
from server.core.buffer import Buffer, BufferOps, memory_of
from server.layers.parameters import Piece

_STEP, _STARTS = 7, 1 << 16


class DummyReader(Reader):
    """Makes each row a window on one pool of noise, so that any rank can reproduce any slice."""

    def __init__(self, files: OpenFiles, ops: BufferOps, plan: LoadPlan, seed: int) -> None:
        super().__init__(files, ops)
        longest = max(max(piece.source.shape) for p in plan.ranks[0] for piece in p.pieces)
        size, self._dtype = _STARTS + longest * (_STEP + 1), plan.dtype
        noise = np.random.default_rng(seed % 2**64).standard_normal(size, np.float32) * 0.02
        self._around_zero, self._around_one = (
            ops.empty((size,), plan.dtype).copy_(from_numpy(ops, noise + mean)) for mean in (0, 1)
        )

    def _block(self, piece: Piece) -> Buffer:
        name, shape = piece.source.name, piece.source.shape
        pool = self._around_one if name.endswith("norm.weight") else self._around_zero
        memory = memory_of(pool[zlib.crc32(name.encode()) % _STARTS :])
        values = self.ops.wrap(memory, self._dtype, shape, (*[_STEP] * (len(shape) - 1), 1))
        return values[tuple(slice(*span) for span in piece.spans)]
