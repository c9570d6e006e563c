"""Runs torch's attention between the C kernels, for `--attention-backend torch_native`."""

from torch import Tensor

from server.core.buffer import Buffer, memory_of
from server.core.forward_batch import ForwardBatch
from server.core.kernels import Norm, Rope
from server.platforms.cpu.buffer import HostBuffer
from server.platforms.torch_ops.attention import SdpaAttention
from server.platforms.torch_ops.buffers import as_tensor


class HostSdpaAttention:
    def __init__(self, batch: ForwardBatch, rope: Rope, heads: int) -> None:
        buffers = batch.input_ids, batch.positions, batch.slot_mapping, batch.seq_lens
        input_ids, positions, slot_mapping, seq_lens = map(as_tensor, buffers)
        tensors = ForwardBatch(
            input_ids,
            positions,
            slot_mapping,
            seq_lens,
            as_tensor(batch.page_table),
            batch.chunks,
            host_seq_lens=batch.host_seq_lens,
            rope_positions=as_tensor(batch.positions_for_rope()),
        )
        axes = None if rope.axes is None else as_tensor(rope.axes)
        self._attend = SdpaAttention(
            tensors, Rope(as_tensor(rope.frequencies), rope.scale, axes), heads
        )

    def __call__(
        self, qkv: Buffer, cache: Buffer, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Buffer:
        norms = _torch_norm(q_norm), _torch_norm(k_norm)
        out = self._attend(as_tensor(qkv), as_tensor(cache), *norms, window)
        return HostBuffer.wrap(memory_of(out), "float32", tuple(out.shape))


def _torch_norm(norm: Norm | None) -> Norm[Tensor] | None:
    return None if norm is None else Norm(as_tensor(norm.weight), norm.eps, norm.offset)
