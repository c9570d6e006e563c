"""Chooses the files that hold the weights, and says why each other file was skipped."""

import os
import re
from collections import defaultdict
from typing import cast

from msgspec import Struct

from launcher.checkpoint.formats.names import TensorNames, is_in_tower
from launcher.checkpoint.plan import Format
from launcher.checkpoint.sources.folder import Repository
from launcher.checkpoint.sources.locate import GGUF_REMEDY
from server.errors import LaunchError
from server.files import parse, read_json

_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,5})(\.\w+)")
_STANDARD = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.\w+(\.index\.json)?")
_WEIGHT_LIKE = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".ckpt", ".h5", ".onnx", "/")
# The files that DeepSpeed, torch.distributed.checkpoint, Accelerate and verl save for each rank.
_RANK_SHARD = re.compile(
    r".*zero_pp_rank_.*|global_step\d+/|.*\.distcp|pytorch_model_fsdp_\d+/"
    r"|\w+_world_size_\d+_rank_\d+\.pt|pytorch_model_fsdp(_\d+)?_rank\d+\.bin"
)
GATHER_REMEDY = (
    "Gather them into one model, with DeepSpeed's zero_to_fp32.py, `accelerate merge-weights` or "
    "the trainer's own merger."
)
_NEVER_WEIGHTS = (
    (re.compile(r"\..*"), "hidden"),
    (re.compile(r".*/"), "a folder"),
    (_RANK_SHARD, "one rank's training state"),
    (re.compile(r"adapter_model.*"), "a LoRA adapter"),
    (re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state).*"), "a training leftover"),
)
_SUFFIXES: dict[Format, tuple[str, ...]] = {"pt": (".bin", ".pt"), "npcache": (".bin", ".pt")}
_AUTO_FORMATS: tuple[Format, ...] = ("safetensors", "pt", "mistral")  # in order of preference


class Selection(Struct, frozen=True):
    format: Format
    names: tuple[str, ...]
    weight_map: dict[str, str]  # each tensor's file, from the shard index; empty without one
    skipped: dict[str, str]  # the reason for each skipped file


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def select_files(repository: Repository, load_format: str, draft: int | None) -> Selection:
    names = repository.names()
    if load_format == "dummy":
        return Selection("dummy", (), {}, _skipped(names, (), "the weights are random"))
    candidates = [name for name in names if not _why_not_weights(name)]
    has_params = "params.json" in names
    formats = _AUTO_FORMATS if load_format == "auto" else (cast(Format, load_format),)
    for format in formats:
        for suffix in _SUFFIXES.get(format, (".safetensors",)):
            files = [
                name
                for name in candidates
                if name.removesuffix(".index.json").endswith(suffix)
                and (has_params and name.startswith("consolidated")) == (format == "mistral")
            ]
            if selection := _select_from(repository, format, files, draft):
                return selection
    raise LaunchError(_why_no_weights(repository, names, load_format))


def tower_files(weight_map: dict[str, str]) -> list[str]:
    """Return the files in which a shard index places any of the vision tower's tensors."""
    return sorted({file for name, file in weight_map.items() if is_in_tower(name)})


def _select_from(
    repository: Repository, format: Format, files: list[str], draft: int | None
) -> Selection | None:
    shards = [name for name in files if not name.endswith(".index.json")]
    indexes = _prefer_standard([name for name in files if name.endswith(".index.json")])
    if len(indexes) > 1:
        raise _ambiguous_error(repository, indexes)
    if indexes and (selection := _select_by_index(repository, format, indexes[0], shards, draft)):
        return selection
    if not shards:
        return None
    taken = _only_complete_set(repository, shards)
    skipped = _skipped(repository.names(), taken, f"not part of the set of {taken[0]}")
    return Selection(format, taken, {}, skipped)


def _why_not_weights(name: str) -> str | None:
    return next((why for pattern, why in _NEVER_WEIGHTS if pattern.fullmatch(name)), None)


def _prefer_standard(names: list[str]) -> list[str]:
    return [name for name in names if _STANDARD.fullmatch(name)] or names


def _skipped(names: list[str], taken: tuple[str, ...], why: str) -> dict[str, str]:
    others = set(names).difference(taken)
    return {
        name: _why_not_weights(name) or why
        for name in names
        if name.endswith(_WEIGHT_LIKE) and name in others
    }


def _select_by_index(
    repository: Repository, format: Format, index: str, shards: list[str], draft: int | None
) -> Selection | None:
    path = repository.folder / index
    weight_map = parse(read_json(path), _ShardIndex, path).weight_map
    listed = set(weight_map.values())
    for name in listed:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise LaunchError(
                f"{path} points outside its folder, at {name}. "
                "Move that file into the folder, and correct the index."
            )
    if shards and not any(map(repository.has, listed)):
        return None  # the index is left over from an earlier save

    tensors = TensorNames(mistral=format == "mistral", draft=draft)
    used = {file for name, file in weight_map.items() if not tensors.why_unused(name)}
    if format in _SUFFIXES:  # A rank lists the tensors of all pickles at once, the tower's too.
        used.update(filter(repository.has, tower_files(weight_map)))
    taken = tuple(sorted(used))
    for name in taken:
        if not repository.has(name):
            raise LaunchError(
                f"{repository.folder / name} is missing, though {index} lists it. "
                "Download or copy the model again."
            )
    skipped = _skipped(repository.names(), taken, f"not listed in {index}")
    skipped |= dict.fromkeys(sorted(listed.difference(taken)), "none of its tensors is used")
    return Selection(format, taken, weight_map, skipped)


def _only_complete_set(repository: Repository, shards: list[str]) -> tuple[str, ...]:
    sets: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in _prefer_standard(shards):
        shard = _SHARD.fullmatch(name)
        sets[(shard[1], int(shard[3])) if shard else (name, 1)].append(name)
    complete = [names for (_, count), names in sets.items() if len(names) >= count]
    if len(complete) > 1:
        raise _ambiguous_error(repository, [names[0] for names in complete])
    if complete:
        return tuple(complete[0])

    found = max(sets.values(), key=len)
    shard = _SHARD.fullmatch(found[0])
    assert shard, "an unsharded file is a complete set"
    stem, number, count, suffix = shard.groups()
    expected = (f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in range(1, int(count) + 1))
    missing = next(name for name in expected if name not in found)
    raise LaunchError(
        f"{repository.folder / missing} is missing: only {len(found)} of {int(count)} shards are "
        "there. Download or copy the model again."
    )


def _ambiguous_error(repository: Repository, names: list[str]) -> LaunchError:
    return LaunchError(
        f"{repository.folder} holds more than one set of weights ({', '.join(names)}), and "
        "nothing says which is the model. Move the others out of the folder."
    )


def _why_no_weights(repository: Repository, names: list[str], load_format: str) -> str:
    folder = repository.folder
    if "adapter_config.json" in names:
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        return (
            f"{folder} is a LoRA adapter, not a model. Merge it into {base or 'its base model'} "
            f"(PEFT's merge_and_unload), or serve that with --lora-paths NAME={folder}."
        )
    if gguf := [name for name in names if name.endswith(".gguf")]:
        return f"{folder / gguf[0]}: {GGUF_REMEDY}"
    suffixes = (".safetensors", ".bin", ".pt")
    others = [name for name in names if name.endswith(suffixes) and not _why_not_weights(name)]
    if load_format != "auto" and others:
        needs = " (consolidated*.safetensors with params.json)" * (load_format == "mistral")
        return (
            f"{folder} has no weights for --load-format {load_format}{needs}, but it has "
            f"{others[0]}. Use --load-format auto."
        )
    if shards := [name for name in names if _RANK_SHARD.fullmatch(name)]:
        cause = f"{folder} holds ZeRO or FSDP shards that were never gathered ({shards[0]})."
        return f"{cause} {GATHER_REMEDY}"
    if "snapshots/" in names:
        return f"{folder} is a hub cache. Give the model's name, or a folder under snapshots/."
    if saves := [name for name in names if name.startswith("checkpoint-") and name[-1] == "/"]:
        return (
            f"{folder} holds a training run. Give one of its saves, such as {folder / saves[-1]}."
        )
    return (
        f"{folder} has no weights (*.safetensors, *.bin or *.pt). Give the folder that holds "
        "them, or use --load-format dummy for random ones."
    )
