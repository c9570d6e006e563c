"""The test's side of `faults/sitecustomize.py`."""

from pathlib import Path

import psutil

from tests.support.process import wait_for


class Gate:
    def __init__(self, folder, phase="", rank=0, *, armed=True):
        self.folder = Path(folder) / "gate"
        self.folder.mkdir()
        self.env = {
            "PYTHONPATH": str(Path(__file__).with_name("faults")),
            "FAULT_DIR": str(self.folder),
            "FAULT_PHASE": phase,
            "FAULT_RANK": str(rank),
        }
        if armed:
            self.arm()

    def arm(self):
        (self.folder / "armed").touch()

    def wait(self, server):
        def reached():
            assert server.process.poll() is None, server.log
            return (self.folder / "reached").exists()

        wait_for(reached, 120)

    def open(self):
        (self.folder / "go").touch()

    def fail_reads(self, path_contains=""):
        (self.folder / "fail-reads").write_text(path_contains)

    def always_draft(self):
        """Make a draft model run even at a loss. Call this before the start."""
        (self.folder / "always-draft").touch()

    def fill_the_disk(self):
        (self.folder / "full").touch()

    def record_mappings(self):
        """Call it before the start. Returns a file that will name what the server has mapped."""
        (record := self.folder / "mapped").touch()
        return record

    def skip_an_hour(self):
        (self.folder / "later").touch()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
