"""Finds and loads the build of the C kernels that suits this CPU."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from server.errors import LaunchError

INSTRUCTION_SETS = ("plain", "avx2", "avx512", "avx512_bf16")  # each implies those before it
INSTRUCTION_SET_VARIABLE = "LAUNCH_SERVER_CPU_ISA"
FOLDER = Path(__file__).parent


class Library:
    def __init__(self, instruction_set: str, folder: Path = FOLDER) -> None:
        self.instruction_set = instruction_set
        self._dll = ctypes.CDLL(str(_path(folder, instruction_set)))
        pointer, i64 = ctypes.c_void_p, ctypes.c_int64
        self.pool_open = self._function("pool_open", pointer, i64)
        self.pool_close = self._function("pool_close", None, pointer)
        self.pool_run = self._function("pool_run", None, pointer, pointer, i64, i64)
        self.convert = self._function("convert", None, pointer, pointer)
        self.value_range = self._function("value_range", None, pointer, pointer)

    def kernel(self, name: str, num_arguments: int) -> int:
        """Return a kernel's address, after checking that it takes `num_arguments` arguments."""
        self._require(hasattr(self._dll, f"{name}_kernel"))
        args_size = ctypes.c_int64.in_dll(self._dll, f"{name}_kernel")
        self._require(args_size.value == 8 * num_arguments)
        return ctypes.addressof(args_size)

    def _function(self, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
        self._require(hasattr(self._dll, name))
        return ctypes.CFUNCTYPE(result, *arguments)((name, self._dll))

    def _require(self, matches_sources: bool) -> None:
        if not matches_sources:
            raise LaunchError(
                f"{self._dll._name} was built from other sources. Reinstall launch-server."
            )


def usable_instruction_sets(folder: Path = FOLDER) -> list[str]:
    """Return the instruction sets that were built and that this CPU supports, slowest first."""
    if not (plain := _path(folder, "plain")).exists():
        return []
    level = ctypes.CDLL(str(plain)).instruction_set_level()
    return [name for name in INSTRUCTION_SETS[: level + 1] if _path(folder, name).exists()]


def load_library() -> Library | None:
    """Load the fastest usable build. Return None if the kernels were not compiled."""
    usable, forced = usable_instruction_sets(), os.environ.get(INSTRUCTION_SET_VARIABLE)
    if forced and forced not in usable:
        raise LaunchError(
            f"{INSTRUCTION_SET_VARIABLE} is {forced!r}, but the kernels that this install can run "
            f"on this CPU are: {', '.join(usable) or 'none'}. Unset it to use the fastest."
        )
    return Library(forced or usable[-1]) if usable else None


def _path(folder: Path, instruction_set: str) -> Path:
    return folder / f"kernels_{instruction_set}.abi3.so"
