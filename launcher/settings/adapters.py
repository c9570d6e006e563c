"""Validates and reads the LoRA flags, for `Settings` and for the wiring."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from launcher.settings.option import as_tuple, flag
from server.errors import UsageError

if TYPE_CHECKING:
    from launcher.settings.fields import Settings

_TUNING = (
    "max_loras_per_batch",
    "max_lora_rank",
    "max_loaded_loras",
    "lora_target_modules",
    "lora_modules_to_save",
)
_FORMS = 'NAME=PATH, PATH or {"name": NAME, "path": PATH}'
# SGLang's names for the layers that it fuses.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def check(settings: "Settings", models: tuple[str, ...]) -> None:
    """Refuse LoRA flags that conflict. `models` lists every name of a base model."""
    if not (settings.enable_lora or settings.lora_paths):
        name = next(name for name in _TUNING if getattr(settings, name))
        raise UsageError(f"{flag(name)} needs --lora-paths, or --enable-lora to load them later.")
    by_model = listed(settings, models)
    for paths in by_model.values():
        check_names(paths, models)
    if (limit := settings.max_loaded_loras) and max(map(len, by_model.values())) > limit:
        raise UsageError(f"--lora-paths has more adapters than --max-loaded-loras {limit} allows.")


def check_names(names: Iterable[str], models: tuple[str, ...]) -> None:
    for name in (name for name in names if name in (*models, "default")):  # It means the base too.
        raise UsageError(f"--lora-paths gives an adapter the model's name, {name!r}. Rename it.")


def listed(settings: "Settings", models: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """Return each model's adapter paths by name. An entry with no base goes to the first model."""
    by_model: dict[str, dict[str, str]] = {model: {} for model in models}
    for entry in as_tuple(settings.lora_paths):
        full_name, path = _read_entry(entry)
        base, _, name = full_name.rpartition(":")
        if not (name.strip() and path.strip() and full_name.isprintable()) or "://" in full_name:
            raise UsageError(f"--lora-paths takes {_FORMS} for each adapter, not {entry!r}.")
        if base and base not in models:
            raise UsageError(f"--lora-paths has {full_name!r}, but no model is named {base!r}.")
        paths = by_model[base if base and settings.models else models[0]]
        if name in paths:
            raise UsageError(f"--lora-paths has two adapters named {name!r}. Rename one.")
        paths[name] = path
    return by_model


def entries_by_model(settings: "Settings", models: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Split --lora-paths into the value that each model would have on a server of its own."""
    import json

    return {
        model: tuple(json.dumps({"name": name, "path": path}) for name, path in paths.items())
        for model, paths in listed(settings, models).items()
    }


def target_kinds(settings: "Settings") -> tuple[str, ...]:
    """Return the modules that --lora-target-modules names."""
    words = as_tuple(settings.lora_target_modules)
    return tuple(kind for word in words for kind in _FUSED.get(word, (word,)))


def saved_modules(settings: "Settings") -> tuple[str, ...]:
    return as_tuple(settings.lora_modules_to_save)


def _read_entry(entry: str) -> tuple[str, str]:
    if not entry.lstrip().startswith("{"):
        name, equals, path = entry.partition("=")
        return name, path if equals else name
    import json  # At the top of the file, this would delay the spawning of the ranks.

    try:
        keys = json.loads(entry)
    except ValueError:
        return "", ""
    if keys.get("pinned"):
        raise UsageError("--lora-paths cannot pin an adapter. Raise --max-loras-per-batch.")
    values = (keys.get(key) or keys.get(f"lora_{key}") for key in ("name", "path"))
    name, path = (value if isinstance(value, str) else "" for value in values)
    return name, path
