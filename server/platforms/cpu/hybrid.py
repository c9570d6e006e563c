"""The operations of hybrid models, implemented by `csrc/delta_net.c` and `csrc/gates.c`."""

from server.core.buffer import Buffer
from server.core.forward_batch import ForwardBatch
from server.core.kernels import DeltaWeights
from server.layers.delta_net import projection_layout
from server.platforms.cpu.buffer import dtype_code
from server.platforms.cpu.stream import Stream


class NativeHybrid:
    def __init__(self, stream: Stream, out_dtype: str) -> None:
        self._stream, self._out_dtype = stream, out_dtype

    def split_gates(self, projected: Buffer, heads: int, head_dim: int) -> tuple[Buffer, Buffer]:
        stream, (rows, width) = self._stream, projected.shape
        gates = stream.empty(rows, heads * head_dim)
        qkv = stream.empty(rows, width - heads * head_dim)
        stream.launch("split_gates", rows, qkv, gates, projected, width, heads, head_dim)
        return qkv, gates

    def sigmoid_mul(self, gates: Buffer, x: Buffer) -> Buffer:
        self._stream.launch("sigmoid_mul", x.shape[0], x, dtype_code(x), gates, x.shape[1])
        return x

    def delta_rule(
        self, weights: DeltaWeights, qkvz: Buffer, ba: Buffer, states: Buffer, batch: ForwardBatch
    ) -> Buffer:
        assert batch.state_indices is not None
        stream, rows, config = self._stream, qkvz.shape[0], weights.config
        layout, mixed = projection_layout(config), stream.empty(rows, config.channels)
        sizes = config.key_heads, config.value_heads, config.key_dim, config.value_dim, config.taps
        sequences = len(batch.chunks), batch.chunk_starts, *batch.state_indices
        net = *sizes, *sequences, states, qkvz, mixed  # struct delta_net
        columns = layout.qk_step, layout.k, layout.v, layout.vz_step
        stream.launch("delta_conv", rows, *net, weights.conv, dtype_code(weights.conv), *columns)
        out = stream.empty(rows, config.value_heads * config.value_dim, dtype=self._out_dtype)
        gates = ba, layout.a, layout.ba_step, weights.a_log, weights.dt_bias
        norm = weights.norm, float(weights.eps), layout.z, layout.vz_step
        stream.launch("delta_rule", rows, *net, out, dtype_code(out), *gates, *norm)
        return out
