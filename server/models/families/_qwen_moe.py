"""The config keys and the layers that Qwen's mixtures of experts share."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from server.core.config import ExpertsConfig, ModelConfig
from server.errors import LaunchError
from server.files import parse
from server.layers.experts import MixtureOfExperts
from server.models.families._qwen import Qwen
from server.models.family import LayerSpec

MAX_EXPERTS = 1024

_Count = Annotated[int, Meta(ge=0, le=MAX_EXPERTS)]
_Size = Annotated[int, Meta(gt=0, le=2**31)]


class _MoeKeys(Struct):
    num_hidden_layers: int
    num_experts: _Count
    num_experts_per_tok: _Size
    moe_intermediate_size: _Size
    num_local_experts: _Count | None = None  # transformers 5 saves Qwen3's expert count here
    norm_topk_prob: bool = False
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] | None = None


def read_experts(content: dict[str, Any], path: Path, shared_width: int) -> ExpertsConfig | None:
    keys = parse(content, _MoeKeys, path)
    count = keys.num_experts if keys.num_local_experts is None else keys.num_local_experts
    step, dense = keys.decoder_sparse_step, set(keys.mlp_only_layers or ())
    layers = tuple(i for i in range(step - 1, keys.num_hidden_layers, step) if i not in dense)
    if not (count and layers):
        return None
    if keys.num_experts_per_tok > count:
        raise LaunchError(
            f"{path} gives each token {keys.num_experts_per_tok} experts, but has only {count}. "
            "Lower num_experts_per_tok."
        )
    return ExpertsConfig(
        count=count,
        top_k=keys.num_experts_per_tok,
        width=keys.moe_intermediate_size,
        shared_width=shared_width,
        normalizes=keys.norm_topk_prob,
        layers=layers,
    )


class QwenMoe(Qwen):
    def layer(self, config: ModelConfig, index: int) -> LayerSpec:
        has_experts = config.experts is not None and index in config.experts.layers
        layer = super().layer(config, index)
        return layer._replace(mlp=MixtureOfExperts) if has_experts else layer
