"""Prepares the packages that the steps run with. It changes nothing in the Python installation."""

import hashlib
import os
import shutil
import site
import tempfile
import venv
import zipfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def step_environment(wheels):
    path = [ROOT, unpack_wheels(wheels), os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # or every process would compile its imports
    defaults = {"TRITON_CACHE_DIR": str(ROOT / ".tools/gpu-kernels"), "HF_HUB_OFFLINE": "1"}
    return defaults | os.environ | variables


def unpack_wheels(folder):
    """Unpack the wheels once, and return the folder to import them from, or None without any."""
    if not (wheels := sorted(folder.glob("*.whl"))):
        return None
    digest = hashlib.sha256(" ".join(wheel.name for wheel in wheels).encode()).hexdigest()
    target = ROOT / ".tools/gpu-packages" / digest[:12]
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=target.parent))
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(partial)
        try:
            partial.rename(target)
        except OSError:  # another run has unpacked them meanwhile
            shutil.rmtree(partial)
    return target


def unused_patterns():
    """Return the shell patterns, relative to site-packages, of what the CUDA image leaves out."""
    lines = (ROOT / "docker/unused-files.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@contextmanager
def python_without_unused_files():
    """Yield a Python that has this one's packages, less the files that the image leaves out."""
    folders = [folder for folder in map(Path, site.getsitepackages()) if folder.exists()]
    entries = {entry.name: entry for folder in folders[::-1] for entry in folder.iterdir()}
    patterns = unused_patterns()
    hidden = {path for folder in folders for pattern in patterns for path in folder.glob(pattern)}
    print(f"Hiding {len(hidden)} files and folders that the CUDA image leaves out.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        yield link_environment(Path(folder), entries.values(), hidden)


def link_environment(folder, entries, hidden=frozenset()):
    """Create a virtual environment that links to `entries` of site-packages. Return its Python."""
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    with_hidden = {parent for path in hidden for parent in path.parents}
    for entry in entries:
        if entry in with_hidden:
            # A library finds others through `..`, and from a linked folder that leads out of here.
            _link_files(entry, site_packages / entry.name, hidden)
        else:
            (site_packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


def _link_files(source, target, hidden):
    target.mkdir()
    for path in set(source.iterdir()) - hidden:
        if path.is_dir():
            _link_files(path, target / path.name, hidden)
        else:
            (target / path.name).symlink_to(path)
