"""Reads the keys of `config.json` that describe a vision tower and multimodal RoPE."""

from math import isqrt
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from server.core.config import ModelConfig, VisionConfig
from server.errors import LaunchError
from server.files import parse
from server.models.family import Family

_Size = Annotated[int, Meta(gt=0, le=2**20)]
_Index = Annotated[int, Meta(ge=0)]
_MAX_HEAD_DIM = 256  # the CPU's attention keeps a head's sums on the stack
_REMEDY = "Use the config that was saved with the weights."


class _TowerRope(Struct):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] = 10000.0


class _TowerKeys(Struct):
    depth: Annotated[int, Meta(gt=0, le=1024)] = 27
    hidden_size: _Size = 1152
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    intermediate_size: _Size = 4304
    num_heads: _Size = 16
    in_channels: Literal[3] = 3
    patch_size: _Size = 16
    spatial_merge_size: _Size = 2
    temporal_patch_size: _Size = 2
    out_hidden_size: _Size = 3584
    num_position_embeddings: _Size = 2304
    deepstack_visual_indexes: tuple[_Index, ...] | None = None
    rope_parameters: _TowerRope | None = None


class _MultimodalKeys(Struct):
    vision_config: _TowerKeys
    image_token_id: _Index
    mrope_section: tuple[_Index, _Index, _Index]


def with_vision(
    model: ModelConfig, family: Family, content: dict[str, Any], path: Path
) -> ModelConfig:
    defaults = family.vision_defaults
    # A flag that replaces the block of RoPE keys may leave these out.
    rope = content.get("rope_scaling") or content.get("rope_parameters") or {}
    sections = {"mrope_section": rope.get("mrope_section") or defaults["mrope_section"]}
    keys = parse(defaults | content | sections, _MultimodalKeys, path)
    tower, deepstack = keys.vision_config, defaults.get("deepstack_visual_indexes", ())
    if deepstack and tower.deepstack_visual_indexes is not None:  # Qwen3.5 ignores the key.
        deepstack = tower.deepstack_visual_indexes
    vision = VisionConfig(
        depth=tower.depth,
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        num_heads=tower.num_heads,
        patch_size=tower.patch_size,
        temporal_patch_size=tower.temporal_patch_size,
        merge_size=tower.spatial_merge_size,
        num_positions=tower.num_position_embeddings,
        rope_theta=(tower.rope_parameters or _TowerRope()).rope_theta,
        deepstack_blocks=deepstack,
        image_token_id=keys.image_token_id,
    )
    if problem := _find_problem(vision, tower.out_hidden_size, model):
        raise LaunchError(f"{path} describes a vision tower whose {problem}. {_REMEDY}")
    return replace(model, vision=vision, rope=replace(model.rope, sections=keys.mrope_section))


def _find_problem(vision: VisionConfig, output_size: int, model: ModelConfig) -> str | None:
    blocks = vision.deepstack_blocks
    if output_size != model.hidden_size:
        return f"out_hidden_size is {output_size}, not the decoder's {model.hidden_size}"
    if vision.hidden_size % (4 * vision.num_heads):
        return "heads do not each have a multiple of 4 dimensions"
    if vision.hidden_size > _MAX_HEAD_DIM * vision.num_heads:
        return f"heads each have more than {_MAX_HEAD_DIM} dimensions"
    if isqrt(vision.num_positions) ** 2 != vision.num_positions:
        return "num_position_embeddings is not a square"
    if list(blocks) != sorted({*blocks} & {*range(vision.depth)}) or len(blocks) > model.num_layers:
        return "deepstack_visual_indexes are not some of its blocks, in order"
    return None
