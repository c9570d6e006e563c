"""Compiles the kernels that a test launches, which needs no GPU."""

import functools
import re
import subprocess
import tempfile

import triton

from server.platforms.cuda.compiler import compile_variant
from server.platforms.cuda.launch import collect_variants

# The shared memory per block, by compute capability.
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
_compile_once = functools.cache(compile_variant)


def variants_of(function, *args, **kwargs):
    """Call `function`, and return the variants of the kernels that it would have launched."""
    with collect_variants() as variants:
        function(*args, **kwargs)
    return list(variants)


def compile_for(arch, variants):
    """Return Triton's compiled kernels, and check that each fits the GPU and spills nothing."""
    binaries = [_compile_once(variant, arch) for variant in variants]
    for variant, binary in zip(variants, binaries, strict=True):
        assert_launchable(variant, binary)
        assert binary.metadata.shared <= SHARED_MEMORY[arch], binary.name
        assert resource_usage(binary)["STACK"] == 0, f"{binary.name} spills registers"
    return binaries


def assert_launchable(variant, binary):
    """Check that the kernel takes our arguments in order, and then at most four null pointers."""
    entry = re.search(r"\.entry \w+\((.*?)\)", binary.asm["ptx"], re.S)[1]
    sizes = [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    ours = [64 if kind[0] == "*" else 32 for kind in variant.types if kind != "constexpr"]
    assert sizes in [ours + [64] * extra for extra in range(5)], binary.name


def resource_usage(binary):
    """Return cuobjdump's figures, such as REG and STACK."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.kernel)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}
