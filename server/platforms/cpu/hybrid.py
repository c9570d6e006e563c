"""A hybrid model's own operations, through the kernels of `csrc/delta_net.c` and `csrc/gates.c`."""

import torch
from torch import Tensor

from server.core.config import DeltaNetConfig
from server.core.forward_batch import ForwardBatch
from server.layers.delta_net import DeltaWeights, columns
from server.platforms.cpu.kernels import DTYPES
from server.platforms.cpu.stream import Stream


class NativeHybrid:
    def __init__(self, stream: Stream, dtype: torch.dtype) -> None:
        """`dtype` is that of a matmul's input."""
        self._stream, self._dtype = stream, dtype

    def split_gates(self, projected: Tensor, heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        stream, (rows, width) = self._stream, projected.shape
        gates = stream.empty(rows, heads * head_dim)
        qkv = stream.empty(rows, width - heads * head_dim)
        stream.launch("split_gates", rows, qkv, gates, projected, width, heads, head_dim)
        return qkv, gates

    def sigmoid_mul(self, gates: Tensor, x: Tensor) -> Tensor:
        self._stream.launch("sigmoid_mul", x.shape[0], x, DTYPES[x.dtype], gates, x.shape[1])
        return x

    def delta_rule(
        self,
        config: DeltaNetConfig,
        weights: DeltaWeights,
        qkvz: Tensor,
        ba: Tensor,
        states: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        assert batch.state_indices is not None
        stream, rows, at = self._stream, qkvz.shape[0], columns(config)
        sizes = config.key_heads, config.value_heads, config.key_dim, config.value_dim, config.taps
        sequences = len(batch.chunks), batch.chunk_starts, *batch.state_indices
        mixed = stream.empty(rows, config.channels)
        net = *sizes, *sequences, states, qkvz, mixed
        conv = weights.conv, DTYPES[weights.conv.dtype]
        stream.launch("delta_conv", rows, *net, *conv, at.qk_step, at.k, at.v, at.vz_step)
        out = stream.empty(rows, config.value_heads * config.value_dim, dtype=self._dtype)
        gates = ba, at.a, at.ba_step, weights.a_log, weights.dt_bias
        norm = weights.norm, float(weights.eps), at.z, at.vz_step
        stream.launch("delta_rule", rows, *net, out, DTYPES[out.dtype], *gates, *norm)
        return out
