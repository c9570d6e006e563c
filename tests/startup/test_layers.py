"""The packages keep to their layers, and import each other at the top of the file."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = sorted(path for name in ("launcher", "server") for path in (ROOT / name).rglob("*.py"))
# From the top down. A package's name stands for its remaining small modules.
LAYERS = [
    *(f"launcher.{name}" for name in ("__main__", "__init__", "cli", "batch", "engine")),
    *(f"launcher.{name}" for name in ("engine_weights", "api", "boot", "wiring", "settings")),
    *(f"launcher.{name}" for name in ("lifecycle", "loading", "cluster")),
    *(f"launcher.{name}" for name in ("worker", "ipc", "checkpoint", "tasks")),
    "launcher",
    *(f"server.{name}" for name in ("http", "frontend", "engine", "platforms", "models")),
    *(f"server.{name}" for name in ("layers", "core")),
    "server",
]


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield node, f"{node.module}.{node.names[0].name}"
        elif isinstance(node, ast.Import):
            yield from ((node, alias.name) for alias in node.names)


def own_imports(tree):
    return [(node, name) for node, name in imported_names(tree) if name.split(".")[0] in LAYERS]


def depth(name):
    package, child, *_ = name.split(".")
    if f"{package}.{child}" in LAYERS:
        return LAYERS.index(f"{package}.{child}")
    assert not (ROOT / package / child).is_dir(), f"Give {package}.{child} a layer."
    return LAYERS.index(package)


def test_no_import_points_up_so_no_folders_form_a_cycle():
    upward = [
        (importer, name)
        for path in SOURCES
        for importer in [".".join(path.relative_to(ROOT).with_suffix("").parts)]
        for _, name in own_imports(ast.parse(path.read_text()))
        if depth(name) < depth(importer)
    ]
    assert upward == []


def test_few_of_our_own_modules_are_imported_inside_functions():
    inside = {
        (path, node.lineno)
        for path in SOURCES
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for node, _ in own_imports(function)
    }
    assert len(inside) <= 40


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("server", {"transformers"}),
        ("launcher", {"transformers"}),
        ("server/http", {"torch", "numpy", "server.engine"}),
        ("server/frontend", {"torch", "numpy", "server.engine"}),
        ("server/frontend", {"fastapi", "starlette", "pydantic", "pydantic_core", "uvicorn"}),
        ("server/engine/scheduler.py", {"torch"}),
    ],
)
def test_a_package_keeps_away_from_what_it_must_not_need(package, barred):
    for path in (path for path in SOURCES if path.is_relative_to(ROOT / package)):
        for _, name in imported_names(ast.parse(path.read_text())):
            assert not any(f"{name}.".startswith(f"{prefix}.") for prefix in barred), (path, name)
