"""Launches the kernels in `kernels/`. Triton only compiles them; we cache, load and launch them.

A kernel has a *variant* for each combination of constants, argument types and alignments that it
is launched with. A start finds a model's variants by running its warm-up inside `collect_variants`,
and then loads them all at once. `--cuda-arch` does the same on `meta` tensors.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from hashlib import sha256
from inspect import getfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from server.platforms.cuda import CACHE_VARIABLE, driver, internals
from server.platforms.cuda.kernel_cache import Binary, KernelCache
from server.platforms.device import import_optional

_TRITON_TYPES: dict[object, str] = {
    int: "i32",
    float: "fp32",
    None: "constexpr",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Variant(NamedTuple):
    kernel: "Kernel"
    kinds: tuple[object, ...]  # for each argument: a tensor's dtype, int, float or None
    aligned: tuple[int, ...]  # the arguments that the compiler may take to be multiples of 16
    constants: tuple[tuple[str, object], ...]  # with Triton's options, such as `num_warps`

    @property
    def types(self) -> list[str]:
        return [_TRITON_TYPES[kind] for kind in self.kinds]

    @property
    def cache_key(self) -> str:
        """Hash all that the binary depends on."""
        facts = self.kernel.source_hash, self.types, self.aligned, sorted(self.constants)
        return f"{self.kernel.function.__name__}-{sha256(repr(facts).encode()).hexdigest()[:32]}"


@cache
def _hash_sources(folder: Path) -> str:
    """Hash every module beside a kernel's, since it may call functions in any of them."""
    paths = [*sorted(folder.glob("*.py")), Path(__file__).with_name("compiler.py")]
    return sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


class _ThreadState(threading.local):
    collected: dict[Variant, None] | None = None


_thread = _ThreadState()
_loaded: dict[Variant, driver.Function] = {}  # a rank has only one GPU


class Kernel:
    """A Triton kernel. Launch it as `kernel[grid](*arguments, **constants_and_options)`."""

    def __init__(self, function: Callable[..., None], do_not_specialize: Iterable[str]) -> None:
        self.function, code = function, function.__code__
        self.parameters = code.co_varnames[: code.co_argcount]
        self._unspecialized = {self.parameters.index(name) for name in do_not_specialize}
        self._functions: dict[tuple[object, ...], driver.Function] = {}

    @cached_property
    def source_hash(self) -> str:
        """Hash the code and its compiler. Triton's version stands for its 400 MB library."""
        import triton  # The torch_native backend imports this module, but needs no Triton.

        # A module's constants may be imported from folders that `_hash_sources` does not cover.
        names = self.function.__globals__.items()
        constants = [
            (name, value) for name, value in names if type(value) is triton.language.constexpr
        ]
        sources = _hash_sources(Path(getfile(self.function)).parent)
        return f"{triton.__version__} {sources} {constants}"

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self.launch, grid)

    def launch(self, grid: tuple[int, ...], /, *arguments: Any, **constants: object) -> None:
        kinds: list[object] = []
        values: list[float] = []
        aligned: list[int] = []
        for index, argument in enumerate(arguments):
            if argument is None:
                kinds.append(None)
                continue
            if (kind := type(argument)) is int or kind is float:
                value = argument
            else:
                kind, value = argument.dtype, argument.data_ptr()
            kinds.append(kind)
            values.append(value)
            if not value % 16 and kind is not float and index not in self._unspecialized:
                aligned.append(index)
        # This says the same as a `Variant`, but is quicker to make and to hash.
        key = (*kinds, *aligned, *constants, *constants.values())
        function, collected = self._functions.get(key), _thread.collected
        if function is None or collected is not None:
            variant = Variant(self, tuple(kinds), tuple(aligned), tuple(constants.items()))
            if collected is not None:
                collected[variant] = None
                return
            load_variants([variant])
            function = self._functions[key] = _loaded[variant]
        if all(grid):
            function.launch(grid, values, internals.current_stream())


def kernel(
    function: Callable[..., None] | None = None, *, do_not_specialize: Iterable[str] = ()
) -> Any:
    """Declare a kernel, as `triton.jit` would."""
    declare = partial(Kernel, do_not_specialize=do_not_specialize)
    return declare if function is None else declare(function)


@contextmanager
def collect_variants() -> Iterator[dict[Variant, None]]:
    """Collect the variants that this thread launches, in order, and do not run them."""
    before, _thread.collected = _thread.collected, {}
    try:
        yield _thread.collected
    finally:
        _thread.collected = before


def load_variants(variants: Iterable[Variant]) -> int:
    """Load the variants onto the current GPU. Return how many of them had to be compiled."""
    major, minor = torch.cuda.get_device_capability()
    kernel_cache = KernelCache(os.environ.get(CACHE_VARIABLE), 10 * major + minor)
    binaries = {v: kernel_cache.get(v.cache_key) for v in variants if v not in _loaded}
    compiled = compile_missing(
        [v for v, binary in binaries.items() if not binary], kernel_cache.arch
    )
    for variant, binary in binaries.items():
        types = [kind for kind in variant.types if kind != "constexpr"]
        _loaded[variant] = driver.Function(binary or compiled[variant], types)
    with suppress(OSError):  # The front has warned of a cache that is not writable.
        for variant, binary in compiled.items():
            kernel_cache.put(variant.cache_key, binary)
    return len(compiled)


def compile_missing(variants: Sequence[Variant], arch: int) -> dict[Variant, Binary]:
    """Compile the variants. If there are none, the compiler is not even imported."""
    binaries = import_optional("cuda_compiler")(variants, arch) if variants else []
    return dict(zip(variants, binaries, strict=True))
