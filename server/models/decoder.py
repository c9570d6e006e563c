"""The forward pass that every family shares: embedding, pre-norm layers and head.

The model is plain objects around buffers that already exist. `nn.Module` would slow the start with
its construction and initialization, and every step with its hooks.
"""

from collections.abc import Sequence

from server.core.buffer import Buffer
from server.core.config import ModelConfig
from server.core.forward_batch import ForwardBatch
from server.core.kernels import PagedAttention, Rope
from server.layers.rope import inverse_frequencies, position_axes
from server.layers.weights import Weights
from server.models.family import LayerSpec
from server.models.spec import ModelSpec


class DecoderLayer:
    def __init__(self, spec: LayerSpec, config: ModelConfig, weights: Weights) -> None:
        self.attention_norm = weights.norm("attention_norm", config)
        self.attention = spec.attention(config, weights, spec.window)
        self.mlp_norm = weights.norm("mlp_norm", config)
        self.mlp = spec.mlp(config, weights)
        self.uploads = weights.uploads()
        self._kernels = weights.kernels

    def __call__(
        self,
        x: Buffer | None,
        residual: Buffer,
        cache: Buffer,
        attend: PagedAttention,
        batch: ForwardBatch,
    ) -> Buffer:
        """Add the previous layer's output `x` to `residual`, and return this layer's output."""
        for buffer, host in self.uploads:
            buffer.copy_(host, non_blocking=True)
        x = self._kernels.add_rms_norm(x, residual, self.attention_norm)
        x = self.attention(x, cache, attend, batch)
        return self.mlp(self._kernels.add_rms_norm(x, residual, self.mlp_norm))


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, trunk: Weights | None = None) -> None:
        """`trunk` holds the layers and the final norm, if their prefix is not the embedding's."""
        self.config = config = spec.config
        trunk = trunk or weights
        (self.embed,) = weights.blocks("embed.weight")
        self.layers = [
            DecoderLayer(layer, config, trunk.under(f"layers.{index}."))
            for index, layer in enumerate(spec.layers())
        ]
        self.norm = trunk.norm("norm", config)
        head = "embed" if config.tied_head else "head"
        self.head = None if config.head == "none" else weights.linear(head)
        frequencies = weights.device.constant(inverse_frequencies(config.rope, config.rotary_dim))
        axes = None
        if config.vision:
            axes = weights.device.constant(position_axes(config.rope, config.rotary_dim))
        self.rope = Rope(frequencies, float(config.rope.attention_factor), axes)
        self._kernels, self._group = weights.kernels, weights.device.group
        self.lora = weights.lora
        self.outputs: Buffer | None = None  # hidden states by KV slot, kept only for an MTP layer
        self._vocab_start, self._heads = spec.vocabulary[0], config.local_heads(spec.tp_size)[0]

    def __call__(self, batch: ForwardBatch, caches: Sequence[Buffer]) -> Buffer:
        """Return each token's hidden state, after as many layers as there are caches."""
        if self.lora:
            self.lora.select(batch.adapter_slots)
        attend = self._kernels.attention(batch, self.rope, self._heads)
        x, residual = self._inputs(batch)
        for start, features in batch.images:
            residual[start : start + len(features)].copy_(features[:, : self.config.hidden_size])
        for depth, (layer, cache) in enumerate(zip(self.layers, caches, strict=False), 1):
            x = layer(x, residual, cache, attend, batch)
            if batch.images:
                self._add_deepstack(batch, depth, residual)
        hidden = self._kernels.add_rms_norm(x, residual, self.norm)
        if self.outputs is not None:
            self._kernels.scatter_rows(self.outputs, batch.slot_mapping, hidden)
        return hidden

    def logits(self, hidden: Buffer, adapter_slots: Buffer | None = None) -> Buffer:
        """Return float32 logits, or the hidden states if the model has no head."""
        if self.lora:
            self.lora.select(adapter_slots)
        x = hidden if self.head is None else self.head(hidden)
        if self.config.head == "tokens":
            x = self._group.all_gather_columns(x, self.config.vocab_size)
        return self._kernels.to_float32(x)

    def _add_deepstack(self, batch: ForwardBatch, depth: int, residual: Buffer) -> None:
        """Add the features of an earlier block of the tower, after each of the first layers."""
        columns = slice(depth * self.config.hidden_size, (depth + 1) * self.config.hidden_size)
        for start, features in batch.images:
            if columns.stop <= features.shape[1]:
                self._kernels.add(residual[start : start + len(features)], features[:, columns])

    def _inputs(self, batch: ForwardBatch) -> tuple[Buffer | None, Buffer]:
        """Return the first layer's `x` and `residual`."""
        embedded = self._kernels.embedding(batch.input_ids, self.embed, self._vocab_start)
        if self.lora:
            self.lora.adapt_embedding(batch.input_ids, embedded, self._vocab_start)
        return None, self._group.all_reduce(embedded)
