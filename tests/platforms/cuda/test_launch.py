"""Launching a kernel, through a driver that only records the calls, and from a real cache."""

import ctypes
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from server.platforms.cuda import CACHE_VARIABLE, driver, internals, launch
from server.platforms.cuda.kernel_cache import Binary, KernelCache
from server.platforms.cuda.kernels.fused import add_rms_norm
from server.platforms.cuda.launch import kernel
from tests.support.cuda_compile import variants_of

BINARY = Binary("kernel", b"code", 128, 0)


class Driver:
    def __init__(self):
        self.calls, self.failing = {}, None

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.setdefault(name, []).append(arguments)
            if name == "cuGetErrorString":
                arguments[1]._obj.value = b"it broke"
            return name == self.failing

        return call


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(driver, "_library", lambda library=Driver(): library)  # noqa: B008
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(_example_kernel, "_functions", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 1 << 40, raising=False)
    return driver._library()


@kernel(do_not_specialize=["count"])
def _example_kernel(x_ptr, other_ptr, count, stride, scale, SIZE):
    """This is only launched, and never compiled."""


def cache_example(folder, *arguments):
    (variant,) = variants_of(_example_kernel[(1,)], *arguments, SIZE=8)
    KernelCache(str(folder), 90).put(variant.cache_key, BINARY)


def test_the_driver_gets_each_argument_in_its_type(gpu, tmp_path):
    arguments = (x := torch.empty(8)), None, -3, 32, 0.5
    cache_example(tmp_path, *arguments)
    _example_kernel[5, 6](*arguments, SIZE=8)
    _example_kernel[5, 0](*arguments, SIZE=8)  # the driver would refuse an empty grid
    ((config, _, parameters, _),) = gpu.calls["cuLaunchKernelEx"]
    stream = internals.current_stream()
    assert struct.unpack_from("@7IPPI", config) == (5, 6, 1, 128, 1, 1, 0, stream, 0, 0)
    values = [
        struct.unpack_from(kind, ctypes.string_at(address, 8))[0]
        for kind, address in zip("QiifQQ", parameters, strict=False)
    ]
    assert values == [x.data_ptr(), -3, 32, 0.5, 0, 0]


def test_what_makes_a_variant():
    x = torch.empty(8)

    def key(*arguments, size=8):
        return variants_of(_example_kernel[(1,)], *arguments, SIZE=size)[0].cache_key

    first = key(x, None, 1, 32, 0.5)
    assert key(x[4:], None, 16, 64, 16.0) == first
    others = [
        key(x[1:], None, 1, 32, 0.5),
        key(x.half(), None, 1, 32, 0.5),
        key(x, x, 1, 32, 0.5),
        key(x, None, 1, 33, 0.5),
        key(x, None, 1, 32, 0.5, size=16),
    ]
    assert len({first, *others}) == 6


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuLaunchKernelEx"])
def test_a_failure_names_the_kernel_and_the_cause(gpu, tmp_path, call):
    arguments, gpu.failing = (torch.empty(8), None, 1, 1, 1.0), call
    cache_example(tmp_path, *arguments)
    with pytest.raises(RuntimeError, match=r"CUDA error while \w+ kernel: it broke"):
        _example_kernel[(1,)](*arguments, SIZE=8)


def test_a_kernel_is_compiled_once_and_a_cache_that_fails_costs_only_that(
    gpu, monkeypatch, tmp_path
):
    x = torch.empty(1, 64)
    variants = variants_of(add_rms_norm, x, x, x[0], 1e-6)
    assert launch.load_variants(variants) == 1
    launch._loaded.clear()
    assert launch.load_variants(variants) == 0
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    launch._loaded.clear()
    monkeypatch.setenv(CACHE_VARIABLE, str(path / "not a folder"))
    assert launch.load_variants(variants) == 1
    first, second, _ = (cubin for _, cubin in gpu.calls["cuModuleLoadData"])
    assert first == second and first.startswith(b"\x7fELF")


def test_a_second_writer_replaces_only_a_damaged_file(tmp_path):
    cache = KernelCache(str(tmp_path), 90)
    cache.put("key", BINARY)
    cache.put("key", other := Binary("kernel", b"other", 128, 0))
    assert cache.get("key") == BINARY
    assert KernelCache(str(tmp_path), 89).get("key") is None
    (path,) = (tmp_path / "kernels-v1/sm90").iterdir()
    content = path.read_bytes()
    for damaged in (b"", content[:-1], content.replace(b"code", b"cope")):
        path.write_bytes(damaged)
        assert cache.get("key") is None
    cache.put("key", other)
    assert cache.get("key") == other


def test_the_installations_kernels_are_found_too(tmp_path, monkeypatch):
    KernelCache(str(tmp_path / "share/launch-server/triton"), 90).put("key", BINARY)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert KernelCache(str(tmp_path / "empty"), 90).get("key") == BINARY


def test_the_context_is_created_on_the_ranks_gpu(gpu):
    driver.create_context(3)
    assert gpu.calls["cuDeviceGet"][0][1] == 3 and "cuDevicePrimaryCtxRetain" in gpu.calls
    gpu.calls, gpu.failing = {}, "cuInit"
    driver.create_context(3)
    assert list(gpu.calls) == ["cuInit"]


def test_a_missing_driver_is_left_for_torch_to_report(monkeypatch):
    def missing(name):
        asked.append(name)
        raise OSError(name)

    asked = []
    monkeypatch.setattr(driver, "ctypes", SimpleNamespace(CDLL=missing))
    monkeypatch.setattr(driver, "_library", driver._library.__wrapped__)
    driver.create_context(0)
    assert asked == ["libcuda.so.1"]


def test_our_launch_config_is_that_of_cudas_own_header(tmp_path):
    source = """
        #include <cuda.h>
        #include <stdio.h>
        int main(void) {
            static CUlaunchConfig config = {1, 2, 3, 4, 5, 6, 7};
            config.hStream = (CUstream)8;
            fwrite(&config, sizeof config, 1, stdout);
            return CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        }
    """
    include = Path(triton.__file__).with_name("backends") / "nvidia/include"
    command = ["cc", "-I", include, "-x", "c", "-", "-o", tmp_path / "program"]
    subprocess.run(command, input=source, text=True, check=True)
    result = subprocess.run(tmp_path / "program", capture_output=True, check=False)
    assert result.stdout == struct.pack(driver._CONFIG, *range(1, 9))
    assert result.returncode == driver._MAX_DYNAMIC_SHARED_SIZE_BYTES
