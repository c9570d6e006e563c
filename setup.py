"""Builds the CPU kernels, once for each instruction set. Everything else is in pyproject.toml.

They are plain shared libraries for ctypes, with no Python or torch headers. Each is optional, so
the install succeeds without a compiler.
"""

import platform
from glob import glob

from setuptools import Extension, setup

SOURCES = "server/platforms/cpu/csrc"
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BF16 = [*AVX512, "-mavx512bf16", "-mavx512vnni"]
INSTRUCTION_SETS = {"plain": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": BF16}

if __name__ == "__main__":
    setup(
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
