"""`python -m benchmarks.gpu`, rehearsed on the simulated GPU so that a real one is not wasted."""

import json
import re
import subprocess
import sys
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.__main__ import STEPS
from benchmarks.gpu.environment import ROOT, link_environment
from benchmarks.gpu.run import Run

# What a machine learning image has, with the packages that these require.
IMAGE_PACKAGES = ["numpy", "torch", "transformers", "triton"]


def check(folder, *arguments, python=sys.executable):
    """Run the command, and return its exit status and its results."""
    command = [python, "-m", "benchmarks.gpu", *arguments, "--rehearse", "--results", folder]
    status = subprocess.run(command, cwd=ROOT, check=False).returncode
    return status, list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Return a Python with only the image's packages and those of `make gpu-wheels`."""
    makefile = (ROOT / "Makefile").read_text().replace("\\\n", "")
    waiting = IMAGE_PACKAGES + re.search("^GPU_PACKAGES := (.*)", makefile, re.M)[1].split()
    names = set()
    while waiting:
        requirement = Requirement(waiting.pop())
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name not in names and (not marker or marker.evaluate({"extra": ""})):
            names.add(name)
            waiting += requires(name) or []
    entries = {
        Path(package.locate_file(entry))
        for package in map(distribution, names)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}
    }
    return link_environment(tmp_path_factory.mktemp("bare"), entries)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("step", STEPS)
def test_each_step_passes_with_a_bare_images_packages(bare_python, step, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_DIR", str(tmp_path / "models"))
    # The downloaded wheels are for the GPU machine's Python, and the links stand for them.
    options = ["--wheels", tmp_path / "none", "--as-image", "--limit", "800"]
    status, results = check(tmp_path, step, *options, python=bare_python)
    assert [result for result in results if "error" in result] == []
    assert status == 0 and len(results) > 1


def test_a_step_that_runs_out_of_time_does_not_skip_the_next(tmp_path):
    status, results = check(tmp_path, "kernels", "sweep", "--limit", "0", "--wheels", tmp_path)
    assert status == 1
    assert [(r["step"], "out of time" in r["error"]) for r in results] == [
        ("kernels", True),
        ("sweep", True),
    ]


def test_a_failing_case_is_saved_and_the_step_goes_on(tmp_path):
    run = Run("step", tmp_path, only=[], rehearse=True, as_image=False)
    with run.attempt("first"):
        raise ValueError("no such shape")
    run.record("second", "2 s", seconds=2)
    first, second = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert run.failed and "no such shape" in first["error"]
    assert (second["format_version"], second["name"], second["seconds"]) == (1, "second", 2)


def test_a_linked_environment_lacks_only_the_hidden_files(tmp_path):
    (library := tmp_path / "packages/vendor/lib").mkdir(parents=True)
    for path in (library / "used.so", library / "unused.so"):
        path.touch()
    python = link_environment(tmp_path / "linked", [library.parent], {library / "unused.so"})
    script = "import os, vendor; print(*os.listdir(vendor.__path__[0] + '/lib'))"
    assert subprocess.check_output([python, "-c", script], text=True) == "used.so\n"
    assert (library / "unused.so").exists()
