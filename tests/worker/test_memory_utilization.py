"""--gpu-memory-utilization is a share of the whole device, for all that one server takes."""

import pytest
import torch

from launcher.worker.kv_pool import size_pool
from server.errors import LaunchError
from server.platforms.device import DeviceOptions, open_device
from tests.support import engine

GIB = 2**30


@pytest.fixture(scope="module")
def pool_bytes(tiny_folder):
    plan = engine.plan_for(tiny_folder)

    def pool_bytes(device, **config):
        tokens = size_pool(plan, engine.replace(engine.CONFIG, **config), 2 * GIB, device)
        return tokens * plan.spec().kv_bytes_per_token(plan.dtype)

    return pool_bytes


def test_two_servers_share_a_gpu(pool_bytes, simulator, monkeypatch):
    def with_free(free, **config):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
        # A device reads its free memory only once.
        return pool_bytes(open_device("cuda", DeviceOptions("torch_native")), **config)

    with monkeypatch.context() as monkeypatch:
        first = with_free(80, gpu_memory_utilization=0.45)
        assert 32 * GIB < first < 33 * GIB  # 36, less the weights and room to work in
        assert with_free(44, gpu_memory_utilization=0.45) == first
        assert with_free(80, gpu_memory_utilization=0.45, chunked_prefill_size=2**16) < first
        assert with_free(10, gpu_memory_utilization=0.45) < 7 * GIB
        with pytest.raises(LaunchError, match="Raise --gpu-memory-utilization"):
            with_free(80, gpu_memory_utilization=0.03)


def test_on_the_cpu_it_is_only_a_ceiling(pool_bytes):
    cpu = engine.cpu()
    assert pool_bytes(cpu, gpu_memory_utilization=0.9) == pool_bytes(cpu)
    assert pool_bytes(cpu, gpu_memory_utilization=0.5, context_length=2**24) < 2 * GIB
    assert pool_bytes(cpu, context_length=2**24) > 2 * GIB
