"""Reads settings from the YAML file of --config, for `parse`."""

from typing import Any

import yaml

from launcher.settings.aliases import read_value, spellings
from launcher.settings.fields import options
from launcher.settings.foreign import check_key
from server.errors import UsageError


def from_file(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            # Nodes keep their text, so each setting's type decides what `0123` or `no` means.
            root = yaml.compose(file, yaml.SafeLoader)
        yaml.safe_load(yaml.serialize(root) if root else "")  # This refuses an unknown tag.
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold one setting a line, such as `port: 30000`.")
    values: dict[str, Any] = {}
    seen: set[str] = set()
    errors = []
    for key, node in root.value if root else ():
        try:
            values |= _read_entry(str(key.value), node, seen)
        except UsageError as error:
            errors.append(f"{path}, line {key.start_mark.line + 1}: {error}")
    if errors:
        raise UsageError("\n".join(errors))
    return values


def _read_entry(key: str, node: yaml.Node, seen: set[str]) -> dict[str, Any]:
    names, spelling = spellings(), key.replace("-", "_")
    is_scalar, is_null = isinstance(node, yaml.ScalarNode), node.tag.endswith(":null")
    if (name := names.get(spelling)) is None:
        text = node.value if is_scalar else yaml.serialize(node).strip()
        check_key(key, None if is_null else text, names)
        return {}
    if name in seen:
        raise UsageError(f"{key} is set a second time. Keep one.")
    seen.add(name)
    option = options()[name]
    if is_scalar:
        return {} if is_null else {name: read_value(name, spelling, option, node.value, key)}
    if option.many and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        values = (read_value(name, spelling, option, item.value, key) for item in node.value)
        return {name: tuple(values)}
    return {name: yaml.safe_load(yaml.serialize(node))}
