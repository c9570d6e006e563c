"""Holds the CPU's buffers to torch's tensors: views, copies, casts and scans."""

import gc
import math
import random
import weakref

import pytest
import torch

from server.platforms.cpu import buffer, library
from server.platforms.cpu.buffer import HostBuffer, HostOps
from tests.support.buffers import to_buffers, to_tensors
from tests.support.cpu_kernels import KERNELS_FOLDER, unaligned

OPS = HostOps()
TARGETS = [torch.float32, torch.bfloat16, torch.float16]
SOURCES = [*TARGETS, torch.float64, torch.float8_e4m3fn]


@pytest.fixture(autouse=True, params=library.usable_instruction_sets(KERNELS_FOLDER))
def instruction_set(request, monkeypatch):
    code = library.Library(request.param, KERNELS_FOLDER)
    monkeypatch.setattr(buffer, "_library", lambda: code)
    torch.manual_seed(0)


def every_value(dtype):
    """Return all of a small type's values, or a wide spread of a large type's."""
    if dtype.itemsize <= 2:
        bits = torch.arange(256**dtype.itemsize)
        return bits.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    spread = torch.randn(5003, dtype=torch.float64) * 10 ** torch.linspace(-30, 38, 5003)
    edges = torch.tensor([0, 65519.9, 65520, 1 + 2**-8, 2**-25, math.inf, -math.inf, math.nan])
    return torch.cat([spread, edges]).to(dtype)


def random_index(rng, shape):
    def one(size):
        if rng.random() < 0.25:
            return rng.randrange(-size, size)
        return slice(rng.randrange(-size, size), rng.randrange(size + 3), rng.randrange(1, 4))

    return tuple(map(one, shape[: rng.randrange(1, len(shape) + 1)]))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_a_cast_rounds_as_torch_does(source, target):
    values = unaligned(every_value(source), source)
    out = unaligned(torch.zeros(len(values)), target)
    to_buffers(out).copy_(to_buffers(values))
    torch.testing.assert_close(out, values.to(target), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_any_view_reads_and_writes_what_the_same_view_of_a_tensor_does(source):
    rng, shape = random.Random(0), (3, 5, 41)
    values = torch.randn(shape[::-1]).to(source).permute(2, 1, 0)
    for _ in range(200):
        index, ours = random_index(rng, shape), torch.zeros(shape, dtype=torch.bfloat16)
        view, expected = to_buffers(ours)[index], ours.clone()
        assert view.shape == ours[index].shape
        view.copy_(to_buffers(values)[index])
        expected[index] = values[index]
        assert torch.equal(ours, expected)
        assert OPS.to_bytes(view) == expected[index].view(torch.int16).numpy().tobytes()
        view.fill_(-2.5)
        expected[index] = -2.5
        assert torch.equal(ours, expected)


@pytest.mark.parametrize("dtype", [*SOURCES, torch.int32], ids=str)
@pytest.mark.parametrize("width", [1, 16, 37])
def test_the_range_of_a_view_leaves_out_its_neighbours(dtype, width):
    whole = torch.full((5, width + 2), 300.0)
    whole[1:4, 1:-1] = torch.randn(3, width) * 9
    inner = whole.to(dtype)[1:4, 1:-1]
    expected = inner.double().min().item(), inner.double().max().item()
    assert OPS.value_range(to_buffers(inner)) == expected


@pytest.mark.parametrize("dtype", SOURCES, ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_is_found_anywhere(dtype, value):
    assert OPS.is_finite(to_buffers(torch.ones(2, 19).to(dtype)))
    for position in range(38):
        values = torch.ones(38)
        values[position] = math.nan if dtype.itemsize == 1 else value  # FP8 has no infinity
        assert not OPS.is_finite(to_buffers(values.to(dtype).view(2, 19)))


def test_a_view_keeps_its_memory_alive_and_then_frees_it():
    memory = memoryview(bytearray(b"\1\0\0\0" * 6))
    alive, view = weakref.ref(memory), HostBuffer.wrap(memory, "int32", (2, 3))[1]
    del memory
    gc.collect()
    assert to_tensors(view).tolist() == [1, 1, 1]
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


def test_what_lies_outside_the_memory_is_refused():
    with pytest.raises(ValueError, match="too small"):
        HostBuffer.wrap(bytearray(23), "int32", (2, 3))
    with pytest.raises(IndexError):
        HostBuffer.empty((2, 3), "int32")[0, 3]
    with pytest.raises(MemoryError):
        HostBuffer.empty((1 << 60,), "int32")
