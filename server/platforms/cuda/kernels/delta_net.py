"""The gated delta net. `server/layers/delta_net.py` gives the formula.

Decodes take the recurrent form, in `delta_decode.py`, and prefill chunks take the chunked form, in
`delta_prefill.py`. Both write float32 outputs, which one kernel then normalizes and gates.
"""

import torch
import triton.language as tl
from torch import Tensor

from server.core.forward_batch import ForwardBatch
from server.core.kernels import DeltaWeights
from server.platforms.cuda.kernels import cdiv, gates, next_power_of_2
from server.platforms.cuda.kernels.delta_decode import run_decodes
from server.platforms.cuda.kernels.delta_inputs import DeltaInputs, constants
from server.platforms.cuda.kernels.delta_prefill import run_chunks
from server.platforms.cuda.launch import kernel

_NORM_HEADS = 8  # for each program


class TritonHybrid:
    split_gates = staticmethod(gates.split_gates)
    sigmoid_mul = staticmethod(gates.sigmoid_mul)

    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability

    def delta_rule(
        self,
        weights: DeltaWeights[Tensor],
        qkvz: Tensor,
        ba: Tensor,
        states: Tensor,
        batch: ForwardBatch[Tensor],
    ) -> Tensor:
        assert batch.state_indices is not None
        indices = *batch.state_indices, batch.chunk_starts
        return delta_rule(self._capability, weights, qkvz, ba, states, *indices)


def delta_rule(
    capability: tuple[int, int],
    weights: DeltaWeights[Tensor],
    qkvz: Tensor,
    ba: Tensor,
    states: Tensor,
    reads: Tensor,
    writes: Tensor,
    chunk_starts: Tensor | None,
) -> Tensor:
    """Run the delta net. The index tensors are as in `ForwardBatch`."""
    assert qkvz.is_contiguous() and ba.is_contiguous() and states.is_contiguous()
    config, fixed = weights.config, constants(weights.config)
    shape = qkvz.shape[0], config.value_heads * config.value_dim
    decodes = reads.shape[0] - (0 if chunk_starts is None else chunk_starts.shape[0] - 1)
    inputs = DeltaInputs(weights, qkvz, ba, states, reads, writes, decodes)
    raw, out = qkvz.new_empty(shape, dtype=torch.float32), qkvz.new_empty(shape)
    if decodes:
        run_decodes(inputs, raw)
    if chunk_starts is not None:
        run_chunks(inputs, chunk_starts, raw, capability)
    _gated_norm_kernel[shape[0], cdiv(config.value_heads, _NORM_HEADS)](
        raw, qkvz, weights.norm, out, float(weights.eps), **fixed.sizes, **fixed.norm,
        BLOCK_H=_NORM_HEADS, BLOCK=next_power_of_2(config.value_dim), num_warps=4,
    )  # fmt: skip
    return out


@kernel
def _gated_norm_kernel(
    x_ptr, qkvz_ptr, weight_ptr, out_ptr, eps,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, Z: tl.constexpr, VZ_STEP: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offsets = (token * VALUE_HEADS + heads) * VALUE_DIM + dims
    mask = (heads < VALUE_HEADS) & (dims < VALUE_DIM)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
    row = qkvz_ptr + token * (2 * (KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM))
    columns = Z + heads // GROUP * VZ_STEP + heads % GROUP * VALUE_DIM + dims
    z = tl.load(row + columns, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + dims, mask=dims < VALUE_DIM, other=0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_DIM + eps)[:, None]
    tl.store(out_ptr + offsets, x * weight * z * tl.sigmoid(z), mask=mask)
