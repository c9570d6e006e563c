"""Prepares the packages that the steps run with. It changes nothing in the Python installation."""

import hashlib
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def step_environment():
    path = [ROOT, unpack_wheels(ROOT / "wheels/gpu"), os.environ.get("PYTHONPATH")]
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
