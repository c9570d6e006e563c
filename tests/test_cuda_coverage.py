"""The probes behind `make sim-check` find the lines that did not run, and only those."""

import os
import subprocess
import sys
from pathlib import Path

from tests import cuda_coverage

MODULE = '''\
"""A docstring."""
import functools

@functools.cache
def sign(number):
    if number > 0:
        return 1
    elif number < 0:
        return -1
    try:
        return int(
            number
        )
    except ValueError:
        return None
'''
SCRIPT = """
import pathlib, sys
from tests import cuda_coverage
cuda_coverage.start("hits", pathlib.Path("probed").resolve())
from probed import module
assert module.__doc__ == "A docstring."
for argument in sys.argv[1:]:
    module.sign(float(argument))
"""


def test_the_lines_of_several_processes_add_up(tmp_path, capsys):
    def run(*numbers):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        subprocess.run([sys.executable, "-c", SCRIPT, *numbers], cwd=tmp_path, env=env, check=True)
        return cuda_coverage.report(tmp_path / "hits", folder)

    (folder := tmp_path / "probed").mkdir()
    (folder / "module.py").write_text(MODULE)
    assert run("1", "0") < 100
    assert " 9, 14-15\n" in capsys.readouterr().out
    assert run("-1", "nan") == 100
    (folder / "never_imported.py").write_text("value = 1\n")
    assert run() < 100
