"""Builds the CPU kernels, once for each instruction set. Everything else is in pyproject.toml.

They are plain shared libraries for ctypes, with no Python or torch headers. Each is optional, so
the install succeeds without a compiler, or with one that is too old for an instruction set.
"""

import itertools
import os
import platform
import runpy
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

SOURCES = "server/platforms/cpu/csrc"
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BF16 = [*AVX512, "-mavx512bf16", "-mavx512vnni"]
INSTRUCTION_SETS = {"plain": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": BF16}


class BuildKernels(build_ext):
    """Compiles the files of all the libraries in one thread pool, and prints the progress."""

    def build_extensions(self):
        jobs = [(library, source) for library in self.extensions for source in library.sources]
        # Large files go first, so that no core is left with a slow one at the end.
        jobs.sort(key=lambda job: -os.path.getsize(job[1]))
        self._numbers, self._total = itertools.count(1), len(jobs)
        objects = {library.name: [] for library in self.extensions}
        cores = runpy.run_path("launcher/host.py")["usable_cores"]()
        with ThreadPoolExecutor(self.parallel or cores) as pool:
            for library, source in jobs:
                objects[library.name].append(pool.submit(self._compile, library, source))
        for library in self.extensions:
            try:
                self.compiler.link_shared_object(
                    sorted(future.result() for future in objects[library.name]),
                    self.get_ext_fullpath(library.name),
                    libraries=library.libraries,
                )
            except (BaseError, CCompilerError) as error:
                _report(f"{_short_name(library)} is left out, because it failed to build: {error}")

    def _compile(self, library, source):
        """Compile one file for one library, and return the path of the object file."""
        name = _short_name(library)
        (path,) = self.compiler.compile(
            [source],
            output_dir=os.path.join(self.build_temp, name),
            extra_postargs=library.extra_compile_args,
        )
        _report(f"[{next(self._numbers)}/{self._total}] {os.path.basename(source)} for {name}")
        return path


def _short_name(library):
    return library.name.rpartition("kernels_")[2]


def _report(message):
    # The Makefile shows the lines that have this prefix. One write keeps the threads' lines apart.
    print(f"CPU kernels: {message}\n", end="", flush=True)


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildKernels},
        ext_modules=[
            Extension(
                f"server.platforms.cpu.kernels_{name}",
                sorted(glob(f"{SOURCES}/*.c")),
                depends=sorted(glob(f"{SOURCES}/*.h")),
                extra_compile_args=[*FLAGS, *flags],
                libraries=["m", "pthread"],
                optional=True,
                py_limited_api=True,
            )
            for name, flags in INSTRUCTION_SETS.items()
        ],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
