"""One step's options and results. Every step of `benchmarks.gpu` takes a `Run`."""

import json
import time
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

RESULTS_VERSION = 1


@dataclass
class Run:
    """Prints and saves each result at once, so that a step that is cut short loses nothing."""

    step: str
    folder: Path
    only: list[str]  # if any are given, a case runs only if its name contains one of them
    rehearse: bool  # use tiny sizes, on the simulated GPU
    as_image: bool  # the files that the CUDA image leaves out are hidden
    failed: bool = False

    def selects(self, name):
        return not self.only or any(part in name for part in self.only)

    def record(self, name, text, **figures):
        """Print `text` for a reader, and append `figures` to the results file for a program."""
        print(f"[{self.step}] {name}: {text}", flush=True)
        line = {"format_version": RESULTS_VERSION, "time": round(time.time(), 3), "step": self.step}
        line |= {"name": name, "simulated": self.rehearse, "as_image": self.as_image} | figures
        with (self.folder / "results.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def fail(self, name, error):
        self.failed = True
        self.record(name, f"FAILED: {error}", error=error)

    @contextmanager
    def attempt(self, name):
        """Record an exception as the failure of one case, and let the step go on."""
        try:
            yield
        except Exception:
            self.fail(name, traceback.format_exc(limit=-6))

    def gpu(self):
        """Return a context in which this process can use `torch.cuda`."""
        if not self.rehearse:
            return nullcontext()
        from tests.simulator import Simulator

        return Simulator()
