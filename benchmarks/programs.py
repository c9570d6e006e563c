"""Private copies of the servers' own files, which `benchmarks.startup` can evict.

The kernel does not evict a page that any process has mapped, and the benchmark itself maps Python
and the C library. So each server runs from a copy that no other process uses, as it would from a
container image. The dynamic loader, and the file system's directories and inodes, stay cached.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The kernel and the C library open these by their absolute paths.
SHARED_WITH_HOST = re.compile(r"/ld-[^/]*\.so|/locale/|/gconv/")


class PrivateCopy:
    """A program and its shared libraries, in a folder of their own."""

    def __init__(self, folder, executable):
        self.folder = folder.resolve()
        self.executable = self.folder / "bin" / Path(executable).name
        self.executable.parent.mkdir(parents=True)
        shutil.copy2(executable, self.executable)
        self._libraries = self.folder / "libraries"
        self._libraries.mkdir()
        self.environment = {"LD_LIBRARY_PATH": str(self._libraries), "PYTHONPATH": ""}
        self.add_libraries([executable])

    def add_libraries(self, binaries):
        """Copy the shared libraries that `binaries` need, unless they are in the copy already."""
        listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False)
        for name, path in set(re.findall(r"([^\s/]+) => (/\S+)", listing.stdout)):
            if not Path(path).is_relative_to(self.folder):
                shutil.copy2(path, self._libraries / name)

    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def check_mappings(self, mapped_files):
        """Raise an error if the running program has mapped a library from outside the copy."""
        libraries = {path for path in mapped_files if ".so" in path.name}
        outside = {path for path in libraries if not path.is_relative_to(self.folder)}
        if cached := sorted(path for path in outside if not SHARED_WITH_HOST.search(str(path))):
            raise RuntimeError(f"these files were not evicted: {', '.join(map(str, cached))}")


def copy_launch_server(folder, *, with_torch):
    """Copy Python, its standard library, the packages of requirements.txt and this checkout."""
    pins = (ROOT / "requirements.txt").read_text()
    if not with_torch:  # torch has most of the files, and copying and deleting them takes minutes
        pins = pins[: pins.index("\n# torch")]
    copy = PrivateCopy(folder, Path(sys.executable).resolve())
    (copy.folder / "pyvenv.cfg").write_text(f"home = {copy.executable.parent}\n")
    source = Path(sysconfig.get_path("stdlib"))
    stdlib = copy.folder / sys.platlibdir / source.name
    unused = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(source, stdlib, ignore=unused)
    packages = stdlib / "site-packages"
    for name in re.findall(r"^(\S+)==", pins, re.MULTILINE):
        package = distribution(name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if (path := Path(package.locate_file(entry))).is_dir():
                shutil.copytree(path, packages / entry, dirs_exist_ok=True)
            else:
                shutil.copy2(path, packages / entry)
    for name in ("launcher", "server"):
        shutil.copytree(ROOT / name, packages / name)
    copy.add_libraries(list(stdlib.rglob("*.so")))
    return copy
