"""Reads settings from the YAML file of --config, for `parse`."""

from typing import Any

import yaml

from launcher.settings import models
from launcher.settings.aliases import read_value, spellings
from launcher.settings.fields import options
from launcher.settings.foreign import check_key
from launcher.settings.option import Blank, Option
from server.errors import UsageError


class _LineError(UsageError):
    """The message already names the file and the line of each mistake."""


def from_file(path: str) -> dict[str, Any]:
    """Return the settings by name. A key that lacks a value that it needs gives a `Blank`."""
    try:
        with open(path, "rb") as file:
            # Nodes keep their text, so each setting's type decides what `0123` or `no` means.
            root = yaml.compose(file, yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            yaml.safe_load(yaml.serialize(root))  # This refuses an unknown tag.
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if root is not None and not _is_null(root):
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold one setting a line, such as `port: 30000`.")
        if not all(_is_null(node) for _, node in root.value):
            return _read_mapping(root, of_one_model=False)
    raise UsageError(f"--config {path} is empty: it gives no setting a value.")


def _read_mapping(mapping: yaml.MappingNode, *, of_one_model: bool) -> dict[str, Any]:
    values: dict[str, Any] = {}
    seen: set[str] = set()
    errors = []
    for key, node in mapping.value:
        try:
            values |= (_read_model_key if of_one_model else _read_key)(str(key.value), node, seen)
        except _LineError as error:
            errors.append(str(error))
        except UsageError as error:
            errors.append(f"{_line(key)}: {error}")
    if errors:
        raise _LineError("\n".join(errors))
    return values


def _read_key(key: str, node: yaml.Node, seen: set[str]) -> dict[str, Any]:
    names, spelling = spellings(), key.replace("-", "_")
    is_scalar = isinstance(node, yaml.ScalarNode)
    if (name := names.get(spelling)) is None:
        text = node.value if is_scalar else yaml.serialize(node).strip()
        check_key(key, None if _is_null(node) else text, names)
        return {}
    _check_once(key, name, seen)
    option = options()[name]
    if _is_null(node):
        return {name: Blank(f"{_line(node)}: {key}")} if _needs_value(name, option, node) else {}
    if is_scalar:
        return {name: read_value(name, spelling, option, node.value, key)}
    if name == "models":
        return {name: _read_models(node)}
    if option.many and isinstance(node, yaml.MappingNode):
        return {name: tuple(_read_pair(*pair) for pair in node.value)}
    if option.many and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        values = (read_value(name, spelling, option, item.value, key) for item in node.value)
        return {name: tuple(values)}
    return {name: yaml.safe_load(yaml.serialize(node))}


def _needs_value(name: str, option: Option, null: yaml.Node) -> bool:
    """Tell a null that asks for the default from a path, name or key that was not filled in."""
    is_free_text = option.kind is str and not option.choices
    return name in ("model_path", "models") or (is_free_text and not null.value)


def _read_models(node: yaml.Node) -> tuple[object, ...]:
    if isinstance(node, yaml.SequenceNode):
        return tuple(
            _read_model(item) if isinstance(item, yaml.MappingNode) else _text(item)
            for item in node.value
        )
    return tuple(
        _read_model(item, _text(key))
        if isinstance(item, yaml.MappingNode)
        else _read_pair(key, item)
        for key, item in node.value
    )


def _read_model(mapping: yaml.MappingNode, name: str | None = None) -> object:
    values = _read_mapping(mapping, of_one_model=True)
    return values if name is None else models.named_entry(name, values)


def _read_model_key(key: str, node: yaml.Node, seen: set[str]) -> dict[str, Any]:
    if key in ("name", "path"):
        _check_once(key, key, seen)
        return {key: _text(node)}
    name = spellings().get(key.replace("-", "_"))
    if name is not None and name not in models.PER_MODEL:
        raise models.shared_setting_error(key)
    values = _read_key(key, node, seen)
    if name is None:
        return {}
    if isinstance(value := values.get(name), Blank):
        raise UsageError(f"{key} has no value. Give it one, or write null for the default.")
    return {name: value}


def _read_pair(name: yaml.Node, path: yaml.Node) -> str:
    return f"{_text(name)}={_text(path)}"


def _check_once(key: str, name: str, seen: set[str]) -> None:
    if name in seen:
        raise UsageError(f"{key} is set a second time. Keep one.")
    seen.add(name)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _LineError(f"{_line(node)}: expected a name or a path, not a list or a mapping.")
    return "" if _is_null(node) else str(node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _line(node: yaml.Node) -> str:
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"
