"""Shared test code lives in tests/support, so that changing one test file cannot break another."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_test_or_conftest(module):
    return any(part == "conftest" or part.startswith("test_") for part in module.split("."))


def test_nothing_imports_from_a_test_module_or_a_conftest():
    paths = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    imports = [(path, module) for path in paths for module in imported_modules(path)]
    assert imports
    assert [(path, module) for path, module in imports if is_test_or_conftest(module)] == []
