"""Measures which lines of server/platforms/cuda run, for `make sim-check` and `make test-ci`.

coverage.py's tracer slows down all Python code, and doubles the CPU time of Triton's interpreter
and of the simulated GPU. This module instead puts a probe before each statement of that one folder
as it is imported. A probe appends its line to a file when it first runs, so ranks that are killed
count too. coverage.py still decides which lines must run, and prints the report:

    CUDA_COVERAGE=FILE pytest ...
    python -m tests.cuda_coverage FILE
"""

import ast
import builtins
import functools
import sys
from collections import defaultdict
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "server/platforms/cuda"


def probe(filename, line):
    call = ast.parse(f"__probe__({filename!r}, {line})").body[0]
    return ast.increment_lineno(call, line - 1)


def with_probes(statements, filename):
    for statement in statements:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not is_docstring and getattr(statement, "module", None) != "__future__":
            for node in (*getattr(statement, "decorator_list", ()), statement):
                yield probe(filename, node.lineno)
        yield statement


def compile_with_probes(tree, filename, mode):
    for node in list(ast.walk(tree)):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, field, None), list):
                setattr(node, field, list(with_probes(statements, filename)))
        if isinstance(node, ast.ExceptHandler):
            node.body.insert(0, probe(filename, node.lineno))
        elif isinstance(node, ast.match_case):
            node.body.insert(0, probe(filename, node.pattern.lineno))
    return compile(tree, filename, mode, dont_inherit=True)


class ProbingLoader(SourceFileLoader):
    """Bypasses the bytecode cache, which must never hold probes."""

    def get_code(self, name):
        return compile_with_probes(ast.parse(self.get_source(name)), self.path, "exec")

    def exec_module(self, module):
        super().exec_module(module)
        # Triton's interpreter compiles each kernel again from its source.
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            interpreter.compile = compile_with_probes


class ProbingFinder:
    def __init__(self, folder):
        self.folder = folder

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if self.folder.name in name.split(".") else None
        if spec is None or not Path(spec.origin or "").is_relative_to(self.folder):
            return None
        spec.loader = ProbingLoader(name, spec.origin)
        return spec


def record(hits_path, filename, line):
    with open(hits_path, "a") as hits:
        hits.write(f"{filename}:{line}\n")


def start(hits_path, folder=FOLDER):
    """Add probes to the modules in `folder` that this process imports from here on."""
    builtins.__probe__ = functools.cache(functools.partial(record, hits_path))
    sys.meta_path.insert(0, ProbingFinder(folder))


def report(hits_path, folder=FOLDER):
    """Print the lines in `folder` that never ran, and return the percentage that did."""
    from coverage import Coverage

    lines = defaultdict(set)
    for hit in Path(hits_path).read_text().splitlines():
        filename, _, line = hit.rpartition(":")
        lines[filename].add(int(line))
    coverage = Coverage(data_file=None, config_file=False)
    coverage.get_data().add_lines(lines)
    return coverage.report([str(path) for path in folder.rglob("*.py")], show_missing=True)


if __name__ == "__main__" and report(sys.argv[1]) < 100:
    sys.exit("Some lines of server/platforms/cuda never ran. Add a test that runs them.")
