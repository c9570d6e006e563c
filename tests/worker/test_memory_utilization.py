"""--gpu-memory-utilization is a share of the whole device, for all that one server takes."""

import pytest
import torch

from launcher.ipc.messages import NodeConfig
from launcher.worker.footprint import measure
from launcher.worker.kv_pool import size_pool, working_bytes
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


def two_nodes():
    node = NodeConfig(count=2, rank=0, host="127.0.0.1", port=0, mailbox="")
    return {"tp_size": 2, "node": node}


def test_a_node_allocates_without_a_collective(tiny_folder):
    device, calls = engine.cpu(), []
    device.group.all_reduce_min = lambda value: calls.append(value) or value
    engine.allocate(engine.plan_for(tiny_folder, tp_size=2), on=device, **two_nodes())
    assert not calls
    engine.allocate(engine.plan_for(tiny_folder), on=device)
    assert calls


def test_only_the_ranks_on_a_node_share_its_memory(tiny_folder):
    def capacity(**config):
        plan = engine.plan_for(tiny_folder, tp_size=config.get("tp_size", 1))
        config = engine.replace(engine.CONFIG, **config)
        return measure(plan, config, engine.cpu(), 1, None)[1].capacity

    assert capacity(**two_nodes()) == capacity() > capacity(tp_size=2)


def test_the_default_budget_leaves_room_for_the_longest_step(tiny_folder, simulator, monkeypatch):
    plan = engine.plan_for(tiny_folder, json_model_override_args={"max_position_embeddings": 2**26})
    config = engine.replace(engine.CONFIG, disable_chunked_prefill=True)
    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (24 * GIB, 24 * GIB))
        tokens = size_pool(
            plan, config, 2 * GIB, open_device("cuda", DeviceOptions("torch_native"))
        )
    pool = tokens * plan.spec().kv_bytes_per_token(plan.dtype)
    assert 20 * GIB < pool + working_bytes(plan, config, tokens) < 21 * GIB
