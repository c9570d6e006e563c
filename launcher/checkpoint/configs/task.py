"""Reads the pooling and prompts of an embedder or reranker from sentence-transformers' files."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.options import CheckpointOptions
from server.core.config import Pooling, PoolingTask
from server.errors import LaunchError
from server.files import parse, read_bytes, read_json, text_model_keys

_Keys = TypeVar("_Keys", bound=Struct)
_Positive = Annotated[int, Meta(gt=0)]
_TokenId = Annotated[int, Meta(ge=0)]

_LIBRARY_PREFIX = "sentence_transformers."
# The supported sequences of modules after the Transformer module.
_PIPELINES: tuple[list[str], ...] = ([], ["Pooling"], ["Pooling", "Normalize"], ["LogitScore"])
# Older versions have a boolean for each mode, and use the mean if none is set.
_OLD_MODES = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls"}
# These tokenizer and template arguments do not change the tokens of a text that fits.
_HARMLESS_ARGUMENTS = {
    *("max_length", "model_max_length", "truncation", "restore_suffix"),
    *("padding", "padding_side", "pad_to_multiple_of", "logits_to_keep", "trust_remote_code"),
}


class _ModuleKeys(Struct):
    type: str
    path: str = ""


class _PromptKeys(Struct):
    """The keys of config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Positive | None = None


class _InputKeys(Struct):
    """The keys of sentence_bert_config.json."""

    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    # Arguments for loading the tokenizer and the config. Each has a new and an old name.
    processor_kwargs: dict[str, Any] = {}
    tokenizer_args: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    config_args: dict[str, Any] = {}

    def unsupported_keys(self) -> set[str]:
        keys = {*self.processor_kwargs, *self.tokenizer_args}
        keys.update(self.config_kwargs, self.config_args, ["do_lower_case"] * self.do_lower_case)
        for part in ("common", "text", "chat_template"):
            keys.update(self.processing_kwargs.get(part, ()))
        return keys - {"add_generation_prompt", *_HARMLESS_ARGUMENTS}


class _LogitScoreKeys(Struct):
    true_token_id: _TokenId
    false_token_id: _TokenId | None = None


class _PoolingModelKeys(Struct):
    """The keys of config.json that matter only for pooling."""

    auto_map: dict[str, Any] = {}
    id2label: dict[str, Any] | None = None
    num_labels: int | None = None
    pad_token_id: int | None = None


class ModuleList(NamedTuple):
    """The modules that modules.json lists after the decoder."""

    kinds: list[str]
    config_names: list[str]  # the config file of Pooling or LogitScore, if either is listed


def with_task(
    stored: StoredConfig, options: CheckpointOptions, modules: ModuleList
) -> StoredConfig:
    """Add the pooling task to a config, unless the model turns out to generate text."""
    folder, is_classifier = stored.path.parent, stored.model.head == "score"
    task = _read_prompts(folder)
    if "LogitScore" in modules.kinds:
        if options.is_embedding:
            raise LaunchError(
                f"{folder} is a reranker that answers yes or no. Leave out --is-embedding."
            )
        keys = parse(read_json(path := folder / modules.config_names[0]), _LogitScoreKeys, path)
        answers = keys.true_token_id, keys.false_token_id
        return replace(stored, task=replace(task, kind="rerank", answers=answers))
    previous = None if modules.kinds else options.previous_task
    if previous is not None:
        has_prompts = task != PoolingTask(kind="embed")
        if previous.follows_vllm or not has_prompts:
            task = previous
        task = replace(task, pooling=previous.pooling, normalize=previous.normalize)
        if previous.answers:
            return replace(stored, task=replace(task, kind="rerank", answers=previous.answers))
    if not (previous or is_classifier or options.is_embedding or "Pooling" in modules.kinds):
        return stored

    content = text_model_keys(read_json(stored.path)) | text_model_keys(options.config_overrides)
    model = parse(content, _PoolingModelKeys, stored.path)
    _check_custom_code(model, stored.path)
    if is_classifier:
        _check_one_label(model, stored.path)
        task = replace(task, kind="rerank", pad_token_id=model.pad_token_id)
    elif "Pooling" in modules.kinds:
        pooling = _read_pooling(folder / modules.config_names[0], task.prompts)
        task = replace(task, pooling=pooling, normalize="Normalize" in modules.kinds)
    config = replace(stored.model, head="score" if is_classifier else "none", tied_head=False)
    return replace(stored, model=config, task=task)


def read_modules(folder: Path) -> ModuleList:
    if not (path := folder / "modules.json").exists():
        return ModuleList([], [])
    try:
        modules = msgspec.json.decode(read_bytes(path), type=list[_ModuleKeys])
    except msgspec.DecodeError as error:
        raise LaunchError(
            f"{path} is not as expected: {error}. Correct it, or download it again."
        ) from error
    names = [
        module.type.rpartition(".")[2] if module.type.startswith(_LIBRARY_PREFIX) else module.type
        for module in modules
    ]
    if names[:1] != ["Transformer"] or names[1:] not in _PIPELINES:
        raise LaunchError(
            f"{path} lists the modules {', '.join(names) or '(none)'}, which cannot be applied. "
            "Use a model that has a Transformer, and then only Pooling and Normalize, or "
            "LogitScore."
        )
    configs = [posixpath.join(module.path, "config.json") for module in modules[1:2]]
    return ModuleList(names[1:], list(map(posixpath.normpath, configs)))


def _read_prompts(folder: Path) -> PoolingTask:
    inputs = _read_optional(path := folder / "sentence_bert_config.json", _InputKeys)
    rendering = inputs.processing_kwargs.get("chat_template", {})
    if refused := inputs.unsupported_keys():
        raise LaunchError(
            f"{path} sets {', '.join(sorted(refused))}, which cannot be applied. Remove it, and "
            "prepare the texts in the client, or set it in the tokenizer's or model's own config."
        )
    usage = _read_optional(path := folder / "config_sentence_transformers.json", _PromptKeys)
    prompts = {name: prompt or "" for name, prompt in usage.prompts.items()}
    if (default := usage.default_prompt_name) is not None and default not in prompts:
        raise LaunchError(f"{path} has no prompt {default!r}, which is its default. Correct it.")
    return PoolingTask(
        kind="embed",
        dimensions=usage.truncate_dim,
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
        uses_chat_template="message" in inputs.modality_config,
        add_generation_prompt=bool(rendering.get("add_generation_prompt")),
    )


def _read_pooling(path: Path, prompts: Mapping[str, str]) -> Pooling:
    content = read_json(path)
    switches = [key for key, on in content.items() if on and key.startswith("pooling_mode_")]
    old = [key.removeprefix("pooling_mode_") for key in switches]
    named = content.get("pooling_mode") or [_OLD_MODES.get(mode, mode) for mode in old] or "mean"
    modes = named if isinstance(named, list) else [named]
    if modes == ["lasttoken"]:
        return "lasttoken"
    if modes != ["mean"]:
        raise LaunchError(
            f"{path} asks for the pooling {' and '.join(map(str, modes))}, which is not supported. "
            "Use a model that takes the last token or the mean."
        )
    if not content.get("include_prompt", True) and any(prompts.values()):
        raise LaunchError(
            f"{path} leaves prompts out of the mean (include_prompt), which is not supported. "
            "Use a model that includes them."
        )
    return "mean"


def _check_custom_code(model: _PoolingModelKeys, path: Path) -> None:
    if model.auto_map.keys() & {"AutoModel", "AutoModelForSequenceClassification"}:
        raise LaunchError(
            f"{path} names custom code in auto_map, which is never run, and such code often "
            "has bidirectional attention. If it is a plain causal decoder, give "
            """--hf-overrides '{"auto_map": null}'."""
        )


def _check_one_label(model: _PoolingModelKeys, path: Path) -> None:
    labels = model.num_labels or len(model.id2label or ()) or 2  # transformers' default
    if labels != 1:
        raise LaunchError(
            f"{path} describes a SequenceClassification model with {labels} labels. "
            "Only one with a single label can be served, as a reranker."
        )


def _read_optional(path: Path, kind: type[_Keys]) -> _Keys:
    return parse(read_json(path) if path.exists() else {}, kind, path)
