"""Reads `config.json`, or Mistral's `params.json`, into a `ModelConfig`."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from launcher.checkpoint.configs.rope import override_rope, read_rope
from launcher.checkpoint.configs.unapplied import context_limit, custom_keys, unapplied_keys
from launcher.checkpoint.formats.mistral import params_as_config
from server.core.config import ModelConfig, PoolingTask
from server.errors import LaunchError
from server.files import parse, read_json, text_model_keys
from server.layers.quantization.method import QuantConfig
from server.layers.quantization.registry import read_quantization
from server.models.family import Family, all_families, find_family

logger = logging.getLogger(__name__)

MAX_LAYERS = 4096
_MODELOPT_FILE = "hf_quant_config.json"  # ModelOpt's older exports leave config.json unchanged
_WITH_VISION = "launcher.checkpoint.configs.vision:with_vision"
_READ_ANSWER_TASK = "launcher.checkpoint.configs.answer_tokens:read_answer_task"
# vLLM needs these keys beside classifier_from_token, which implies them here.
_BESIDE_ANSWER_TOKENS = {"architectures", "is_original_qwen3_reranker", "method"}
_READ_ELSEWHERE = {"eos_token_id", "_name_or_path"}  # by the tokenizer, and by adapters

# A trainer may save the name of one of these wrapper classes instead of the model's class.
_WRAPPERS = (
    "AutoModelForCausalLM(WithValueHead)?|PeftModel(ForCausalLM)?|OptimizedModule|DeepSpeedEngine"
    "|(Distributed|FullySharded)?DataParallel"
)
_CLASSIFIER = "ForSequenceClassification"
_HEADS = f"ForCausalLM(WithValueHead)?|ForConditionalGeneration|(Text)?({_CLASSIFIER}|Model)"

_Size = Annotated[int, Meta(gt=0, le=2**31)]


class StoredConfig(Struct, frozen=True):
    path: Path
    model: ModelConfig
    dtype: str | None
    quantization: QuantConfig | None
    task: PoolingTask | None = None  # None for a model that generates text
    unapplied_keys: tuple[str, ...] = ()  # they would change the results
    custom_keys: tuple[str, ...] = ()  # for the code that `auto_map` names, if it names any
    context_key: str | None = None  # the key that has shortened `model.max_positions`
    tower_error: str | None = None  # why its vision_config was left out of `model`


class _CommonKeys(Struct):
    """The keys that all families share."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=MAX_LAYERS)]
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    original_max_position_embeddings: _Size | None = None
    rms_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-6
    architectures: list[str] = []
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_scaling: dict[str, Any] | None = None  # `read_rope` relies on these two types
    rope_parameters: dict[str, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None


class _ModelOptKeys(Struct):
    quantization: dict[str, Any] = {}


class _ArchitectureKeys(Struct):
    model_type: str | None = None
    architectures: list[str] = []


def read_config(
    path: Path, overrides: Mapping[str, Any], *, dummy: bool = False, text_only: bool = False
) -> StoredConfig:
    """Read and validate a config. With `dummy`, ignore its quantization method."""
    content, overrides = text_model_keys(read_json(path)), text_model_keys(overrides)
    if text_only:
        content.pop("vision_config", None)
        overrides.pop("vision_config", None)
    if path.name == "params.json":
        content = params_as_config(content, path)
    if not content.get("quantization_config") and (side := path.with_name(_MODELOPT_FILE)).exists():
        content["quantization_config"] = _modelopt_config(side)
    changed = _override(content, overrides)
    try:
        stored = _interpret(changed, path, dummy)
    except LaunchError as error:
        if not overrides:
            raise
        raise LaunchError(f"With {', '.join(overrides)} overridden by flag, {error}") from error
    if stored.context_key:
        message = "The context is %d tokens, because %s in %s is not applied past that"
        logger.info(message, stored.model.max_positions, stored.context_key, path)
    scaling, parameters = changed.get("rope_scaling"), changed.get("rope_parameters")
    if scaling and parameters and scaling != parameters:
        logger.warning(
            "%s has both rope_scaling and rope_parameters. rope_scaling is used, with a theta of "
            "%g. Keep one of them: transformers ignores rope_parameters",
            path,
            stored.model.rope.theta,
        )
    exempt = _READ_ELSEWHERE | (_BESIDE_ANSWER_TOKENS if stored.task else set())
    # A null may clear a key of another file, such as generation_config.json.
    for key in {key for key, value in overrides.items() if value is not None} - exempt:
        others = {name: value for name, value in overrides.items() if name != key}
        with suppress(LaunchError):
            if _interpret(_override(content, others), path, dummy) == stored:
                logger.warning("The override of %s changes nothing in %s", key, path)
    return stored


def without_vision(model: ModelConfig) -> ModelConfig:
    return replace(model, vision=None, rope=replace(model.rope, sections=()))


def _modelopt_config(path: Path) -> dict[str, Any] | None:
    """Return ModelOpt's quantization config, or None if only the KV cache is quantized."""
    keys = parse(read_json(path), _ModelOptKeys, path).quantization
    return keys | {"quant_method": "modelopt"} if keys.get("quant_algo") else None


def _override(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the overrides. As in vLLM, a nested value is replaced and not merged."""
    return override_rope(content, overrides) | dict(overrides)


def _interpret(content: dict[str, Any], path: Path, dummy: bool) -> StoredConfig:
    model_type, family = _find_family(content, path)
    content = {**family.defaults, **content}
    config = parse(content, _CommonKeys, path)
    if config.hidden_act not in ("silu", "swish"):
        raise LaunchError(
            f"{path} has the activation {config.hidden_act!r}. Use a model with silu."
        )
    is_classifier = any(name.endswith(_CLASSIFIER) for name in config.architectures)
    has_answer_tokens = content.get("classifier_from_token") is not None
    scores_by_tokens = has_answer_tokens or content.get("is_original_qwen3_reranker")
    task = resolve_name(_READ_ANSWER_TASK)(content, path) if scores_by_tokens else None
    content["original_max_position_embeddings"] = config.original_max_position_embeddings
    rope, positions = read_rope(content, config.max_position_embeddings, family.default_theta, path)
    # A window that covers the whole context is the same as no window.
    windows = tuple(size * (size < positions) for size in family.windows(content, path))
    model = ModelConfig(
        model_type=model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        max_positions=positions,
        rms_norm_eps=config.rms_norm_eps,
        rope=rope,
        windows=windows if any(windows) else (),
        tied_head=config.tie_word_embeddings,
        head="score" if is_classifier and task is None else "tokens",
    )
    if model.num_heads % model.num_kv_heads or model.head_dim % 2 or not model.head_dim:
        raise LaunchError(
            f"{path} has {model.num_heads} query and {model.num_kv_heads} KV heads of size "
            f"{model.head_dim}. The KV heads must divide the query heads. The size must be even."
        )
    if rope.fraction != 1 and not family.partial_rotary:
        raise LaunchError(f"{path} sets partial_rotary_factor; only 1 is supported.")
    if model.rotary_dim % 2 or not model.rotary_dim:
        raise LaunchError(
            f"{path} has a partial_rotary_factor that rotates {model.rotary_dim} of a head's "
            f"{model.head_dim} dimensions. That number must be even, and not 0."
        )
    quantized = None if dummy else config.quantization_config or config.compression_config
    model = family.configure(model, content, path)
    tower_error = None
    if family.vision_defaults and content.get("vision_config") and not is_classifier:
        try:
            model = resolve_name(_WITH_VISION)(model, family, content, path)
        except LaunchError as error:  # The model still serves text.
            tower_error = str(error)
    unapplied, limit = unapplied_keys(content, model), context_limit(content, model)
    return StoredConfig(
        path=path,
        model=replace(model, max_positions=limit.length) if limit else model,
        dtype=config.dtype or config.torch_dtype,
        quantization=read_quantization(quantized, path),
        task=task,
        unapplied_keys=unapplied,
        custom_keys=custom_keys(content) if "auto_map" in unapplied else (),
        context_key=limit.key if limit else None,
        tower_error=tower_error,
    )


def _find_family(content: dict[str, Any], path: Path) -> tuple[str, Family]:
    identity = parse(content, _ArchitectureKeys, path)
    classes, model_type = identity.architectures, identity.model_type
    candidates = all_families() if model_type is None else [(model_type, find_family(model_type))]
    for name, family in candidates:
        if family is not None:
            # FSDP adds a prefix to the class name, and early Llama conversions spell it LLaMA.
            model_class = rf"\w*{family.class_prefix}({_HEADS})"
            pattern = re.compile(f"{model_class}|{_WRAPPERS}" if model_type else model_class, re.I)
            if any(map(pattern.fullmatch, classes)) or (model_type and not classes):
                return name, family
    found = ", ".join(filter(None, [*identity.architectures, model_type])) or "none"
    known = ", ".join(sorted({f"{family.class_prefix}ForCausalLM" for _, family in all_families()}))
    raise LaunchError(
        f"{path} names an architecture that is not supported ({found}). Use one of {known}."
    )
