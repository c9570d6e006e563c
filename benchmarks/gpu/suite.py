"""The step that runs the tests that need a GPU, in parallel."""

import os
import re
from collections import Counter

import pytest

from benchmarks.gpu.environment import ROOT

_MAX_WORKERS = 12


class _Recorder:
    """A pytest plug-in that records each failure at once. pytest prints them only at the end."""

    def __init__(self, run):
        self._run, self.outcomes = run, Counter()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self._run.fail(report.nodeid, report.longreprtext[-3000:])


def run_tests(run):
    # The other files may import packages that this machine lacks.
    files = [
        str(path)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if path.parent.name == "cuda" or re.search(r"NEEDS_GPU|mark\.gpu", path.read_text())
    ]
    marks, words = "gpu", [f"({' or '.join(run.only)})"] * bool(run.only)
    if run.rehearse:  # Most of these tests have a twin that runs on the simulator.
        marks, words = "gpu or not (slow or exhaustive)", [*words, "(gpu or simulat)"]
    workers, recorder = min(len(os.sched_getaffinity(0)), _MAX_WORKERS), _Recorder(run)
    options = ["-m", marks, "-k", " and ".join(words), "-n", str(workers), "--dist", "worksteal"]
    options += ["-q", "-rN", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    status = pytest.main([*options, "--continue-on-collection-errors", *files], [recorder])
    run.record("outcomes", str(dict(recorder.outcomes)), **recorder.outcomes)
    assert not status and recorder.outcomes["passed"], f"pytest ended with {status!r}"
