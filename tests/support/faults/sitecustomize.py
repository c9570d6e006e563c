"""Put on a server's PYTHONPATH, this holds it inside a phase so that a test can strike there.

FAULT_DIR is where the two meet. At FAULT_PHASE, the server creates `reached` and waits for `go`.
Once `fail-reads` exists, every read of weights fails; once `later` does, an hour has passed.
FAULT_RANK is the rank to hold. If `always-draft` exists, a draft model runs even at a loss.
If `patient` exists, a request waits for a saved prefix even if computing it would be quicker.
"""

import errno
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(os.environ["FAULT_DIR"])
GATES = {
    "resolve": ("launcher.checkpoint.resolve", "resolve"),
    "download": ("launcher.checkpoint.weights", "WeightSet.download"),
    "prefetch": ("launcher.checkpoint.weights", "WeightSet.prefetch"),
    "tokenizer": ("server.frontend.text.tokenizer", "load_tokenizer"),
    "import": ("launcher.ipc.channel", "Channel.__init__"),
    "allocate": ("launcher.worker.loaded_model", "LoadedModel.__init__"),
    "capture": ("launcher.worker.loaded_model", "LoadedModel.capture"),
    "commit": ("launcher.worker.loaded_model", "LoadedModel.commit"),
    "verify": ("launcher.worker.loaded_model", "LoadedModel.check_values"),
    "detach": ("launcher.worker.model_worker", "ModelWorker._detach"),
    "serving": ("server.engine.runner", "ModelRunner.launch"),
}


def gated(function):
    def wrapper(*args, **kwargs):
        if (FOLDER / "armed").exists() and not (FOLDER / "reached").exists():
            (FOLDER / "reached").touch()
            while not (FOLDER / "go").exists():
                time.sleep(0.01)
        return function(*args, **kwargs)

    return wrapper


def failing(function):
    def wrapper(self, file, *rest):
        flag = FOLDER / "fail-reads"
        if flag.exists() and flag.read_text() in self.files[file].path:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return function(self, file, *rest)

    return wrapper


def full(function):
    def wrapper(*args, **kwargs):
        if (FOLDER / "full").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return function(*args, **kwargs)

    return wrapper


def warped(function):
    return lambda: function() + 3600 * (FOLDER / "later").exists()


def always_drafting(_):
    def plan(self, load, candidates):
        spare_rows = load.spare_rows // len(candidates)
        return [min(candidate.max_tokens, spare_rows) for candidate in candidates]

    return plan


class Patcher:
    def __init__(self, patches):
        self.patches = patches

    def find_spec(self, name, path, target=None):
        patches = [patch[1:] for patch in self.patches if patch[0] == name]
        if not patches:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for dotted, wrap in patches:
                owner, _, attribute = dotted.rpartition(".")
                owner = getattr(module, owner) if owner else module
                setattr(owner, attribute, wrap(getattr(owner, attribute)))

        spec.loader.exec_module = execute_and_patch
        return spec


def spied(function):
    """torch maps a pickle from C, so the audit hook does not see it."""

    def wrapper():
        note_mapped(Path("/proc/self/maps").read_text())
        return function()

    return wrapper


def audit(event, args):
    if event == "mmap.__new__" and args[0] >= 0:
        note_mapped(os.readlink(f"/proc/self/fd/{args[0]}"))


def note_mapped(text):
    with (FOLDER / "mapped").open("a") as file:
        print(text, file=file)


patches = [
    ("launcher.worker.weights.open_files", "OpenFiles.read_into", failing),
    ("launcher.worker.weights.open_files", "OpenFiles.read", failing),
    ("launcher.host", "now", warped),
    ("launcher.checkpoint.sources.cache_files", "write_atomically", full),
]
if (FOLDER / "mapped").exists():
    sys.addaudithook(audit)
    patches.append(("launcher.checkpoint.formats.pickle", "_file_mappings", spied))
if (FOLDER / "always-draft").exists():
    patches.append(("server.engine.speculation.pacing", "DraftPacer.plan", always_drafting))
if (FOLDER / "patient").exists():
    for name in ("_MIN_PATIENCE_SECONDS", "_NEGLIGIBLE_SECONDS"):
        patches.append(("launcher.worker.prefixes.restorer", name, lambda _: 60))
    patches.append(("launcher.worker.prefixes.index", "_FRESH_SECONDS", lambda _: 0))
if (FOLDER / "full").exists():
    patches.append(("launcher.worker.prefixes.folder", "FolderStore.write", full))
words = sys.orig_argv
rank = words[words.index("launcher.worker") + 2] if "launcher.worker" in words else None
if (phase := os.environ.get("FAULT_PHASE")) and rank in (None, os.environ["FAULT_RANK"]):
    patches.append((*GATES[phase], gated))
sys.meta_path.insert(0, Patcher(patches))
