"""Finds and loads the build of the C kernels that suits this CPU."""

import ctypes
import os
from pathlib import Path

from server.errors import LaunchError

INSTRUCTION_SETS = ("plain", "avx2", "avx512", "avx512_bf16")  # each implies those before it
INSTRUCTION_SET_VARIABLE = "LAUNCH_SERVER_CPU_ISA"
FOLDER = Path(__file__).parent


class Library:
    def __init__(self, instruction_set: str, folder: Path = FOLDER) -> None:
        self.instruction_set = instruction_set
        self._dll = ctypes.CDLL(str(_path(folder, instruction_set)))
        pointer, i64 = ctypes.c_void_p, ctypes.c_int64
        self.pool_open = ctypes.CFUNCTYPE(pointer, i64)(("pool_open", self._dll))
        self.pool_close = ctypes.CFUNCTYPE(None, pointer)(("pool_close", self._dll))
        run = ctypes.CFUNCTYPE(None, pointer, pointer, i64, i64)
        self.pool_run = run(("pool_run", self._dll))
        self.convert = ctypes.CFUNCTYPE(None, pointer, pointer)(("convert", self._dll))
        self.value_range = ctypes.CFUNCTYPE(None, pointer, pointer)(("value_range", self._dll))

    def kernel(self, name: str, num_arguments: int) -> int:
        """Return a kernel's address, after checking that it takes `num_arguments` arguments."""
        args_size = ctypes.c_int64.in_dll(self._dll, f"{name}_kernel")
        if args_size.value != 8 * num_arguments:
            raise LaunchError(
                f"{self._dll._name} was built from other sources. Reinstall launch-server."
            )
        return ctypes.addressof(args_size)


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
