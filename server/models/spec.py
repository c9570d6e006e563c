"""A model's parameters and caches on one rank. The load planner and the decoder both read them."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from server.core.buffer import ITEMSIZE
from server.core.config import ModelConfig, shard
from server.layers.caches import KVCacheSpec, StateSpec
from server.layers.parameters import ParameterSpec, Part, norm_spec
from server.models.family import LayerSpec, find_family

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"  # their names in a checkpoint
MTP = "mtp."  # the prefix of a multi-token-prediction layer's tensors


def mtp_config(config: ModelConfig) -> ModelConfig:
    """Return the config of a model's MTP layer, which has the same sizes and full attention."""
    experts = config.experts and replace(config.experts, layers=(0,))
    return replace(config, num_layers=1, delta_net=None, windows=(), experts=experts, vision=None)


class ModelSpec(NamedTuple):
    config: ModelConfig
    rank: int = 0
    tp_size: int = 1

    @property
    def vocabulary(self) -> tuple[int, int]:
        """Return this rank's range of rows in the embedding and the head."""
        return shard(self.config.vocab_size, self.rank, self.tp_size)

    def layers(self) -> list[LayerSpec]:
        family = find_family(self.config.model_type)
        assert family is not None
        return [family.layer(self.config, index) for index in range(self.config.num_layers)]

    def caches(self) -> list[KVCacheSpec | StateSpec]:
        return [layer.attention.cache(self.config, self.tp_size) for layer in self.layers()]

    def kv_bytes_per_token(self, dtype: str) -> int:
        paged = (cache for cache in self.caches() if isinstance(cache, KVCacheSpec))
        return sum(2 * cache.kv_heads * cache.head_dim for cache in paged) * ITEMSIZE[dtype]

    def state_bytes(self) -> int:
        """Return the size of one state slot, summed over the recurrent layers."""
        return 4 * sum(cache.size for cache in self.caches() if isinstance(cache, StateSpec))

    def parameters(self, embedding: str = EMBEDDING) -> Iterator[ParameterSpec]:
        """Yield the parameters in order of use. A tied `embedding` may have the head's name."""
        config = self.config
        table = Part(embedding, (config.vocab_size, config.hidden_size), (0, self.vocabulary))
        yield ParameterSpec("embed.weight", "embedding", (table,))
        yield from self._trunk_parameters()
        if config.head == "score":  # replicated on every rank
            score = Part("score.weight", (1, config.hidden_size))
            yield ParameterSpec("head.weight", "linear", (score,))
        elif config.head == "tokens" and not config.tied_head:
            yield ParameterSpec("head.weight", "linear", (table._replace(name=HEAD),))

    def mtp_parameters(self) -> Iterator[ParameterSpec]:
        """Yield the parameters of an `mtp_config` spec. It shares the embedding and the head."""
        size = self.config.hidden_size
        # `fc` takes two concatenated vectors. Splitting it in two avoids the concatenation.
        for name, columns in (("embedding", (0, size)), ("hidden", (size, 2 * size))):
            half = Part("fc.weight", (size, 2 * size), (1, columns))
            yield norm_spec(f"{name}_norm", f"pre_fc_norm_{name}", size).under(MTP)
            yield ParameterSpec(f"{name}_fc.weight", "linear", (half,)).under(MTP)
        yield from (parameter.under(MTP) for parameter in self._trunk_parameters())

    def _trunk_parameters(self) -> Iterator[ParameterSpec]:
        layers = self.layers()
        by_layer = {layer: list(self._layer_parameters(layer)) for layer in set(layers)}
        for index, layer in enumerate(layers):
            yield from (parameter.under(f"layers.{index}.") for parameter in by_layer[layer])
        yield norm_spec("norm", "norm", self.config.hidden_size)

    def _layer_parameters(self, layer: LayerSpec) -> Iterator[ParameterSpec]:
        yield norm_spec("attention_norm", "input_layernorm", self.config.hidden_size)
        yield from layer.attention.parameters(*self)
        yield norm_spec("mlp_norm", "post_attention_layernorm", self.config.hidden_size)
        yield from layer.mlp.parameters(*self)
