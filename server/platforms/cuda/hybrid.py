"""A hybrid model's own operations. The delta net is Triton's, and the gates are torch's."""

from torch import Tensor

from server.core.config import DeltaNetConfig
from server.core.forward_batch import ForwardBatch
from server.layers.delta_net import DeltaWeights
from server.platforms.cuda.kernels.delta_net import delta_rule
from server.platforms.torch_ops.hybrid import TorchHybrid


class TritonHybrid(TorchHybrid):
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
        return delta_rule(
            config, weights, qkvz, ba, states, *batch.state_indices, batch.chunk_starts
        )
