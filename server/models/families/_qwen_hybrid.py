"""The base of Qwen3-Next and Qwen3.5: gated delta nets, with gated attention every few layers."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from server.core.config import DeltaNetConfig, ModelConfig
from server.errors import LaunchError
from server.files import parse
from server.layers.attention import GatedAttention
from server.layers.delta_net import GatedDeltaNet
from server.models.families._qwen import with_qwen3_attention
from server.models.family import Family, LayerSpec, layers_of_type

_Count = Annotated[int, Meta(gt=0, le=2**16)]
_HeadSize = Annotated[int, Meta(gt=0, le=512)]  # the kernels hold a head's state in L1 or registers


class _HybridKeys(Struct):
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: _Count = 4
    linear_num_key_heads: _Count = 16
    linear_num_value_heads: _Count = 32
    linear_key_head_dim: _HeadSize = 128
    linear_value_head_dim: _HeadSize = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4


class QwenHybrid(Family):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    partial_rotary = has_mtp = True
    grouped: ClassVar[bool] = False  # as in `DeltaNetConfig`

    def configure(self, config: ModelConfig, content: dict[str, Any], path: Path) -> ModelConfig:
        keys = parse(content, _HybridKeys, path)
        if keys.linear_num_value_heads % keys.linear_num_key_heads:
            raise LaunchError(
                f"{path} has {keys.linear_num_value_heads} value heads in its delta nets, which "
                "linear_num_key_heads does not divide. Use the config saved with the weights."
            )
        delta_net = DeltaNetConfig(
            key_heads=keys.linear_num_key_heads,
            value_heads=keys.linear_num_value_heads,
            key_dim=keys.linear_key_head_dim,
            value_dim=keys.linear_value_head_dim,
            taps=keys.linear_conv_kernel_dim,
            grouped=self.grouped,
            layers=_linear_layers(keys, config.num_layers, path),
        )
        config = with_qwen3_attention(config, content, path)
        recurrent = delta_net if delta_net.layers else None
        return replace(config, attention_gate=True, norm_offset=1.0, delta_net=recurrent)

    def windows(self, content: dict[str, Any], path: Path) -> list[int]:
        return []

    def layer(self, config: ModelConfig, index: int) -> LayerSpec:
        is_linear = config.delta_net is not None and index in config.delta_net.layers
        mixer = GatedDeltaNet if is_linear else GatedAttention
        return super().layer(config, index)._replace(attention=mixer)


class Qwen35(QwenHybrid):
    class_prefix = "Qwen3_5"
    vision_defaults: ClassVar[dict[str, Any]] = {
        "image_token_id": 248056,
        "mrope_section": (11, 11, 10),
    }


def _linear_layers(keys: _HybridKeys, count: int, path: Path) -> tuple[int, ...]:
    if (types := keys.layer_types) is None:
        layers = tuple(i for i in range(count) if (i + 1) % keys.full_attention_interval)
    else:
        is_linear = layers_of_type("linear_attention", types, count, path)
        layers = tuple(i for i in range(count) if is_linear[i])
    if len(layers) == count:
        raise LaunchError(
            f"{path} has no full_attention among its layer_types, which is not supported. "
            "Use a model with at least one such layer."
        )
    return layers
