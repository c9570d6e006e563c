"""A checkpoint's multi-token-prediction (MTP) layer, used as a draft model.

At position i, it takes token i + 1 and the model's hidden state for token i, and predicts token i +
2. Its own output then replaces the model's next hidden state, so it can draft further.
"""

from server.core.buffer import Buffer
from server.core.forward_batch import ForwardBatch
from server.layers.weights import Weights
from server.models.decoder import Decoder
from server.models.spec import MTP, ModelSpec


class MtpLayer(Decoder):
    def __init__(self, spec: ModelSpec, weights: Weights, outputs: Buffer) -> None:
        """`weights` are the served model's, and `outputs` holds its hidden states by KV slot."""
        mtp = weights.under(MTP)
        super().__init__(spec, weights, trunk=mtp)
        self.model_outputs = outputs
        self.embedding_norm = mtp.norm("embedding_norm", spec.config)
        self.embedding_fc = mtp.linear("embedding_fc")
        self.hidden_norm = mtp.norm("hidden_norm", spec.config)
        self.hidden_fc = mtp.linear("hidden_fc")

    def _inputs(self, batch: ForwardBatch) -> tuple[Buffer, Buffer]:
        norm, (_, embedded) = self._kernels.add_rms_norm, super()._inputs(batch)
        hidden = self._kernels.embedding(batch.slot_mapping, self.model_outputs, 0)
        return (
            self.hidden_fc(norm(None, hidden, self.hidden_norm)),
            self.embedding_fc(norm(None, embedded, self.embedding_norm)),
        )
